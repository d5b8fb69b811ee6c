"""Parse a table's time column: numbers, dates or times of day."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from workbench.core.errors import WorkbenchError
from workbench.io.names import parse_time_units
from workbench.io.options import ReadOptions
from workbench.io.tables.columns import Table, infer_role, normalize_name
from workbench.io.tables.roles import Roles

_SECONDS_PER_HOUR, _SECONDS_PER_DAY = 3600, 86_400


def parse_times(table: Table, roles: Roles, options: ReadOptions) -> tuple[np.ndarray, dict[str, str]]:
    """Return each row's time and the coordinate's attributes. Dates become seconds since the earliest."""
    name = roles.time
    assert name is not None
    if not table.has_dates(name):
        units = parse_time_units(table.units.get(name) or name)
        units = units or ("steps" if infer_role(name) in ("step", "index") else None)
        units = "year" if normalize_name(name) == "year" else units
        time, attrs = table.get_numbers(name), {"units": units} if units else {}
    elif (timestamps := _parse_timestamps(table, name, roles.date, options)).dtype.kind == "M":
        time = (timestamps - timestamps.min()).dt.total_seconds().to_numpy()
        attrs = {"units": "s", "start": timestamps.min().isoformat()}
    else:
        time, attrs = _unwrap_times(timestamps.dt.total_seconds(), table, roles).to_numpy(), {"units": "s"}
    if not (is_finite := np.isfinite(time)).all():
        raise WorkbenchError(
            f"{table.describe_row(is_finite.argmin())} has no readable time in the column {name!r}"
        )
    return time, attrs


def _unwrap_times(time: pd.Series, table: Table, roles: Roles) -> pd.Series:
    """Unwrap times of day at midnight, and a spreadsheet's mm:ss.0 at the hour."""
    period = _SECONDS_PER_HOUR if time.max() < _SECONDS_PER_HOUR else _SECONDS_PER_DAY
    if time.max() >= period or not time.max() - time.min() > period / 2:
        return time
    group_keys = [table.frame[name] for name in (*roles.trial, *roles.channel)] or np.zeros(len(time))
    intervals = time.groupby(group_keys, observed=True, dropna=False).diff()
    is_decreasing = intervals < 0
    if (intervals[is_decreasing] + period < min(10 * intervals[intervals > 0].median(), period / 2)).all():
        return time + period * is_decreasing.groupby(group_keys, observed=True, dropna=False).cumsum()
    if time.sort_values().diff().max() > period / 2:
        raise WorkbenchError(
            f"the time decreases on {table.describe_row(is_decreasing.argmax())}, and may have wrapped at "
            f"{'midnight' if period == _SECONDS_PER_DAY else 'the hour'}; write the times in full, with "
            "their dates"
        )
    return time


def _parse_timestamps(table: Table, name: str, date_column: str | None, options: ReadOptions) -> pd.Series:
    """Return datetimes, or timedeltas if the column has only times of day."""
    column = table.frame[name]
    if column.dtype.kind in "mM":
        return column
    if column.dtype.kind in "iuf":
        return _parse_numeric_dates(column)
    if date_column is None and re.match(r"\d{4}-\d\d-\d\d", str(column.iloc[0])):  # fast path for ISO 8601
        timestamps = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        if not timestamps.hasnans:
            return timestamps
    cells = table.get_text(name).str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    if date_column is not None:
        cells = table.get_text(date_column) + " " + cells
    first_cell = str(cells.dropna().iloc[0])
    if re.match(r"\d+:", first_cell):
        return _parse_times_of_day(cells, first_cell, name, table)
    if re.match(r"\d{4}-", first_cell):
        return pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    orders = [options.date_order == "day-first"] if options.date_order else [False, True]
    candidates = [
        _parse_dates(cells, first_cell, day_first)
        for day_first in orders[: 1 if first_cell[:4].isdigit() else 2]
    ]
    complete = [timestamps for timestamps in candidates if not timestamps.hasnans]
    if len(complete) == 2 and not (complete[0] - complete[0].min()).equals(complete[1] - complete[1].min()):
        index = (complete[0] != complete[1]).argmax()
        raise WorkbenchError(
            f"the date {cells.iloc[index]!r} on {table.describe_row(index)} can be read in two ways; "
            "choose date_order=day-first or date_order=month-first"
        )
    return max(candidates, key=pd.Series.count)


def _parse_times_of_day(cells: pd.Series, first_cell: str, name: str, table: Table) -> pd.Series:
    if first_cell[-1] in "Mm":  # AM or PM
        timestamps = pd.to_datetime(cells, format="mixed", errors="coerce")
        return timestamps - timestamps.dt.normalize()
    has_two_fields, header_text = (
        cells.str.fullmatch(r"\d+:\d\d"),
        f"{name} {table.units.get(name, '')}".lower(),
    )
    if "h:m" in header_text or (cells.str.count(":") == 2).mean() > 0.5:
        cells = cells.mask(has_two_fields, cells + ":00")
    elif has_two_fields.all() and not re.search("m:s|min:s", header_text):
        raise WorkbenchError(
            f"{first_cell!r} in {table.source} may be hours and minutes, or minutes and seconds; "
            "name its column 'time (hh:mm)' or 'time (mm:ss)'"
        )
    return pd.to_timedelta(cells.mask(cells.str.count(":") == 1, "0:" + cells), errors="coerce")


def _parse_numeric_dates(numbers: pd.Series) -> pd.Series:
    """Parse spreadsheet serial days, integers such as 20240131, or Unix seconds."""
    if numbers.max() < 100_000:
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30", errors="coerce").dt.round("ms")
    if numbers.max() < 30_000_000:
        return pd.to_datetime(numbers.astype(str).str.removesuffix(".0"), format="%Y%m%d", errors="coerce")
    return pd.to_datetime(numbers.where(numbers < 1e10), unit="s", errors="coerce").dt.round("us")


def _parse_dates(cells: pd.Series, first_cell: str, day_first: bool) -> pd.Series:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # warns if dayfirst cannot apply
        pattern = guess_datetime_format(first_cell, dayfirst=day_first)
    timestamps = pd.to_datetime(
        cells, format=pattern or "mixed", dayfirst=day_first, utc=True, errors="coerce"
    )
    if (
        pattern and "%S" in pattern and timestamps.hasnans
    ):  # whole seconds are often written without a fraction
        alternative_pattern = (
            pattern.replace(".%f", "") if "%f" in pattern else pattern.replace("%S", "%S.%f")
        )
        timestamps = timestamps.fillna(
            pd.to_datetime(cells, format=alternative_pattern, utc=True, errors="coerce")
        )
    return timestamps
