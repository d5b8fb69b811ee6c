"""Parse delimited text into a `Table`."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.io.options import ReadOptions
from workbench.io.tables.columns import MISSING_MARKERS, Table, is_label_column
from workbench.io.tables.header import SPACES, Header, detect_header, split_lines
from workbench.io.text import decode_file

MAX_TABLE_BYTES = 4 * 10**9
MAX_COLUMNS = 200_000

_MAX_HEAD_LINES = 100
_MAX_HEAD_CHARACTERS = 2**23
_BLANK_CHARACTERS = " \t,;|\r\n"
_NA_VALUES = sorted(
    {"NaN", *MISSING_MARKERS, *map(str.upper, MISSING_MARKERS), *map(str.title, MISSING_MARKERS)}
)


class _TextSource(NamedTuple):
    """The first lines of a table, with their terminators, and a function that opens the whole text."""

    head: list[str]
    open: Callable[[], IO[str]]
    path: Path | None = None
    encoding: str | None = None


def _read_head(file: IO[str]) -> list[str]:
    """Return the first lines of `file`; fewer if they are very long."""
    lines: list[str] = []
    nonblank_count = character_count = 0
    while (
        nonblank_count < _MAX_HEAD_LINES
        and (nonblank_count < 24 or character_count < 50_000)
        and character_count < _MAX_HEAD_CHARACTERS
    ):
        lines.append(line := file.readline(_MAX_HEAD_CHARACTERS).removeprefix("\ufeff"))
        nonblank_count, character_count = (
            nonblank_count + bool(line.strip(_BLANK_CHARACTERS)),
            character_count + len(line),
        )
        if not line or len(lines) > 100_000:
            break
    return lines


def validate_column_names(names: list[str], source: str) -> list[str]:
    """Return unique column names, with a default for each empty name except the first."""
    names = [name or (f"column {index + 1}" if index else "") for index, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise WorkbenchError(f"{source} has more than one column called {repeated[0]!r}; rename one")
    return names


def find_valueless_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return the indices of rows whose cells are all NaN. Whitespace in the first column counts as NaN."""
    rows: Any = slice(None)
    for index in reversed(range(frame.shape[1])):
        cells = frame.iloc[rows, index]
        is_empty = cells.isna().to_numpy()
        if index == 0 and cells.dtype.kind == "O":
            is_empty = is_empty | (cells.astype(str).str.strip() == "").to_numpy()
        rows = np.flatnonzero(is_empty) if isinstance(rows, slice) else rows[is_empty]
        if not len(rows):
            break
    return np.arange(0) if isinstance(rows, slice) else rows


def _choose_label_dtype(header: Header, column: int) -> str | None:
    """Return the fastest dtype that preserves the labels' text: 01 differs from 1, and 1.10 from 1.1."""
    cells = [row[column] for row in header.sample if row[column : column + 1] > [""]]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", cell) for cell in cells):
        return None
    return "category" if all(re.search(r"[^-+.,\deE]", cell) for cell in cells) else "object"


def _make_row_length_error(
    line: int, cell_count: int, column_count: int, source: str, advice: str = ""
) -> WorkbenchError:
    return WorkbenchError(
        f"line {line} of {source} has {cell_count} cells where the table has {column_count} columns{advice}"
    )


def _read_body(text: _TextSource, header: Header, options: ReadOptions, source: str) -> pd.DataFrame:
    """Return the lines after the header as a DataFrame indexed by line number, blank lines included."""
    label_columns = {index for index, name in enumerate(header.names or ()) if is_label_column(name, options)}
    na_values = (
        {index: [""] if index in label_columns else _NA_VALUES for index in range(header.width)}
        if label_columns
        else None
    )
    is_padded = any(f"{header.delimiter} " in line for line in text.head[header.skipped_lines :])
    # Given a path, pandas reads on several cores, but it miscounts lines with a lone quote or CR in them.
    leading_lines = text.head[: header.skipped_lines + 1]
    use_path = text.path and not any(line.count('"') % 2 or line.endswith("\r") for line in leading_lines)
    try:
        with text.open() as lines, warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            skipped_count = len(list(islice(lines, header.skipped_lines)))
            frame = pd.read_csv(
                text.path if use_path else lines,
                encoding=text.encoding,
                compression=None,
                skiprows=skipped_count if use_path else 0,
                sep=r"\s+" if header.delimiter == SPACES else header.delimiter,
                decimal="," if header.decimal == "," != header.delimiter else ".",
                header=None,
                names=range(header.width),
                dtype={
                    index: dtype for index in label_columns if (dtype := _choose_label_dtype(header, index))
                }
                or None,
                na_values=na_values or _NA_VALUES,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=is_padded,
            )
    except pd.errors.ParserError as error:
        if match := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            line = int(match[2]) + (0 if use_path else skipped_count)
            raise _make_row_length_error(line, int(match[3]), int(match[1]), source) from None
        if match := re.search(r"inside string starting at row (\d+)", str(error)):
            line = int(match[1]) + (0 if use_path else skipped_count) + 1
            raise WorkbenchError(f"a quotation mark on line {line} of {source} is never closed") from None
        raise
    return frame.set_axis(pd.RangeIndex(len(frame)) + header.skipped_lines + 1)


def _iterate_lines(text: _TextSource, line_numbers: pd.Index) -> Iterator[tuple[int, str]]:
    requested = set(line_numbers)
    with text.open() as file:
        numbered_lines = enumerate(islice(file, max(requested, default=0)), 1)
        yield from ((number, line.strip(" \n")) for number, line in numbered_lines if number in requested)


def _extract_valueless_rows(table: Table, text: _TextSource) -> None:
    """Drop rows without values: `n/a` rows go to `missing_rows`, and rows of empty cells to `empty_rows`."""
    if lines := dict(_iterate_lines(text, table.frame.index[find_valueless_rows(table.frame)])):
        blank_lines = {number for number, line in lines.items() if not line.strip(_BLANK_CHARACTERS)}
        table.missing_rows = sorted(lines.keys() - blank_lines)
        table.empty_rows = sorted(
            number for number in blank_lines if lines[number] or table.frame.shape[1] == 1
        )
        table.frame = table.frame.drop(index=list(lines))


def _reject_short_rows(table: Table, text: _TextSource) -> None:
    """Raise on a short row of a space-delimited table, where the column of the omitted cell is ambiguous."""
    for last_column in table.frame.select_dtypes("number").columns[-1:]:
        for number, line in _iterate_lines(text, table.frame.index[table.frame[last_column].isna()]):
            if (cell_count := len(line.split())) <= last_column:
                advice = "; in a space-delimited table, write NaN for a missing value and no spaces in names"
                raise _make_row_length_error(number, cell_count, table.frame.shape[1], table.source, advice)


def _count_decimals(cell: str) -> int | None:
    match = re.fullmatch(r"[-+]?\d*(?:[.,](\d*(?:e[-+]?\d*)?))?", cell, re.IGNORECASE)
    return len(match[1] or "") if match and cell else None


def _reject_truncated_row(table: Table, text: _TextSource, header: Header) -> None:
    """Raise if the last row has no line terminator, and fewer cells or decimals than all sampled rows."""
    if text.path is None or len(rows := header.sample[:-1]) < 2:
        return
    with text.path.open("rb") as file:
        file.seek(max(text.path.stat().st_size - 8 * max(map(len, text.head)) - 1024, 0) // 4 * 4)
        last_line = re.split("[\r\n]", file.read().decode(text.encoding or "utf-8", "replace"))[-1]
    if not last_line.strip(_BLANK_CHARACTERS) or last_line.count('"') % 2:
        return
    last_row = split_lines([last_line], header.delimiter)[0]
    decimals = {_count_decimals(row[-1]) for row in rows} - {None}
    has_fixed_format = len(rows) >= 10 and len(decimals) == 1 and any(row[-1].endswith("0") for row in rows)
    last_decimals = _count_decimals(last_row[-1])
    if len(last_row) < min(map(len, rows)) or (
        has_fixed_format and last_decimals is not None and last_decimals < (decimals.pop() or 0)
    ):
        raise WorkbenchError(
            f"{table.describe_row(-1)} is incomplete (it ends with {last_line[-30:]!r}), so the file may be "
            "truncated; copy it again, remove that line, or end it with a line break if it is complete"
        )


def _assign_column_names(table: Table, header: Header) -> None:
    """Name the columns and drop those that are unnamed and empty. A column of literal NaN is not empty."""
    frame, header_names = table.frame, header.names or []
    padded_names = [*header_names, *[""] * (header.width - len(header_names))]
    nonempty_columns = (
        set() if header_names else {index for row in header.sample for index, cell in enumerate(row) if cell}
    )
    used_columns = [
        index
        for index, name in enumerate(padded_names)
        if name or index in nonempty_columns or frame[index].notna().any()
    ]
    if not header_names:
        used_columns = list(range(max(used_columns, default=0) + 1))
        names = [f"column {index + 1}" for index in used_columns]
    elif used_columns[-1] >= len(header_names):
        raise WorkbenchError(
            f"line {frame[used_columns[-1]].first_valid_index()} of {table.source} has "
            f"{used_columns[-1] + 1} cells under {len(header_names)} column names"
        )
    else:
        names = validate_column_names([padded_names[index] for index in used_columns], table.source)
    table.frame = (frame if len(used_columns) == header.width else frame[used_columns]).set_axis(
        names, axis=1
    )
    table.has_header, index_by_name = bool(header_names), dict(zip(names, used_columns, strict=True))
    table.units = {
        name: header.units[index] for name, index in index_by_name.items() if index < len(header.units)
    }
    table.keypoints = {
        name: header.keypoints[index]
        for name, index in index_by_name.items()
        if 0 < index < len(header.keypoints)
    }


def _parse_table(
    text: _TextSource, options: ReadOptions, source: str, delimiter: str | None, numeric_header: bool
) -> Table:
    lines = [line.rstrip("\r\n") for line in text.head]
    if any("\0" in line for line in lines):
        raise WorkbenchError(
            f"{source} is not plain text; if it is a table, give its encoding=, such as utf-16-le"
        )
    if max(line.count(candidate) for line in lines for candidate in "\t;,") > MAX_COLUMNS or any(
        len(line) > MAX_COLUMNS and len(line.split()) > MAX_COLUMNS for line in lines
    ):
        raise WorkbenchError(
            f"{source} has more than the limit of {MAX_COLUMNS:,} columns; use one row for each time step"
        )
    header = detect_header(lines, options, source, delimiter, numeric_header)
    frame = _read_body(text, header, options, source)
    table = Table(source, frame, "line" if text.path else "row", header.decimal)
    _reject_truncated_row(table, text, header)
    _extract_valueless_rows(table, text)
    if header.delimiter == SPACES:
        _reject_short_rows(table, text)
    _assign_column_names(table, header)
    return table


def validate_text_size(byte_count: int, source: str) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise WorkbenchError(
            f"{source} holds {byte_count / 1e9:.1f} GB of text, more than the limit of "
            f"{MAX_TABLE_BYTES / 1e9:g} GB for a table; save it as .npy, HDF5 or netCDF"
        )


def read_text_table(path: Path, options: ReadOptions, numeric_header: bool = False) -> Table:
    """Parse the file at `path`. See `detect_header` for `numeric_header`."""
    validate_text_size(path.stat().st_size, path.name)
    if not path.stat().st_size:
        raise WorkbenchError(f"there are no data: {path.name} is empty")
    encoding = options.encoding or decode_file(path).original_encoding
    try:
        with path.open(encoding=encoding, newline="") as file:
            text = _TextSource(_read_head(file), lambda: path.open(encoding=encoding), path, encoding)
        table = _parse_table(text, options, path.name, None, numeric_header)
    except UnicodeError:
        raise WorkbenchError(
            f"{path.name} is not {encoding} text throughout; give its encoding=, such as cp1252"
        ) from None
    if not options.encoding and not str(encoding).startswith("utf"):
        table.notes = [f"The text is not Unicode and was read as {encoding}; encoding= selects another."]
    return table


def parse_tab_separated(content: str, options: ReadOptions, source: str) -> Table:
    text = _TextSource(_read_head(io.StringIO(content, "")), lambda: io.StringIO(content, None))
    return _parse_table(text, options, source, "\t", False)
