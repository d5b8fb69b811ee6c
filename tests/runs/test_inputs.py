"""Joined files in commands, moved and exported inputs, and sweeps over many recordings."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.io.writers import write_phy
from workbench.commands.main import main
from workbench.core.errors import WorkbenchError
from workbench.core.registry import get_study
from workbench.runs.arguments import split_keywords
from workbench.runs.lifecycle import create_run
from workbench.runs.run_store import list_runs
from workbench.runs.uploads import find_exclusive_uploads, store_upload

FIT = ("--states", "1", "--iterations", "2")
ALIGN = ("--bin-width", "0.1", "--events", "../events/cues.csv", "--window", "-0.5,1")


def invoke(*arguments, exit_code=0):
    outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert outcome.exit_code == exit_code, outcome.output
    return outcome.output


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A project whose working directory, `results`, is beside `sorted` and `events`."""
    rng, root = np.random.default_rng(0), tmp_path / "project"
    write_phy(root / "sorted", np.sort(rng.integers(0, 600_000, 3000)), rng.integers(0, 3, 3000))
    (root / "sorted" / "raw.bin").write_bytes(bytes(10))
    for name in ("events", "results"):
        (root / name).mkdir()
    pd.DataFrame({"cue": [*np.arange(1.0, 18, 2), 99]}).to_csv(root / "events" / "cues.csv", index=False)
    monkeypatch.chdir(root / "results")
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    return root


def test_notes_and_hashes_are_stored_and_a_moved_project_reruns(project, tmp_path, monkeypatch):
    assert "Note: Left out, for lack of data in the window: 1 trial" in invoke(
        "run", "kalman", "../sorted", *ALIGN, *FIT
    )
    attrs = wb.load("kalman.nc").attrs
    assert "aligned to 'cue'" in attrs["notes"]
    assert {"cues.csv", "spike_times.npy"} <= {Path(path).name for path in json.loads(attrs["manifest"])}
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    assert "agree" in invoke("rerun", "moved/results/kalman.nc")
    (moved / "events" / "cues.csv").rename(tmp_path / "renamed.csv")
    (moved / "results" / "cues.csv").write_text("cue\n3\n")  # the same name, with another hash
    assert "--events FILE" in invoke("rerun", "moved/results/kalman.nc", exit_code=1)
    assert "agree" in invoke("rerun", "moved/results/kalman.nc", "--events", "renamed.csv")


def test_export_with_inputs_reruns_in_another_workspace(project, tmp_path, monkeypatch):
    invoke("run", "kalman", "../sorted", *ALIGN, *FIT)
    run_id, archive_path = list_runs()[0].id, str(tmp_path / "run.zip")
    invoke("runs", "export", run_id, "--with-inputs", "--out", archive_path)
    (project / "events" / "cues.csv").write_text("cue\n3\n")
    assert "has changed" in invoke("runs", "export", run_id, "--with-inputs", exit_code=1)
    shutil.rmtree(project / "sorted")
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "other"))
    assert "agree" in invoke("rerun", archive_path)
    with zipfile.ZipFile(archive_path) as archive:
        assert not any(name.endswith("raw.bin") for name in archive.namelist())
        archive.extractall(tmp_path / "other" / "runs")
    assert "agree" in invoke("rerun", run_id)
    run = list_runs()[0]
    assert wb.load(run.source, **run.read_options).sizes["trial"] == 9


def test_joined_file_is_never_replaced():
    wb.save(wb.load(np.sin(np.arange(100.0))), "speed.nc")
    with pytest.raises(WorkbenchError, match="is the input"):
        wb.save(wb.load("nile", behaviour="speed.nc"), "speed.nc")
    arguments = ("run", "kalman", "nile", "--behaviour", "speed.nc", "--out", "speed.nc", "--overwrite")
    assert "is the input" in invoke(*arguments, exit_code=1)


def test_stored_run_copies_joined_arrays_and_tracks_joined_uploads():
    run = create_run(get_study("kalman"), "nile", {"behaviour": np.arange(100.0)}, {}, None)
    assert wb.load(run.source)["behaviour"].values.ravel().tolist() == list(range(100))
    upload = store_upload(b"a\n1\n", "speed.csv")
    runs = [create_run(get_study("kalman"), "nile", {"behaviour": upload}, {}, None) for _ in range(2)]
    assert (find_exclusive_uploads(runs[:1]), find_exclusive_uploads(runs)) == ([], [upload])


def test_setting_called_window_takes_precedence_over_the_alias():
    assert split_keywords(get_study("kalman"), {"window": (0, 1)}) == ({"window": (0, 1)}, {})
    keywords = {"window": 64, "align_window": (0, 1)}
    assert split_keywords(get_study("pairs"), keywords) == ({"align_window": (0, 1)}, {"window": 64})


def test_sweep_has_a_row_for_each_recording():
    for index in (2, 10):
        wb.save(wb.load(np.random.default_rng(index).normal(size=(80, 2)).cumsum(axis=0)), f"s{index}.nc")
    expected = wb.run("kalman", "s10.nc", states=1, iterations=2, progress=False)
    wb.save(expected, "s_result.nc")
    invoke("sweep", "kalman", "--grid", "data=s*.nc,absent.nc", *FIT, "--workers", "1", "--out", "rows.csv")
    table = pd.read_csv("rows.csv", index_col="data")
    assert table.index.tolist() == ["s2.nc", "s10.nc", "absent.nc"]
    assert table["failure"].notna().tolist() == [False, False, True]
    assert table["forecast_error"]["s10.nc"] == pytest.approx(json.loads(expected.headline)["forecast_error"])


@pytest.mark.parametrize(
    ("data", "values", "message"),
    [
        (None, "x*.nc", "matches no"),
        ("nile", ["nile"], "also be given"),
        (None, [np.ones(3)], "must be paths"),
    ],
)
def test_invalid_data_axis_is_refused(data, values, message):
    with pytest.raises(WorkbenchError, match=message):
        wb.sweep("kalman", data, {"data": values})
