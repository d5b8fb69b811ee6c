"""EDF, BDF, FIF and EEGLAB files, read with MNE, and MNE's own Raw and Epochs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_name_list
from workbench.core.validation import validate_size
from workbench.io.binning import find_overlaps
from workbench.io.extras import import_extra
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.selection import make_lazy_array, make_time_coordinate, validate_declared_size

_UNITS_BY_TYPE = {
    **dict.fromkeys(("eeg", "seeg", "ecog", "dbs", "eog", "ecg", "emg"), "V"),
    **{"mag": "T", "grad": "T/m", "hbo": "M", "hbr": "M"},
}
_VOLTAGE_UNITS = {"V", "mV", "µV", "uV"}


def is_mne_object(data: Any) -> bool:
    """Return whether `data` is a Raw or an Epochs, without importing MNE."""
    return any(base.__name__ in ("BaseRaw", "BaseEpochs") for base in type(data).__mro__)


def _reject_discontinuous_edf(path: Path) -> None:
    """Raise if an EDF+D or BDF+D file has gaps between its records, which MNE would close."""
    with path.open("rb") as file:
        if (kind := file.read(197)[192:]) not in (b"EDF+D", b"BDF+D"):
            return
    edfio = import_extra("edfio", path.name)
    if not (edfio.read_edf if kind == b"EDF+D" else edfio.read_bdf)(path).is_continuous:
        raise WorkbenchError(f"{path.name} is discontinuous ({kind.decode()}); split it at its gaps")


def _read_raw_or_epochs(mne: Any, path: Path) -> Any:
    suffix = path.suffix.lower()
    try:
        return getattr(mne.io, f"read_raw_{'eeglab' if suffix == '.set' else suffix[1:]}")(path)
    except (TypeError, ValueError) as error:
        if suffix == ".set" and "trials" in str(error):
            return mne.read_epochs_eeglab(path)
        if suffix == ".fif" and "No raw data" in str(error):
            return mne.read_epochs(path, preload=False)
        raise


def read_mne_file(path: Path) -> tuple[Any, list[str]]:
    """Return a Raw or an Epochs whose values are not loaded, and MNE's warnings about the file."""
    mne = import_extra("mne", path.name)
    _reject_discontinuous_edf(path)
    try:
        with mne.use_log_level("warning"), warnings.catch_warnings(record=True, action="always") as caught:
            data = _read_raw_or_epochs(mne, path)
    except Exception as error:  # MNE raises many kinds on a corrupt file
        advice = "; open it together with its .fdt file" if ".fdt" in str(error) else ""
        raise WorkbenchError(f"{path.name} could not be read: {str(error)[:300]}{advice}") from error
    messages = [" ".join(str(item.message).split()) for item in caught if item.category is RuntimeWarning]
    return data, [f"MNE: {text}" for text in messages if "naming conventions" not in text]


def _choose_channels(data: Any, options: ReadOptions) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the channels that are neither triggers nor marked bad, and notes."""
    names = np.array(data.ch_names)
    if options.channels:
        return np.flatnonzero(
            np.isin(names, options.channels) | (not set(options.channels) <= set(names))
        ), []
    masks = {
        "Trigger channels": np.array(data.get_channel_types()) == "stim",
        "Channels marked bad": np.isin(names, data.info["bads"]),
    }
    if (is_excluded := np.any(list(masks.values()), axis=0)).all():
        raise WorkbenchError("every channel is a trigger or is marked bad; select some with channels=")
    return np.flatnonzero(~is_excluded), [
        f"{kind} are left out ({format_name_list(names[mask])}); channels= selects any."
        for kind, mask in masks.items()
        if mask.any()
    ]


def _convert_raw(raw: Any, picks: np.ndarray) -> xr.Dataset:
    rate, annotations, notes = raw.info["sfreq"], raw.annotations, []
    is_bad = np.array([text.lower().startswith("bad") for text in annotations.description], bool)
    is_bad &= annotations.duration > 0
    onset = annotations.onset[is_bad] - raw.first_time
    bad_ranges = np.rint(np.column_stack([onset, onset + annotations.duration[is_bad]]) * rate)
    bad_channels = [names for names, is_row in zip(annotations.ch_names, is_bad, strict=True) if is_row]
    if is_bad.any():
        notes.append(f"Missing values: {format_count(is_bad.sum(), 'interval')} annotated as bad.")

    def read_values(index: tuple) -> np.ndarray:
        steps = (
            np.arange(*index[0].indices(raw.n_times)) if isinstance(index[0], slice) else np.array(index[0])
        )
        rows, channels = steps.ravel(), np.atleast_1d(picks[index[1]])
        if not rows.size or not channels.size:
            return np.empty((*steps.shape, *picks[index[1]].shape))
        values = raw.get_data(channels, int(rows.min()), int(rows.max()) + 1, verbose="error").T
        values = values[rows - rows.min()]
        for names in set(bad_channels):  # an annotation without channels applies to all
            ranges = bad_ranges[[other == names for other in bad_channels]]
            is_affected = np.isin(np.array(raw.ch_names)[channels], names or raw.ch_names)
            values[np.ix_(find_overlaps(ranges, rows, rows), is_affected)] = np.nan
        return values.reshape((*steps.shape, *picks[index[1]].shape))

    signal = ("time", "channel"), make_lazy_array((int(raw.n_times), len(picks)), float, read_values)
    return add_notes(
        xr.Dataset({"signal": signal}, {"time": make_time_coordinate(raw.n_times, rate)}), *notes
    )


def _convert_epochs(epochs: Any, picks: np.ndarray, options: ReadOptions) -> xr.Dataset:
    validate_size((len(epochs.events), len(picks), len(epochs.times)), "the epochs")
    epochs = epochs if epochs.preload else epochs.copy().drop_bad(verbose="error")
    values = epochs.get_data(picks, verbose="error").transpose(0, 2, 1)
    name_by_code = {code: name for name, code in epochs.event_id.items()}
    condition = np.array([name_by_code[code] for code in epochs.events[:, 2]], str)
    if column := options.condition_column:
        if column not in (columns := [] if epochs.metadata is None else list(epochs.metadata)):
            raise make_option_error("condition_column", column, "metadata column", columns)
        condition = np.array(epochs.metadata[column].tolist())
    coords = {"time": ("time", epochs.times.copy(), {"units": "s"}), "condition": ("trial", condition)}
    return xr.Dataset(
        {"signal": (("trial", "time", "channel"), values)}, coords | {"trial": epochs.selection}
    )


def convert_mne_object(data: Any, options: ReadOptions) -> xr.Dataset:
    """Return a Raw, lazily, or an Epochs as a recording in SI units."""
    picks, notes = _choose_channels(data, options)
    is_epochs = hasattr(data, "event_id")
    recording = _convert_epochs(data, picks, options) if is_epochs else _convert_raw(data, picks)
    names, types = np.array(data.ch_names)[picks], np.array(data.get_channel_types())[picks]
    stored_units = getattr(data, "_orig_units", None) or {}  # MNE types every channel of an EDF file as EEG
    units = {
        _UNITS_BY_TYPE.get(kind) if stored_units.get(name, "V") in _VOLTAGE_UNITS else None
        for name, kind in zip(names, types, strict=True)
    }
    if len(units) == 1 and None not in units:
        recording["signal"].attrs["units"] = units.pop()
    return add_notes(recording.assign_coords(channel=names, channel_type=("channel", types)), *notes)


def read_mne_events(data: Any, align_to: str | None) -> pd.DataFrame:
    """Return the time and condition of the annotations, or the trigger channel, called `align_to`."""
    if hasattr(data, "event_id"):
        raise WorkbenchError("align_to= needs a continuous recording, but these are epochs; use time_range=")
    triggers = [
        name for name, kind in zip(data.ch_names, data.get_channel_types(), strict=True) if kind == "stim"
    ]
    if align_to in triggers:
        import mne

        events = mne.find_events(data, align_to, shortest_event=1, consecutive=True, verbose="error")
        time, condition = (events[:, 0] - data.first_samp) / data.info["sfreq"], events[:, 2]
    else:
        descriptions = np.array(list(data.annotations.description), str)
        if not (choices := [*dict.fromkeys(descriptions.tolist()), *triggers]):
            raise WorkbenchError("this recording has no annotations or triggers; give a table with events=")
        names = (
            [str(align_to)] if align_to in choices else [name.strip() for name in (align_to or "").split(",")]
        )
        for name in (name for name in names if name not in choices):
            raise make_option_error("align_to", name, "annotation or trigger channel", choices)
        is_chosen = np.isin(descriptions, names)
        time, condition = data.annotations.onset[is_chosen] - data.first_time, descriptions[is_chosen]
    return pd.DataFrame({align_to: time, "condition": condition})


@contextmanager
def open_eeg(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    data, notes = read_mne_file(path)
    files = [Path(name) for name in getattr(data, "filenames", ()) if name]
    files = files or [file for file in [path.with_suffix(".fdt")] if file.exists()]
    if outside := [file for file in files if file.parent.resolve() != path.parent.resolve()]:
        raise WorkbenchError(f"{path.name} refers to {outside[0].name}, outside its own directory")
    if path.suffix.lower() in (".edf", ".bdf"):
        validate_declared_size((len(data.ch_names), data.n_times), 2, "the signal", path)
        header = data._raw_extras[0]
        if len(set(header["n_samps"][header["sel"]])) > 1:  # MNE upsamples correctly only as a whole
            validate_size((len(data.ch_names), data.n_times), f"{path.name}, which is read whole,")
            data.load_data(verbose="error")
            notes.append(f"Channels with lower sampling rates are upsampled to {data.info['sfreq']:g} Hz.")
    recording = add_notes(convert_mne_object(data, options), *notes)
    yield add_manifest(recording, [path, *files]) if set(files) - {path} else recording
