"""Each study's result on its default example, cached until the code, data or libraries change."""

import contextlib
import hashlib
from functools import cache
from pathlib import Path

import xarray as xr
from filelock import FileLock

from workbench.core.errors import WorkbenchError
from workbench.core.paths import get_workspace_directory
from workbench.core.progress import SILENT, Progress
from workbench.core.results import build_provenance
from workbench.core.study import Study
from workbench.io.netcdf import read_netcdf, write_netcdf
from workbench.runs.compute import build_settings, compute_result, load_recording
from workbench.runs.source_hash import hash_study_source


def _get_cache_path(study: Study) -> Path:
    library_versions = build_provenance(study.name, {}, None, "cpu")["versions"]
    key = hashlib.sha256((hash_study_source(study) + library_versions).encode()).hexdigest()[:12]
    return get_workspace_directory("cache", study.name) / f"{key}.nc"


@cache
def _read_cached_result(path: Path) -> xr.Dataset:
    return read_netcdf(path)


def is_example_cached(study: Study) -> bool:
    return _get_cache_path(study).exists()


def get_example_result(study: Study, progress: Progress = SILENT) -> xr.Dataset:
    """Return the study's result on its default example. Callers share its arrays."""
    path = _get_cache_path(study)
    with FileLock(path.with_name("lock")):
        with contextlib.suppress(WorkbenchError):  # a damaged cache is recomputed
            if path.exists():
                return _read_cached_result(path).copy()
        recording = load_recording(study, None)
        result = compute_result(study, recording, build_settings(study, recording, {}), progress)
        for stale_path in path.parent.rglob("*.nc"):
            stale_path.unlink()
        write_netcdf(result, path)
        return _read_cached_result(path).copy()
