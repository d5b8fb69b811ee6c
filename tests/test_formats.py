"""What users stored in format 1 must open whole for ever. The files in `stored/` are never remade."""

import json
import zipfile
from pathlib import Path

import panel as pn
import pytest
from bokeh.document import Document
from click.testing import CliRunner

import workbench as wb
from workbench.commands.main import main
from workbench.core.registry import get_studies

STORED = Path(__file__).parent / "stored" / "format1"
FORMAT1_STUDIES = ["kalman", "planning", "dmbd", "bci", "pairs", "spikes", "predictive"]


@pytest.mark.parametrize("study", FORMAT1_STUDIES)
def test_a_stored_result_opens_and_draws(study):
    result = wb.load(STORED / f"{study}.nc")
    assert result.attrs["format_version"] == 1
    assert get_studies()[study].settings(**json.loads(result.attrs["settings"]))
    figures = get_studies()[study].metrics(result)
    assert {k: float(v) for k, v in figures.items()} == pytest.approx(
        json.loads(result.attrs["headline"]), nan_ok=True
    )
    assert len(wb.view(result).get_root(Document()).references()) > 100


def test_a_stored_sweep_opens_and_draws():
    swept = wb.load(STORED / "sweep.nc")
    assert swept["forecast_error"].sizes == {"horizon": 2}
    assert pn.panel(wb.view(swept)).get_root(Document()).references()


def test_a_stored_run_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path))
    with zipfile.ZipFile(STORED / "run.zip") as archive:
        archive.extractall(tmp_path / "runs")
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert "forecast error" in CliRunner().invoke(main, ["runs", "open", run_directory.name]).output


def test_a_newer_format_is_named(tmp_path):
    path = wb.save(wb.load(STORED / "kalman.nc").assign_attrs(format_version=99), tmp_path / "future.nc")
    with pytest.raises(wb.WorkbenchError, match=r"format 99.*upgrade"):
        wb.load(path)
