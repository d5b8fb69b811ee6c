"""Bin the spike times of an NWB Units table."""

from collections import Counter
from pathlib import Path

import numpy as np
import xarray as xr
from pynwb import NWBFile
from pynwb.misc import Units

from workbench.core.validation import validate_size
from workbench.io.alignment.session_times import get_session_times
from workbench.io.binning import (
    Spikes,
    bin_spikes,
    bin_trials,
    find_overlapping_bins,
    find_unobserved_bins,
    mask_counts,
    require_bin_width,
)
from workbench.io.noise_units import exclude_noise_units, is_noise_label, is_quality_name
from workbench.io.nwb.session import index_by_name, read_invalid_times
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_notes
from workbench.io.selection import validate_declared_size


def find_units_tables(session: NWBFile) -> dict[str, Units]:
    """Return the tables with spike times by name. The session's own table is first, as `units`."""
    tables = [
        item
        for item in session.objects.values()
        if isinstance(item, Units) and "spike_times" in item.colnames
    ]
    tables_by_name = index_by_name(tables)
    return dict(sorted(tables_by_name.items(), key=lambda pair: pair[1] is not session.units))


def _get_unit_names(units: Units) -> list[str]:
    """Return the ids, with the row number where an id is repeated, as it is across probes."""
    id_counts = Counter(ids := units.id[:].tolist())
    return [
        str(unit_id) if id_counts[unit_id] == 1 else f"{unit_id} (row {row})"
        for row, unit_id in enumerate(ids)
    ]


def _mask_unobserved_bins(recording: xr.Dataset, units: Units, names: list[str], width: float) -> xr.Dataset:
    """Set to NaN the bins that overlap `invalid_times`, or are not wholly within `obs_intervals`."""
    invalid_times = read_invalid_times(units)
    if not len(invalid_times) and "obs_intervals" not in units.colnames:
        return recording
    bin_starts, counts = get_session_times(recording), recording["signal"].values
    is_invalid = find_overlapping_bins(invalid_times, bin_starts, width)
    is_missing = np.repeat(is_invalid[..., None], counts.shape[2], axis=2)
    for column, name in enumerate(recording["channel"].values if "obs_intervals" in units.colnames else ()):
        if len(observed := np.reshape(units["obs_intervals"][names.index(name)], (-1, 2))):
            is_missing[..., column] |= find_unobserved_bins(observed, bin_starts, width)
    if spike_count := int(np.nansum(counts[is_missing], dtype=float)):
        recording = add_notes(
            recording, f"Spikes in bins that are not wholly observed ({spike_count:,}) are left out."
        )
    return mask_counts(recording, is_missing)


def bin_units(units: Units, windows: np.ndarray | None, options: ReadOptions, path: Path) -> xr.Dataset:
    """Return the spike counts of the whole session, or of each (start, stop) row of `windows`."""
    width, times = require_bin_width(options, path.name), units["spike_times"].target.data
    validate_declared_size(times.shape, 8, "spike_times", path)
    validate_size(times.shape, f"spike_times in {path.name}")
    names = _get_unit_names(units)
    counts = np.diff(units["spike_times"].data[:].astype(np.int64), prepend=0)
    spikes = Spikes(times[:], np.repeat(np.arange(len(names)), counts), names)
    noise_units = {
        name
        for column in filter(is_quality_name, units.colnames)
        for name, label in zip(names, units[column][:], strict=True)
        if is_noise_label(label)
    }
    options, notes = exclude_noise_units(names, noise_units, options, path.name)
    if windows is None:
        recording = bin_spikes(spikes, options, path.name)
    else:
        recording = bin_trials(spikes, windows, options, path.name)
    return _mask_unobserved_bins(add_notes(recording, *notes), units, names, width)
