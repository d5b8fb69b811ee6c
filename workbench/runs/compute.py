"""Compute a study's result in this process. Nothing is written to disk."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from workbench.core.backend import is_gpu_memory_error
from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.results import build_assessment, build_provenance, is_result
from workbench.core.settings import ScreenedSettings, StudySettings, format_value
from workbench.core.study import Study
from workbench.evaluation.artefacts import describe_artefacts, mask_artefacts
from workbench.io.examples import get_examples
from workbench.io.loading import load
from workbench.runs.arguments import resolve_data
from workbench.runs.source_hash import is_builtin


def load_recording(
    study: Study, data: Any, read_options: Mapping[str, Any] | None = None
) -> xr.Dataset | None:
    """Return `data` or the study's default example as a recording, or None for a simulation."""
    if (data := resolve_data(study, data, read_options)) is None:
        return None
    recording = load(data, **(read_options or {}))
    if is_result(recording):
        raise WorkbenchError(f"this is a result of {recording.attrs['study']}, not a recording")
    return recording


def build_example_settings(study: Study, example: str | None, values: Mapping[str, Any]) -> StudySettings:
    """Return settings from `values`, then their preset, then the example's settings, then the defaults."""
    examples = get_examples() if example else {}
    example_values = examples[example].settings.get(study.name, {}) if example in examples else {}
    preset_values = study.settings.presets.get(values.get("preset"), {})
    return study.settings(**{**example_values, **preset_values, **values})


def build_settings(study: Study, recording: xr.Dataset | None, values: Mapping[str, Any]) -> StudySettings:
    """Return `build_example_settings` for the example that `recording` was loaded from, if any."""
    example = None if recording is None else recording.attrs.get("example")
    return build_example_settings(study, example, values)


def make_attrs_serializable(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `attrs` as netCDF accepts them: booleans as integers, and without None or mappings."""
    return {
        name: int(value) if isinstance(value, bool) else value
        for name, value in attrs.items()
        if not isinstance(value, Mapping | None)
    }


def _make_out_of_memory_error(error: Exception, settings: StudySettings) -> WorkbenchError | None:
    """Return a clear error if `error` is an allocation failure."""
    is_gpu_error = is_gpu_memory_error(error)
    if not (is_gpu_error or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
        return None
    remedy = "select fewer channels or a shorter time"
    if name := settings.memory_setting:
        remedy = f"lower {name}={format_value(getattr(settings, name))}, or {remedy}"
    return WorkbenchError(f"out of {'GPU ' if is_gpu_error else ''}memory; {remedy}")


def call_study(
    study: Study, recording: xr.Dataset | None, settings: StudySettings, device: str, progress: Progress
) -> xr.Dataset:
    """Return the output of `study.run` on a resolved `device`, without provenance."""
    artefacts = xr.Dataset()
    try:
        if recording is not None:
            if isinstance(settings, ScreenedSettings) and settings.screen_artefacts:
                recording, artefacts = mask_artefacts(recording)
            # A plugin may write to its input. The built-in studies do not, which saves copying the values.
            recording = recording.copy(deep=not is_builtin(study))
        result = study.run(recording, settings.replace(device=device), progress)
    except (MemoryError, RuntimeError) as error:
        if memory_error := _make_out_of_memory_error(error, settings):
            raise memory_error from error
        raise
    if not isinstance(result, xr.Dataset):
        raise WorkbenchError(
            f"run of the study {study.name!r} returned {type(result).__name__}; "
            "it must return an xarray.Dataset"
        )
    return result.assign(artefacts)


def compute_result(
    study: Study, recording: xr.Dataset | None, settings: StudySettings, progress: Progress = SILENT
) -> xr.Dataset:
    """Return the study's result, with its provenance, scores and conclusion as attributes."""
    device = select_device(settings, recording)
    result = call_study(study, recording, settings, device, progress)
    # xarray's operations pass the recording's attributes on, and "grid" would mark the result as a sweep.
    result.attrs.pop("grid", None)
    if recording is not None:
        inherited = {name: result.attrs.pop(name) for name in recording.attrs if name in result.attrs}
        result.attrs |= make_attrs_serializable(inherited)
    result.attrs |= build_provenance(study.name, settings.to_dict(), recording, device)
    result.attrs |= build_assessment(study, result)
    if "artefact_value" in result:
        result.attrs["conclusion"] += f" {describe_artefacts(result)}"
    return result
