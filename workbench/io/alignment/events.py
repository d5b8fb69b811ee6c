"""Read the events that trials are aligned to: from a table, an array, or the recording's own file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_name_list
from workbench.core.recording import SECONDS_PER_UNIT
from workbench.core.validation import to_numeric_array
from workbench.io.eeg import is_mne_object, read_mne_events, read_mne_file
from workbench.io.names import parse_time_units
from workbench.io.options import ReadOptions
from workbench.io.registry import EEG_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, translate_parse_errors
from workbench.io.tables.columns import Table, infer_role
from workbench.io.tables.labels import to_label_array

_LABEL_COLUMNS = ("condition", "split", "segment", "subject")


class Events(NamedTuple):
    time: np.ndarray  # seconds on the session's clock
    labels: dict[str, np.ndarray]  # trial coordinates
    source: str
    has_units: bool
    notes: list[str]


def _read_nwb_trials(path: Path, column: str | None) -> Table:
    """Return the trials table, or else another intervals table that has `column`, without ragged columns."""
    import h5py

    with h5py.File(path, "r") as file:
        tables = dict(file.get("intervals", {}))
        tables.pop("invalid_times", None)
        matches = [name for name, group in tables.items() if column and column in group]
        if "trials" in matches or (not matches and "trials" in tables):
            matches = ["trials"]
        if len(matches) != 1:
            raise WorkbenchError(
                f"{path.name} has no trials table, and {len(matches)} other tables with "
                f"align_to={column!r}; give a table with events="
            )
        group = tables[matches[0]]
        columns = {
            name: dataset.asstr()[:] if h5py.check_string_dtype(dataset.dtype) else dataset[:]
            for name, dataset in group.items()
            if dataset.ndim == 1 and (dataset.dtype.kind in "biuf" or h5py.check_string_dtype(dataset.dtype))
            if f"{name}_index" not in group and "target" not in dataset.attrs
        }
    frame = pd.DataFrame(columns).set_index("id")
    return Table(f"the {matches[0]} of {path.name}", frame, units=dict.fromkeys(frame.columns, "s"))


def _convert_mne_events(raw: Any, options: ReadOptions) -> Table:
    frame = read_mne_events(raw, options.align_to)
    return Table("the recording's events", frame, units=dict.fromkeys(frame.columns, "s"))


def _read_event_file(path: Path, options: ReadOptions) -> Table:
    from workbench.io.arrays.containers import open_npy_array
    from workbench.io.tables.delimited import read_text_table
    from workbench.io.tables.excel import read_workbook_table

    suffix, table_options = (
        path.suffix.lower(),
        ReadOptions(decimal=options.decimal, encoding=options.encoding),
    )
    with translate_parse_errors(path):
        if suffix == ".nwb":
            return _read_nwb_trials(path, options.align_to)
        if suffix in EEG_SUFFIXES:
            return _convert_mne_events(read_mne_file(path)[0], options)
        if suffix == ".npy":
            return _convert_event_times(open_npy_array(path).values, path.name)
        if suffix not in (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES):
            raise WorkbenchError(f"events={path.name!r} must be a table, a .npy array or an NWB file")
        table = (read_text_table if suffix in TEXT_SUFFIXES else read_workbook_table)(path, table_options)
    table.frame = table.frame.drop(columns="", errors="ignore")  # an index that pandas saved
    return table


def _convert_event_times(times: Any, source: str) -> Table:
    if hasattr(times, "rescale"):  # a Neo Event or a Quantity
        times = getattr(times, "times", times).rescale("s").magnitude
    values = np.atleast_1d(to_numeric_array(getattr(times, "t", times), source).squeeze())  # `t`: pynapple
    if values.ndim != 1:
        raise WorkbenchError(f"{source} has shape {values.shape}; events= must be a table or a list of times")
    return Table(source, pd.DataFrame({"time": values}))


def _read_event_table(data: Any, options: ReadOptions) -> Table:
    events = options.events
    if events is None:
        if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".nwb", *EEG_SUFFIXES):
            return _read_event_file(Path(data).expanduser(), options)
        if is_mne_object(data):
            return _convert_mne_events(data, options)
        raise WorkbenchError("this recording has no events of its own; give a table of them with events=")
    if isinstance(events, str):
        return _read_event_file(Path(events), options)
    if hasattr(events, "as_dataframe"):  # pynapple's IntervalSet
        events = events.as_dataframe()
    if isinstance(events, pd.DataFrame | dict):
        return Table("the events", pd.DataFrame(events).rename(columns=str).reset_index(drop=True))
    return _convert_event_times(events, "the events")


def _choose_time_column(table: Table, options: ReadOptions) -> str:
    if options.align_to:
        return table.find_column(options.align_to, "align_to")
    names = [
        name
        for name in table.frame.columns
        if not table.is_text(name) and infer_role(name) not in ("index", "trial", "metadata")
    ]
    if len(names) != 1:
        raise WorkbenchError(
            f"choose the event times with align_to=, from the columns of {table.source}: "
            f"{format_name_list(table.frame.columns, 20)}"
        )
    return names[0]


def _read_labels(table: Table, options: ReadOptions) -> dict[str, np.ndarray]:
    """Return the trial coordinates. An empty cell is the label ``""``."""
    columns = {name.lower(): name for name in table.frame.columns if name.lower() in _LABEL_COLUMNS}
    if options.condition_column:
        columns["condition"] = table.find_column(options.condition_column, "condition_column")
    rows = table.frame.index
    labels = {"trial": rows.to_numpy() if rows.name == "id" else np.arange(len(rows))}
    for name, column in columns.items():
        codes, names = table.factorize_labels(column)
        labels[name] = to_label_array([*names, ""] if codes.min() < 0 else names)[codes]
    return labels


def read_events(data: Any, options: ReadOptions) -> Events:
    """Return the events of `options.events`, or else those stored with `data`. Empty times are left out."""
    table = _read_event_table(data, options)
    if table.frame.empty:
        raise WorkbenchError(f"there are no events in {table.source}; check events=")
    column = _choose_time_column(table, options)
    time, units = table.get_numbers(column), parse_time_units(table.units.get(column) or column)
    if units == "steps" or infer_role(column) == "step":
        if not options.rate:
            raise WorkbenchError(f"{column!r} in {table.source} counts samples; give their rate with rate=")
        time, units = time / options.rate, "s"
    if not (has_time := np.isfinite(time)).any():
        raise WorkbenchError(f"align_to={column!r} is empty in every row of {table.source}")
    notes = [f"Trials are aligned to {column!r} in {table.source}."]
    if not has_time.all():
        notes.append(f"Left out, for lack of {column!r}: {format_count((~has_time).sum(), 'trial')}.")
    return Events(
        time[has_time] * SECONDS_PER_UNIT[units or "s"],
        {name: values[has_time] for name, values in _read_labels(table, options).items()},
        table.source,
        units is not None or not isinstance(options.events, str),
        notes,
    )
