"""A page shows an uploaded result as it was saved."""

import json
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.results import is_sweep
from workbench.core.study import Study


def read_saved_settings(study: Study, result: xr.Dataset, path: str) -> dict[str, Any]:
    """Return the settings of the result in `path`, or raise if the page of `study` cannot show it."""
    name = Path(path).name
    if is_sweep(result):
        raise WorkbenchError(f"{name} is a sweep, which pages do not show; open it with wb.load")
    if (saved_study := result.attrs["study"]) != study.name:
        raise WorkbenchError(f"{name} is a result of the study {saved_study}; upload it on that study's page")
    values, parameters = json.loads(result.attrs["settings"]), study.settings.get_parameters()
    return study.settings(**{key: value for key, value in values.items() if key in parameters}).to_dict()
