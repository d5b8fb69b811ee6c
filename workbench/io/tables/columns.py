"""The `Table` class, the roles that column names imply, and the parsing of cells as numbers or labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.io.names import TIME_UNITS, make_natural_sort_key, split_words
from workbench.io.options import ReadOptions, make_option_error

MISSING_MARKERS = {"", "n/a", "na", "nan", "-nan", "null", "none", "#n/a", "<na>", "n.a.", "missing"}
MISSING_MARKERS |= {"-", "--", "–", "—"}

_MAX_DIRECT_LABEL = 100_000
_NAMES_BY_ROLE = {
    "time": "time t times timestamp timestamps datetime date timepoint elapsed elapsedtime bintime year",
    "spike": "spiketime spiketimes spike spikes spiketimestamp",
    "step": "frame frames sample samples step timestep volume tr bin",
    "index": "index idx row unnamed0 level0",
    "channel": "channel chan ch unit cluster spikeclusters neuron cell track particle roi parcel region "
    "electrode tetrode sensor bodypart variable id",
    "trial": "subject participant animal individual session run segment trial epoch sweep",
    "metadata": "condition split site",
}
_ROLE_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names.split()}
GROUPED_NUMBER = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[, '’\xa0\u202f]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[. '’\xa0\u202f]\d{3})+(?:,\d*)?"),
}
_DATE = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[ T].*)?"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}.*|[A-Za-z]{3,9} \d{1,2}, \d{4}.*"
)
DATE_OR_TIME = re.compile(rf"{_DATE}|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AaPp][Mm])?")


def normalize_name(name: str) -> str:
    """Return `name` without case, punctuation, time units or a suffix such as `_id`."""
    words = split_words(name)
    if len(words) > 1 and words[-1] in TIME_UNITS and _ROLE_BY_NAME.get(words[0]) in ("time", "spike"):
        words = words[:-2] if words[-2] == "in" else words[:-1]
    joined = "".join(words)
    if joined in _ROLE_BY_NAME:
        return joined
    return re.sub(r"(?<=.)(ids?|name|number|num|no|index|idx|label)$", "", joined)


def infer_role(name: str) -> str | None:
    """Return the key of `_NAMES_BY_ROLE` that a column's `name` implies, or None."""
    if re.fullmatch(r"|Unnamed: 0\.\d+|\.\.\.1", name):  # as pandas and readr rename a nameless column
        return "index"
    if normalize_name(name) in ("seconds", "sec", "ms", "milliseconds"):
        return "time"
    return _ROLE_BY_NAME.get(normalize_name(name))


def is_label_column(name: str, options: ReadOptions) -> bool:
    """Return whether the column holds labels, whose text must be preserved."""

    def matches_any(*candidates: str | None) -> bool:
        return name.casefold() in [text.casefold() for text in candidates if text]

    if matches_any(options.time_column, *(options.value_column or ()), *(options.input_column or ())):
        return False
    return infer_role(name) in ("channel", "trial", "metadata") or matches_any(
        options.channel_column, options.trial_column
    )


def _normalize_label(cell: object) -> str:
    """Return `cell` as NFC text, without a trailing `.0`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", str(cell)).strip())


def make_ambiguous_decimal_error(cell: str, location: str) -> WorkbenchError:
    return WorkbenchError(
        f"{cell!r} on {location} may be a fraction or thousands; "
        "give the decimal mark, decimal=',' or decimal='.'"
    )


@dataclass
class Table:
    """Cells by column, indexed by their row number in the file. Rows without values are listed separately."""

    source: str
    frame: pd.DataFrame
    row_noun: str = "row"
    decimal: str | None = None  # None if the file gives no evidence
    has_header: bool = True
    units: dict[str, str] = field(default_factory=dict)
    keypoints: dict[str, tuple[str, str]] = field(
        default_factory=dict
    )  # DeepLabCut's body part and coordinate
    missing_rows: Sequence[int] = ()
    empty_rows: Sequence[int] = ()  # either missing steps or spacing
    notes: Sequence[str] = ()

    def describe_row(self, row_index: Any) -> str:
        return f"{self.row_noun} {self.frame.index[row_index]} of {self.source}"

    def find_column(self, name: str, option: str) -> str:
        for column in (name, *self.frame.columns):
            if column in self.frame.columns and column.casefold() == name.casefold():
                return column
        raise make_option_error(option, name, "column", self.frame.columns)

    def get_text(self, name: str) -> pd.Series:
        cells = self.frame[name].astype("string").str.strip()
        return cells.mask(cells.str.lower().isin(MISSING_MARKERS))

    def _parse_numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the column as floats, and the mask of cells that are neither numeric nor missing."""
        cells = self.get_text(name).str.replace("−", "-")
        if self.frame[name].dtype == object:  # pandas parses in chunks, so some cells are floats
            is_parsed = self.frame[name].map(lambda cell: isinstance(cell, int | float)).to_numpy(bool)
        else:
            is_parsed = np.zeros(len(cells), bool)
        if self.decimal is None and not cells.str.contains(r",\d{3}[.,]").any():
            is_ambiguous = cells.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").to_numpy(bool, na_value=False)
            if is_ambiguous.any():
                raise make_ambiguous_decimal_error(
                    cells.iloc[is_ambiguous.argmax()], self.describe_row(is_ambiguous.argmax())
                )
        decimal = self.decimal or "."
        is_grouped = cells.str.fullmatch(GROUPED_NUMBER[decimal].pattern).to_numpy(bool, na_value=False)
        cells = cells.mask(is_grouped, cells[is_grouped].str.replace(rf"[^-\d{decimal}]", "", regex=True))
        if decimal == ",":
            cells = cells.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
        values[is_parsed] = self.frame[name][is_parsed].to_numpy(float)
        return values, np.isnan(values) & cells.notna().to_numpy()

    def is_text(self, name: str) -> bool:
        """Return whether the column has text or dates, and no numbers."""
        column = self.frame[name]
        if column.dtype.kind in "biufc" or pd.api.types.infer_dtype(column) == "boolean":
            return False
        if column.dtype.kind in "mM" or self.has_dates(name):
            return True
        unique_cells = pd.Series(column.dropna().unique()).astype(str).str.strip()
        unique_cells = unique_cells[~unique_cells.str.lower().isin(MISSING_MARKERS)]
        return len(unique_cells) > 0 and not unique_cells.str.match(r"[-+−($€£=']*[.,]?\d").any()

    def has_dates(self, name: str) -> bool:
        if (kind := self.frame[name].dtype.kind) in "biufcmM":
            return kind in "mM" or (normalize_name(name) in ("date", "datetime") and kind in "iuf")
        sample = self.frame[name].dropna().head(50).astype(str).str.strip()
        return len(sample) > 0 and sample.str.fullmatch(DATE_OR_TIME.pattern).mean() > 0.5

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the column as floats; raise on a cell that is neither numeric nor missing."""
        column = self.frame[name]
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan) if column.dtype != float else column.to_numpy()
        values, is_invalid = self._parse_numbers(name)
        if is_invalid.any():
            cell = str(column.iloc[is_invalid.argmax()])[:40]
            has_only_digits_and_marks = re.fullmatch(r"[-+]?[0-9.,]+", cell.strip())
            advice = (
                "set the decimal mark with decimal="
                if has_only_digits_and_marks
                else "choose columns with value_column="
            )
            raise WorkbenchError(
                f"{self.describe_row(is_invalid.argmax())} has {cell!r} in the column {name!r}, which is not "
                f"a number; correct it, leave it empty if it is missing, or {advice}"
            )
        return values

    def factorize_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's label code (-1 if missing), and the labels in natural order."""
        column = self.frame[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            codes, categories = column.cat.codes.to_numpy(), column.cat.categories
        elif (
            column.dtype == np.int64
            and (max_label := column.to_numpy().view(np.uint64).max()) < _MAX_DIRECT_LABEL
        ):
            codes, categories = column.to_numpy(), range(int(max_label) + 1)
        else:
            codes, categories = pd.factorize(column.to_numpy())
        counts = np.bincount(codes[codes >= 0] if column.hasnans else codes, minlength=len(categories))
        texts = {index: _normalize_label(categories[index]) for index in np.flatnonzero(counts).tolist()}
        row_counts: Counter[str] = Counter()
        for index, text in texts.items():
            if text.lower() not in ("", "n/a", "nan"):
                row_counts[text] += counts[index]
        code_by_label = {
            text: index for index, text in enumerate(sorted(row_counts, key=make_natural_sort_key))
        }
        new_codes = np.full(len(categories) + 1, -1, np.int32)
        new_codes[list(texts)] = [code_by_label.get(text, -1) for text in texts.values()]
        codes = new_codes.take(codes, mode="wrap")
        canonical_labels: dict[str, str] = {}
        for text, count in row_counts.most_common():
            canonical = canonical_labels.setdefault(
                unicodedata.normalize("NFKC", text).casefold().rstrip("."), text
            )
            if count < row_counts[canonical]:
                raise WorkbenchError(
                    f"{self.describe_row((codes == code_by_label[text]).argmax())} has {text!r} in the "
                    f"column {name!r}, where other rows have {canonical!r}; use one spelling, or distinct "
                    "names"
                )
        return codes, list(code_by_label)
