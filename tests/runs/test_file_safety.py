"""Outputs replace only their own kind, damaged runs are named, and the workspace is private."""

import asyncio
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.runs.helpers import invoke_command, spawn_command, wait_for_newest_run, wait_until
from tests.runs.test_stored_runs import create_interrupted_run
from tests.test_formats import STORED
from workbench.app.runs_page import RunsPage
from workbench.core.registry import get_study
from workbench.io.output_file import OutputFile
from workbench.runs import sweeps
from workbench.runs.execute import execute_run
from workbench.runs.lifecycle import create_run, find_identical_run
from workbench.runs.run_store import list_runs
from workbench.runs.sweep_results import PointOutcome
from workbench.runs.uploads import store_upload

TABLE = b"a\n1\n2\n4\n3\n"


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def create_finished_run(data=None):
    execute_run(run := create_run(get_study("toy"), data, {}, {}, None))
    return run


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run toy", "mouse.nc"),
        ("sweep toy --grid seed=0,1", "mouse.nc"),
        ("runs export ID", "mouse.nc"),
        ("runs resume ID", "mouse.nc"),
        ("runs export ID", "mouse.zip"),
        ("report toy", "mouse.html"),
    ],
)
def test_another_kind_of_file_is_refused_before_the_computation(command, name):
    run = create_finished_run()
    wb.save(wb.load("nile"), "mouse.nc")
    Path("mouse.html").write_text("<h1>Notes</h1>")
    with zipfile.ZipFile("mouse.zip", "w") as archive:
        archive.write("mouse.nc")
    content = Path(name).read_bytes()
    output = invoke_command(*command.replace("ID", run.id).split(), "--out", name, succeeds=False)
    assert f"{name} exists" in output
    assert "--overwrite" in output
    assert (Path(name).read_bytes(), len(list_runs())) == (content, 1)


def test_a_replaced_file_keeps_its_mode_and_a_read_only_one_needs_overwrite():
    wb.save(wb.load("nile"), "fit.nc").chmod(0o640)
    invoke_command("run", "toy", "--out", "fit.nc", "--overwrite")
    invoke_command("run", "toy", "--out", "fit.nc", "--steps", 3)
    assert (json.loads(wb.load("fit.nc").attrs["settings"])["steps"], get_mode("fit.nc")) == (3, 0o640)
    Path("fit.nc").chmod(0o444)
    assert "is read-only" in invoke_command("run", "toy", "--out", "fit.nc", succeeds=False)
    invoke_command("run", "toy", "--out", "fit.nc", "--overwrite")
    assert get_mode("fit.nc") == 0o444


def test_save_replaces_only_the_same_kind():
    model = xr.Dataset({"weights": 1.0}, attrs={"model_format": 1})
    datasets = [wb.load("nile"), wb.run("toy"), wb.load(STORED / "sweep.nc"), model, xr.Dataset({"lfp": 1.0})]
    Path("a.nc").touch()
    for index, dataset in enumerate(datasets):
        if index:
            with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
                wb.save(dataset, "a.nc")
        wb.save(dataset, "a.nc", overwrite=bool(index))
        wb.save(dataset, "a.nc")


def test_an_export_replaces_an_earlier_export():
    for run in (create_finished_run(), create_finished_run()):
        invoke_command("runs", "export", run.id, "--out", "run.zip")
        assert f"{run.id}/result.nc" in zipfile.ZipFile("run.zip").namelist()


def test_concurrent_outputs_get_different_default_names():
    first, second = (OutputFile(None, "result", default_name="fit.nc") for _ in range(2))
    with first.write() as first_path, second.write() as second_path:
        first_path.write_text("first")
        second_path.write_text("second")
    assert (Path("fit.nc").read_text(), Path("fit-2.nc").read_text()) == ("second", "first")


def test_a_sweep_replaces_its_plot_and_no_other_page(monkeypatch):
    def compute_points(study, points, *_):
        return ((index, PointOutcome({"score": values["seed"]})) for index, values in points.items())

    monkeypatch.setattr(sweeps, "compute_points", compute_points)
    for seed in (1, 2):
        invoke_command("sweep", "toy", "--grid", f"seed=0,{seed}", "--out", "sw.nc")
        assert list(Path().glob("*.html")) == [Path("sw.html")]
        plot = Path("sw.html").read_text()
        assert not plot.endswith("stale marker")
        Path("sw.html").write_text(plot + "stale marker")
    wb.sweep("toy", grid={"seed": [0, 3]}, out="sw.nc", progress=False)
    assert not Path("sw.html").read_text().endswith("stale marker")
    Path("sweep.html").write_text("notes")
    assert "Saved sweep-2.html" in invoke_command("sweep", "toy", "--grid", "seed=0,1")
    output = invoke_command("sweep", "toy", "--grid", "seed=0,1", "--out", "sweep.nc", succeeds=False)
    assert "sweep.html exists" in output
    assert Path("sweep.html").read_text() == "notes"


@pytest.mark.parametrize("name", ["request.json", "status.json"])
def test_a_damaged_run_is_named_and_the_others_are_listed(name):
    intact, damaged = create_finished_run(), create_finished_run()
    path = damaged.directory / name
    record = json.loads(path.read_text())
    invalid_fields = [
        {"created": "today", "state": "dome"},
        {"settings": 3, "headline": {"score": "high"}},
        {"source": [], "progress": {"stage": "EM"}},
    ]
    contents = ["", '{"study": "toy", ', "[]", "{}", "null", "\0" * 64]
    for content in [*contents, *(json.dumps(record | fields) for fields in invalid_fields), None]:
        path.unlink() if content is None else path.write_text(content)
        message, listing = f"run {damaged.id} is damaged: its {name}", invoke_command("runs")
        assert intact.id in listing
        assert message in listing
        assert message in invoke_command("runs", "open", damaged.id, succeeds=name == "status.json")
        assert find_identical_run(intact.request, None)
    invoke_command("runs", "export", damaged.id, "--out", "rescued.nc")
    invoke_command("runs", "delete", damaged.id)
    assert [run.id for run in list_runs()] == [intact.id]


def test_a_damaged_result_is_neither_reused_nor_copied():
    run = create_finished_run()
    run.result_path.write_bytes(bytes(64) + run.result_path.read_bytes()[64:])
    assert not find_identical_run(run.request, None)
    assert "is damaged" in invoke_command("runs", "export", run.id, "--out", "copy.nc", succeeds=False)


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_a_run_with_a_damaged_origin_resumes_from_the_beginning(monkeypatch, content):
    run = create_interrupted_run("toy", None, monkeypatch, 3)
    (run.checkpoint_directory / "origin.json").write_text(content)
    invoke_command("runs", "resume", run.id)
    assert "origin.json is damaged" in run.read_log()
    xr.testing.assert_equal(wb.load(run.result_path), wb.run("toy"))


def test_a_moved_workspace_finds_its_inputs_and_uploads(workspace, monkeypatch):
    runs = [create_finished_run(data) for data in (np.arange(9.0), store_upload(TABLE, "a.csv"))]
    monkeypatch.setenv("WORKBENCH_HOME", str(shutil.move(workspace, workspace.with_name("moved"))))
    for run in runs:
        assert invoke_command("rerun", run.id) == "The numbers agree.\n"
    assert all(Path(run.source).is_file() for run in list_runs())


def test_deleting_the_last_run_of_an_upload_offers_to_delete_it():
    upload_path, own_path = store_upload(TABLE, "a.csv"), Path("own.csv")
    own_path.write_bytes(TABLE)
    first, second, third = (create_finished_run(path) for path in (upload_path, upload_path, own_path))
    assert "upload" not in invoke_command("runs", "delete", first.id, third.id, "--uploads")
    assert f"Kept the upload {upload_path}" in invoke_command("runs", "delete", second.id)
    invoke_command("runs", "delete", create_finished_run(upload_path).id, "--uploads")
    assert (upload_path.parent.exists(), own_path.exists()) == (False, True)


def test_the_page_lists_a_damaged_run_and_offers_to_delete_an_upload():
    damaged, _ = create_finished_run(), create_finished_run(upload_path := store_upload(TABLE, "a.csv"))
    (damaged.directory / "request.json").write_text("")
    page = RunsPage()
    assert [row[page.columns.index("State")] for row in page.rows] == ["done", "unreadable"]
    for row_index, has_upload in ((1, False), (0, True)):
        page.selected_ids = [page.rows[row_index][0]]
        asyncio.run(page.request_confirmation())
        html = page.render()
        assert ("?run=" in html, ">Delete with unused uploads<" in html) == (has_upload, has_upload)
    asyncio.run(page.delete_selected(deletes_uploads=True))
    assert ([run.id for run in list_runs()], upload_path.exists()) == ([damaged.id], False)


def test_runs_and_uploads_are_private_in_an_existing_workspace(workspace):
    (workspace / "runs").mkdir(parents=True)
    for directory in (workspace, workspace / "runs"):
        directory.chmod(0o755)
    invoke_command("run", "toy", store_upload(TABLE, "a.csv"))
    assert wait_for_newest_run().result_path.exists()
    assert [get_mode(workspace / name) for name in ("", "runs", "uploads")] == [0o755, 0o700, 0o700]


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_termination_removes_temporary_directories_and_partial_files(signal_name):
    script = f"""import signal, tempfile
from workbench.commands._signals import clean_up_on_termination
from workbench.core.paths import write_atomically
signal.signal(signal.{signal_name}, signal.SIG_DFL)
with clean_up_on_termination(), tempfile.TemporaryDirectory(dir="."), write_atomically("a.nc") as path:
    path.touch()
    signal.raise_signal(signal.{signal_name})"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.Signals[signal_name]
    assert not list(Path().iterdir())


def test_a_terminated_report_leaves_no_kernel_and_no_temporary_directory():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a kernel's socket
        process = spawn_command("report", "toy", env=os.environ | {"TMPDIR": directory})
        wait_until(lambda: [child for child in process.children() if "ipykernel" in str(child.cmdline())])
        process.terminate()
        output = process.communicate()[0]  # returns once the kernel has closed the pipe too
        assert (output, list(Path(directory).iterdir())) == ("", [])


def test_control_characters_in_names_do_not_reach_the_terminal():
    name = "a\x1b]title\x07\x9b"
    np.savez("two.npz", **{name: np.ones((9, 2)), "b": np.ones((9, 2))})
    Path(f"{name}.csv").write_bytes(name.encode() + TABLE[1:])
    create_finished_run(f"{name}.csv")
    outputs = [
        invoke_command("run", "toy", "two.npz", succeeds=False),
        invoke_command("data", "show", f"{name}.csv"),
        invoke_command("runs"),
    ]
    for output in outputs:
        assert r"a\x1b]title\x07" in output
        assert output.replace("\n", "").isprintable()
