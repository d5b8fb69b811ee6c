import io
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.runs.helpers import wait_until
from workbench.commands.main import COMMANDS, main
from workbench.core import progress
from workbench.core.registry import get_studies
from workbench.runs.notebooks import copy_notebooks

SLOW_MODULES = {"xarray", "pandas", "scipy", "scipy.optimize", "scipy.stats", "numba", "torch"}
SLOW_MODULES |= {"dask", "distributed", "jupyter_client", "panel", "bokeh", "holoviews", "pynwb"}


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def write_table(path, seed=0):
    walks = np.random.default_rng(seed).standard_normal((80, 2)).cumsum(axis=0)
    np.savetxt(path, np.column_stack([np.arange(80), walks]), delimiter=",", header="time,a,b", comments="")


def run_in_subprocess(*commands):
    """Return the output of the commands, and the slow modules that they import."""
    script = (
        "import sys; from workbench.commands.main import main\n"
        f"for command in {commands}: main(command.split(), standalone_mode=False)\n"
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    *output, modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    return "\n".join(output), SLOW_MODULES & set(modules.split())


def test_help_and_listings_import_nothing_slow():
    commands = [*COMMANDS, "sweep kalman", "report kalman", *(f"run {study}" for study in get_studies())]
    output, slow_modules = run_in_subprocess("runs", *(f"{arguments} --help" for arguments in commands))
    assert "--states N" in output
    assert not slow_modules


def test_quick_studies_import_only_what_they_need(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("walk.csv")
    output, slow_modules = run_in_subprocess("run kalman walk.csv --states 2", "run bci", "run planning")
    assert output.count("Saved") == 3
    assert slow_modules <= {"xarray", "pandas", "scipy", "numba"}
    assert run_in_subprocess("run predictive --epochs 1")[1] <= {"xarray", "pandas", "scipy", "numba"}


def test_run_then_rerun_notices_a_changed_input(invoke, tmp_path):
    write_table("walk.csv")
    assert "Saved fit.nc" in invoke("run", "kalman", "walk.csv", "--states", "2", "--out", "fit.nc").output
    assert wb.load("fit.nc").equals(wb.run("kalman", "walk.csv", states=2))
    outcome = invoke("rerun", "fit.nc")
    assert (outcome.exit_code, "The numbers agree" in outcome.output) == (0, True)
    write_table("walk.csv", seed=1)
    outcome = invoke("rerun", "fit.nc")
    assert outcome.exit_code == 1
    assert "has changed" in outcome.output
    assert "forecast_mean: differs" in outcome.output


def test_a_default_name_never_replaces_a_result(invoke, tmp_path):
    for _ in range(2):
        invoke("run", "kalman", "nile")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kalman-2.nc", "kalman.nc"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run kalmann", "did you mean 'kalman'"),
        ("run --states 2 kalman", "name the study before --states"),
        ("run input.nc kalman", "name the study before input.nc"),
        ("run kalman ''", "DATA is empty"),
        ("run bci --channels a", "none was given"),
        ("run bci --channels a --kernel workbench", "none was given"),
        ("run kalman --stats 2", "--states"),
        ("run kalman --states two", "states='two' must be a whole number"),
        ("run kalman --states 40", "states=40 is more than the 31 channels"),
        ("run kalman --horizon 0", "must be at least 1"),
        ("run kalman nil", "did you mean 'nile'"),
        ("run kalman absent.csv", "there is no file"),
        ("run kalman nile --out nowhere/fit.nc", "nowhere does not exist"),
        ("run kalman input.nc --out input.nc", "is the input"),
        ("run kalman --device tpu", "device='tpu'"),
        ("report kalman --states 40", "states=40 is more than the 31 channels"),
        ("rerun input.nc", "not a result"),
        ("app --address 0.0.0.0", "needs a login"),
    ],
)
def test_invalid_input_gets_a_one_line_error_and_writes_nothing(invoke, tmp_path, arguments, message):
    wb.save(wb.load("nile"), "input.nc")
    outcome = invoke(*shlex.split(arguments))
    assert outcome.exit_code != 0
    assert message in outcome.stderr
    assert len(outcome.stderr.strip().splitlines()) == 1
    assert os.listdir() == ["input.nc"]  # noqa: PTH208


def test_a_read_only_directory_is_rejected_before_the_fit(invoke, tmp_path, monkeypatch):
    # Permissions would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: not tmp_path.samefile(path))
    outcome = invoke("run", "kalman")
    assert (outcome.stdout, "is read-only" in outcome.stderr) == ("", True)


def test_a_terminal_shows_the_compilation_notice(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_COMPILE_NOTICE_DELAY_SECONDS", 0.6)  # the bar itself waits half a second
    with progress.open_progress(True):
        wait_until(lambda: "compiled at its first use" in terminal.getvalue(), 10)


def test_lab_keeps_the_users_edits(tmp_path):
    (tmp_path / "kalman.ipynb").write_text("mine")
    copy_notebooks(tmp_path)
    assert (tmp_path / "kalman.ipynb").read_text() == "mine"
    assert {path.stem for path in tmp_path.iterdir()} == set(get_studies())
