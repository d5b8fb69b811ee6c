import json
import signal
import sys
import tempfile
import venv
from dataclasses import replace

import nbformat
import psutil
import pytest
import xarray as xr

import workbench as wb
from tests.runs.helpers import (
    get_listening_addresses,
    has_checkpoint,
    has_exited,
    invoke_command,
    spawn_command,
    wait_for_newest_run,
    wait_until,
)
from workbench.core.devices import count_gpus
from workbench.core.progress import SILENT
from workbench.core.registry import get_study
from workbench.kalman import StateSpace
from workbench.runs.kernels import get_default_kernel, launch_run, probe_kernel
from workbench.runs.lifecycle import create_run, execute_and_wait
from workbench.runs.report import make_report
from workbench.runs.rerun import compare_results
from workbench.runs.run_store import list_runs

pytestmark = pytest.mark.usefixtures("no_leaked_processes")


def launch_toy_run(**settings):
    run = create_run(get_study("toy"), None, {}, settings, "workbench")
    launch_run(run, "workbench")
    return run


def test_a_kernel_matches_the_in_process_result_on_in_memory_data():
    recording = StateSpace.random(2, 5, seed=1).sample(200).assign_attrs(checked=True, notes=None)
    in_process = wb.run("kalman", recording, states=2)
    assert not list_runs()
    in_kernel = wb.run("kalman", recording, states=2, kernel="workbench")
    xr.testing.assert_equal(in_process, in_kernel)
    assert (in_kernel.attrs["device"], in_kernel.attrs["source_hash"]) == (
        "cpu",
        in_process.attrs["source_hash"],
    )
    assert "agree" in invoke_command("rerun", wait_for_newest_run().result_path)


def test_a_killed_kernel_fails_the_run_which_resumes_to_the_uninterrupted_result():
    run = launch_toy_run(steps=400, pause=0.01, seed=3)
    wait_until(lambda: len(list(run.checkpoint_directory.glob("[!.]*.npz"))) == 2)
    kernel = psutil.Process(run.get_status().process["pid"])
    assert not get_listening_addresses(kernel)
    kernel.kill()
    wait_until(lambda: has_exited(kernel))
    assert run.get_status().state == "failed"
    assert "Computing on" in invoke_command("runs", "open", run.id)

    invoke_command("runs", "resume", run.id, "--out", "resumed.nc")
    resumed = wb.load("resumed.nc")
    assert (resumed["first_step"] > 1).all()
    assert not compare_results(wb.run("toy", steps=400, seed=3), resumed)
    assert not run.checkpoint_directory.exists()
    assert (run.directory / "ends.txt").exists()


def test_fits_queue_in_order_and_cancel_releases_the_lock():
    first = launch_toy_run(steps=10_000, pause=0.05)
    wait_until(lambda: first.get_status().progress)
    second = launch_toy_run(steps=10_000, pause=0.05)
    wait_until(lambda: second.get_status().state == "queued")
    third = launch_toy_run()
    wait_until(lambda: third.get_status().state == "queued")
    kernel = psutil.Process(first.get_status().process["pid"])
    assert "cancel it before" in invoke_command("runs", "delete", first.id, succeeds=False)
    assert "only a cancelled or failed" in invoke_command("runs", "resume", first.id, succeeds=False)

    invoke_command("runs", "cancel", first.id)
    assert has_exited(kernel)
    wait_until(lambda: second.get_status().progress)
    assert [run.get_status().state for run in (first, third)] == ["cancelled", "queued"]
    second.cancel()
    wait_until(lambda: third.get_status().state == "done")


def test_an_interrupted_command_cancels_its_kernel():
    process = spawn_command("run", "toy", "--steps", 10_000, "--pause", 0.05, "--kernel", "workbench")
    wait_until(lambda: has_checkpoint(wait_for_newest_run()))
    (kernel,) = process.children()
    process.send_signal(signal.SIGINT)
    assert f"workbench runs resume {wait_for_newest_run().id}" in process.communicate()[0]
    assert has_exited(kernel)
    assert wait_for_newest_run().get_status().state == "cancelled"


def test_a_run_cancelled_before_its_kernel_starts_never_computes():
    run = create_run(get_study("toy"), None, {}, {}, "workbench")
    run.cancel()
    with pytest.raises(wb.WorkbenchError, match="cancelled"):
        execute_and_wait(run, SILENT)
    assert not run.result_path.exists()


def test_kernels_are_registered_and_probed(tmp_path, monkeypatch):
    assert get_default_kernel() == "workbench"
    assert "does not see GPU 99" in invoke_command("kernels", "add", "far", "--gpu", 99)
    spec = json.loads((tmp_path / "jupyter/kernels/far/kernel.json").read_text())
    assert (spec["argv"][0], spec["env"]["CUDA_VISIBLE_DEVICES"]) == (sys.executable, "99")
    assert get_default_kernel() == "far"
    venv.create(tmp_path / "bare", symlinks=True)
    invoke_command("kernels", "add", "bare", "--python", tmp_path / "bare/bin/python")
    descriptions = dict(line.split(maxsplit=1) for line in invoke_command("kernels").splitlines())
    assert descriptions["far"].startswith("cpu")
    assert "No module named ipykernel_launcher" in descriptions["bare"]

    with pytest.raises(wb.WorkbenchError, match="finds no GPUs"):
        wb.run("toy", kernel="far", device="cuda")
    with pytest.raises(wb.WorkbenchError, match="did you mean 'far'"):
        wb.run("toy", kernel="farr")
    assert len(list_runs()) == 1
    assert "already a kernel" in invoke_command("kernels", "add", "workbench", succeeds=False)
    assert "cannot name a kernel" in invoke_command("kernels", "add", "../up", succeeds=False)
    assert "not a program" in invoke_command("kernels", "add", "lost", "--python", "nowhere", succeeds=False)


def test_a_kernel_without_the_workbench_is_reported(tmp_path):
    blocking_code = (
        "import sys, runpy; sys.modules['workbench'] = None; runpy._run_module_as_main('ipykernel')"
    )
    spec = {"argv": [sys.executable, "-c", blocking_code, "-f", "{connection_file}"], "language": "python"}
    (directory := tmp_path / "jupyter/kernels/other").mkdir(parents=True)
    (directory / "kernel.json").write_text(json.dumps(spec | {"display_name": "Other"}))
    for command_name in ("run", "report"):
        assert "not have the workbench installed" in invoke_command(
            command_name, "kalman", "--kernel", "other", succeeds=False
        )
    assert wait_for_newest_run().get_status().state == "failed"


def test_a_report_is_made_in_the_named_kernel(tmp_path, capfd):
    invoke_command("report", "kalman", "nile", "--states", 1, "--kernel", "python3")
    assert "Provenance" in (tmp_path / "kalman.html").read_text()
    assert "encryption" not in capfd.readouterr().err


def test_kernels_start_with_a_long_tmpdir_and_a_report_listens_on_no_port(tmp_path, monkeypatch):
    (long_directory := tmp_path / ("job-" + "0" * 110)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert probe_kernel("workbench", "1 + 1") == 2

    checks = """
import multiprocessing, psutil, workbench as wb
result = wb.run("toy", progress=False)
assert not psutil.Process().net_connections("inet")
child = multiprocessing.get_context("fork").Process(target=print, args=["forked"], kwargs={"flush": True})
child.start()
child.join(60)
assert child.exitcode == 0
"""
    cells = [
        nbformat.v4.new_code_cell("data = None", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(checks),
        nbformat.v4.new_code_cell("wb.view(result)"),
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "checks.ipynb")
    study = replace(get_study("toy"), tutorial=tmp_path / "checks.ipynb")
    assert b"Provenance" in make_report(study, None, {}, {})


@pytest.mark.skipif(not count_gpus(), reason="needs a GPU")
def test_a_gpu_kernel_computes_there_one_fit_at_a_time():
    assert "cuda:0" in invoke_command("kernels", "add", "card", "--gpu", 0)
    first = create_run(get_study("toy"), None, {}, {"steps": 10_000, "pause": 0.05}, "card")
    launch_run(first, "card")
    wait_until(lambda: first.get_status().progress)
    second = create_run(get_study("toy"), None, {}, {}, "card")
    launch_run(second, "card")
    wait_until(lambda: second.get_status().state == "queued")
    first.cancel()
    wait_until(lambda: second.get_status().state == "done")
    assert wb.load(second.result_path).attrs["device"] == "cuda:0"
