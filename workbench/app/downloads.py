"""The downloads of a study's page. Each holds what is on screen, even if that is out of date."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.app.fit_controller import FitOutcome
from workbench.core.study import Study
from workbench.io.results import save

Download = tuple[str, Callable[[Path], object]]  # a file's name, and the function that writes it


def _get_request(
    study: Study, result: xr.Dataset
) -> tuple[Study, str | None, dict[str, Any], dict[str, Any]]:
    attrs = result.attrs
    return study, attrs["source"] or None, json.loads(attrs["read_options"]), json.loads(attrs["settings"])


def _write_notebook(study: Study, result: xr.Dataset, path: Path) -> None:
    from workbench.runs.notebooks import write_notebook  # nbformat takes a second to import

    write_notebook(*_get_request(study, result), path)


def _write_report(study: Study, result: xr.Dataset, pinned: xr.Dataset | None, path: Path) -> None:
    from workbench.runs.report import make_report

    path.write_bytes(make_report(*_get_request(study, result), result=result, pinned=pinned))


def list_downloads(
    study: Study, outcome: FitOutcome, pinned: xr.Dataset | None
) -> dict[str, Download | None]:
    """Return the downloads by label. One that the result does not allow is None."""
    result = outcome.result
    downloads: dict[str, Download | None] = {"Result": (f"{study.name}.nc", partial(save, result))}
    if pinned is not None:
        downloads["Pinned result"] = f"{study.name}-pinned.nc", partial(save, pinned)
    # STUDY.ipynb is the user's copy of the tutorial.
    downloads["Notebook"] = f"{study.name}-analysis.ipynb", partial(_write_notebook, study, result)
    downloads["Report"] = f"{study.name}.html", partial(_write_report, study, result, pinned)
    if outcome.upload_path:  # the notebook's other cells could read whichever path the file names
        downloads["Report"] = None
    return downloads
