"""A model specification and its data on one device, with the updates of a batch of fits."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, Backend, to_numpy
from workbench.dmbd.batching import Value, map_batches
from workbench.dmbd.data import DataBatch, RawData, StandardizedData, Standardizers
from workbench.dmbd.e_step import EStep, LatentMoments, count_working_values, raise_mmap_threshold
from workbench.dmbd.parameters import ModelSpec, SufficientStatistics
from workbench.dmbd.settings import Settings
from workbench.inference.array_trees import map_arrays

_CPU_TILES_PER_BATCH = 8
_ESTIMATE_SWEEPS, _MAX_SWEEPS = 3, 50


class Fit(NamedTuple):
    """The state of coordinate ascent. On a device, every array has a leading model axis."""

    statistics: SufficientStatistics
    latents: LatentMoments


def to_host(tree: Value) -> Value:
    """Return a batch of one model as NumPy arrays without the model axis."""
    return map_arrays(lambda array: to_numpy(array[0]), tree)


class InferenceProblem(NamedTuple):
    spec: ModelSpec
    data: StandardizedData
    device_data: DataBatch
    backend: Backend

    @classmethod
    def from_raw(
        cls, raw: RawData, standardizers: Standardizers, settings: Settings, backend: Backend
    ) -> Self:
        raise_mmap_threshold()
        spec = ModelSpec.from_settings(settings, standardizers.column_counts)
        data = StandardizedData.from_raw(raw, standardizers)
        return cls(spec, data, DataBatch.from_data(data, backend), backend)

    def replace_data(self, data: StandardizedData) -> Self:
        return self._replace(data=data, device_data=DataBatch.from_data(data, self.backend))

    def remove_constraints(self, matrices: str = "ACP") -> Self:
        return self._replace(spec=self.spec.remove_constraints(matrices))

    def to_device(self, tree: Value) -> Value:
        """Return one model's NumPy arrays as a batch of one model. On the CPU, it shares memory."""
        return map_arrays(
            lambda array: self.backend.to_device(np.require(array[None], float, ["C", "W"])), tree
        )

    def map_models(self, function: Callable[[Any], Value], *sequences: Sequence[Any]) -> list[Value]:
        """Return `function` of batches of each of `sequences`, whose items each need one E-step."""
        step_values, part_values = count_working_values(self.spec.remove_constraints(), self.device_data)
        trial_count, step_count, part_count, _ = self.data.values.shape
        item_values = trial_count * step_count * (step_values + part_count * part_values)
        if self.backend.library == "numpy":  # the E-step tiles for the cache, so this only shares overheads
            item_values /= _CPU_TILES_PER_BATCH
        return map_batches(self.backend, function, *sequences, item_values=item_values)

    def make_zero_latents(self, model_count: int = 1) -> LatentMoments:
        sizes = self.spec.latent_count, len(self.spec.latent_pairs[0])
        return LatentMoments(
            *(self.backend.zeros(model_count, *self.data.values.shape[:2], n) for n in sizes)
        )

    def run_e_step(
        self,
        fit: Fit,
        trials: np.ndarray | None = None,
        *,
        ignore_latents: bool = False,
        scale: float = 1.0,
        **e_step_options: Any,
    ) -> tuple[Fit, Array]:
        """Return the expected statistics with the new latents, and each model's ELBO.

        Both are scaled to `scale` times all the trials. `trials` (model, trial) selects a mini-batch for each
        model, whose latents are then updated in place.
        """
        (spec, _, data, backend), (statistics, latents) = self, fit
        posterior, batch_scale = spec.compute_posterior(statistics), scale
        role_emission = (
            spec.compute_emission_posterior(statistics, use_latents=False) if ignore_latents else None
        )
        if trials is not None:
            index = backend.to_device(np.arange(len(trials))[:, None]), backend.to_device(trials)
            data, latents = data.select_trials(trials, backend), map_arrays(lambda x: x[index], latents)
            batch_scale *= np.count_nonzero(self.data.trial_lengths) / trials.shape[1]
        e_step = EStep(spec, data, posterior, backend, role_emission, **e_step_options)
        expected, latents, bound = e_step.run(latents)
        if trials is not None:
            (fit.latents.mean[index], fit.latents.products[index]), latents = latents, fit.latents
        elbo = batch_scale * bound + scale * self.data.log_jacobian - posterior.kl_divergence
        return Fit(map_arrays(lambda statistic: batch_scale * statistic, expected), latents), elbo

    def run_iteration(
        self, fit: Fit, trials: np.ndarray | None = None, *, ignore_latents: bool = False
    ) -> tuple[Fit, Array]:
        """Run the E-steps and one natural-gradient M-step. Return the new fit and each model's ELBO."""
        (statistics, latents), settings = fit, self.spec.settings
        for _ in range(1 if ignore_latents else settings.sweeps):
            (expected, latents), elbo = self.run_e_step(
                Fit(statistics, latents), trials, ignore_latents=ignore_latents
            )
        rate = settings.learning_rate
        return Fit(statistics.add_weighted(1 - rate, expected, rate), latents), elbo

    def _iterate_sweeps(self, statistics: SufficientStatistics) -> Iterator[tuple[LatentMoments, Array]]:
        """Yield the latents and the data's ELBO terms after each E-step, with fixed parameters."""
        spec, _, data, backend = self
        posterior, latents = (
            spec.compute_posterior(statistics),
            self.make_zero_latents(len(statistics.emission)),
        )
        marginal_emission = spec.compute_emission_posterior(statistics, use_latents=False)
        _, latents, bound = EStep(spec, data, posterior, backend, marginal_emission).run(latents)
        e_step = EStep(spec, data, posterior, backend)
        while True:
            yield latents, bound
            _, latents, bound = e_step.run(latents)

    def estimate_latents(self, statistics: SufficientStatistics) -> tuple[LatentMoments, Array]:
        """Return a batch's latents and the data's ELBO terms, after a fixed number of E-steps."""
        return next(itertools.islice(self._iterate_sweeps(statistics), _ESTIMATE_SWEEPS - 1, None))

    def infer_latents(self, statistics: SufficientStatistics) -> LatentMoments:
        """Return the latents that one model's E-steps converge to."""
        sweeps, previous_bound = self._iterate_sweeps(statistics), -math.inf
        for _ in range(_MAX_SWEEPS):
            latents, bound = next(sweeps)
            if abs(bound.item() - previous_bound) < self.spec.settings.tolerance * self.data.observed_count:
                break
            previous_bound = bound.item()
        return latents

    def draw_mini_batches(self, generators: Iterable[np.random.Generator]) -> np.ndarray | None:
        """Return the (model, trial) indices of a mini-batch from each generator, or None for all trials."""
        all_trials, batch_size = np.flatnonzero(self.data.trial_lengths), self.spec.settings.batch
        if not batch_size or batch_size >= len(all_trials):
            return None
        return np.stack([rng.choice(all_trials, batch_size, replace=False) for rng in generators])
