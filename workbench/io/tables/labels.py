"""Encode the channel and the trial of each row of a table."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.io.tables.columns import Table, normalize_name
from workbench.io.tables.roles import Roles

_COORDINATE_NAMES = dict.fromkeys(("participant", "animal", "individual"), "subject")


def encode_labels(table: Table, columns: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return each row's code among the distinct combinations of the label `columns`, and their names."""
    encodings = [table.factorize_labels(name) for name in columns]
    for name, (codes, _) in zip(columns, encodings, strict=True):
        if codes.min() < 0:
            raise WorkbenchError(f"{table.describe_row(codes.argmin())} has nothing in the column {name!r}")
    if len(encodings) == 1:
        return encodings[0]
    joint_codes = np.zeros(len(table.frame), np.int64)
    for codes, names in encodings:
        joint_codes = pd.factorize(joint_codes * len(names) + codes, sort=True)[0]
    rows = _find_representative_rows(joint_codes)
    if sufficient := [encoding for encoding in encodings if len(encoding[1]) == len(rows)]:
        return sufficient[0]
    return joint_codes, [" ".join(names[codes[row]] for codes, names in encodings) for row in rows]


def _find_representative_rows(codes: np.ndarray) -> np.ndarray:
    rows = np.empty(codes.max() + 1, np.intp)
    rows[codes] = np.arange(len(codes))
    return rows


def to_label_array(names: list[str]) -> np.ndarray:
    all_integers = all(name.isdecimal() and len(name) < 18 and name == str(int(name)) for name in names)
    return np.array(names, np.int64 if all_integers else str)


def encode_trials(table: Table, roles: Roles) -> tuple[np.ndarray | None, dict[str, Any]]:
    """Return each row's trial index (None without a trial column), and the per-trial coordinates."""
    trial, coords = None, {}
    if roles.trial:
        trial, names = encode_labels(table, roles.trial)
        coords["trial"] = ("trial", to_label_array(names))
    rows = np.array([0]) if trial is None else _find_representative_rows(trial)
    for column in roles.metadata:
        if (name := _COORDINATE_NAMES.get(normalize_name(column), normalize_name(column))) != "trial":
            codes, names = table.factorize_labels(column)
            if codes.min() >= 0 and (codes == codes[rows][0 if trial is None else trial]).all():
                coords[name] = ("trial", to_label_array(names)[codes[rows]])
            else:
                roles.notes.append(f"{column!r} changes within a trial, and is set aside.")
    return trial, coords
