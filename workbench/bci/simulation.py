"""Simulation of a whole run, as a labelled result."""

import json
import math
from typing import Any

import numpy as np
import xarray as xr

from workbench.bci.draws import DrawGenerator, Draws, Initial
from workbench.bci.model import Learner
from workbench.bci.residuals import compute_residuals
from workbench.bci.rule import TRACE_NAMES
from workbench.bci.settings import MAX_FULL_RESOLUTION_DAYS, POPULATIONS, Settings
from workbench.bci.signatures import compute_error_change
from workbench.bci.summary import DailySummary
from workbench.core.progress import SILENT, Progress
from workbench.evaluation.metrics import divide_or_nan

SAMPLE_SIZE = 400  # the steps of the last day that every result stores, to plot dendrite against soma
_BLOCK_CELLS = 64  # keeps the regression's temporary arrays in the cache
_TRAJECTORY_DIMS = ("day", "episode", "step")
_PARAMETER_DIMS = {"W": ("cell", "input"), "A": ("cell", "feature"), "P": ("cell",), "P_bias": ("cell",)}


def get_trace_rows(error: np.ndarray) -> np.ndarray:
    """Return the trace buffer's row for each (episode, step). An ended episode repeats its last row."""
    active = np.isfinite(error)
    order = active.T.cumsum().reshape(active.T.shape).T - 1
    return np.maximum.accumulate(np.where(active, order, 0), axis=1)


def _allocate_variables(settings: Settings, learner: Learner) -> dict[str, tuple]:
    """Return the zeroed variables that are filled day by day."""
    stored_fraction = 1 if settings.record else min(1, MAX_FULL_RESOLUTION_DAYS / settings.days)
    shape = (
        settings.days,
        math.ceil(stored_fraction * settings.episodes_per_day),
        settings.steps_per_episode,
    )
    variables: dict[str, tuple] = {
        "cursor": (_TRAJECTORY_DIMS, np.zeros(shape), {"target": settings.target}),
        "success_step": (_TRAJECTORY_DIMS[:2], np.zeros(shape[:2], np.int32)),
    }
    if settings.record:
        variables["step_error"] = _TRAJECTORY_DIMS, np.zeros(shape)
        variables |= {
            name: ((*_TRAJECTORY_DIMS, "cell"), np.zeros((*shape, settings.cell_count)))
            for name in TRACE_NAMES
        }
        for name, dims in _PARAMETER_DIMS.items():
            variables[f"{name}_by_day"] = (
                ("day", *dims),
                np.zeros((settings.days, *getattr(learner, name).shape)),
            )
    return variables


def _record_steps(arrays: dict[str, np.ndarray], day: int, learner: Learner, traces: np.ndarray) -> None:
    active, rows = np.isfinite(learner.day_state.error), get_trace_rows(learner.day_state.error)
    fill_values = {"base_soma": np.nan, "dendrite": np.nan, "innovation": 0}
    for name, values in zip(TRACE_NAMES, traces, strict=True):
        values.take(rows, axis=0, out=arrays[name][day], mode="clip")
        if name in fill_values:
            arrays[name][day][~active] = fill_values[name]
    arrays["step_error"][day] = learner.day_state.error
    for name in _PARAMETER_DIMS:
        arrays[f"{name}_by_day"][day] = getattr(learner, name)


def build_sample_variables(
    soma: np.ndarray, dendrite: np.ndarray, error_change: np.ndarray
) -> dict[str, tuple]:
    """Return the variables of the scatter plot of dendrite against soma."""
    indices = np.flatnonzero(np.isfinite(error_change))[:SAMPLE_SIZE]
    arrays = {
        name: np.empty((len(indices), soma.shape[1]), np.float32) for name in ("soma", "dendrite", "residual")
    }
    for start in range(0, soma.shape[1], _BLOCK_CELLS):
        cells = slice(start, start + _BLOCK_CELLS)
        pair = soma[indices, cells], dendrite[indices, cells]
        residual = compute_residuals(*pair, np.arange(len(indices)))[1]
        for array, values in zip(arrays.values(), (*pair, residual), strict=True):
            array[:, cells] = values
    variables: dict[str, tuple] = {
        "sample_error_change": ("sample", error_change[indices].astype(np.float32))
    }
    return variables | {f"sample_{name}": (("sample", "cell"), values) for name, values in arrays.items()}


def simulate(
    settings: Settings | None = None,
    /,
    *,
    draws: Draws | None = None,
    initial: Initial | None = None,
    progress: Progress = SILENT,
    **changes: Any,
) -> xr.Dataset:
    """Train one network.

    Parameters
    ----------
    settings : Settings, optional
        The base settings. By default, the study's defaults.
    draws : Draws, optional
        Replaces the context, noise and perturbations that the seed gives.
    initial : Initial, optional
        Replaces the initial parameters that the seed gives.
    progress : Progress, optional
        Receives an update after each day.
    **changes
        Settings by name, which override `settings`.

    Returns
    -------
    xarray.Dataset
        Daily metrics, cursor trajectories and trained parameters; with ``record``, every step's activity.

    Raises
    ------
    Diverged
        If a learning rate is too large.
    """
    settings = Settings.from_source(settings, **changes)
    step_count = settings.steps_per_episode
    learner, summary = Learner(settings, initial=initial), DailySummary(settings)
    variables = _allocate_variables(settings, learner)
    arrays = {name: array for name, (_, array, *_) in variables.items()} | vars(summary)
    trace_row_count = (
        settings.episodes_per_day * step_count if settings.record else settings.episodes_per_day + SAMPLE_SIZE
    )
    traces = np.empty((len(TRACE_NAMES), trace_row_count, settings.cell_count))
    if state := progress.restore("training"):
        learner.set_state(state)
        for name, array in arrays.items():
            array[:] = state[f"kept_{name}"]

    first_day = learner.step_count // step_count
    days = (
        draws.get_days(settings)[first_day:]
        if draws
        else DrawGenerator.from_settings(settings).get_days(first_day, settings.days)
    )
    for day, day_draws in enumerate(days, first_day):
        is_last_day = day == settings.days - 1
        success_rate = learner.run_day(day_draws, traces if settings.record or is_last_day else traces[:, :0])
        summary.record_day(day, learner)
        for name in ("cursor", "success_step"):
            arrays[name][day] = getattr(learner.day_state, name)[: arrays[name].shape[1]]
        if settings.record:
            _record_steps(arrays, day, learner, traces)
        if not is_last_day:
            progress.checkpoint(
                "training",
                lambda: {**learner.get_state(), **{f"kept_{name}": arrays[name] for name in arrays}},
            )
        progress("Training", day + 1, settings.days, success_rate)

    error_change = compute_error_change(learner.day_state.error).T[np.isfinite(learner.day_state.error).T]
    variables = (
        summary.to_variables() | variables | build_sample_variables(traces[1], traces[2], error_change)
    )
    variables["cell_contrast"] = "cell", divide_or_nan(*summary.contrasts), {"units": "z"}
    for name, dims in (_PARAMETER_DIMS | {"coupling": ("cell",), "role": ("cell",)}).items():
        variables[name] = dims, getattr(learner, name).copy()
    if settings.record:
        dims, ordinary = variables["dendrite"][0], learner.coupling * arrays["base_soma"]
        variables |= {
            "active": (_TRAJECTORY_DIMS, np.isfinite(arrays["step_error"])),
            "ordinary": (dims, ordinary),
            "instruction": (dims, arrays["dendrite"] - ordinary),
        }
    cell_names = [
        f"{name} {n + 1}"
        for name, size in zip(POPULATIONS, settings.population_sizes, strict=True)
        for n in range(size)
    ]
    coords = {
        "day": np.arange(1, settings.days + 1),
        "population": list(POPULATIONS),
        "feature": settings.features,
        "cell": cell_names,
        "cell_population": ("cell", np.repeat(POPULATIONS, settings.population_sizes)),
    }
    return xr.Dataset(variables, coords, {"settings": json.dumps(settings.to_dict())})
