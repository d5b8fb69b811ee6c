import subprocess
import sys

import psutil
import pytest

import workbench as wb
from tests.runs.helpers import has_exited, wait_until
from workbench.core.registry import get_study
from workbench.runs.lifecycle import create_run, load_run_result

_APP_CODE = """
import pathlib, sys
from workbench.runs.run_store import Run
from workbench.runs.standby import STANDBY_KERNEL
STANDBY_KERNEL.start()
for line in sys.stdin:
    STANDBY_KERNEL.launch_run(Run(pathlib.Path(line.strip())), "workbench")
"""


@pytest.fixture
def app_process():
    """A process that keeps a standby kernel, and launches each run whose directory it reads."""
    with psutil.Popen([sys.executable, "-c", _APP_CODE], stdin=subprocess.PIPE, text=True) as process:
        yield process


def wait_for_kernel(app_process):
    return wait_until(app_process.children)[0]


def launch_run(app_process, study, **settings):
    """Return the run and the id of its process."""
    run = create_run(get_study(study), "nile", {}, settings, "workbench")
    print(run.directory, file=app_process.stdin, flush=True)
    wait_until(run.has_started)
    return run, run.get_status().process["pid"]


def assert_run_matches_this_process(run):
    wait_until(lambda: not run.get_status().is_active)
    assert load_run_result(run).equals(wb.run("kalman", "nile", states=1))


def test_the_waiting_kernel_takes_a_run_which_outlives_the_app(app_process):
    kernel = wait_for_kernel(app_process)
    run, pid = launch_run(app_process, "kalman", states=1)
    app_process.kill()
    assert pid == kernel.pid
    assert_run_matches_this_process(run)


def test_a_plugin_gets_a_fresh_kernel_and_the_idle_one_exits_with_the_app(app_process):
    kernel = wait_for_kernel(app_process)
    assert launch_run(app_process, "toy")[1] != kernel.pid
    app_process.kill()
    wait_until(lambda: has_exited(kernel))


def test_a_killed_kernel_loses_no_run_and_is_replaced(app_process):
    (kernel := wait_for_kernel(app_process)).kill()
    run, pid = launch_run(app_process, "kalman", states=1)
    assert_run_matches_this_process(run)
    wait_until(lambda: {child.pid for child in app_process.children()} - {kernel.pid, pid})
