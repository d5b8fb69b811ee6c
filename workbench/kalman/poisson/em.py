"""Variational EM for Poisson observations (Macke et al. 2011), accelerated by Nesterov's momentum.

It fits one model on the CPU, or a batch on a device. The parameter R holds each unit's mean count.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.backend import Array, Backend, get_namespace
from workbench.core.progress import Progress
from workbench.inference.dense import compute_cholesky, make_identity, solve_linear
from workbench.inference.newton import RateMoments, update_poisson_weights
from workbench.inference.poisson import (
    ROUNDING_TOLERANCE,
    Emission,
    ExpectedCounts,
    Sites,
    infer_in_batches,
    maximize_elbo,
    update_sites,
)
from workbench.inference.smoother import Posterior
from workbench.inference.trials import Trials, merge_axes, multiply_rows, sum_by_entry, take_entries
from workbench.kalman.batches import Arrays, Batch, Task, build_chain, map_tasks
from workbench.kalman.em import MStep
from workbench.kalman.fitting import count_fitted_values
from workbench.kalman.labels import merge_schemas
from workbench.kalman.poisson.counts import PSEUDO_COUNT, CountSums, compute_mean_counts, to_counts

if TYPE_CHECKING:
    from workbench.kalman.poisson.model import PoissonStateSpace

_MAX_MOMENTUM = 0.9
_STATE_NOISE_JITTER = 1e-8  # relative; it keeps Q positive definite
_MEAN_ITERATIONS, _MEAN_TOLERANCE = 4, 2e-4  # of one warm-started E step; nats per value
_MAX_SITE_ITERATIONS, _SITE_TOLERANCE = 100, 1e-6  # nats per step
_SCORING_TOLERANCE = 2e-5  # nats per value
_MAX_START_REPLACEMENTS = 3
_CONVERGENCE_WINDOW = 3  # iterations, since the gain under momentum is uneven


def _get_emission(arrays: Arrays) -> Emission:
    return Emission(*(arrays[name] for name in Emission._fields))


def smooth_counts(
    arrays: Arrays, counts: Trials, mean: Array | None = None, *, pooled: bool = True, **options: Any
) -> Posterior:
    """Return the smoothed posterior, starting from `mean`. `options` go to `maximize_elbo`.

    Only the CPU supports sites that are not `pooled`.
    """
    emission = _get_emission(arrays)

    def smooth_trials(trials: Trials, index: Any) -> Posterior:
        chain, sites = build_chain(arrays, trials.u), Sites.from_mean_counts(trials, arrays["R"])
        start = None if mean is None else mean[index]
        posterior = maximize_elbo(chain, emission, trials, sites, start, **options)
        for _ in range(0 if pooled else _MAX_SITE_ITERATIONS):
            sites, elbo = update_sites(emission, trials, sites, posterior), posterior.log_evidence
            posterior = maximize_elbo(chain, emission, trials, sites, posterior.mean, iterations=1)
            if abs(posterior.log_evidence.sum() - elbo.sum()) < _SITE_TOLERANCE * trials.length.sum():
                break
        return posterior

    if counts.groups is not None:
        return smooth_trials(counts, ...)
    return infer_in_batches(smooth_trials, counts, emission.C.shape[-1])


def smooth_batch(tasks: Sequence[Task], backend: Backend, **options: Any) -> list[Posterior | None]:
    """Return each task's smoothed posterior on the host, for `map_tasks`."""
    counts = [to_counts(task.data, task.model.max_counts) for task in tasks]  # type: ignore[attr-defined]
    batch = Batch([task.model for task in tasks], counts, backend)
    return batch.extract_posteriors(smooth_counts(batch.arrays, batch.trials, **options))


def smooth_for_scoring(tasks: Sequence[Task], backend: Backend) -> list[Posterior]:
    """Return the smoothed posteriors to the precision that scoring needs, in about half the time."""
    return map_tasks(
        partial(smooth_batch, tolerance=_SCORING_TOLERANCE * tasks[0].model.channels), tasks, backend
    )


def _apply_matrix(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


class Iteration:
    """The steps of EM for a batch of `tasks`, whose clipped data are `counts`."""

    def __init__(self, tasks: Sequence[Task], counts: Sequence[Trials], backend: Backend) -> None:
        self.batch = batch = Batch([task.model for task in tasks], counts, backend)
        self._free, n = tasks[0].free, batch.arrays["A"].shape[-1]
        self._sums = CountSums(*map(batch.stack, zip(*map(CountSums.from_counts, counts), strict=True)))
        precisions, initial_weights = [], []
        for task in tasks:  # the prior on D is that on C for z-scored inputs
            variances = task.data.u[task.data.mask.is_valid].var(axis=0)
            precisions.append(task.prior_precision * np.r_[np.ones(n), np.where(variances > 0, variances, 1)])
            initial_weights.append(1 / (1 + np.count_nonzero(task.data.trial_lengths) / task.model.states))
        self._precisions, self._initial_weight = (
            batch.stack(precisions)[..., None, :],
            batch.stack(initial_weights),
        )
        # Otherwise the states grow until the prior on C has no effect.
        self._whitens_states = self._free == set(tasks[0].model.get_arrays()) - {"R"}

    def run_e_step(self, arrays: Arrays, mean: Array | None) -> tuple[Posterior, Array]:
        """Return the posterior, continued from `mean` if given, and the ELBO less the penalty on [C D]."""
        options: dict = {"iterations": _MEAN_ITERATIONS, "tolerance": _MEAN_TOLERANCE * arrays["d"].shape[-1]}
        posterior = smooth_counts(
            arrays, self.batch.trials, mean, cross=True, **({} if mean is None else options)
        )
        weights = self.batch.xp.concat([arrays["C"], arrays["D"]], axis=-1)
        penalty = (self._precisions * weights**2).sum((-2, -1)) / 2
        elbo = posterior.log_evidence.sum(-1) + self._sums.compute_elbo_terms(_get_emission(arrays))
        return posterior, elbo - penalty

    def run_m_step(self, arrays: Arrays, posterior: Posterior) -> tuple[Arrays, Array]:
        """Return the new parameters, and the posterior mean in their coordinates."""
        step, mean, n = (
            MStep(self.batch, self._free, arrays, posterior),
            posterior.mean,
            arrays["b"].shape[-1],
        )
        updated = arrays | step.update_initial_state() | step.update_dynamics()
        if "Q" in self._free:
            updated["Q"] = updated["Q"] * (1 + _STATE_NOISE_JITTER * make_identity(updated["Q"]))
        if "C" not in self._free:
            return updated, mean
        z = take_entries(step.z, self.batch.valid_steps)
        count = z[..., -1:].sum(-2)[..., None]
        centre = z[..., :-1].sum(-2)[..., None, :] / count
        deviations = z[..., :-1] - centre * z[..., -1:]
        regressor_cov = deviations.mT @ deviations / count
        updated |= self._update_emission(
            _get_emission(arrays), posterior, step.z[..., :-1], regressor_cov
        )._asdict()
        if not self._whitens_states:
            return updated, mean
        state_cov = regressor_cov[..., :n, :n] + step.sum_covariances(self.batch.valid_steps) / count
        return self._whiten_states(updated, mean, centre[..., 0, :n], state_cov)

    def _update_emission(self, emission: Emission, posterior: Posterior, z: Array, z_cov: Array) -> Emission:
        """Return the emission after one Newton step for each unit, on the regressors `z` = (x, u).

        The Hessian uses their unweighted covariance `z_cov`, which is exact if they are Gaussian.
        """
        xp, counts, n = self.batch.xp, self.batch.trials, emission.C.shape[-1]
        z, weights = xp.astype(z, counts.y.dtype), xp.concat(emission[:2], axis=-1)
        rates = merge_axes(
            ExpectedCounts(emission, posterior, counts.u, counts).compute_all(posterior.mean), -3
        )
        entry_totals = sum_by_entry(rates, merge_axes(posterior.cov_index, -2), posterior.cov.shape[-3])
        entry_totals = xp.astype(entry_totals, xp.float64).mT
        is_observed = (totals := entry_totals.sum(-1)) > 0
        totals = xp.where(is_observed, totals, 1.0)
        # The moments of the regressors, weighted by each unit's expected counts.
        cov = (entry_totals / totals[..., None] @ merge_axes(posterior.cov, -2)).reshape(*totals.shape, n, n)
        tilted_mean = rates.mT @ z / totals[..., None]
        tilted_mean[..., :n] += _apply_matrix(cov, emission.C)
        hessian = z_cov[..., None, :, :] * xp.ones_like(totals)[..., None, None]
        hessian[..., :n, :n] += cov
        moments = RateMoments(xp.log(totals) - emission.d, tilted_mean, hessian)
        evaluated, log_totals = weights, xp.asarray(moments.log_total, copy=True)

        def compute_log_totals(candidate: Array) -> Array:
            nonlocal evaluated
            # The CPU skips the units whose step was accepted.
            units = np.flatnonzero((candidate != evaluated).any(-1)) if xp is np else slice(None)
            evaluated = candidate
            # The offset compensates for the first-order change in the total rate, which prevents overflow.
            offset = (emission.d - ((candidate - weights) * tilted_mean).sum(-1))[..., units]
            if offset.shape[-1]:
                expected = ExpectedCounts(
                    Emission(candidate[..., units, :n], candidate[..., units, n:], offset),
                    posterior, counts.u, counts._replace(patterns=counts.patterns[..., units]),
                )  # fmt: skip
                sums: Array = sum(
                    b.sum(-2, dtype=xp.float64) for _, b in expected.iterate_blocks(posterior.mean)
                )
                log_totals[..., units] = xp.log(sums.clip(1e-300, None)) - offset
            return log_totals

        spike_moments = xp.astype(merge_axes(counts.y, -3).mT @ z, xp.float64)
        new_weights, d = update_poisson_weights(
            weights, self._sums.totals + PSEUDO_COUNT, spike_moments, self._precisions, moments,
            compute_log_totals, ROUNDING_TOLERANCE,
        )  # fmt: skip
        weights = xp.where(is_observed[..., None], new_weights, weights)
        return Emission(weights[..., :n], weights[..., n:], xp.where(is_observed, d, emission.d))

    def _whiten_states(self, arrays: Arrays, mean: Array, centre: Array, cov: Array) -> tuple[Arrays, Array]:
        """Return the parameters and `mean` for states that are shifted by `centre` and whitened by `cov`.

        The initial state is also shrunk towards N(0, I), since a few trials cannot determine it.
        """
        root, identity, weight = compute_cholesky(cov), make_identity(cov), self._initial_weight[..., None]
        inverse = solve_linear(root, self.batch.xp.broadcast_to(identity, root.shape))
        A, C, m0 = arrays["A"], arrays["C"], _apply_matrix(inverse, arrays["m0"] - centre)
        P0 = inverse @ arrays["P0"] @ inverse.mT + (weight * m0)[..., :, None] * m0[..., None, :]
        changes = {
            "A": inverse @ A @ root, "B": inverse @ arrays["B"], "Q": inverse @ arrays["Q"] @ inverse.mT,
            "b": _apply_matrix(inverse, arrays["b"] + _apply_matrix(A, centre) - centre),
            "C": C @ root, "d": arrays["d"] + _apply_matrix(C, centre),
            "m0": (1 - weight) * m0, "P0": P0 + weight[..., None] * (identity - P0),
        }  # fmt: skip
        mean = multiply_rows(mean - centre[..., None, None, :], inverse.mT)
        return arrays | changes, mean * self.batch.is_valid[..., None]

    def extrapolate(self, arrays: Arrays, previous: Arrays, momentum: Array) -> Arrays:
        """Continue the change from `previous` to `arrays`. Q moves by a congruence, so it stays definite."""
        changes = {
            name: arrays[name] + _expand_like(momentum, arrays[name]) * (arrays[name] - previous[name])
            for name in self._free - {"Q", "m0", "P0"}
        }
        if "Q" in self._free:
            Q = arrays["Q"]
            change = solve_linear(previous["Q"], Q - previous["Q"])
            factor = make_identity(Q) + _expand_like(momentum, Q) / 2 * change
            Q = factor.mT @ Q @ factor
            changes["Q"] = (Q + Q.mT) / 2
        return arrays | changes


def _expand_like(values: Array, array: Array) -> Array:
    """Return one value for each model, with axes that broadcast against `array`."""
    return values.reshape((*values.shape, *[1] * (array.ndim - values.ndim)))


def _select_models(mask: Array, chosen: Arrays, other: Arrays) -> Arrays:
    xp = get_namespace(mask)
    return {name: xp.where(_expand_like(mask, array), array, other[name]) for name, array in chosen.items()}


class _Schedule:
    """One model's momentum and stopping rule. An iterate whose objective does not rise is rejected."""

    def __init__(self, iterations: int, min_gain: float) -> None:
        self._iterations, self._min_gain, self._streak = iterations, _CONVERGENCE_WINDOW * min_gain, -1
        self.history: list[float] = []
        self._replacement_count = 0
        self.momentum, self.is_done, self.has_failed = 0.0, False, False

    def accept_objective(self, objective: float) -> bool:
        """Record the objective of the latest iterate, and return whether to continue from that iterate."""
        history = self.history
        if self.is_done:
            return False
        if len(history) == 1 and -np.inf < objective <= history[0]:
            # A start whose states are not white on these data pays too small a penalty, so its objective is
            # not comparable. The iterate replaces it, or EM would return the start without having fitted.
            history[0], self._replacement_count = objective, self._replacement_count + 1
            self.is_done = self._replacement_count == _MAX_START_REPLACEMENTS
            return True
        if not objective > (history[-1] if history else -np.inf):
            self.is_done, self.momentum, self._streak = not self.momentum, 0.0, self._streak // 2
            self.has_failed = self.is_done and not np.isfinite(objective)
            return False
        history.append(objective)
        self._streak += 1
        self.momentum = min(self._streak / (self._streak + 3), _MAX_MOMENTUM)
        earlier = history[-1 - _CONVERGENCE_WINDOW] if len(history) > _CONVERGENCE_WINDOW else -np.inf
        self.is_done = len(history) > self._iterations or objective - earlier < self._min_gain
        return True


def _fit_batch(
    tasks: Sequence[Task], backend: Backend, *, iterations: int, tolerance: float, progress: Progress
) -> list["PoissonStateSpace | None"]:
    schedules = [_Schedule(iterations, tolerance * count_fitted_values(task)) for task in tasks]
    counts = [to_counts(task.data, task.model.max_counts) for task in tasks]  # type: ignore[attr-defined]
    iteration = Iteration(tasks, counts, backend)
    batch, mean = iteration.batch, None
    best = previous = arrays = candidate = batch.arrays | {
        "R": batch.stack(list(map(compute_mean_counts, counts)))
    }
    while True:
        posterior, objectives = iteration.run_e_step(candidate, mean)
        accepted = list(map(_Schedule.accept_objective, schedules, batch.read(objectives)))
        best = _select_models(is_accepted := batch.stack(accepted), candidate, best)
        for index in np.flatnonzero(accepted)[-1:]:
            history = schedules[index].history
            progress(tasks[index].stage, len(history) - 1, iterations, history[-1])
        if all(schedule.is_done for schedule in schedules):
            break
        if any(accepted):
            updated, updated_mean = iteration.run_m_step(candidate, posterior)
            previous = _select_models(is_accepted, arrays, previous)
            arrays = _select_models(is_accepted, updated, arrays)
            old_mean = posterior.mean if mean is None else mean
            mean = batch.xp.where(_expand_like(is_accepted, old_mean), updated_mean, old_mean)
        candidate = iteration.extrapolate(arrays, previous, batch.stack([s.momentum for s in schedules]))

    models: list[PoissonStateSpace | None] = []
    for index, (task, schedule) in enumerate(zip(tasks, schedules, strict=True)):
        state = batch.extract_arrays(best, index, task.free | {"R"}) | {"history": np.array(schedule.history)}
        if schedule.has_failed and batch.is_on_device:
            models.append(None)
        else:
            progress.checkpoint(task.stage, state.copy, final=True)
            models.append(_build_model(task, state))
    return models


def _build_model(task: Task, state: Any) -> "PoissonStateSpace":
    schema = merge_schemas(task.model.schema, task.data.schema)
    model = task.model.replace(**{name: state[name] for name in task.free | {"R"}}, schema=schema)
    model.history = state["history"]
    return model  # type: ignore[return-value]


def fit_poisson_models(
    tasks: Sequence[Task], backend: Backend, *, iterations: int, tolerance: float, progress: Progress
) -> list["PoissonStateSpace"]:
    """Return each task's model after EM. Only finished fits are stored as checkpoints."""
    checkpoints = [progress.restore(task.stage) for task in tasks]
    pending = [task for task, checkpoint in zip(tasks, checkpoints, strict=True) if checkpoint is None]
    fit_batch = partial(_fit_batch, iterations=iterations, tolerance=tolerance, progress=progress)
    fitted = iter(map_tasks(fit_batch, pending, backend))
    return [
        next(fitted) if checkpoint is None else _build_model(task, checkpoint)
        for task, checkpoint in zip(tasks, checkpoints, strict=True)
    ]
