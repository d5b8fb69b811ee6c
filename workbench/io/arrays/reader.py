"""Build a recording from the named arrays of a NumPy, MATLAB or HDF5 file."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import (
    AUXILIARY_AXES,
    DEFAULT_AXES,
    SECONDS_PER_UNIT,
    assign_axis_names,
    get_sampling_interval,
    resolve_dims,
)
from workbench.core.validation import validate_size
from workbench.io.arrays.containers import (
    CellArray,
    Contents,
    list_object_arrays,
    open_hdf5_contents,
    open_npy_contents,
    open_npz_contents,
)
from workbench.io.arrays.matlab import open_matlab_contents
from workbench.io.arrays.spike_times import convert_spike_arrays, is_spike_array
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_notes
from workbench.io.registry import READERS
from workbench.io.selection import make_time_coordinate
from workbench.io.suite2p import convert_suite2p_export, is_suite2p_export

_CONTAINER_OPENERS = {".npy": open_npy_contents, ".npz": open_npz_contents, ".mat": open_matlab_contents}
_TRIAL_COORDINATES = ("length", "subject", "segment", "condition", "split")
_NAMES_BY_ROLE = {
    "time": "time t times timestamps",
    "rate": "rate fs srate sfreq fsample samplingrate samplerate samplingfrequency framerate",
    "channel": "channel channels channelnames chnames label labels",
    "unit": "unit units unitid unitids cluster clusters clusterid spikeclusters spikeunits neuron",
    "inputs": "inputs",
    "behaviour": "behaviour behavior",
    **{name: name for name in (*_TRIAL_COORDINATES, "network")},
}
_ROLE_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names.split()}


def _normalize_basename(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rpartition("/")[2].lower())


def _is_numeric(entry: xr.Variable | CellArray) -> bool:
    if isinstance(entry, list):
        return all(cell.dtype.kind in "biuf" for cell in entry) and any(cell.size > 1 for cell in entry)
    return entry.dtype.kind in "biuf" and entry.size > 1


def _describe_decoding_error(contents: Contents) -> str:
    """Return why MATLAB objects were not decoded, as the end of a message, or an empty string."""
    errors = (getattr(entry, "attrs", {}).get("error") for entry in contents.values())
    return next((f" ({error})" for error in errors if error), "")


def _choose_signal(contents: Contents, options: ReadOptions, source: str) -> str:
    numeric = {name: entry for name, entry in contents.items() if _is_numeric(entry)}
    if options.variable:
        for name in (options.variable, options.variable.strip("/"), options.variable.replace(".", "/")):
            if name in numeric:
                return name
        error = make_option_error("variable", options.variable, "array of numbers", numeric)
        raise WorkbenchError(f"{error}{_describe_decoding_error(contents)}")
    if not numeric:
        raise WorkbenchError(
            f"there are no data: {source} holds no array of real numbers" + _describe_decoding_error(contents)
        )
    preferred = ("spiketimes", "spikes") if options.bin_width else ("signal",)
    candidates = (
        [name for name in numeric if _normalize_basename(name) in preferred]
        or [name for name in numeric if _normalize_basename(name) not in _ROLE_BY_NAME]
        or [
            name
            for name in numeric
            if options.bin_width and _ROLE_BY_NAME[_normalize_basename(name)] == "time"
        ]
        or list(numeric)
    )
    if len(candidates) > 1:
        shapes = (
            f"{key} ({len(array)} cells)" if isinstance(array, list) else f"{key} {array.shape}"
            for key, array in numeric.items()
        )
        raise WorkbenchError(f"{source} holds {format_name_list(shapes, 30)}; choose one with variable=")
    name, pickled = (
        candidates[0],
        [name for name in list_object_arrays(contents) if _normalize_basename(name) not in _ROLE_BY_NAME],
    )
    if pickled and _normalize_basename(name) not in preferred and getattr(numeric[name], "ndim", 0) < 2:
        raise WorkbenchError(
            f"{source} holds {format_name_list(pickled)} as pickled or MATLAB objects, which are not "
            f"opened{_describe_decoding_error(contents)}; save them as arrays of numbers, or choose "
            f"variable={name}"
        )
    return name


def _find_siblings(contents: Contents, signal_name: str) -> Contents:
    """Return the entries at the root and in the signal's group, and the signal's own rate; nearest last."""
    return {
        name: entry
        for group in ("", signal_name.rpartition("/")[0], signal_name)
        for name, entry in contents.items()
        if name != signal_name and name.rpartition("/")[0] == group
        if group != signal_name or _ROLE_BY_NAME.get(_normalize_basename(name)) == "rate"
    }


def _collect_metadata(siblings: Contents) -> dict[str, xr.Variable]:
    """Return the siblings whose names imply a role, by role."""
    metadata = {}
    for name, entry in siblings.items():
        role = _ROLE_BY_NAME.get(_normalize_basename(name))
        if isinstance(entry, CellArray):  # FieldTrip gives each trial its times
            if role == "time":
                metadata[role] = max(entry, key=lambda cell: cell.size)
        elif role and entry.dtype.kind != "O" and (role in AUXILIARY_AXES or "table" not in entry.attrs):
            if entry.dtype.kind == "S":
                entry = entry.copy(data=np.char.decode(entry.values, "utf-8", "replace"))
            is_column = role not in AUXILIARY_AXES and entry.ndim == 2 and entry.size > 1
            metadata[role] = entry.squeeze() if is_column else entry
    return metadata


def _drop_ambiguous_labels(metadata: dict[str, xr.Variable], siblings: Contents) -> dict[str, xr.Variable]:
    """Drop repeated labels, which may label steps or trials, unless their array is named as channels."""
    is_explicit = any(
        _ROLE_BY_NAME.get(_normalize_basename(name)) == "channel" and "label" not in _normalize_basename(name)
        for name in siblings
    )
    if (
        "channel" not in metadata
        or is_explicit
        or len(np.unique(metadata["channel"].values)) == metadata["channel"].size
    ):
        return metadata
    return {role: array for role, array in metadata.items() if role != "channel"}


def _has_trials_first(shape: tuple[int, ...], metadata: dict[str, xr.Variable]) -> bool:
    trial_counts = [metadata[name].size for name in _TRIAL_COORDINATES if name in metadata]
    auxiliary_shapes = [metadata[name].shape for name in AUXILIARY_AXES if name in metadata]
    is_labelled = shape[0] in trial_counts and shape[0] not in shape[1:]
    return is_labelled or any(other != shape and other[:2] == shape[:2] for other in auxiliary_shapes)


def _infer_dims(
    shape: tuple[int, ...], metadata: dict[str, xr.Variable], options: ReadOptions, description: str
) -> list[str]:
    """Return the axis names. Raise if the metadata do not settle them and channels would outnumber steps."""
    if options.dims or len(shape) not in (2, 3):
        return list(resolve_dims(options.dims, shape))
    default_dims = list(DEFAULT_AXES[len(shape)])
    swapped = [*default_dims[:-2], "channel", "time"]
    sizes = {axis: metadata[axis].size for axis in ("time", "channel") if axis in metadata}
    is_matlab_3d = len(shape) == 3 and description.lower().endswith(".mat")
    if is_matlab_3d and "channel" not in sizes and not _has_trials_first(shape, metadata):
        raise WorkbenchError(
            f"{description} has shape {shape}, and MATLAB programs differ in their order of axes; "
            "choose dims=channel,time,trial or dims=trial,time,channel, or another order"
        )
    matching_dims = [
        dims
        for dims in (default_dims, swapped)
        if all(shape[dims.index(axis)] == size for axis, size in sizes.items())
    ]
    if len(matching_dims) == 1:
        return matching_dims[0]
    if shape[-1] > shape[-2] or (sizes and not matching_dims and len(shape) == 3):
        raise WorkbenchError(
            f"{description} has shape {shape}, and the time axis is ambiguous; "
            f"choose dims={','.join(swapped)} or dims={','.join(default_dims)}, or another order"
        )
    return default_dims


def _attach_metadata(recording: xr.Dataset, metadata: dict[str, xr.Variable], description: str) -> xr.Dataset:
    sizes, mismatched = recording.sizes, []
    axes = {
        "time": "time",
        "channel": "channel",
        "network": "channel",
        **dict.fromkeys(_TRIAL_COORDINATES, "trial"),
    }
    leading_axes = [axis for axis in ("trial", "time") if axis in sizes]
    for name, array in metadata.items():
        if name in axes and array.ndim == 1 and array.size == sizes.get(axes[name]):
            recording.coords[name] = (axes[name], array.values, array.attrs)
        elif name in AUXILIARY_AXES and array.shape[: len(leading_axes)] == tuple(
            sizes[axis] for axis in leading_axes
        ):
            dims = [*leading_axes, AUXILIARY_AXES[name]][: array.ndim]
            recording[name] = _rename_dims(array, dims)
            if (table := recording[name].attrs.pop("table", None)) is not None:
                recording.coords[dims[-1]] = list(table.select_dtypes(["number", "bool"]).columns)
        elif name in ("time", *AUXILIARY_AXES) and array.size > 1:
            raise WorkbenchError(
                f"the {name} beside {description} has shape {array.shape}, which does not fit "
                f"{dict(sizes)}; check dims="
            )
        elif name not in ("rate", "unit"):
            mismatched.append(name)
    if rate := _get_stored_rate(metadata):
        recording = _apply_stored_rate(recording, rate)
    notes = [f"The file's {name} does not match the signal's shape and is ignored." for name in mismatched]
    return add_notes(recording, *notes)


def _apply_stored_rate(recording: xr.Dataset, rate: float) -> xr.Dataset:
    """Derive the times from `rate`, or infer their units: FieldTrip uses seconds, EEGLAB milliseconds."""
    if "time" not in recording.coords:
        return recording.assign_coords(time=make_time_coordinate(recording.sizes["time"], rate))
    for units in ("s", "ms") if recording["time"].dtype.kind in "iuf" else ():
        if math.isclose(get_sampling_interval(recording) * SECONDS_PER_UNIT[units] * rate, 1, rel_tol=0.01):
            recording["time"].attrs.setdefault("units", units)
    return recording


def _rename_dims(array: xr.Variable, dims: list[str]) -> xr.Variable:
    renamed = array.copy(deep=False)
    renamed.dims = tuple(dims)
    return renamed


def _get_stored_rate(metadata: dict[str, xr.Variable]) -> float | None:
    rate = metadata.get("rate")
    if rate is None or rate.size != 1 or rate.dtype.kind not in "iuf":
        return None
    return float(rate.values.item())


def _label_trials(
    cells: CellArray, dims: list[str], siblings: Contents, description: str
) -> list[xr.DataArray]:
    """Return the trials in `cells`, each with its own times if a sibling cell array holds them."""
    shape = max(cells, key=lambda cell: cell.size).shape
    empty = np.empty([0 if axis == "time" else size for axis, size in zip(dims, shape, strict=True)])
    arrays = [cell.values if cell.size else empty for cell in cells]
    trials = [xr.DataArray(array, dims=resolve_dims(dims, array.shape)) for array in arrays]
    for name, times in siblings.items():
        if isinstance(times, CellArray) and _ROLE_BY_NAME.get(_normalize_basename(name)) == "time":
            if [time.size for time in times] != [trial.sizes.get("time") for trial in trials]:
                raise WorkbenchError(f"{name} does not match the trial lengths of {description}; check dims=")
            trials = [
                trial.assign_coords(time=time.values.ravel())
                for trial, time in zip(trials, times, strict=True)
            ]
    return trials


def _build_recording(contents: Contents, options: ReadOptions, source: str) -> xr.Dataset:
    if is_suite2p_export(contents, options):
        return convert_suite2p_export(contents, options, source)
    name = _choose_signal(contents, options, source)
    entry, siblings, description = contents[name], _find_siblings(contents, name), f"{name} in {source}"
    if isinstance(entry, xr.Variable) and "table" in entry.attrs:
        from workbench.io.tables.reader import convert_dataframe

        return convert_dataframe(entry.attrs["table"], options, description)
    metadata = _collect_metadata(siblings)
    if is_spike_array(_normalize_basename(name), entry, options):
        unassigned = {
            key: other for key, other in siblings.items() if _normalize_basename(key) not in _ROLE_BY_NAME
        }
        return convert_spike_arrays(
            name, entry, metadata.get("unit", metadata.get("channel")), unassigned, options, description
        )
    axis_metadata = _drop_ambiguous_labels(metadata, siblings)
    if isinstance(entry, CellArray):
        largest = max(entry, key=lambda cell: cell.size)
        validate_size((len(entry), largest.size), description)
        trial_options = ReadOptions(dims=options.dims and [axis for axis in options.dims if axis != "trial"])
        dims = _infer_dims(largest.shape, axis_metadata, trial_options, f"a trial of {description}")
        recording = assign_axis_names(_label_trials(entry, dims, siblings, description))
        if "time" in recording.coords:
            del metadata["time"]
    else:
        signal = _rename_dims(entry, _infer_dims(entry.shape, axis_metadata, options, description))
        recording = assign_axis_names(xr.Dataset({"signal": signal}))
    objects = format_name_list(list_object_arrays(contents)) + _describe_decoding_error(contents)
    notes = [f"Pickled or MATLAB objects, not opened: {objects}."] if objects else []
    return add_notes(_attach_metadata(recording, metadata, description), *notes)


@contextmanager
def open_arrays(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    with _CONTAINER_OPENERS[path.suffix.lower()](path) as contents:
        yield _build_recording(contents, options, path.name)


def _find_specific_reader(path: Path) -> str | None:
    """Return the reader's import name, if the HDF5 file is netCDF, NWB, SLEAP's or DeepLabCut's."""
    import h5py

    from workbench.io.poses.deeplabcut import find_pose_table

    with h5py.File(path, "r") as file:
        if "_NCProperties" in file.attrs:
            return READERS[".nc"]
        if "nwb_version" in file.attrs:
            return READERS[".nwb"]
        if all(name in file for name in ("tracks", "track_names", "node_names")):
            return "workbench.io.poses.sleap:open_analysis"
        return None if find_pose_table(file) is None else "workbench.io.poses.deeplabcut:open_deeplabcut"


@contextmanager
def open_hdf5(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    # `variable` selects one of the arrays of a pose file as it is stored.
    if (reader_name := _find_specific_reader(path)) and not (options.variable and ".poses." in reader_name):
        with resolve_name(reader_name)(path, options) as dataset:
            yield dataset
    else:
        with open_hdf5_contents(path) as contents:
            yield _build_recording(contents, options, path.name)
