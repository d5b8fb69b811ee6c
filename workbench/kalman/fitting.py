"""Smoothing and EM with Gaussian observations, for one model on the CPU or a batch on a device."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.backend import Array, Backend
from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.inference.chain_factor import PriorEnergy, factor_chain
from workbench.inference.dense import invert_cholesky
from workbench.inference.smoother import Posterior
from workbench.inference.trials import compute_outer_rows, dot_trials, multiply_rows, take_entries
from workbench.kalman.batches import Arrays, Batch, Task, build_chain, map_tasks
from workbench.kalman.em import MStep, compute_noise_floor
from workbench.kalman.labels import merge_schemas

if TYPE_CHECKING:
    from workbench.kalman.model import StateSpace


def smooth_on_device(batch: Batch, arrays: Arrays) -> Posterior:
    """Return the smoothed posterior, with each trial's log-likelihood as its `log_evidence`."""
    xp, trials, C, R = batch.xp, batch.trials, arrays["C"], arrays["R"]
    residual = trials.y - arrays["d"][:, None, None]
    if trials.u.shape[-1]:
        residual -= multiply_rows(trials.u, arrays["D"].mT)
    is_observed = take_entries(trials.patterns, trials.pattern_index)
    residual = xp.where(is_observed, residual, 0.0)
    if R.ndim == 2:
        scale = R**-0.5
        C, residual = C * scale[..., None], residual * scale[:, None, None]
    else:  # there are no gaps
        whitener = invert_cholesky(R)[0]
        C, residual, scale = whitener @ C, multiply_rows(residual, whitener.mT), xp.linalg.diagonal(whitener)
    patterns, n = xp.astype(trials.patterns, C.dtype), C.shape[-1]
    J = (patterns @ compute_outer_rows(C)).reshape(*patterns.shape[:2], n, n)
    chain = build_chain(arrays, trials.u)
    posterior, solve = factor_chain(chain, J, trials.pattern_index, trials)
    prior = PriorEnergy(chain, batch.is_valid)
    mean = solve(multiply_rows(residual, C) - prior.evaluate(posterior.mean)[1])
    # The joint density is evaluated at its mode, where rounding in the mean has no first-order effect.
    residual -= multiply_rows(mean, C.mT) * is_observed
    log_normalisers = (patterns * xp.log(scale / (2 * np.pi) ** 0.5)[:, None]).sum(-1)
    log_density = (
        take_entries(log_normalisers, trials.pattern_index).sum(-1) - dot_trials(residual, residual) / 2
    )
    return posterior._replace(
        mean=mean, log_evidence=posterior.log_evidence + log_density - prior.evaluate(mean)[0]
    )


def build_batch(tasks: Sequence[Task], backend: Backend) -> Batch:
    trials = [task.data.to_trials()._replace(y=np.asarray(task.data.y, float)) for task in tasks]
    return Batch([task.model for task in tasks], trials, backend)


def smooth_batch(tasks: Sequence[Task], backend: Backend) -> list[tuple[Posterior, float] | None]:
    """Return each task's smoothed posterior on the host and its log-likelihood, for `map_tasks`."""
    if backend.library == "numpy":
        return [task.model.infer_posterior(task.data, smooth=True) for task in tasks]
    batch = build_batch(tasks, backend)
    posteriors = batch.extract_posteriors(smooth_on_device(batch, batch.arrays))
    return [posterior and (posterior, float(posterior.log_evidence.sum())) for posterior in posteriors]


def run_e_step(batch: Batch, task: Task, arrays: Arrays, is_last: bool = False) -> tuple[Posterior, Array]:
    """Return the posterior and each model's log-likelihood. `task` is the batch's first."""
    if batch.is_on_device:
        posterior = smooth_on_device(batch, arrays)
        return posterior, posterior.log_evidence.sum(-1)
    model = task.model.substitute_arrays(batch.extract_arrays(arrays, 0, task.free))
    return model.infer_posterior(
        task.data, smooth=not is_last, cross=not is_last, tolerance=task.covariance_tolerance
    )


def run_m_step(
    batch: Batch, free: frozenset[str], arrays: Arrays, posterior: Posterior, floor: Array
) -> Arrays:
    if batch.models[0].diffuse and not np.isfinite(posterior.cov[posterior.cov_index[:, 0]]).all():
        raise WorkbenchError(
            "a trial is too short to determine its diffuse initial state; give P0 as a covariance"
        )
    step = MStep(batch, free, arrays, posterior)
    return (
        arrays
        | step.update_initial_state()
        | step.update_dynamics(step.expand_transition_statistics())
        | step.update_emission(floor)
    )


def count_fitted_values(task: Task) -> int:
    """Return the number of observed values, or raise if there are none."""
    if not (observed_count := task.data.count_observed_values()):
        raise WorkbenchError("there are no data to fit: every value is missing")
    return observed_count


def _restore_task(task: Task, progress: Progress) -> tuple[Task, list[float]]:
    """Return `task` as EM starts or resumes it, with its noise floor as `min_noise`, and its history."""
    model, data = task.model, task.data
    changes, history = {"schema": merge_schemas(model.schema, data.schema)}, []
    if model.diffuse and not model.varying:
        # Across a leading gap, a flat prior would reward EM for shrinking A, whatever the data.
        data = data.drop_leading_gaps()
    if (checkpoint := progress.restore(task.stage)) is not None:
        changes, history = changes | {n: checkpoint[n] for n in task.free}, list(checkpoint["history"])
    floor = compute_noise_floor(model, data, task.min_noise)
    return task._replace(model=model.replace(**changes), data=data, min_noise=floor), history


def _fit_batch(
    tasks: Sequence[Task], backend: Backend, *, iterations: int, tolerance: float, progress: Progress
) -> list["StateSpace | None"]:
    min_gains = [tolerance * count_fitted_values(task) or -np.inf for task in tasks]
    tasks, histories = zip(*(_restore_task(task, progress) for task in tasks), strict=True)
    batch, free, active = build_batch(tasks, backend), tasks[0].free, list(range(len(tasks)))
    arrays, floor, fitted = batch.arrays, batch.stack([task.min_noise for task in tasks]), {}

    def get_state(arrays: Arrays, index: int, iteration: int) -> dict[str, Any]:
        return batch.extract_arrays(arrays, index, free) | {"history": np.array(histories[index][:iteration])}

    while True:
        posterior, logliks = run_e_step(batch, tasks[0], arrays, len(histories[0]) == iterations)
        logliks = batch.read(logliks)
        active = [index for index in active if np.isfinite(logliks[index])]
        for index in active:
            task, history, iteration = tasks[index], histories[index], len(histories[index])
            history.append(logliks[index])
            is_done = iteration == iterations or (
                iteration > 0 and history[-1] - history[-2] < min_gains[index]
            )
            progress.checkpoint(task.stage, partial(get_state, arrays, index, iteration), final=is_done)
            if is_done:
                fitted[index] = task.model.replace(**batch.extract_arrays(arrays, index, free))
                fitted[index].history = np.array(history)
        for index in active[-1:]:
            progress(tasks[index].stage, len(histories[index]) - 1, iterations, logliks[index])
        if not (active := [index for index in active if index not in fitted]):
            return [fitted.get(index) for index in range(len(tasks))]
        arrays = run_m_step(batch, free, arrays, posterior, floor)
        del posterior  # before the next E step allocates another


def fit_gaussian_models(tasks: Sequence[Task], backend: Backend, **options: Any) -> list["StateSpace"]:
    """Return each task's model after EM. `options` are `iterations`, `tolerance` and `progress`."""
    return map_tasks(partial(_fit_batch, **options), tasks, backend)
