"""Assign a role to each column of a table: time, label, signal or auxiliary variable."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.io.names import split_words
from workbench.io.options import ReadOptions
from workbench.io.tables.columns import Table, infer_role, normalize_name

_TIME_KEYWORD = re.compile("time|clock|frame", re.IGNORECASE)


@dataclass
class Roles:
    """Column names by role, and notes on what was assumed or ignored."""

    time: str | None = None
    date: str | None = None  # set if the date and the time of day are separate columns
    channel: list[str] = field(default_factory=list)
    trial: list[str] = field(default_factory=list)
    metadata: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    auxiliary: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _increases_regularly(column: pd.Series, any_order: bool = False) -> bool:
    """Return whether `column` increases at a nearly constant interval, allowing for gaps."""
    if column.dtype.kind not in "iuf" or len(column) < 4:
        return False

    def is_regular(values: np.ndarray) -> bool:
        median_interval = np.median(intervals := np.diff(values))
        return bool(
            median_interval > 0
            and np.mean(np.abs(intervals - median_interval) < 0.35 * median_interval) >= 0.8
        )

    if is_regular(column.iloc[:300].to_numpy(float, na_value=np.nan)):
        return True
    return any_order and len(column) >= 10 and is_regular(np.sort(column.to_numpy(float, na_value=np.nan)))


def _has_fractions(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column.iloc[:1000] % 1 > 0).any())


def _is_continuous(column: pd.Series) -> bool:
    """Return whether `column` holds mostly distinct non-integers, so that it cannot be a label."""
    sample = column.iloc[:200]
    if sample.dtype.kind in "iu" or isinstance(sample.dtype, pd.CategoricalDtype):
        return False
    numbers = pd.to_numeric(sample.astype(str).str.replace(",", "."), errors="coerce").dropna()
    return bool((numbers % 1 > 0).sum() > len(sample) / 2 and numbers.nunique() > 0.8 * len(numbers))


def _reject_interleaved_labels(table: Table, roles: Roles, option: str, columns: list[str]) -> None:
    """Raise if labels alternate while times never repeat: they may be a signal, or the units of spikes."""
    sample = table.frame.iloc[:2000]
    if roles.time and sample[roles.time].is_monotonic_increasing and sample[roles.time].is_unique:
        for name in columns:
            codes = pd.factorize(sample[name])[0]
            if np.count_nonzero(np.diff(codes)) > 2 * (codes.max() + 1):
                raise WorkbenchError(
                    f"no time in {table.source} is repeated, so {name!r} may be a label or a signal; choose "
                    f"{option}={name!r} or {option}=none, or give bin_width= if the rows are spikes"
                )


def _is_step_counter(table: Table, name: str) -> bool:
    """Return whether the values count steps. The names `volume` and `sample` can also be measurements."""
    column = table.frame[name]
    if column.dtype.kind not in "iuf" or _has_fractions(column):
        return False
    return normalize_name(name) in ("frame", "frames", "step", "timestep") or _has_consecutive_values(
        column.to_numpy(float)
    )


def _has_consecutive_values(values: np.ndarray) -> bool:
    return (
        len(unique_values := np.unique(values)) > 1
        and np.mean(np.diff(unique_values) == 1) > 0.9
        and (len(unique_values) == len(values) or bool(np.mean(np.isin(np.diff(values), (0, 1))) > 0.8))
    )


def _assign_named_time(table: Table, inferred_roles: dict[str, str | None], roles: Roles) -> None:
    time_columns = [
        name
        for name, role in inferred_roles.items()
        if role == "time" and not (table.is_text(name) and not table.has_dates(name))
    ]
    time_columns = time_columns or [name for name in inferred_roles if table.has_dates(name)][:1]
    spike_columns = [
        name
        for name, role in inferred_roles.items()
        if role == "spike" and ("time" in normalize_name(name) or not time_columns)
    ]
    date_columns = [name for name in time_columns if normalize_name(name) == "date"]
    non_date_columns = [name for name in time_columns if normalize_name(name) not in ("date", "year")]
    if len(time_columns := spike_columns or non_date_columns or time_columns) > 1:
        exact_matches = [name for name in time_columns if normalize_name(name) == "time"]
        if len(exact_matches) != 1:
            raise WorkbenchError(
                f"{table.source} has the time columns {format_name_list(time_columns)}; choose one with "
                "time_column="
            )
        time_columns = exact_matches
    step_columns = [name for name, role in inferred_roles.items() if role == "step"]
    roles.time = next(iter(time_columns or step_columns), None)
    if roles.time and date_columns and roles.time != date_columns[0] and table.has_dates(roles.time):
        first_cell = str(table.frame[roles.time].iloc[0])
        roles.date = date_columns[0] if ":" in first_cell[:3] else None


def _select_first_series(table: Table, roles: Roles) -> pd.DataFrame:
    """Return the rows of the first trial and channel, because time restarts in each."""
    frame = table.frame
    for label in (*roles.trial, *roles.channel):
        frame = frame[frame[label] == frame[label].iloc[0]] if len(frame) else frame
    return frame


def _assign_unnamed_time(table: Table, inferred_roles: dict[str, str | None], roles: Roles) -> None:
    """Use a regularly increasing first column as the time. Raise if another column could be the time."""
    frame, first_name = _select_first_series(table, roles), table.frame.columns[0]
    unassigned = [name for name, role in inferred_roles.items() if role is None]
    increasing = [
        name for name in unassigned if _increases_regularly(frame[name], any_order=name == first_name)
    ]
    column = frame[first_name]
    is_ambiguous = first_name in unassigned and len(column) >= 20 and column.dtype.kind in "iuf"
    is_ambiguous = is_ambiguous and column.is_monotonic_increasing and column.is_unique
    if increasing == [first_name] and len(unassigned) > 1:
        roles.time = first_name
        roles.notes.append(f"{first_name!r} increases regularly and is used as time; see time_column=none.")
    elif (increasing or is_ambiguous) and max(len(increasing), 1) < len(unassigned):
        name = increasing[-1] if increasing else first_name
        raise WorkbenchError(
            f"{name!r} in {table.source} only increases, so it may be a time or a channel; "
            f"choose time_column={name!r} or time_column=none"
        )
    else:
        index_columns = [
            name for name, role in inferred_roles.items() if role == "index" and not table.is_text(name)
        ]
        if roles.trial or roles.channel:  # row numbers do not restart in each series
            index_columns = [name for name in index_columns if _has_fractions(frame[name])]
        roles.time = next(iter(index_columns), None)


def _is_row_number(column: pd.Series) -> bool:
    if column.dtype.kind not in "iuf" or len(column) < 4:
        return False
    first, second = np.asarray(column.array[:2].astype(float))
    is_start = first in (0, 1) or (first.is_integer() and len(column) >= 10)  # short runs occur by chance
    return bool(is_start and second == first + 1 and (np.diff(column.to_numpy(float)) == 1).all())


def _is_signal(table: Table, roles: Roles, name: str, role: str | None) -> bool:
    """Return whether a numeric column is a measurement, rather than a second time column or a counter."""

    def sort_by_time() -> pd.Series:
        frame = _select_first_series(table, roles)[[roles.time, name]].dropna()
        return (frame if table.is_text(frame.columns[0]) else frame.sort_values(roles.time))[name]

    column = table.frame[name]
    if role in (None, "spike"):
        return not (
            _is_row_number(column) or (_TIME_KEYWORD.search(name) and _increases_regularly(sort_by_time()))
        )
    # T may be a temperature, MS the medial septum and index a finger.
    is_ambiguous = normalize_name(name) in ("t", "ms", "index") and _has_fractions(column)
    return is_ambiguous and not sort_by_time().is_monotonic_increasing


def _infer_column_role(table: Table, name: str, options: ReadOptions) -> str | None:
    """Return the role that the column's name implies, unless its values or `options` contradict it."""
    role, column = infer_role(name) if table.has_header else None, table.frame[name]
    if role == "step":
        return role if options.bin_width or _is_step_counter(table, name) else None
    if role == "channel" and normalize_name(name) == "id" and column.is_unique:
        return "index"
    if role in ("time", "channel", "trial") and (getattr(options, f"{role}_column") or "").lower() == "none":
        return None
    if role == "channel" and options.layout == "wide":
        return None
    return None if role in ("channel", "trial") and _is_continuous(column) else role


def _assign_tracked_individuals(table: Table, roles: Roles) -> None:
    """Make the only trial column a channel column if it identifies individuals that are tracked together."""
    identifiers = ("animal", "individual") if roles.channel else ("animal", "individual", "subject")
    if (
        roles.time is None
        or len(roles.trial) != 1
        or normalize_name(name := roles.trial[0]) not in identifiers
    ):
        return
    if not {"x", "y"} <= {word for column in roles.values for word in split_words(column)}:
        return
    time = table.frame[roles.time]
    time = time if time.dtype.kind in "iufmM" else pd.Series(pd.factorize(time)[0], time.index)
    spans = time.groupby(table.frame[name], observed=True).agg(["min", "max"]).sort_values("min").to_numpy()
    if (spans[1:, 0] <= spans[:-1, 1]).any():
        roles.channel, roles.trial = [name, *roles.channel], []
        roles.metadata.remove(name)
        roles.notes.append(f"Each {name!r} is a track; trial_column={name!r} makes them separate trials.")


def assign_roles(table: Table, options: ReadOptions) -> Roles:
    """Return the columns' roles: from `options` first, then from their names, then from their values."""
    roles, columns = Roles(notes=list(table.notes)), list(table.frame.columns)
    for name, option in {"inputs": "input_column", "behaviour": "behaviour_column"}.items():
        if requested := getattr(options, option):
            roles.auxiliary[name] = [table.find_column(text, option) for text in requested]
    roles.values = [table.find_column(text, "value_column") for text in options.value_column or ()]
    explicit = {
        role: [] if text.lower() == "none" else [table.find_column(text, f"{role}_column")]
        for role in ("time", "channel", "trial")
        if (text := getattr(options, f"{role}_column"))
    }
    reserved = {*roles.values, *(name for names in (explicit | roles.auxiliary).values() for name in names)}
    inferred_roles = {
        name: _infer_column_role(table, name, options) for name in columns if name not in reserved
    }
    roles.channel = explicit.get(
        "channel", [name for name, role in inferred_roles.items() if role == "channel"]
    )
    roles.trial = explicit.get("trial", [name for name, role in inferred_roles.items() if role == "trial"])
    roles.metadata = [name for name, role in inferred_roles.items() if role in ("metadata", "trial")]
    if "time" in explicit:
        roles.time = next(iter(explicit["time"]), None)
    else:
        _assign_named_time(table, inferred_roles, roles)
        if roles.time is None and not options.bin_width:
            _assign_unnamed_time(table, inferred_roles, roles)
    assigned = {roles.time, roles.date, *roles.channel, *roles.trial, *roles.metadata}
    remaining = [name for name in inferred_roles if name not in assigned]
    if not roles.values:
        numeric = [name for name in remaining if not table.is_text(name)]
        signals = [
            name for name in numeric if roles.time and _is_signal(table, roles, name, inferred_roles[name])
        ]
        roles.values = signals or [name for name in numeric if inferred_roles[name] in (None, "spike")]
    if roles.values and not options.bin_width and not options.layout:
        for role in (role for role in ("channel", "trial") if role not in explicit):
            _reject_interleaved_labels(table, roles, f"{role}_column", getattr(roles, role))
    if not explicit.keys() & {"channel", "trial"} and options.layout != "wide":
        _assign_tracked_individuals(table, roles)
    value_columns = set(roles.values)
    if ignored := [repr(name) for name in remaining if name not in value_columns and name]:
        roles.notes.append(f"Columns set aside: {format_name_list(ignored)}.")
    return roles
