"""Tables of spike times."""

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.io.binning import (
    Spikes,
    bin_spikes,
    bin_trials,
    convert_spike_times,
    find_trial_spans,
    require_bin_width,
)
from workbench.io.names import parse_spike_time_units, parse_time_units
from workbench.io.noise_units import exclude_noise_units, is_noise_label, is_quality_name
from workbench.io.options import ReadOptions
from workbench.io.tables.columns import Table, infer_role, normalize_name
from workbench.io.tables.labels import encode_labels, encode_trials
from workbench.io.tables.roles import Roles
from workbench.io.tables.timestamps import parse_times

_COUNT_COLUMN_NAMES = ("value", "count", "counts", "spikes", "spikecount", "rate")


def is_spike_table(table: Table, roles: Roles, options: ReadOptions) -> bool:
    """Return whether `table` holds spike times rather than sampled values."""
    if options.layout in ("wide", "long", "spikes"):
        return options.layout == "spikes"
    if roles.time is None:
        return bool(options.bin_width)
    if not roles.values or infer_role(roles.time) == "spike":
        return bool(roles.channel or options.bin_width or infer_role(roles.time) == "spike")
    if not (options.bin_width and roles.channel) or any(
        normalize_name(name) in _COUNT_COLUMN_NAMES for name in roles.values
    ):
        return False
    rows_per_time = table.frame[roles.time].value_counts()  # constant in a table of counts
    return bool(rows_per_time.nunique() > 1 or rows_per_time.max() == 1)


def _parse_column_units(table: Table, names: list[str]) -> str | None:
    """Return the columns' time units. Several columns need brackets: `a (ms)` has units, `a_MS` has not."""
    candidates = [name for name in names if len(names) == 1 or name.endswith((")", "]"))]
    units = {
        *map(parse_spike_time_units, candidates),
        *(parse_time_units(table.units.get(name, "")) for name in names),
    } - {None}
    if len(units) > 1:
        raise WorkbenchError(
            f"the columns of {table.source} are in different units: {format_name_list(units)}"
        )
    return next(iter(units), None)


def _bin_spike_columns(table: Table, roles: Roles, options: ReadOptions) -> xr.Dataset:
    """Bin a table without a named time column: one column for each unit, or one row for each spike."""
    trains = [table.get_numbers(name) for name in roles.values]
    if len(trains) == 1 and (roles.channel or roles.trial):
        roles.time = roles.values[0]
        return _bin_spike_rows(table, roles, options)
    if options.layout == "spikes" or len(trains) == 1:
        if roles.trial:
            raise WorkbenchError(
                f"{table.source} has trials in {roles.trial[0]!r} and a column for each unit; give each "
                "spike a row of trial, unit and time, or remove that column if the trials share one clock"
            )
        spikes = Spikes.from_trains([train[~np.isnan(train)] for train in trains], roles.values)
        time = convert_spike_times(
            spikes.time, options, table.source, _parse_column_units(table, roles.values)
        )
        return bin_spikes(spikes._replace(time=time), options, table.source)
    is_integer = [not (train % 1).any() for train in trains]
    if sorted(is_integer) == [False, True]:
        roles.time = roles.values[is_integer.index(False)]
        roles.channel = roles.channel or [roles.values[is_integer.index(True)]]
        return _bin_spike_rows(table, roles, options)
    raise WorkbenchError(
        f"bin_width is for spike times, but {table.source} has no column of them; name it with time_column= "
        "and the units' with channel_column=, or choose layout=spikes if each column is one unit's times"
    )


def _find_noise_units(table: Table, unit: np.ndarray, names: list[str]) -> set[str]:
    """Return the units whose rows are all labelled noise in a column such as `group` or `quality`."""
    noise_units: set[str] = set()
    for column in filter(is_quality_name, table.frame.columns):
        cells = table.frame[column]
        if noise_labels := list(filter(is_noise_label, cells.unique())):
            other_counts = np.bincount(unit[~cells.isin(noise_labels).to_numpy()], minlength=len(names))
            noise_units.update(names[index] for index in np.flatnonzero(other_counts == 0))
    return noise_units


def _bin_spike_rows(table: Table, roles: Roles, options: ReadOptions) -> xr.Dataset:
    width = require_bin_width(options, table.source)
    time, attrs = parse_times(table, roles, options)
    time = convert_spike_times(time, options, table.source, attrs.get("units"))
    unit, names = encode_labels(table, roles.channel) if roles.channel else (np.zeros(len(time), int), ["0"])
    noise_units = _find_noise_units(table, unit, names) if roles.channel else set()
    options, notes = exclude_noise_units(names, noise_units, options, table.source)
    roles.notes += notes
    trial, coords = encode_trials(table, roles)
    if options.align_window:  # the events define the trials
        has_session_clock = trial is None or find_trial_spans(time, trial) is not None
        return bin_spikes(
            Spikes(time, unit, names, None if has_session_clock else trial), options, table.source
        )
    if (
        trial is not None
        and (spans := find_trial_spans(time, trial)) is not None
        and len(time) > 5 * len(spans)
    ):
        roles.notes.append("Each trial runs from the bin of its first spike to that of its last.")
        windows = (np.floor(spans / width + 1e-6) + np.array([0, 1])) * width
        if (windows[np.argsort(spans[:, 0])].ravel()[2::2] >= np.sort(windows[:, 1])[:-1] - width / 2).all():
            return bin_trials(Spikes(time, unit, names), windows, options, table.source).assign_coords(coords)
        time = time - windows[trial, 0]
    return bin_spikes(Spikes(time, unit, names, trial), options, table.source).assign_coords(coords)


def convert_spike_table(table: Table, roles: Roles, options: ReadOptions) -> xr.Dataset:
    if roles.time and roles.values:
        roles.notes.append(
            f"Each row counts as one spike; set aside: {format_name_list(map(repr, roles.values))}."
        )
    return (_bin_spike_rows if roles.time else _bin_spike_columns)(table, roles, options)
