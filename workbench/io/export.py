"""CSV export, with spreadsheet formulas escaped."""

import os
import re
from pathlib import Path
from typing import IO, Any

import pandas as pd

from workbench.core.paths import write_atomically

_FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str] | IO[Any]) -> None:
    """Write a table to a path or an open file. Text that would start a formula gets an apostrophe first.

    An index is written if it has a name or holds anything but row numbers.
    """
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    escaped = frame.rename(columns=_escape_formula)
    for index, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, frame.iloc[:, index].astype(object).map(_escape_formula))
    if isinstance(path, str | os.PathLike):
        with write_atomically(Path(path)) as temporary_path:
            escaped.to_csv(temporary_path, index=False, lineterminator="\r\n")
    else:
        escaped.to_csv(path, index=False, lineterminator="\r\n")
