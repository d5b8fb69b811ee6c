import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.interrupt import Stopped
from tests.runs.helpers import invoke_command, spawn_command, wait_for_newest_run
from workbench.core import devices
from workbench.core.progress import Progress, Update
from workbench.core.registry import get_study
from workbench.runs import checkpoints, compute, lifecycle, tracker
from workbench.runs.execute import execute_run
from workbench.runs.lifecycle import create_run, find_identical_run
from workbench.runs.rerun import compare_results, rerun_result
from workbench.runs.run_store import list_runs


def create_interrupted_run(study, data, monkeypatch, stop_at, **settings):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_INTERVAL_PER_WRITE_TIME", 0)

    def interrupt(update):
        if update.done == stop_at:
            raise Stopped

    with pytest.raises(Stopped):
        execute_run(run := create_run(get_study(study), data, {}, settings, None), Progress(interrupt))
    return run


def test_runs_are_listed_compared_exported_and_deleted(tmp_path, workspace):
    invoke_command("run", "toy", "--steps", 3, "--out", "first.nc")
    invoke_command("run", "toy", "--steps", 4)
    second, first = list_runs()
    xr.testing.assert_identical(wb.load("first.nc"), wb.load(workspace / "runs" / first.id / "result.nc"))
    assert [line.split()[0] for line in invoke_command("runs").splitlines()] == ["Run", second.id, first.id]
    comparison_rows = [
        line.split() for line in invoke_command("runs", "compare", first.id, second.id).splitlines()
    ]
    assert comparison_rows[1:3] == [["steps", "3", "4"], []]

    invoke_command("runs", "export", first.id, "--out", "copy.nc")
    invoke_command("runs", "export", first.id)
    invoke_command("runs", "delete", first.id)
    assert "there is no run" in invoke_command("runs", "open", first.id, succeeds=False)
    assert "there is no run" in invoke_command("runs", "delete", "..", succeeds=False)
    zipfile.ZipFile(tmp_path / f"{first.id}.zip").extractall(workspace / "runs")
    assert first.get_status().state == "done"
    xr.testing.assert_identical(wb.load("copy.nc"), wb.load(first.result_path))


def test_a_newer_format_is_reported_and_does_not_break_the_listing():
    invoke_command("run", "toy")
    run = wait_for_newest_run()
    path = run.directory / "request.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "upgrade the workbench" in invoke_command("runs", "open", run.id, succeeds=False)
    invoke_command("runs")


def test_a_kalman_fit_resumes_from_disk(monkeypatch):
    settings = {"states": 3, "iterations": 12, "tolerance": 0}
    run = create_interrupted_run("kalman", None, monkeypatch, 7, **settings)
    run.reopen(None)
    updates = []
    xr.testing.assert_equal(execute_run(run, Progress(updates.append)), wb.run("kalman", **settings))
    assert updates[0].done >= 6


def test_a_changed_input_is_neither_resumed_nor_reused(monkeypatch):
    path = wb.save(wb.load("nile"), "river.nc")
    invoke_command("run", "toy", path)
    done = wait_for_newest_run()
    assert find_identical_run(done.request, wb.load(path)).id == done.id
    assert not find_identical_run(
        replace(done.request, settings=done.request.settings | {"seed": 1}), wb.load(path)
    )
    interrupted = create_interrupted_run("toy", path, monkeypatch, 3)
    wb.save(wb.load("nile") + 1, "changed.nc").replace(path)
    assert not find_identical_run(done.request, wb.load(path))
    assert "has changed since" in invoke_command("runs", "resume", interrupted.id, succeeds=False)


def test_a_truncated_checkpoint_is_ignored_and_objects_are_rejected(monkeypatch):
    run = create_interrupted_run("toy", None, monkeypatch, 3)
    for path in run.checkpoint_directory.glob("*.npz"):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match="allow_pickle"):
        checkpoints.StoredRunProgress(run, wb.load("nile"), print).checkpoint(
            "x", lambda: {"a": {}}, final=True
        )
    run.reopen(None)
    assert not compare_results(wb.run("toy"), execute_run(run))


def test_a_lazy_recording_is_referenced_unless_it_was_modified(monkeypatch):
    path = wb.save(wb.load("resting-fmri"), "rest.nc")
    monkeypatch.setattr(lifecycle, "load_recording", lambda study, data, options: data)
    lazy = wb.load(path).chunk()
    whole, part = (
        create_run(get_study("toy"), data, {}, {}, None) for data in (lazy, lazy.isel(channel=[3]))
    )
    assert whole.source == str(path.resolve())
    assert wb.load(part.source).sizes["channel"] == 1


@pytest.mark.parametrize(
    ("fault", "message"), [("memory", "out of GPU memory; lower steps=5"), ("refuse", "steps=5 is refused")]
)
def test_failures_state_the_remedy(fault, message):
    assert message in invoke_command("run", "toy", "--fault", fault, succeeds=False)
    assert message in wait_for_newest_run().get_status().error


def test_a_failed_write_is_reported_and_the_run_resumes():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    invoke_command("run", "toy", "--out", "fit.nc")
    earlier = wb.load("fit.nc")
    process = spawn_command(
        "run", "toy", "--padding-bytes", 2_000_000, "--out", "fit.nc", preexec_fn=limit_file_size
    )
    output = process.communicate()[0]
    assert (process.returncode, "could not write" in output, "Traceback" in output) == (1, True, False), (
        output
    )
    failed, first = list_runs()
    for path in ("fit.nc", first.result_path):
        xr.testing.assert_identical(wb.load(path), earlier)
    assert not list(failed.directory.glob("*.nc"))
    invoke_command("runs", "resume", failed.id)
    assert (wb.load(failed.result_path)["first_step"] == 6).all()


def test_a_full_disk_is_reported_with_earlier_results_intact(workspace):
    workspace.mkdir()
    unshare_command = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1m none "$WORKBENCH_HOME"'
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare_command, mount], capture_output=True).returncode
    ):
        pytest.skip("needs a private mount for a small disk")
    script = f"""{mount}; w="$0 -m workbench"; $w run toy --out first.nc
        $w run toy --padding-bytes 2000000 --kernel workbench; cp -r "$WORKBENCH_HOME/runs" copy"""
    output = subprocess.run([*unshare_command, script, sys.executable], capture_output=True, text=True).stderr
    shutil.copytree("copy", workspace / "runs")
    failed, first = list_runs()
    assert "No space left on device" in output
    assert "No space left on device" in failed.get_status().error
    xr.testing.assert_identical(wb.load(first.result_path), wb.load("first.nc"))


def test_other_ranks_compute_and_write_nothing(tmp_path, workspace, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert invoke_command("run", "toy", "--call-log", "calls") == ""
    assert os.listdir(tmp_path) == ["calls"]  # noqa: PTH208
    monkeypatch.delenv("WORLD_SIZE")  # then RANK is only a variable of somebody's script
    assert "Saved toy.nc" in invoke_command("run", "toy")


def test_a_default_name_does_not_overwrite_a_file_created_during_the_fit(tmp_path):
    assert "Saved toy-2.nc" in invoke_command("run", "toy", "--call-log", "toy.nc")
    assert (tmp_path / "toy.nc").read_text().startswith("0 ")


def test_rerun_takes_a_stored_run_and_a_moved_input(tmp_path):
    path = wb.save(wb.load("nile"), tmp_path / "river.nc")
    invoke_command("run", "toy", path)
    run = wait_for_newest_run()
    assert invoke_command("rerun", run.id) == invoke_command("rerun", run.directory) == "The numbers agree.\n"
    assert "not a result of the pairs study" in invoke_command("evidence", "card", run.id, succeeds=False)
    path.rename("moved.nc")
    assert "--data FILE" in invoke_command("rerun", "toy.nc", succeeds=False)
    assert "agree" in invoke_command("rerun", "toy.nc", "--data", "moved.nc")


def test_a_result_from_the_cpu_is_rerun_there(monkeypatch):
    result, used_devices = wb.run("toy", device="cpu"), []
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    monkeypatch.setattr(
        compute, "call_study", lambda study, data, settings, device, _: used_devices.append(device) or result
    )
    rerun_result(result, None, Progress())
    assert used_devices == ["cpu"]


def test_newly_missing_values_are_counted():
    old, new = (xr.Dataset({"x": ("step", [1.0, last])}) for last in (2.0, np.nan))
    assert compare_results(old, new) == {"x": "1 of 2 values are missing in only one"}


def test_a_dry_run_and_bad_input_leave_no_run():
    assert invoke_command("run", "toy", "--steps", 9, "--dry-run") == "9 steps from the mean of 100 values\n"
    assert "channel: 31" in invoke_command("run", "kalman", "--dry-run")
    for kernel_options in ([], ["--kernel", "workbench"]):
        assert "there is no file" in invoke_command("run", "toy", "lost.csv", *kernel_options, succeeds=False)
    assert not list_runs()


def test_the_tracker_keeps_a_short_curve_and_estimates_the_time_left(monkeypatch):
    clock, progress_tracker = iter(np.arange(10_001) / 2), tracker.ProgressTracker()
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "time", type("Clock", (), {"monotonic": clock.__next__}))
        progress_tracker(Update("Before", 1, 1, 5.0))
        for step in range(10_000):
            progress_tracker(Update("EM", step, 10_099, np.float32(step)))
    snapshot = json.loads(json.dumps(progress_tracker.get_snapshot()))
    (curve,) = snapshot["curves"]
    assert (curve[0], curve[-1]) == ([0, 0], [9999, 9999])
    assert 100 <= len(curve) <= 200
    assert tracker.format_progress(snapshot) == "EM: 9,999 of 10,099, up to 50 s left"


def test_a_preview_is_written_only_while_the_run_is_watched():
    run, updates = create_run(get_study("toy"), None, {}, {}, None), []
    progress = checkpoints.StoredRunProgress(run, None, updates.append)
    for is_watched in (False, True):
        if is_watched:
            run.watch_flag_path.touch()
        progress("Walk", 1, 2, None, lambda: xr.Dataset({"path": ("step", [1.0])}))
        assert run.preview_path.exists() == is_watched
    assert len(updates) == 2
