"""Held-out tests of the model: whether the parts are coupled, and whether the blanket's zeros hold.

Both use a separate fit to the training segments. It is not initialised from the main fit, which has seen the
held-out data.
"""

import itertools
import math
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Backend, to_numpy
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.threads import limit_blas_threads, map_in_threads
from workbench.dmbd.batching import concatenate_models
from workbench.dmbd.data import RawData, StandardizedData, Standardizers
from workbench.dmbd.e_step import EStep, LatentMoments
from workbench.dmbd.problem import Fit, InferenceProblem
from workbench.dmbd.restarts import Restart, create_restarts, run_restarts
from workbench.dmbd.segments import build_strata, split_data, split_into_folds
from workbench.dmbd.settings import SIGNIFICANCE_LEVEL, Settings
from workbench.evaluation.surrogates import draw_trial_permutations
from workbench.inference.array_trees import map_arrays

_RESTART_FRACTION, _MAX_REFINEMENT_ITERATIONS = 0.25, 20
_MAX_FOLDS = 12
# The unconstrained model pays for all its parameters, which can hide the gain from one matrix.
_RELAXED_MATRICES = ["A", "P"]
_TIE_TOLERANCE = 1e-9  # nats per value
_UNITS = {"units": "nats per value"}


def make_training_problem(training: RawData, settings: Settings) -> tuple[InferenceProblem, Standardizers]:
    standardizers = Standardizers.fit(training, settings.dynamics_bias, settings.emission_bias)
    backend = Backend(settings.device, "float64")
    return InferenceProblem.from_raw(training, standardizers, settings, backend), standardizers


class TrainingFit(NamedTuple):
    """A fit to the training segments alone."""

    problem: InferenceProblem
    standardizers: Standardizers
    fit: Fit
    elbo: float  # of the training data

    @classmethod
    def from_raw(
        cls, training: RawData, settings: Settings, progress: Progress = SILENT, indices: range | None = None
    ) -> Self:
        """Return the best of the restarts in `indices`, by default all."""
        problem, standardizers = make_training_problem(training, settings)
        restarts, checkpoint = (
            create_restarts(problem, indices),
            f"training_{indices.start if indices else 0}",
        )
        run_restarts(restarts, progress, stage="Fitting the training split", checkpoint=checkpoint)
        return cls.from_restarts(restarts, standardizers)

    @classmethod
    def from_restarts(cls, restarts: list[Restart], standardizers: Standardizers) -> Self:
        """Return the best of one model's finished `restarts`."""
        problem = restarts[0].problem

        def compute_elbo(batch: list[Restart]) -> np.ndarray:
            return to_numpy(problem.run_e_step(concatenate_models([restart.fit for restart in batch]))[1])

        elbo = np.concatenate(problem.map_models(compute_elbo, restarts))
        return cls(problem, standardizers, restarts[elbo.argmax()].fit, elbo.max())

    def remove_constraints(self, matrices: str) -> Self:
        """Return the same fit as a starting point for the model without the zeros in `matrices`."""
        spec, _, data, backend = problem = self.problem.remove_constraints(matrices)
        # The constrained statistics lack the products of latents of different classes; an E-step adds them.
        e_step = EStep(spec, data, self.problem.spec.compute_posterior(self.fit.statistics), backend)
        statistics, latents, _ = e_step.run(LatentMoments.from_mean(self.fit.latents.mean, spec))
        return self._replace(problem=problem, fit=Fit(statistics, latents))

    def refine(self) -> Self:
        """Return the fit after further coordinate ascent."""
        problem, fit, previous_elbo = self.problem, self.fit, -math.inf
        settings = problem.spec.settings
        for _ in range(min(settings.iterations, _MAX_REFINEMENT_ITERATIONS)):
            fit, elbo = problem.run_e_step(fit)
            if abs(elbo.item() - previous_elbo) < settings.tolerance * problem.data.observed_count:
                break
            previous_elbo = elbo.item()
        return self._replace(fit=fit, elbo=problem.run_e_step(fit)[1].item())

    def make_problem(self, held_out: RawData) -> InferenceProblem:
        return self.problem.replace_data(StandardizedData.from_raw(held_out, self.standardizers))

    def score_folds(self, folds_problem: InferenceProblem) -> np.ndarray:
        """Return the ELBO of each fold of held-out trials, scaled so that their mean is in nats per value.

        Differences between models are paired by fold. The parameters' KL divergence is excluded.
        """
        problem = folds_problem._replace(spec=self.problem.spec)
        (spec, data, device_data, backend), statistics = problem, self.fit.statistics
        posterior, latents = spec.compute_posterior(statistics), problem.infer_latents(statistics)

        def compute_bounds(folds: list[np.ndarray]) -> np.ndarray:
            trials, parameters = np.stack(folds), concatenate_models([posterior] * len(folds))
            e_step = EStep(spec, device_data.select_trials(trials, backend), parameters, backend)
            return to_numpy(e_step.run(map_arrays(lambda x: x[0][backend.to_device(trials)], latents))[2])

        folds = np.array_split(np.arange(len(data.values)), min(len(data.values), _MAX_FOLDS))
        bounds = np.concatenate([compute_bounds(list(group)) for _, group in itertools.groupby(folds, len)])
        return (len(folds) * bounds + data.log_jacobian) / data.observed_count


def _refine_models(fit: TrainingFit) -> list[TrainingFit]:
    """Return the blanket, unconstrained and relaxed models, after the same limit of further iterations."""
    return map_in_threads(
        TrainingFit.refine, [fit, *map(fit.remove_constraints, ["ACP", *_RELAXED_MATRICES])]
    )


def _compare_with_relaxations(
    fit: TrainingFit, training: RawData, held_out: RawData, other_restarts: range, progress: Progress
) -> xr.Dataset:
    models, get_elbo = _refine_models(fit), attrgetter("elbo")
    # A local optimum with two groups of parts in one class would falsely contradict the zeros.
    if other_restarts and max(models, key=get_elbo) is not models[0]:
        other_fit = TrainingFit.from_raw(training, fit.problem.spec.settings, progress, other_restarts)
        models = [max(pair, key=get_elbo) for pair in zip(models, _refine_models(other_fit), strict=True)]
    folds_problem = fit.make_problem(split_into_folds(held_out))
    blanket, unconstrained, *relaxed = map_in_threads(lambda model: model.score_folds(folds_problem), models)
    return xr.Dataset(
        {
            "held_out_elbo": ("fold", blanket, _UNITS),
            "unconstrained_elbo": ("fold", unconstrained, _UNITS),
            "relaxed_elbo": (("relaxed", "fold"), relaxed, _UNITS),
        },
        {"relaxed": _RELAXED_MATRICES},
    )


def compare_with_surrogates(
    training: TrainingFit, held_out: RawData, progress: Progress = SILENT
) -> xr.Dataset:
    """Run the permutation test of independence between parts."""
    (held_out, strata), statistics = build_strata(held_out), training.fit.statistics
    spec, data, device_data, backend = problem = training.make_problem(held_out)
    surrogate_count = spec.settings.surrogates
    (trial_count, step_count, part_count, _), completed_indices = data.values.shape, set[int]()
    steps, parts = (backend.to_device(index) for index in np.ogrid[:step_count, :part_count])
    seeds = np.random.SeedSequence(spec.settings.seed).spawn(surrogate_count)

    def draw_source_trials(index: int) -> np.ndarray:
        if index == 0:  # the real data
            return np.tile(np.arange(trial_count)[:, None], part_count)
        return draw_trial_permutations(strata, part_count, np.random.default_rng(seeds[index - 1]))

    def compute_elbo(indices: range) -> np.ndarray:
        trials = backend.to_device(np.stack([draw_source_trials(index)[:, None] for index in indices]))
        # A part's regressors move with it. `missing` is constant within a stratum.
        permuted = device_data._replace(values=device_data.values[0][trials, steps, parts])
        # The test is valid for any statistic that treats all data alike, so inference need not converge.
        batch = concatenate_models([statistics] * len(indices))
        bound = problem._replace(device_data=permuted).estimate_latents(batch)[1]
        completed_indices.update(indices)
        progress("Scoring surrogates", len(completed_indices), 1 + surrogate_count)
        return (to_numpy(bound) + data.log_jacobian) / data.observed_count

    elbos = np.concatenate(problem.map_models(compute_elbo, range(1 + surrogate_count)))
    elbo, surrogate_elbo = elbos[0], elbos[1:]
    return xr.Dataset(
        {
            "coupling_elbo": ((), elbo, _UNITS),
            "surrogate_elbo": ("surrogate", surrogate_elbo, _UNITS),
            "coupling_p_value": (1 + np.sum(surrogate_elbo >= elbo - _TIE_TOLERANCE)) / (1 + surrogate_count),
        }
    )


def _describe_untested_coupling(error: WorkbenchError) -> xr.Dataset:
    return xr.Dataset({"coupling_p_value": ((), np.nan, {"reason": str(error)})})


def evaluate_held_out(raw: RawData, settings: Settings, progress: Progress = SILENT) -> xr.Dataset:
    """Return both tests. If the data allow no test, `coupling_p_value` is NaN, with a `reason` attribute."""
    try:
        if not settings.surrogates:
            raise WorkbenchError("surrogates=0")
        training, held_out = split_data(raw)
        restarts, first_count = range(settings.restarts), math.ceil(_RESTART_FRACTION * settings.restarts)
        with limit_blas_threads():
            fit = TrainingFit.from_raw(training, settings, progress, restarts[:first_count])
            try:
                coupling = compare_with_surrogates(fit, held_out, progress)
            except WorkbenchError as error:
                coupling = _describe_untested_coupling(error)
            # Without coupling, the conclusion makes no claim about the zeros.
            is_coupled = coupling["coupling_p_value"] <= SIGNIFICANCE_LEVEL
            other_restarts = restarts[first_count:] if is_coupled else range(0)
            return coupling.merge(
                _compare_with_relaxations(fit, training, held_out, other_restarts, progress)
            )
    except WorkbenchError as error:
        return _describe_untested_coupling(error)
