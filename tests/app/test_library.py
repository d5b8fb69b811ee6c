import shutil
import stat
from pathlib import Path

import pytest

import workbench as wb
from workbench.app.data_page import DataPage
from workbench.app.sources import is_missing_source, make_source_key, resolve_source_key
from workbench.app.suitability import list_unmet_needs
from workbench.runs.library import find_entry, list_entries, save_entry
from workbench.runs.run_store import Run, RunRequest
from workbench.runs.uploads import find_exclusive_uploads, store_upload

TABLE = b"a,b\n1,5\n4,2\n3,9\n"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("name", ["../../a.csv", "/a.csv", "..", "", "é" * 300 + ".csv"])
def test_an_upload_name_never_chooses_a_path(name, workspace):
    path = store_upload(TABLE, name)
    assert (path.resolve().parent.parent, path.read_bytes()) == (workspace / "uploads", TABLE)
    assert resolve_source_key(make_source_key(str(path))) == str(path)


def test_a_key_names_no_file_outside_the_library(tmp_path):
    path = wb.save(wb.load("nile"), tmp_path / "nile.nc")
    for key in (str(path), path.name, f"{'0' * 16}-../../nile.nc", "simulation"):
        assert is_missing_source(source := resolve_source_key(key))
        assert not Path(source).exists()


def test_entries_are_private_and_survive_a_move_of_the_workspace(workspace, monkeypatch):
    source, joined = (str(store_upload(TABLE, name)) for name in ("a.csv", "b.csv"))
    entry_id = save_entry(source, is_listed=True, read_options={"behaviour": joined}).id
    assert stat.S_IMODE((workspace / "library").stat().st_mode) == 0o700
    (workspace / "library" / "damaged.json").write_text("{")
    monkeypatch.setenv("WORKBENCH_HOME", str(shutil.move(workspace, workspace.with_name("moved"))))
    entry = find_entry(entry_id)
    assert "behaviour" in wb.load(entry.source, **entry.read_options)


def test_files_with_one_name_get_distinct_entries():
    for content in (TABLE, TABLE + b"0,0\n", TABLE):
        save_entry(str(store_upload(content, "a.csv")), is_listed=True)
    assert [entry.name for entry in list_entries()] == ["a.csv (2)", "a.csv"]


def test_an_upload_is_deleted_only_with_its_last_user(tmp_path):
    (own_path := tmp_path / "own.csv").write_bytes(TABLE)
    used_path, unused_path = (store_upload(TABLE, name) for name in ("used.csv", "unused.csv"))
    entries = [save_entry(str(path), is_listed=True) for path in (own_path, used_path, unused_path)]
    run = Run.create(RunRequest("kalman", str(used_path), {}, {}))
    assert find_exclusive_uploads([run]) == []
    for entry in entries:
        DataPage().remove(entry.id)
    assert [path.exists() for path in (own_path, used_path, unused_path)] == [True, True, False]
    assert (list_entries(), find_exclusive_uploads([run])) == ([], [used_path])


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("nile", set()),
        ("tethered-puck", {"planning"}),
        ("grasshopper", {"spikes"}),
        ("planted-pairs", {"pairs"}),
    ],
)
def test_an_example_suits_its_own_study(example, expected):
    unmet_needs = list_unmet_needs(wb.load(example))
    assert {"dmbd", "bci", "pairs", "spikes", *expected} - unmet_needs.keys() == expected
