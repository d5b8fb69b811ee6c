import inspect
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import param
import pytest
import xarray as xr
from playwright.sync_api import expect

import workbench as wb
from tests.runs.helpers import invoke_command, spawn_command
from workbench.core import registry
from workbench.runs.arguments import RESERVED_NAMES
from workbench.runs.notebooks import build_notebook, copy_notebooks
from workbench.runs.run_store import list_runs

UNGUARDED_SCRIPT = """
import param, xarray as xr, workbench as wb
from sibling_module import OFFSET

class Settings(wb.StudySettings):
    factor = param.Integer(1)

def run_study(recording, settings, progress):
    import sibling_module
    recording["signal"].values[:] *= settings.factor
    return xr.Dataset({"total": recording["signal"].sum() + sibling_module.OFFSET})

print("started")
study = wb.Study("scaling", "Scaling", Settings, run_study)
print(wb.sweep(study, xr.DataArray([1.0, 2.0, 3.0], dims="time"), {"factor": [2, 3]}, workers=1).total.values)
"""


@pytest.fixture(autouse=True)
def isolate_in_process_studies(monkeypatch):
    monkeypatch.setattr(registry, "_in_process_studies", {})


def make_study(run=lambda recording, settings, progress: recording, settings=wb.StudySettings):
    return wb.Study("uninstalled", "Uninstalled", settings, run)


def compute_moving_average(window):
    return np.convolve(wb.load("nile")["signal"].values.ravel(), np.ones(window) / window, "valid")


@pytest.mark.parametrize("options", [[], ["--kernel", "workbench"]])
def test_a_minimal_plugin_runs_from_the_command_line(options):
    assert "no baseline" in invoke_command("run", "smoothing", "nile", "--window", 3, *options)
    np.testing.assert_allclose(wb.load("smoothing.nc")["signal"][0, 2:, 0], compute_moving_average(3))
    assert "agree" in invoke_command("rerun", "smoothing.nc")


def test_help_lists_a_plugin_and_its_settings():
    assert "Moving average" in invoke_command("run", "--help")
    output = invoke_command("run", "smoothing", "--help")
    assert "Window length in samples" in output
    assert "simulation" not in output


def test_a_plugin_without_metrics_can_be_swept():
    assert "fit_seconds" in invoke_command(
        "sweep", "smoothing", "nile", "--grid", "window=2,3", "--workers", 1
    )
    assert wb.load("sweep.nc")["failure"].values.tolist() == ["", ""]
    assert "no metrics" in Path("sweep.html").read_text()


@pytest.mark.parametrize("command", ["run", "run --kernel workbench", "report", "sweep --grid window=1"])
def test_missing_data_are_an_error_without_a_default_example(command):
    name, *options = command.split()
    assert "no default_example" in invoke_command(name, "smoothing", *options, succeeds=False)
    assert not list_runs()


def test_every_study_gets_a_notebook_and_a_generated_one_runs(tmp_path):
    copy_notebooks(tmp_path / "lab")
    assert {path.stem for path in (tmp_path / "lab").iterdir()} == set(registry.get_studies())
    notebook, namespace = nbformat.read(tmp_path / "lab/smoothing.ipynb", as_version=4), {}
    nbformat.validate(notebook)
    exec("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"), namespace)
    assert namespace["result"].attrs["study"] == "smoothing"


def test_a_missing_or_unparameterised_tutorial_is_an_error(tmp_path):
    study = replace(make_study(), tutorial=tmp_path / "tutorial.ipynb")
    with pytest.raises(wb.WorkbenchError, match="cannot be read"):
        build_notebook(study, "nile", {}, {})
    nbformat.write(nbformat.v4.new_notebook(), study.tutorial)
    with pytest.raises(wb.WorkbenchError, match="tagged 'parameters'"):
        build_notebook(study, "nile", {}, {})


def test_a_report_leads_with_the_escaped_conclusion_and_scores(tab, tmp_path):
    invoke_command("report", "toy", "--steps", 7)
    tab.goto((tmp_path / "toy.html").as_uri())
    expect(tab.locator("h1")).to_have_text("Toy")
    expect(tab.locator("h1 + .conclusion")).to_have_text("Both <i>walks</i> took 7 steps.")
    model = wb.get_scores(wb.run("toy", steps=7)).iloc[0]
    expected = [f"{model.value:.0f}", f"{model.low:.0f} to {model.high:.0f}"]
    cells = tab.locator(".scores tr").nth(1).locator("td")
    expect(cells).to_have_text(["endpoint", "first <i>walk</i>", "model", *expected])
    expect(tab.get_by_text("8 positions")).to_be_visible()


def test_a_minimal_plugin_gets_a_report(tab, tmp_path):
    invoke_command("report", "smoothing", "nile", "--window", 3)
    tab.goto((tmp_path / "smoothing.html").as_uri())
    expect(tab.locator(".conclusion")).to_contain_text("no baseline")
    expect(tab.locator(".bk-Figure")).to_have_count(1)
    expect(tab.get_by_role("row", name="window 3")).to_be_visible()


def test_a_broken_plugin_is_reported_and_breaks_nothing_else(broken_plugin):
    output = spawn_command("run", "--help").communicate()[0]
    assert "a dependency is missing" in output
    assert "smoothing" in output
    assert "failed to import" in invoke_command("run", "broken", succeeds=False)
    assert "Saved toy.nc" in invoke_command("run", "toy")


def test_a_study_cannot_modify_the_recording_or_share_its_attributes(tmp_path):
    def run_and_modify_input(recording, settings, progress):
        recording["signal"].values[:] = 0
        recording.attrs["note"] = "modified"
        return recording

    recording = wb.load("nile").assign_attrs(grid="8x8", checked=True, notes=None)
    original = recording.copy(deep=True)
    result = wb.run(make_study(run_and_modify_input), recording)
    xr.testing.assert_identical(recording, original)
    assert result.attrs["source_hash"] == wb.run("toy").attrs["source_hash"]
    assert "no baseline" in wb.summary(wb.load(wb.save(result, tmp_path / "result.nc")))
    assert wb.get_scores(result).empty


def test_run_must_return_a_dataset():
    with pytest.raises(wb.WorkbenchError, match=r"returned DataArray; it must return an xarray\.Dataset"):
        wb.run(make_study(lambda recording, settings, progress: recording["signal"]), "nile")


def test_an_uninstalled_study_cannot_use_a_kernel():
    with pytest.raises(wb.WorkbenchError, match="not installed, so kernel='workbench'"):
        wb.run(make_study(), "nile", kernel="workbench")
    assert not list_runs()


def test_an_uninstalled_study_is_swept_from_a_script_without_a_main_guard(tmp_path):
    (directory := tmp_path / "scripts").mkdir()
    (directory / "sibling_module.py").write_text("OFFSET = 100")
    (directory / "script.py").write_text(UNGUARDED_SCRIPT)
    output = subprocess.check_output([sys.executable, directory / "script.py"], text=True)
    assert output == "started\n[112. 118.]\n"


def test_an_unpicklable_study_cannot_be_swept():
    lock = threading.Lock()
    with pytest.raises(wb.WorkbenchError, match="cannot be pickled"):
        wb.sweep(make_study(lambda *arguments: lock), "nile", {"seed": [0]})


@pytest.mark.parametrize("name", ["rate", "out", "kernel", "help"])
def test_a_reserved_setting_name_is_an_error(name):
    study = make_study(settings=type("Settings", (wb.StudySettings,), {name: param.Integer(1)}))
    with pytest.raises(wb.WorkbenchError, match=f"the setting '{name}'"):
        wb.run(study, "nile")
    assert f"the setting '{name}'" in invoke_command("run", study.name, "nile", succeeds=False)


def test_every_parameter_of_run_and_sweep_is_reserved():
    names = {name for function in (wb.run, wb.sweep) for name in inspect.signature(function).parameters}
    assert names - {"settings"} <= RESERVED_NAMES
