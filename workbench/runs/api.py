"""`wb.run`, `wb.view` and `wb.load_model`."""

from typing import Any

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.model import Model
from workbench.core.progress import ProgressChoice, open_progress
from workbench.core.registry import get_study
from workbench.core.results import is_sweep, validate_result
from workbench.core.study import Study
from workbench.io.loading import load
from workbench.runs.arguments import split_keywords
from workbench.runs.compute import build_settings, compute_result, load_recording


def run(
    study: str | Study,
    data: Any = None,
    *,
    kernel: str | None = None,
    progress: ProgressChoice = True,
    **settings: Any,
) -> xr.Dataset:
    """Run a study on a recording, and return its result.

    Parameters
    ----------
    study : str or Study
        The name of an installed study, such as ``"kalman"``, or a `Study`, which need not be installed.
    data : path, str, array, DataFrame or xarray object, optional
        Anything that `load` takes; an array is shaped (time, channel) or (trial, time, channel). By default,
        the study's example or simulation.
    kernel : str, optional
        The name of a Jupyter kernel to compute in. That makes a stored run, which outlives this process, and
        needs an installed study. By default, the study runs in this process and nothing is written.
    progress : bool, callable or Progress, default True
        True draws a progress bar, and False is silent. A function receives each update, as a named tuple of
        ``stage``, ``done``, ``total``, ``objective`` and ``preview``.
    **settings
        The study's settings, which ``workbench run STUDY --help`` lists, and the options of `load`.

    Returns
    -------
    xarray.Dataset
        The study's variables. Its attributes hold the conclusion, scores, settings and provenance.

    Raises
    ------
    WorkbenchError
        If the study, the data or a setting is not valid.

    See Also
    --------
    summary, get_scores, view, save, load_model, sweep
    """
    study = get_study(study)
    read_options, settings = split_keywords(study, settings)
    with open_progress(progress) as reporter:
        if kernel is not None:
            from workbench.runs.lifecycle import create_run, execute_and_wait

            return execute_and_wait(create_run(study, data, read_options, settings, kernel), reporter)
        recording = load_recording(study, data, read_options)
        return compute_result(study, recording, build_settings(study, recording, settings), reporter)


def load_result(result: Any) -> xr.Dataset:
    return validate_result(result if isinstance(result, xr.Dataset) else load(result))


def view(result: Any) -> Any:
    """Return the plots of a result or a sweep.

    Parameters
    ----------
    result : xarray.Dataset or path
        A result of `run` or `sweep`, or the path of a saved one.

    Returns
    -------
    panel.Column
        The study's views, or a sweep's metrics against its grid. A notebook displays it.
    """
    result = load_result(result)
    if is_sweep(result):
        from workbench.runs.sweep_view import build_sweep_view

        return build_sweep_view(result)
    from workbench.plotting.sections import stack_sections

    return stack_sections(result)


def load_model(result: Any) -> Model:
    """Return the fitted model that a result holds.

    Parameters
    ----------
    result : xarray.Dataset or path
        A result of `run`, or the path of a saved one.

    Returns
    -------
    Model
        The model, whose ``predict`` and ``score`` take new recordings and match their channels by name.

    Raises
    ------
    WorkbenchError
        If `result` is a sweep, or its study stores no model.
    """
    result = load_result(result)
    if is_sweep(result):
        raise WorkbenchError("a sweep holds no fitted model; call wb.run with the settings of one point")
    study = get_study(result.attrs["study"])
    if not study.load_model:
        raise WorkbenchError(f"a result of the study {study.name!r} holds no fitted model")
    return study.load_model(result)
