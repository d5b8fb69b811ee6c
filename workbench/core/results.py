"""A result is one Dataset. Its attributes say how to compute it again, and how good it is."""

import hashlib
import json
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_number
from workbench.core.paths import hash_file
from workbench.core.registry import get_study
from workbench.core.schema import RecordingSchema
from workbench.core.settings import format_value
from workbench.core.study import Score, Study
from workbench.core.validation import validate_format_version

RESULT_FORMAT_VERSION = 1

_MAX_HASHED_SOURCE_BYTES = 2**31  # a larger file is usually read in part, and `source_hash` covers that part


def is_result(data: Any) -> bool:
    """Return whether `data` is the result of a run or of a sweep."""
    attrs = data.attrs if isinstance(data, xr.Dataset) else {}
    return "study" in attrs and isinstance(attrs.get("format_version"), int | np.integer)


def is_sweep(result: xr.Dataset) -> bool:
    return "grid" in result.attrs


def validate_result(result: xr.Dataset) -> xr.Dataset:
    """Return `result` if it is a result in a format that this release reads."""
    if not is_result(result):
        raise WorkbenchError("this is not a result; make one with wb.run or `workbench run`")
    validate_format_version("result", result.attrs["format_version"], RESULT_FORMAT_VERSION)
    return result


def hash_recording(recording: xr.Dataset) -> str:
    """Return the SHA-256 of a recording's names, shapes and values, independent of its file format."""
    digest = hashlib.sha256()
    for name, variable in sorted(recording.variables.items(), key=lambda item: str(item[0])):
        digest.update(repr((name, variable.dims, variable.shape)).encode())
        if variable.dtype.kind not in "biuf":
            digest.update(repr(variable.values.astype(str).tolist()).encode())
            continue
        # A lazy recording is read one trial at a time.
        for block in (trial.values for trial in variable) if variable.chunks else [variable.values]:
            digest.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@cache
def _get_library_versions() -> str:
    libraries = ("neuro-workbench", "numpy", "scipy", "numba", "torch", "xarray")
    return json.dumps({"python": platform.python_version(), **{name: version(name) for name in libraries}})


def parse_manifest(attrs: Mapping[Any, Any]) -> dict[str, str]:
    """Return the files' hashes by path. Another program's `manifest` attribute gives none."""
    try:
        return dict(json.loads(attrs["manifest"]))
    except (KeyError, TypeError, ValueError):
        return {}


def _describe_reading(metadata: Mapping[Any, Any]) -> dict[str, str]:
    """Return the reader's `notes`, and the `manifest` with the source's own hash, unless they are empty."""
    manifest, source = parse_manifest(metadata), Path(str(metadata.get("source", "")))
    is_file = source.is_absolute() and source.is_file()
    if is_file and str(source) not in manifest and source.stat().st_size <= _MAX_HASHED_SOURCE_BYTES:
        manifest[str(source)] = hash_file(source)
    attrs = {"notes": str(metadata.get("notes", "")), "manifest": json.dumps(manifest) if manifest else ""}
    return {name: text for name, text in attrs.items() if text}


def build_provenance(
    study_name: str, settings: dict[str, Any], recording: xr.Dataset | None, device: str
) -> dict[str, Any]:
    """Return the attributes that `workbench rerun` and `workbench.load_model` need."""
    metadata = {} if recording is None else recording.attrs
    return {
        "study": study_name,
        "settings": json.dumps(settings),
        "source": "" if recording is None else str(metadata.get("source", "memory")),
        "source_hash": "" if recording is None else hash_recording(recording),
        "read_options": metadata.get("read_options", "{}"),
        "credit": str(metadata.get("credit", "")),
        "simulated": int(recording is None or bool(metadata.get("simulated", 0))),
        "versions": _get_library_versions(),
        "device": device,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "format_version": RESULT_FORMAT_VERSION,
        **_describe_reading(metadata),
        **({} if recording is None else RecordingSchema.from_recording(recording).to_attrs()),
    }


def compute_metrics(study: Study, result: xr.Dataset) -> dict[str, float]:
    """Return the study's key figures; by default, the numeric scalar variables of `result`."""
    if study.metrics:
        return {name: float(value) for name, value in study.metrics(result).items()}
    return {
        str(name): float(v) for name, v in result.data_vars.items() if not v.ndim and v.dtype.kind in "biuf"
    }


def _compute_scores(study: Study, result: xr.Dataset) -> list[Score]:
    if not study.scores:
        return [Score(study.name, "model", *metric) for metric in compute_metrics(study, result).items()]
    scores = study.scores(result)
    return [Score(str(s.name), s.kind, str(s.metric), *map(float, (s.value, s.low, s.high))) for s in scores]


def _compute_conclusion(study: Study, result: xr.Dataset) -> str:
    if study.conclusion:
        return study.conclusion(result)
    scores = _compute_scores(study, result)
    if all(score.kind == "model" for score in scores):
        return f"{study.title} has no baseline or control, so this result has not been evaluated."
    metric = scores[0].metric
    values = ", ".join(f"{s.name} {format_number(s.value)} ({s.kind})" for s in scores if s.metric == metric)
    return f"Scores on {metric}: {values}."


def _describe_methods(study: Study, result: xr.Dataset) -> str:
    if study.methods:
        return study.methods(result)
    settings = json.loads(result.attrs["settings"])
    arguments = ", ".join(f"{name}={format_value(value)}" for name, value in settings.items())
    return f"{study.title} was run with {arguments}."


def build_assessment(study: Study, result: xr.Dataset) -> dict[str, str]:
    """Return the attributes that describe a result, so that they can be read without its study installed."""
    return {
        "headline": json.dumps(compute_metrics(study, result)),
        "scores": json.dumps(_compute_scores(study, result)),
        "conclusion": _compute_conclusion(study, result),
        "methods": _describe_methods(study, result),
    }


def get_metrics(result: xr.Dataset) -> dict[str, float]:
    """Return the stored key figures by name."""
    return json.loads(result.attrs["headline"])


def get_conclusion(result: xr.Dataset) -> str:
    """Return the stored conclusion, or derive one for a result that has none. A sweep's is empty."""
    if "conclusion" in result.attrs or is_sweep(result):
        return result.attrs.get("conclusion", "")
    return _compute_conclusion(get_study(result.attrs["study"]), result)


def get_scores(result: xr.Dataset) -> pd.DataFrame:
    """Return the scores of a result's model, beside those of its baselines and controls.

    Parameters
    ----------
    result : xarray.Dataset
        A result of `workbench.run`, or a saved one opened with `workbench.load`.

    Returns
    -------
    pandas.DataFrame
        One row for each `Score`, with the columns ``name``, ``kind`` (``model``, ``baseline`` or
        ``control``), ``metric``, ``value``, ``low`` and ``high``. The last two bound a 95% interval, and are
        NaN where the study estimates none.
    """
    if is_sweep(validate_result(result)):
        raise WorkbenchError("get_scores takes the result of one run; a sweep's metrics are its variables")
    if "scores" in result.attrs:
        rows = json.loads(result.attrs["scores"])
    else:
        rows = _compute_scores(get_study(result.attrs["study"]), result)
    return pd.DataFrame(rows, columns=list(Score._fields))


def summary(result: xr.Dataset) -> str:
    """Return a result's conclusion and key figures as text.

    Parameters
    ----------
    result : xarray.Dataset
        A result of `workbench.run` or `workbench.sweep`.

    Returns
    -------
    str
        The conclusion, one key figure on each line, and notes on what the reader assumed, masked or left out.
    """
    metrics = {name.replace("_", " "): value for name, value in get_metrics(validate_result(result)).items()}
    width = max(map(len, metrics), default=0)
    lines = [f"{name:{width}}  {format_number(value)}" for name, value in metrics.items()]
    notes = [f"Note: {note}" for note in result.attrs.get("notes", "").splitlines()]
    return "\n".join([get_conclusion(result), *lines, *notes]).strip()
