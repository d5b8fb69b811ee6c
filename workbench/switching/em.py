"""Expectation-maximisation (EM) for batches of models whose discrete state follows a Markov chain.

Every prior is a set of pseudo-observations, so the objective is the log-likelihood plus the log prior. The
CPU runs one model at a time. A device runs padded batches, in which a model that has converged is frozen, so
both give the same iterates.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array, Backend, get_namespace, to_numpy
from workbench.core.errors import WorkbenchError
from workbench.inference.array_trees import map_arrays
from workbench.switching.batching import index_models, select_models, stack_models
from workbench.switching.likelihood import ChainPrior, Likelihood, MarkovChain

_SWEEP_TOLERANCE = 1e-5  # of inference under fixed parameters; nats per value
_ROUNDING_TOLERANCE = 1e-12  # of the objective, relative to it; devices would disagree on a smaller gain
_DEVICE_READ_INTERVAL = 4  # the iterations between reads of a device's objective


class Fit(NamedTuple):
    """A batch of parameters, and the posterior and the objective under them once they are known."""

    chain: MarkovChain
    emission: Any
    posterior: Any = None
    objective: Array = None  # (model,)


class Task(NamedTuple):
    """One model and its data, on the host."""

    likelihood: Any
    fit: Fit
    history: tuple[float, ...] = ()  # the objective of every iterate so far

    @property
    def state_count(self) -> int:
        return self.fit.chain.initial.shape[1]

    def rescale_log_likelihood(self, log_scales: np.ndarray) -> tuple[float, int]:
        """Return the log-likelihood of the unscaled data, and the number of values that it covers."""
        value_counts = self.likelihood.value_counts[0]
        log_likelihood = self.fit.posterior.log_likelihood[0] - value_counts @ log_scales
        return float(log_likelihood), int(value_counts.sum())


def stack_tasks(tasks: Sequence[Task], backend: Backend) -> tuple[Likelihood, Fit]:
    """Return `tasks` as one batch on the device. Data that several tasks share are transferred once."""
    positions = {likelihood: i for i, likelihood in enumerate(dict.fromkeys(t.likelihood for t in tasks))}
    likelihood = map_arrays(backend.to_device, stack_models(list(positions)))
    index = backend.to_device(np.array([positions[task.likelihood] for task in tasks]))
    fit = stack_models([task.fit._replace(emission=None) for task in tasks])
    # A padded state copies the last one, so that its covariance is invertible.
    fit = fit._replace(emission=stack_models([task.fit.emission for task in tasks], "edge"))
    return index_models(likelihood, index), map_arrays(backend.to_device, fit)


def _crop_fit(task: Task, fit: Fit) -> Fit:
    def crop(array: np.ndarray, template: np.ndarray) -> np.ndarray:
        return array[tuple(map(slice, template.shape))].copy()

    chain, emission = (map_arrays(crop, *pair) for pair in zip(fit[:2], task.fit[:2], strict=True))
    posterior = fit.posterior and task.likelihood.crop_posterior(fit.posterior, task.state_count)
    return Fit(chain, emission, posterior, fit.objective)


def _run_sweep(likelihood: Likelihood, fit: Fit) -> Fit:
    posterior = likelihood.infer(fit.chain, fit.emission, fit.posterior)
    return fit._replace(posterior=posterior, objective=posterior.log_likelihood)


class EM(NamedTuple):
    """The optimiser. A model stops when an iteration gains less than `tolerance` × its sample size."""

    prior: ChainPrior
    iterations: int
    tolerance: float
    backend: Backend = Backend("cpu", "float64")
    report: Callable[[int, float], None] = lambda _iteration, _objective: None

    def run_e_step(self, likelihood: Likelihood, fit: Fit) -> Fit:
        fit = _run_sweep(likelihood, fit)
        log_prior = likelihood.compute_log_prior(fit.emission, fit.chain.state_mask)
        return fit._replace(objective=fit.objective + log_prior + self.prior.compute_log_density(fit.chain))

    def run_iteration(self, likelihood: Likelihood, fit: Fit) -> Fit:
        chain = self.prior.update(fit.chain, fit.posterior)
        emission = likelihood.update(fit.emission, fit.posterior)
        return self.run_e_step(likelihood, Fit(chain, emission, fit.posterior))

    def has_converged(self, task: Task) -> bool:
        gain = task.history[-1] - task.history[-2] if len(task.history) > 1 else np.inf
        return bool(gain <= self.tolerance * task.likelihood.sample_size[0])

    def run(self, tasks: Sequence[Task], *, keep_posteriors: bool = True) -> list[Task]:
        """Continue each task until it converges or has had `iterations` iterations in all."""
        return self._map_batches(tasks, self.run_e_step, self.run_iteration, keep_posteriors)

    def infer(self, tasks: Sequence[Task]) -> list[Task]:
        """Return each task with its posterior, inferred afresh. Its objective is then the log-likelihood."""
        starts = [
            Task(likelihood, Fit(chain, emission, likelihood.initialize_posterior(chain, emission)))
            for likelihood, (chain, emission, *_), _ in tasks
        ]
        sweeps = self._replace(
            iterations=tasks[0].likelihood.max_sweeps if tasks else 0, tolerance=_SWEEP_TOLERANCE
        )
        return sweeps._map_batches(starts, _run_sweep, _run_sweep, True)

    def _map_batches(self, tasks: Sequence[Task], start: Callable, step: Callable, keep: bool) -> list[Task]:
        run_batch = partial(self._run_batch, start=start, step=step, keep_posteriors=keep)
        if self.backend.library == "numpy":
            return [run_batch([task])[0] for task in tasks]

        def run_group(group: list[Task]) -> list[Task]:
            state_count = max(task.state_count for task in group)
            task_bytes = max(task.likelihood.estimate_device_bytes(state_count) for task in group)
            batches = self.backend.map_batches(lambda part: run_batch(group[part]), len(group), task_bytes)
            return [task for batch in batches for task in batch]

        # A fold lacks the channels and inputs that are constant in it, so it may need its own batch.
        keys = [(t.likelihood.value_counts.shape, t.fit.emission.weights.shape[2:]) for t in tasks]
        groups = defaultdict(list)
        for key, task in zip(keys, tasks, strict=True):
            groups[key].append(task)
        outputs = {key: iter(run_group(group)) for key, group in groups.items()}
        return [next(outputs[key]) for key in keys]

    def _run_batch(
        self, tasks: list[Task], start: Callable, step: Callable, keep_posteriors: bool
    ) -> list[Task]:
        is_host = self.backend.library == "numpy"
        likelihood, fit = tasks[0][:2] if is_host else stack_tasks(tasks, self.backend)
        fit = start(likelihood, fit) if fit.objective is None else fit
        done_counts = np.array([len(task.history[1:]) for task in tasks])
        fit, objectives = self._iterate(partial(step, likelihood), fit, likelihood.sample_size, done_counts)
        if not np.isfinite(objectives[:, 0]).all():
            raise WorkbenchError(
                "the likelihood is not finite; remove values far outside the range of the training data"
            )
        fit = fit if keep_posteriors else Fit(fit.chain, fit.emission)
        fits = [fit]
        if not is_host:
            fit = map_arrays(to_numpy, fit)
            fits = [_crop_fit(task, index_models(fit, slice(i, i + 1))) for i, task in enumerate(tasks)]
        return [
            Task(task.likelihood, fit, (*task.history[:-1], *values[~np.isnan(values)].tolist()))
            for task, fit, values in zip(tasks, fits, objectives, strict=True)
        ]

    def _iterate(
        self, step: Callable[[Fit], Fit], fit: Fit, sample_size: Array, done_counts: np.ndarray
    ) -> tuple[Fit, np.ndarray]:
        """Return the last iterates, and the objectives (model, iterate), with NaN once a model stops."""
        xp, limits = get_namespace(sample_size), self.backend.to_device(self.iterations - done_counts)
        objectives, is_active = [fit.objective], limits > 0
        for count in range(1, self.iterations - done_counts.min() + 1):
            candidate = step(fit)
            gain = candidate.objective - fit.objective
            is_better = xp.isfinite(gain) & (gain > _ROUNDING_TOLERANCE * abs(fit.objective))
            fit = select_models(is_active & is_better, candidate, fit)
            objectives.append(xp.where(is_active, fit.objective, np.nan))
            is_active = is_active & is_better & (gain > self.tolerance * sample_size) & (limits > count)
            if xp is np or count % _DEVICE_READ_INTERVAL == 0:
                self.report(int(done_counts.min()) + count, float(fit.objective.max()))
                if not is_active.any():
                    break
        return fit, to_numpy(xp.stack(objectives, axis=1))
