"""The documented read options, and readers that other packages register."""

import inspect
import re
import sys

import pytest

import workbench as wb
from workbench.core.errors import WorkbenchError
from workbench.io.options import ReadOptions

PLUGIN_SOURCE = """
from contextlib import contextmanager

import numpy as np
import xarray as xr


@contextmanager
def open_bytes(path, options):
    yield xr.Dataset({"signal": ("time", np.fromfile(path, np.uint8))})
"""
ENTRY_POINTS = """
[workbench.readers]
u8 = byte_reader:open_bytes
csv = byte_reader:open_bytes
broken = byte_reader:absent
"""


def test_load_docstring_matches_read_options():
    section = inspect.getdoc(wb.load).partition("Other Parameters\n---")[2].partition("\n\n")[0]
    documented = dict(re.findall(r"^(\w+) : (.+)\n    \S", section, re.MULTILINE))
    assert list(documented) == [name for name in ReadOptions.param if name != "name"]
    for name, type_text in documented.items():
        choices = [item for item in getattr(ReadOptions.param[name], "objects", ()) if isinstance(item, str)]
        assert re.findall(r'"(.+?)"', type_text) == choices


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    (tmp_path / "byte_reader.py").write_text(PLUGIN_SOURCE)
    (metadata_directory := tmp_path / "byte_reader-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: byte-reader\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("byte_reader", None)


def test_plugin_reader_opens_its_suffix_with_read_options(plugin_directory):
    (path := plugin_directory / "a.U8").write_bytes(bytes([5, 7, 1, 2]))
    assert wb.load(path, rate=2, time_range=(0.5, 1.5))["signal"].values.ravel().tolist() == [7, 1]


def test_plugin_is_lazy_and_cannot_replace_a_built_in_reader(plugin_directory):
    (path := plugin_directory / "a.csv").write_text("a\n5\n7\n")
    assert wb.load(path)["signal"].values.ravel().tolist() == [5, 7]
    assert "byte_reader" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"), [("a.broken", "byte_reader:absent.* failed to import"), ("a.xyz", r"\.spk.*\.u8")]
)
def test_broken_or_missing_reader_raises_workbench_error(plugin_directory, name, message):
    (path := plugin_directory / name).touch()
    with pytest.raises(WorkbenchError, match=message):
        wb.load(path)
