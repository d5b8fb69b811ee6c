"""A built wheel works from an unrelated directory, with its notebooks, pages and examples."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

import workbench as wb
from tests.browser import read_page, start_app
from workbench.core.registry import get_studies

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_complete(tmp_path, monkeypatch):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
        assert not [name for name in archive.namelist() if "__pycache__" in name]
    for name in get_studies():
        assert (site / f"workbench/_bundled/notebooks/{name}.ipynb").is_file()
        assert (site / f"workbench/_bundled/dashboards/{name}.py").is_file()
    wb.run("kalman", "nile")
    for directory in ROOT.glob("workbench/**/__pycache__"):  # compiling again would take half a minute
        shutil.copytree(directory, site / directory.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pyc"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.fspath(site))

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True)

    assert run_python(
        "-c", "from workbench.core.paths import get_bundled_directory as get; print(get('data'))"
    ).startswith(str(site))
    run_python("-m", "workbench", "report", "kalman", "nile", "--out", "nile.html")
    assert "Shumway and Stoffer" in Path("nile.html").read_text(encoding="utf-8")
    with start_app() as app:
        assert "Kalman forecasts" in read_page(f"{app}/kalman?data=nile")
