"""Spike times in an array file: a cell for each unit, or vectors of times and of their units."""

import re

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size
from workbench.io.arrays.containers import CellArray, Contents
from workbench.io.binning import Spikes, bin_spikes, convert_spike_times, find_trial_spans, require_bin_width
from workbench.io.names import parse_spike_time_units, parse_time_units
from workbench.io.noise_units import exclude_noise_units, is_noise_label, is_quality_name
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_notes

_TRIAL_ARRAY_NAME = re.compile(r"(.*/)?(spike_?)?trials?_?(ids?)?", re.IGNORECASE)


def is_spike_array(name: str, entry: xr.Variable | CellArray, options: ReadOptions) -> bool:
    if isinstance(entry, CellArray):
        if any(cell.ndim > 1 for cell in entry):
            return False
        is_sorted = (np.all(np.diff(cell.values.ravel()) >= 0) for cell in entry)
        return bool(options.bin_width) or (not options.dims and all(is_sorted))
    return sum(length > 1 for length in entry.shape) == 1 and bool(options.bin_width or name == "spiketimes")


def _convert_cell_array(
    cells: CellArray, labels: xr.Variable | None, options: ReadOptions, description: str
) -> Spikes:
    cell_indices = np.arange(len(cells))
    unit, trial = cell_indices, None
    if 1 < cells.row_count < len(cells) and options.dims != ["channel"]:
        if sorted(options.dims or ()) != ["channel", "trial"]:
            raise WorkbenchError(
                f"{description} has {cells.row_count} × {len(cells) // cells.row_count} cells; choose "
                "dims=channel,trial or dims=trial,channel, or dims=channel if each cell is a unit"
            )
        indices_by_axis = dict(
            zip(options.dims, (cell_indices % cells.row_count, cell_indices // cells.row_count), strict=True)
        )
        unit, trial = indices_by_axis["channel"], indices_by_axis["trial"]
    unit_count = unit.max() + 1
    names = labels.values if labels is not None and labels.size == unit_count else range(unit_count)
    spikes = Spikes.from_trains([train.values for train in cells], list(map(str, names)))
    return spikes._replace(unit=unit[spikes.unit], trial=None if trial is None else trial[spikes.unit])


def _convert_vectors(
    time: np.ndarray, labels: xr.Variable | None, unassigned: Contents, options: ReadOptions, description: str
) -> Spikes:
    if np.count_nonzero(time) < time.size / 2:
        raise WorkbenchError(
            f"{description} is mostly zeros, so it holds counts and not times; leave out bin_width="
        )
    candidates = {
        name: array.values.ravel()
        for name, array in unassigned.items()
        if isinstance(array, xr.Variable) and array.size == time.size and array.dtype.kind in "iufU"
        if not (is_quality_name(name) and any(map(is_noise_label, np.unique(array.values))))
    }
    trial = next(
        (candidates.pop(name) for name in list(candidates) if _TRIAL_ARRAY_NAME.fullmatch(name)), None
    )
    unit = None if labels is None else labels.values
    if options.channel_column:
        if options.channel_column not in (*candidates, "none"):
            raise make_option_error("channel_column", options.channel_column, "array", [*candidates, "none"])
        unit = candidates.get(options.channel_column)
    elif unit is None:
        for name in (
            name for name, values in candidates.items() if values.dtype.kind != "f" or not (values % 1).any()
        ):
            raise WorkbenchError(
                f"{name} may give the unit of each spike of {description}; choose channel_column={name} or "
                "channel_column=none"
            )
    spikes = (
        Spikes.from_trains([time], ["0"]) if unit is None else Spikes.from_labels(time, unit, description)
    )
    if trial is None:
        return spikes
    trial = np.unique(trial, return_inverse=True)[1]
    return spikes._replace(trial=trial) if find_trial_spans(spikes.time, trial) is None else spikes


def _find_noise_units(spikes: Spikes, unassigned: Contents, description: str) -> set[str]:
    """Return the units labelled noise in an array such as `quality`, with a label for each unit or spike."""
    noise_units: set[str] = set()
    for name, array in unassigned.items():
        if not (is_quality_name(name) and isinstance(array, xr.Variable) and array.dtype.kind in "SU"):
            continue
        labels = array.values.ravel()
        if (is_noise := np.isin(labels, list(filter(is_noise_label, np.unique(labels))))).any():
            if len(labels) == len(spikes.unit) != len(spikes.names):
                is_noise = np.bincount(spikes.unit[~is_noise], minlength=len(spikes.names)) == 0
            elif len(labels) != len(spikes.names):
                raise WorkbenchError(
                    f"{name} labels noise, but its {len(labels)} labels do not match the "
                    f"{len(spikes.names)} units of {description}; select units with channels="
                )
            noise_units.update(spikes.names[index] for index in np.flatnonzero(is_noise).tolist())
    return noise_units


def convert_spike_arrays(
    name: str,
    entry: xr.Variable | CellArray,
    labels: xr.Variable | None,
    unassigned: Contents,
    options: ReadOptions,
    description: str,
) -> xr.Dataset:
    """Bin spike times. `labels` names the units; `unassigned` holds sibling arrays without a known role."""
    require_bin_width(options, description)
    arrays = entry if isinstance(entry, CellArray) else [entry]
    validate_size([sum(array.size for array in arrays)], description)
    if isinstance(entry, CellArray):
        spikes = _convert_cell_array(entry, labels, options, description)
    else:
        spikes = _convert_vectors(entry.values, labels, unassigned, options, description)
    noise_units = set() if options.channels else _find_noise_units(spikes, unassigned, description)
    options, notes = exclude_noise_units(spikes.names, noise_units, options, description)
    units = parse_time_units(arrays[0].attrs.get("units") or "") or (
        parse_spike_time_units(name) if "_" in name else None
    )
    recording = bin_spikes(
        spikes._replace(time=convert_spike_times(spikes.time, options, description, units)),
        options,
        description,
    )
    return add_notes(recording, *notes)
