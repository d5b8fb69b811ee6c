"""Excel workbooks. A sheet goes through the text parser, because it can have titles and numbers as text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import xarray as xr
from python_calamine import CalamineError, CalamineWorkbook

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.tables.columns import Table
from workbench.io.tables.delimited import parse_tab_separated, validate_text_size
from workbench.io.tables.header import has_only_units
from workbench.io.tables.reader import convert_table

MAX_SHEET_CELLS = 50_000_000

Rows = list[list[Any]]

# The attributes and the stored value of a cell with a formula.
_FORMULA_CELL = re.compile(rb"<c ([^>]*)>\s*<f\b[^>]*(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*))?")


def _find_sheet_extent(xml: bytes) -> tuple[int, int]:
    """Return the last row number and the last column number that hold a value."""
    last_row = max(map(int, re.findall(rb'row r="(\d+)"[^>/]*>', xml)), default=0)
    column_names = set(re.findall(rb' r="([A-Z]+)\d+"[^>/]*>', xml))
    letters = max(column_names, key=lambda name: (len(name), name), default=b"")
    return last_row, sum((letter - 64) * 26**index for index, letter in enumerate(reversed(letters)))


def _validate_workbook_size(path: Path) -> None:
    """Raise before parsing if a sheet is too large: one distant cell makes the parser allocate it all."""
    with zipfile.ZipFile(path) as archive:
        validate_text_size(sum(member.file_size for member in archive.infolist()), path.name)
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            row_count, column_count = _find_sheet_extent(archive.read(name))
            if row_count * column_count > MAX_SHEET_CELLS:
                raise WorkbenchError(
                    f"a sheet of {path.name} spans {row_count:,} rows and {column_count:,} columns, more "
                    f"than the limit of {MAX_SHEET_CELLS:,} cells; clear stray cells, or save it as CSV"
                )


def _read_sheet_xml(archive: zipfile.ZipFile, sheet_name: str) -> bytes:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
    sheet_id = next(value for key, value in attributes.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == sheet_id)
    return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")


def _reject_uncomputed_formulas(path: Path, sheet_name: str) -> None:
    """Raise if a formula has no stored value (openpyxl), or all have the placeholder 0 (XlsxWriter)."""
    with zipfile.ZipFile(path) as archive:
        xml = _read_sheet_xml(archive, sheet_name)
        needs_calculation = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    formulas = _FORMULA_CELL.findall(xml) if re.search(rb"<f[ >]", xml) else []
    has_placeholders = needs_calculation and all(value == b"0" for _, value in formulas)
    for attributes, value in formulas:
        if has_placeholders or not (value or b't="str"' in attributes):
            reference = b"".join(re.findall(rb'\br="(\w+)"', attributes)).decode()
            raise WorkbenchError(
                f"the formula in cell {reference} of {path.name} has never been computed; open the workbook "
                "in a spreadsheet program, recalculate it and save it"
            )


def _has_numbers(rows: Rows) -> bool:
    return any(type(cell) in (int, float) for row in rows for cell in row)


def _read_sheet_rows(path: Path, options: ReadOptions) -> Rows:
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            if options.sheet and options.sheet not in workbook.sheet_names:
                raise make_option_error("sheet", options.sheet, "sheet", workbook.sheet_names)
            names = [options.sheet] if options.sheet else workbook.sheet_names
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
            rows_by_sheet = {
                sheet.name: sheet.to_python(skip_empty_area=False) for sheet in sheets if sheet.height
            }
    except CalamineError as error:
        raise WorkbenchError(f"{path.name} is not a readable workbook: {error}") from None
    rows_by_sheet = {
        name: rows for name, rows in rows_by_sheet.items() if _has_numbers(rows)
    } or rows_by_sheet
    if len(rows_by_sheet) > 1:
        raise WorkbenchError(
            f"{path.name} has the sheets {format_name_list(rows_by_sheet, 30)}; choose one with sheet="
        )
    if rows_by_sheet and zipfile.is_zipfile(path):
        _reject_uncomputed_formulas(path, next(iter(rows_by_sheet)))
    return next(iter(rows_by_sheet.values()), [])


def _join_header_rows(rows: Rows) -> Rows:
    """Join a row of merged group labels with the repeated names under it, as in `mouse A x`."""
    for index, (groups, names) in enumerate(pairwise(rows[:20])):
        if not all(isinstance(cell, str) for cell in (*groups, *names)):
            continue
        named = [name for name in names if name]
        is_merged = any(name and not group for group, name in zip(groups, names, strict=True))
        labels: Iterator[str] = accumulate(groups, lambda previous, group: group or previous)
        joined = [
            f"{label} {name}".strip() if name else group
            for label, group, name in zip(labels, groups, names, strict=True)
        ]
        is_unique = len(set(filter(None, joined))) == sum(map(bool, joined))
        if is_merged and is_unique and len(set(named)) < len(named) and not has_only_units(names):
            return [*rows[:index], [""] * len(groups), joined, *rows[index + 2 :]]
    return rows


def _format_cell(cell: Any, decimal: str) -> Any:
    if type(cell) is float:
        return int(cell) if cell.is_integer() else repr(cell).replace(".", decimal)
    if type(cell) is timedelta:
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return cell


def read_workbook_table(path: Path, options: ReadOptions) -> Table:
    if zipfile.is_zipfile(path):
        _validate_workbook_size(path)
    rows = _join_header_rows(_read_sheet_rows(path, options))
    decimal, text = options.decimal or ".", io.StringIO()
    starts = (next((index for index, cell in enumerate(row) if cell != ""), len(row)) for row in rows)
    margin = min(starts, default=0)
    writer = csv.writer(text, delimiter="\t")
    writer.writerows([_format_cell(cell, decimal) for cell in row[margin:]] for row in rows)
    if any(type(cell) is float and not cell.is_integer() for row in rows for cell in row):
        table = parse_tab_separated(text.getvalue(), options.replace(decimal=decimal), path.name)
        table.decimal = options.decimal  # cells stored as text may use another mark
    else:
        table = parse_tab_separated(text.getvalue(), options, path.name)
    return table


@contextmanager
def open_workbook(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    yield convert_table(read_workbook_table(path, options), options)
