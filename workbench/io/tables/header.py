"""Detect a table's delimiter, header, units row and decimal mark from its first lines."""

import csv
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from workbench.core.errors import WorkbenchError
from workbench.io.names import parse_time_units
from workbench.io.options import ReadOptions
from workbench.io.tables.columns import (
    DATE_OR_TIME,
    GROUPED_NUMBER,
    MISSING_MARKERS,
    infer_role,
    make_ambiguous_decimal_error,
)

SPACES = " "

_NUMBER = re.compile(r"[-+−]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_COMMENT = re.compile(r"\s*(#(?!N/A|\s*[,;\t]\S)|%\s|//)")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[kcmuµμnp]?(?:[VANgms]|Hz)(?:/s)?|secs?|seconds|min|deg|rad|°C?|%|px|a\.?u\.?|d?F/F0?|-|"
)

Row = list[str]


class Header(NamedTuple):
    delimiter: str
    decimal: str | None
    skipped_lines: int  # number of lines before the data
    names: list[str] | None
    width: int
    sample: list[Row]  # the first rows of data
    units: list[str]
    keypoints: list[tuple[str, str]]


def _is_number(cell: str) -> bool:
    return bool(
        _NUMBER.fullmatch(cell) or GROUPED_NUMBER["."].fullmatch(cell) or GROUPED_NUMBER[","].fullmatch(cell)
    )


def _is_value(cell: str) -> bool:
    return _is_number(cell) or bool(DATE_OR_TIME.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKERS and not _is_value(cell)


def has_only_units(row: Row) -> bool:
    return any(map(_is_text, row)) and all(map(_UNIT.fullmatch, row))


def _count_cells(row: Row) -> int:
    """Return the number of cells in `row`, excluding trailing empty ones."""
    return next((len(row) - index for index, cell in enumerate(reversed(row)) if cell), 0)


def split_lines(lines: list[str], delimiter: str) -> list[Row]:
    """Return one row for each line. A row with a quoted line break is followed by empty rows."""
    if delimiter == SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader([f"{line}\n" for line in lines], delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    for row in reader:
        rows.append([" ".join(cell.strip().splitlines()) for cell in row])
        rows += [[] for _ in range(reader.line_num - len(rows))]
    return rows


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    """Return the delimiter that splits the last lines into the largest fraction of numeric cells."""
    lines = [line[:2000] for line in lines if line.strip(" \t,;|") and not _COMMENT.match(line)][-20:]

    def score_delimiter(delimiter: str) -> tuple[bool, float]:
        rows = split_lines(lines, delimiter)[len(lines) // 2 :]
        cells = [cell for row in rows for cell in row if cell.lower() not in MISSING_MARKERS]
        splits_most_rows = 2 * sum(len(row) > 1 for row in rows) >= len(rows) > 0
        return splits_most_rows, sum(map(_is_value, cells)) / max(len(cells), 1)

    has_quotes = any('"' in line for line in lines)
    scores = {
        candidate: score_delimiter(candidate)
        for candidate in "\t;|, "
        if candidate != "," or options.decimal != "," or has_quotes
    }
    if any(scores[candidate][0] and scores[candidate][1] for candidate in scores if candidate in "\t;"):
        del scores[SPACES]
    best = max(scores, key=scores.__getitem__)
    if scores[best][0]:
        return best
    return next(
        (candidate for candidate in "\t;," if candidate in scores and lines and candidate in lines[0]), "\t"
    )


def _detect_decimal_mark(body: dict[int, Row], delimiter: str, source: str) -> str | None:
    """Return the majority decimal mark, or None without evidence. Raise if all evidence is ambiguous."""
    votes: Counter[str] = Counter()
    ambiguous_cells: dict[str, tuple[int, str]] = {}
    for line, row in body.items():
        for cell in row[:200]:
            if ("." in cell or "," in cell) and _is_number(cell):
                mark = "." if cell.rfind(".") > cell.rfind(",") else ","
                other_mark = "," if mark == "." else "."
                if not GROUPED_NUMBER[other_mark].fullmatch(cell):
                    votes[mark] += 1
                elif cell.count(mark) > 1:
                    votes[other_mark] += 1
                else:
                    ambiguous_cells.setdefault(mark, (line, cell))
    if votes:
        return votes.most_common(1)[0][0]
    if ambiguous := ambiguous_cells.get(",") or (ambiguous_cells.get(".") if delimiter == ";" else None):
        raise make_ambiguous_decimal_error(ambiguous[1], f"line {ambiguous[0] + 1} of {source}")
    return None


def _make_ambiguous_header_error(row: Row, line: int, source: str) -> WorkbenchError:
    return WorkbenchError(
        f"line {line + 1} of {source} ({', '.join(row[:5])}) may be column names or data; "
        "choose header=true or header=false"
    )


def _are_row_numbers(rows: list[Row]) -> bool:
    return all(row[0] == str(index) for index, row in enumerate(rows, rows[0][0] == "1"))


def _has_regular_first_column(rows: list[Row]) -> bool:
    """Return whether the first column increases at a constant interval from the first row."""
    try:
        intervals = [b - a for a, b in pairwise(float(row[0].replace(",", ".")) for row in rows[:20])]
    except ValueError:
        return False
    return len(intervals) >= 4 and 0 < max(intervals) < 1.1 * min(intervals)


def _is_numeric_header(rows: dict[int, Row], source: str, expected: bool) -> bool:
    """Return whether a numeric first row is a header, like nilearn's parcel numbers or pandas' defaults."""
    (line, first_row), *rest = rows.items()
    cells = first_row[: _count_cells(first_row)]
    has_index = not cells[0] and len(cells) > 1 and all(row[0] for _, row in rest)
    if not rest or not all(re.fullmatch(r"\d+(\.0)?", cell) for cell in cells[has_index:]):
        return False
    labels = [int(float(cell)) for cell in cells[has_index:]]
    is_consecutive = labels[0] <= 1 and all(b == a + 1 for a, b in pairwise(labels))
    is_unique = len(set(labels)) == len(labels)
    if is_unique and (
        expected or (has_index and (is_consecutive or _are_row_numbers([row for _, row in rest])))
    ):
        return True
    body_numbers = [cell for _, row in rest[:20] for cell in row[has_index:200] if _is_number(cell)]
    non_integer_fraction = sum(not cell.lstrip("-").isdecimal() for cell in body_numbers) / max(
        len(body_numbers), 1
    )
    is_digits_only = all(cell.isdecimal() for cell in cells[has_index:])
    if (
        non_integer_fraction > 0.5
        and is_digits_only
        and len(labels) >= 5
        and all(a < b for a, b in pairwise(labels))
    ):
        return True
    if is_consecutive:
        could_be_names = non_integer_fraction > 0.5 or len(labels) >= 4
    else:
        could_be_names = (
            non_integer_fraction > 0.9
            and len(labels) >= 3
            and not _has_regular_first_column(list(rows.values()))
        )
    if is_digits_only and is_unique and could_be_names:
        raise _make_ambiguous_header_error(first_row, line, source)
    return False


def _has_time_name(row: Row) -> bool:
    return any(infer_role(cell) in ("time", "spike", "step") for cell in row if cell)


def _find_text_lines(rows: dict[int, Row], width: int) -> list[int]:
    """Return the leading lines that are titles, or that have text in numeric columns."""
    last_rows = list(rows.values())[len(rows) // 2 :][-10:]
    text_counts = Counter(index for row in last_rows for index, cell in enumerate(row) if _is_text(cell))
    text_lines: list[int] = []
    is_ambiguous = False  # after a line such as `Subject,12`, which could be data
    for line, row in list(rows.items())[:-1] or rows.items():
        is_title = len(row) == 1 < width and row[0].lower() not in MISSING_MARKERS and not _is_number(row[0])
        has_unexpected_text = any(
            _is_text(cell) and 2 * text_counts[index] <= len(last_rows) for index, cell in enumerate(row)
        )
        if (is_title or has_unexpected_text) and (not is_ambiguous or _has_time_name(row)):
            text_lines.append(line)
        elif _is_text(row[0]) and not any(_has_time_name(rows[earlier]) for earlier in text_lines):
            is_ambiguous = True
        else:
            break
    return text_lines


def _find_header_line(
    rows: dict[int, Row], width: int, options: ReadOptions, source: str
) -> tuple[int | None, int]:
    """Return the index of the text header line (or None), and that of the first line after the titles."""
    text_lines = _find_text_lines(rows, width)
    candidates = [line for line in text_lines if _count_cells(rows[line]) >= max(width - 1, min(width, 2))]
    candidates = [line for line in candidates if not (line - 1 in candidates and has_only_units(rows[line]))]
    if not candidates:
        data_lines = [line for line in rows if line not in text_lines]
        if len(text_lines) and _count_cells(rows[text_lines[-1]]) > 1:
            return text_lines[-1], text_lines[-1]
        return None, data_lines[0] if data_lines else next(iter(rows))

    def score_line(line: int) -> tuple[bool, bool, bool, bool]:
        row = rows[line]
        return (
            not _is_value(row[0]),
            _has_time_name(row) and (infer_role(row[0]) is not None or not any(map(_is_value, row))),
            _count_cells(row) >= width,
            line - 1 not in rows and line > candidates[0],
        )

    line = max(candidates, key=score_line)
    non_integers = [cell for cell in rows[line] if _is_number(cell) and not cell.isdecimal()]
    if options.header is None and non_integers and not infer_role(rows[line][0]):
        raise _make_ambiguous_header_error(rows[line], line, source)
    return line, line


def _parse_deeplabcut_header(rows: dict[int, Row]) -> tuple[int, list[tuple[str, str]]] | None:
    """Return the last line of a DeepLabCut header and each column's (body part, coordinate), or None."""
    levels = {row[0].lower(): (line, row) for line, row in reversed(list(rows.items())[:12])}
    if not {"bodyparts", "coords"} <= levels.keys():
        return None
    parts = [levels[name][1] for name in ("individuals", "bodyparts") if name in levels]
    line, coords = levels["coords"]
    return line, [(" ".join(part), coord.lower()) for *part, coord in zip(*parts, coords, strict=False)]


def _find_record_end(lines: list[str], line: int) -> int:
    """Return the index of the line after the record at `line`, which may contain quoted line breaks."""
    quote_count = 0
    for index in range(line, min(line + 50, len(lines))):
        if (quote_count := quote_count + lines[index].count('"')) % 2 == 0:
            return index + 1
    return line + 1


def _parse_commented_header(line: str, delimiter: str, width: int) -> Row | None:
    """Return the names in a comment line, as `numpy.savetxt` writes them, or None."""
    for candidate in (delimiter, ",", SPACES):
        row = split_lines([line.lstrip("#%/ ")], candidate)[0]
        if len(row) == width and any(map(_is_text, row)) and (candidate != SPACES or delimiter == SPACES):
            return row
    return None


def _detect_column_names(
    lines: list[str],
    rows: dict[int, Row],
    width: int,
    delimiter: str,
    options: ReadOptions,
    source: str,
    numeric_header: bool,
) -> tuple[Row | None, int]:
    """Return the column names (or None), and the index of the line after them."""
    line, first_line = _find_header_line(rows, width, options, source)
    if options.header is False:
        return None, first_line
    body = {index: row for index, row in rows.items() if index >= first_line}
    is_transposed = options.dims == ["channel", "time"] and infer_role(rows[first_line][0]) is not None
    if (
        line is not None
        or options.header
        or is_transposed
        or _is_numeric_header(body, source, numeric_header)
    ):
        return rows[first_line], _find_record_end(lines, first_line)
    if 0 < first_line == min(rows) and (
        commented_names := _parse_commented_header(lines[first_line - 1], delimiter, width)
    ):
        return commented_names, first_line
    all_integers = all(cell.lstrip("-").isdecimal() for row in body.values() for cell in row)
    has_leading_zero = any(re.fullmatch(r"0\d+", row[-1]) for row in body.values())  # as in 1,05
    if all_integers and delimiter == "," and width == 2 and (has_leading_zero or first_line > min(rows)):
        raise WorkbenchError(
            f"{source} may be one column with decimal commas, or two without names; "
            "choose decimal=',' or header=false"
        )
    return None, first_line


def _is_units_row(row: Row, names: Row) -> bool:
    """Return whether `row` holds units. Any text is accepted if the time column's cell is a time unit."""
    time_cells = [
        cell for name, cell in zip(names, row, strict=False) if infer_role(name) in ("time", "spike")
    ]
    if time_cells and (parse_time_units(time_cells[0]) or time_cells[0] == "-"):
        return not any(map(_is_value, row))
    return has_only_units(row)


def detect_header(
    lines: list[str],
    options: ReadOptions,
    source: str,
    delimiter: str | None = None,
    numeric_header: bool = False,
) -> Header:
    """Return the header of a table. With `numeric_header`, a first row of distinct integers is names."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):
        delimiter, lines = declared[1], ["", *lines[1:]]
    delimiter = delimiter or _detect_delimiter(lines, options)
    start = next(
        (index for index, line in enumerate(lines) if line.strip() and not _COMMENT.match(line)), len(lines)
    )
    split_rows = split_lines([""] * start + lines[start:], delimiter)
    rows = {line: row for line, row in enumerate(split_rows) if any(row)}
    if not rows:
        raise WorkbenchError(f"there are no data: {source} is empty")
    width = max(map(_count_cells, list(rows.values())[len(rows) // 2 :]))
    names: Row | None
    units: Row = []
    keypoints: list[tuple[str, str]] = []
    if deeplabcut_header := _parse_deeplabcut_header(rows):
        keypoints = deeplabcut_header[1]
        names, first_line = (
            ["frame", *(" ".join(keypoint) for keypoint in keypoints[1:])],
            deeplabcut_header[0] + 1,
        )
    else:
        names, first_line = _detect_column_names(
            lines, rows, width, delimiter, options, source, numeric_header
        )
        if names and _is_units_row(next_row := rows.get(first_line, []), names):
            units, first_line = [cell.strip("()[]-") for cell in next_row], first_line + 1
    body = {index: row for index, row in rows.items() if index >= first_line}
    if not any(_is_value(cell) or cell.lower() in MISSING_MARKERS for row in body.values() for cell in row):
        raise WorkbenchError(f"there are no data: {source} has no rows of numbers")
    if names is not None and len(names) == width - 1:
        row_names = [row[0] for row in body.values()]  # R writes no name above them
        has_text_index = lines[min(body)].startswith('"') or _is_text(row_names[0])
        if len(set(row_names)) == len(row_names) and (has_text_index or row_names[0] == "1"):
            names = ["", *names]
    column_count = max(len(row) for row in [*body.values(), names or []])
    decimal = options.decimal or _detect_decimal_mark(body, delimiter, source)
    return Header(delimiter, decimal, first_line, names, column_count, list(body.values()), units, keypoints)
