"""The scores of every task and model, as labelled variables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.backend import to_numpy
from workbench.evaluation.intervals import compute_t_interval
from workbench.pairs.fitting import TaskFit
from workbench.pairs.scoring import LEVELS, PARCEL_AXIS, UNIT_AXIS, ErrorStatistics
from workbench.pairs.settings import ABLATION_SEQUENCE, MODEL
from workbench.pairs.split import Span

_TRACE_STEPS = 150
_UNITS = {"units": "training variance"}


def _has_final_score(task_fit: TaskFit, model: str) -> bool:
    """Return whether a model's scores are final metrics. A quarantined model's are not."""
    return model in task_fit.scores and not (
        model in task_fit.outcomes and task_fit.outcomes[model].quarantine
    )


def build_score_dataset(fits: Sequence[TaskFit], units: Sequence[str], valid: np.ndarray) -> xr.Dataset:
    names = dict.fromkeys(name for task_fit in fits for name in task_fit.scores)
    models = [name for name in names if name not in ABLATION_SEQUENCE] + [
        name for name in ABLATION_SEQUENCE if name in names
    ]
    tasks = [task_fit.task.name for task_fit in fits]

    def tabulate(
        value: Callable[[ErrorStatistics], Any], *axes: str, task_fits: Sequence[TaskFit] = fits
    ) -> xr.Variable:
        cells = {
            (row, column): value(task_fit.scores[name])
            for row, task_fit in enumerate(fits)
            for column, name in enumerate(models)
            if _has_final_score(task_fit, name) and task_fit in task_fits
        }
        values = np.full(
            (len(fits), len(models), *np.shape(value(task_fits[0].scores[MODEL]))), np.nan, np.float32
        )
        for index, cell in cells.items():
            values[index] = cell
        return xr.Variable(("task", "model", *axes), values)

    result = xr.Dataset(coords={"task": tasks, "model": models, "subject": list(units), "level": LEVELS})
    forecast = [task_fit for task_fit in fits if task_fit.task.name == "forecast"]

    def add_breakdowns(name: str, measure: Callable[[ErrorStatistics, tuple[int, ...]], np.ndarray]) -> None:
        """Add a measure by horizon, and at the nearest horizon overall, by subject and by parcel."""
        result[name] = tabulate(lambda s: measure(s, (UNIT_AXIS, PARCEL_AXIS))[0])
        result[f"{name}_by_subject"] = tabulate(lambda s: measure(s, (PARCEL_AXIS,))[:, 0], "subject")
        result[f"{name}_by_parcel"] = tabulate(lambda s: measure(s, (UNIT_AXIS,))[0], "parcel")
        if forecast:
            result[f"{name}_by_horizon"] = tabulate(
                lambda s: measure(s, (UNIT_AXIS, PARCEL_AXIS)), "horizon", task_fits=forecast
            )

    add_breakdowns("mse", ErrorStatistics.compute_mse)
    add_breakdowns("correlation", ErrorStatistics.compute_correlation)
    result["mse"].attrs |= _UNITS
    by_subject = result["mse_by_subject"]
    paired_differences = (by_subject - by_subject.sel(model=MODEL, drop=True)).values.astype(float)
    differences = np.moveaxis(np.apply_along_axis(compute_t_interval, -1, paired_differences), -1, 0).astype(
        np.float32
    )
    for name, values in zip(("difference", "difference_low", "difference_high"), differences, strict=True):
        result[name] = ("task", "model"), values, _UNITS
    result["coverage"] = tabulate(lambda s: s.calibration.get("coverage", np.nan), "level")
    result["mean_uncertainty"] = tabulate(lambda s: s.calibration.get("mean_sd", np.nan))
    result["uncertainty_error_correlation"] = tabulate(lambda s: s.calibration.get("correlation", np.nan))
    for task_fit in forecast:
        nan_errors = np.full_like(task_fit.rollouts[MODEL], np.nan)
        errors = [
            task_fit.rollouts[name] if _has_final_score(task_fit, name) else nan_errors for name in models
        ]
        result["rollout_mse"] = ("model", "rollout_step"), np.array(errors, np.float32), _UNITS
        result.coords["horizon"] = list(task_fit.task.horizons)
        result.coords["rollout_step"] = np.arange(len(nan_errors)) + 1

    quarantined = np.array([any(o.quarantine for o in task_fit.outcomes.values()) for task_fit in fits])
    result["valid"], result["quarantined"] = ("task", valid), ("task", quarantined)
    usable = valid & ~quarantined
    average = result["mse"].values[usable].mean(axis=0) if usable.any() else np.full(len(models), np.nan)
    result["mean_mse"] = "model", average, {"left_out": ", ".join(np.array(tasks)[~usable])}
    return result.assign(_build_training_variables(fits, models))


def _build_training_variables(fits: Sequence[TaskFit], models: list[str]) -> dict[str, tuple]:
    epochs = max(len(outcome.validation) for task_fit in fits for outcome in task_fit.outcomes.values())
    history = np.full((len(fits), len(models), epochs), np.nan, np.float32)
    rollback, skipped = history[..., 0].copy(), np.zeros(history.shape[:2], int)
    for row, task_fit in enumerate(fits):
        for name, outcome in task_fit.outcomes.items():
            index = row, models.index(name)
            history[index][: len(outcome.validation)], skipped[index] = outcome.validation, outcome.skipped
            if outcome.quarantine:
                rollback[index] = task_fit.scores[name].compute_mse((UNIT_AXIS, PARCEL_AXIS))[0]
    return {
        "validation_mse": (("task", "model", "epoch"), history, _UNITS),
        "rollback_mse": (("task", "model"), rollback, _UNITS),
        "skipped_steps": (("task", "model"), skipped),
    }


def build_trace_dataset(fits: Sequence[TaskFit], span: Span) -> xr.Dataset:
    """Return the end of one test span, with each task's prediction and its SD, in the data's units."""
    dataset = fits[0].task.dataset
    steps = slice(max(span.start + 1, span.stop - _TRACE_STEPS), span.stop)
    raw, means, sds = dataset.read_raw(span.trial), [], []
    for task_fit in fits:
        batch, horizon = task_fit.task.build_batch([span]), task_fit.task.horizons[0]
        origins = np.s_[0, 0, steps.start - span.start - horizon : span.steps - horizon]
        mean, sd = task_fit.predictor.predict(batch.signal, batch.stimulus)
        assert sd is not None
        means.append(dataset.compute_offset(raw)[steps] + dataset.scale * to_numpy(mean[origins]))
        sds.append(dataset.scale * to_numpy(sd[origins]))
    units = {"units": dataset.signal.attrs["units"]} if "units" in dataset.signal.attrs else {}
    variables = {
        "observed": (("time", "parcel"), raw[steps].astype(np.float32), units | {"trial": span.trial}),
        "predicted": (("task", "time", "parcel"), np.array(means, np.float32), units),
        "predicted_sd": (("task", "time", "parcel"), np.array(sds, np.float32), units),
    }
    return xr.Dataset(variables, {"time": dataset.signal["time"].variable[steps]})
