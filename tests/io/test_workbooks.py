"""Excel workbooks."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.io.writers import write_workbook
from workbench.core.errors import WorkbenchError


def test_workbook(tmp_path):
    days = pd.date_range("2024-01-01", periods=3).to_pydatetime()
    rows = [
        ["Mouse 7"],
        [],
        [None, "Date", "a"],
        *([None, day, v] for day, v in zip(days, [1.125, "n/a", 3], strict=True)),
    ]
    recording = wb.load(write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], first=rows))
    np.testing.assert_array_equal(recording["signal"].values.ravel(), [1.125, np.nan, 3])
    assert recording["time"][1] == 86400
    path = write_workbook(tmp_path / "b.xlsx", first=rows, second=[["a"], [4], [2]])
    with pytest.raises(WorkbenchError, match=r"first, second.*sheet="):
        wb.load(path)
    assert wb.load(path, sheet="second")["signal"].values.ravel().tolist() == [4, 2]


def test_merged_group_labels_are_joined_with_column_names(tmp_path):
    header = [["time", "mouse A", None, "mouse B", None], [None, "x", "y", "x", "y"]]
    recording = wb.load(
        write_workbook(tmp_path / "a.xlsx", tracks=[*header, [0, 5, 1, 7, 2], [1, 3, 9, 4, 6]])
    )
    assert recording["channel"].values.tolist() == ["mouse A x", "mouse A y", "mouse B x", "mouse B y"]
    assert recording["signal"].values.tolist() == [[[5, 1, 7, 2], [3, 9, 4, 6]]]


def test_durations_and_typed_numbers_in_a_workbook(tmp_path):
    rows = [["time", "a", "b"], *([timedelta(hours=hours), "1,234", 0.5] for hours in (22, 24, 26))]
    with pytest.raises(WorkbenchError, match="decimal="):
        wb.load(path := write_workbook(tmp_path / "a.xlsx", first=rows))
    recording = wb.load(path, decimal=",")
    assert recording["signal"].values.tolist() == [[[1.234, 0.5]] * 3]
    assert (recording["time"].values / 3600).tolist() == [22, 24, 26]
