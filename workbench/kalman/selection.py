"""Choice of a model's structure and size by cross-validated forecast error."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.threads import limit_blas_threads, map_in_threads
from workbench.kalman.autoregressive import (
    MAX_VAR_REGRESSORS,
    AutoregressionOptions,
    fit_autoregressive_model,
    tune_autoregression,
)
from workbench.kalman.batches import CPU, Task
from workbench.kalman.em import get_free_parameters
from workbench.kalman.fitting import fit_gaussian_models
from workbench.kalman.model import StateSpace
from workbench.kalman.scaling import Scaler
from workbench.kalman.sequences import Sequences
from workbench.kalman.shared_latents import Identifier, list_state_counts, validate_transition_count
from workbench.kalman.subspace import CanonicalAnalysis
from workbench.kalman.validation import FOLD_COVARIANCE_TOLERANCE, CrossValidation, search_path

_LAG_COUNTS = (2, 4, 8, 16, 32)
_PREDICTOR_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)
_LATENT_COUNTS = (0, 1, 2, 4, 8, 16, 32)
_POOLING_WEIGHTS = (0.0, 0.5, 0.9)
_REFINEMENT_ITERATIONS = (1, 4, 16, 64)
_MAX_CONTENDER_RATIO = 1.1  # to the least error
_SCREENING_ITERATIONS, _MAX_FOLD_ITERATIONS = 3, 25  # of EM, for shared latents
_FINAL_COVARIANCE_TOLERANCE = 1e-8  # of the EM that refines a subspace model


class Candidate(NamedTuple):
    structure: str
    state_count: int
    lag_count: int = 0  # of a subspace model
    refinement_iterations: int = 0  # of EM, from a subspace model
    autoregression: AutoregressionOptions | None = None

    def describe(self) -> str:
        if self.structure == "shared":
            return "shared latents"
        if (options := self.autoregression) is None:
            return f"subspace identification from {self.lag_count} past steps"
        if options.latent_count * options.order == self.state_count:
            return f"vector autoregression of order {options.order}"
        latents = f"{options.latent_count or 'no'} shared latent{'' if options.latent_count == 1 else 's'}"
        return f"{latents} and autoregressive noise of order {options.order}"


class Selection(NamedTuple):
    """The chosen candidate, the error of every one that was tried, and the calibration of its intervals."""

    choice: Candidate
    errors: dict[Candidate, float]
    interval_scale: float = 1.0
    validation: CrossValidation | None = None

    def fit(self, identifier: Identifier, data: Sequences, stage: str = "EM") -> StateSpace:
        """Return the chosen model, fitted to `data` and in their units."""
        if self.choice.structure == "shared":
            validate_transition_count(data, self.choice.state_count)
        scaler = Scaler(data)
        data = scaler.transform(data)
        if self.choice.structure == "shared":
            model = identifier.fit_standardized(data, self.choice.state_count, stage)
        else:
            task = _build_refinement(
                _build_start(self.choice, data), data, stage, _FINAL_COVARIANCE_TOLERANCE
            )
            model = _refine_model(identifier, task, self.choice.refinement_iterations)
        # Scaling every covariance alike changes the intervals and leaves the means.
        calibrated = model.replace(
            **{n: self.interval_scale**2 * getattr(model, n) for n in ("Q", "R", "P0")}
        )
        calibrated.history = model.history
        return scaler.unscale_model(calibrated)


def _build_start(candidate: Candidate, data: Sequences) -> StateSpace:
    """Return the closed-form fit of an autoregressive or subspace `candidate`."""
    if candidate.autoregression is not None:
        return fit_autoregressive_model(data, candidate.autoregression)
    return CanonicalAnalysis(data, candidate.lag_count).build_model(candidate.state_count - data.y.shape[2])


def _build_refinement(start: StateSpace, data: Sequences, stage: str, tolerance: float) -> Task:
    return Task(start, data, stage, get_free_parameters(start, ["P0"]), covariance_tolerance=tolerance)


def _refine_model(identifier: Identifier, task: Task, iterations: int) -> StateSpace:
    """Run EM on the CPU, since these structures have a singular Q."""
    return fit_gaussian_models([task], CPU, **identifier._replace(iterations=iterations).em_options)[0]


class _Search:
    """The search of each structure, which records every candidate's error."""

    def __init__(
        self, identifier: Identifier, data: Sequences, state_count: int | None, state_limit: int
    ) -> None:
        self.validation = CrossValidation(data)
        self.errors: dict[Candidate, float] = {}
        self._models: dict[Candidate, list[StateSpace]] = {}
        self._identifier = identifier._replace(iterations=min(identifier.iterations, _MAX_FOLD_ITERATIONS))
        self._state_count, self._state_limit = state_count, state_count or state_limit
        self._input_count = data.u.shape[2]

    def list_ties(self) -> list[Candidate]:
        """Return the candidates that tie for the least error."""
        max_error = min(self.errors.values()) * (1 + self.validation.tolerance)
        return [candidate for candidate, error in self.errors.items() if error <= max_error]

    def get_fold_models(self, candidate: Candidate) -> list[StateSpace]:
        """Return each fold's model of a `candidate` that ties for the least error."""
        return self._models.get(candidate) or [
            _build_start(candidate, f.training) for f in self.validation.folds
        ]

    def _evaluate(self, candidate: Candidate, fit_folds: Callable[[], list]) -> float:
        if candidate not in self.errors:
            try:
                models = fit_folds()
                self.errors[candidate] = self.validation.compute_error(models)
                if candidate.autoregression is None:
                    self._models[candidate] = models
            except WorkbenchError:  # the filter overflowed, or a fold has no values
                self.errors[candidate] = np.inf
            self._models = {c: self._models[c] for c in self.list_ties() if c in self._models}
        return self.errors[candidate]

    def _search_shared_sizes(self, counts: list[int], iterations: int) -> float:
        """Evaluate shared latents along `counts`, after at most `iterations`, and return the least error."""
        identifier = self._identifier._replace(iterations=iterations)
        fits = {
            count: [
                (
                    fold.training,
                    count,
                    f"Trying {count} states (shared), {iterations} iterations, fold {index}",
                )
                for index, fold in enumerate(self.validation.folds, 1)
            ]
            for count in counts
        }
        batch: dict[int, list[StateSpace]] = {}
        if identifier.is_batched:
            with suppress(WorkbenchError):  # `_evaluate` then finds the candidates that fail
                models = iter(identifier.fit_batch([fit for count in counts for fit in fits[count]]))
                batch = {count: [next(models) for _ in fits[count]] for count in counts}

        def evaluate(count: int) -> float:
            return self._evaluate(
                Candidate("shared", count), lambda: batch.get(count) or identifier.fit_batch(fits[count])
            )

        return evaluate(search_path(counts, evaluate))

    def search_shared(self) -> None:
        p, iterations = self.validation.channel_count, self._identifier.iterations
        counts = list_state_counts(p, self.validation.transition_count)
        max_error = _MAX_CONTENDER_RATIO * min(self.errors.values(), default=np.inf)
        if subspace_errors := {c: error for c, error in self.errors.items() if c.structure == "subspace"}:
            # Shared latents are a special case of a subspace model with as many predictors, so they cannot
            # win at a size at which every subspace model is far behind.
            min_count = min(
                (c.state_count - p for c, error in subspace_errors.items() if error <= max_error), default=0
            )
            counts = [count for count in counts if 2 * count > min_count] or counts[-1:]
        elif self.errors and iterations > _SCREENING_ITERATIONS:
            other_errors = self.errors.copy()
            if self._search_shared_sizes(counts, _SCREENING_ITERATIONS) > max_error:
                return
            self.errors = other_errors
        self._search_shared_sizes(counts, iterations)

    def search_subspace(self) -> None:
        validation, p = self.validation, self.validation.channel_count
        width = p + self._input_count
        counts = [self._state_count - p] if self._state_count else _PREDICTOR_COUNTS

        def list_candidates(lag_count: int) -> list[Candidate]:
            window_count = min(
                np.maximum(fold.training.trial_lengths - 2 * lag_count + 1, 0).sum()
                for fold in validation.folds
            )
            if lag_count * width > min(window_count / 8, MAX_VAR_REGRESSORS / 2):
                return []
            max_count = min(lag_count * p, self._state_limit - p)
            return [Candidate("subspace", count + p, lag_count) for count in counts if 0 < count <= max_count]

        @cache
        def select_size(lag_count: int) -> Candidate:
            self._identifier.progress(f"Trying {lag_count} past steps (subspace)", 0, 0)
            analyses = map_in_threads(
                lambda fold: CanonicalAnalysis(fold.training, lag_count), validation.folds
            )

            def evaluate(candidate: Candidate) -> float:
                return self._evaluate(
                    candidate, lambda: [a.build_model(candidate.state_count - p) for a in analyses]
                )

            # A longer past supports at least about as many predictors as the best shorter one.
            candidates = list_candidates(lag_count)
            min_count = (
                (min(self.errors, key=self.errors.__getitem__).state_count - p) / 2 if self.errors else 0
            )
            candidates = [c for c in candidates if c.state_count - p >= min_count] or candidates
            return search_path(candidates, evaluate, validation.tolerance)

        if lag_counts := list(filter(list_candidates, _LAG_COUNTS)):
            best = select_size(
                search_path(lag_counts, lambda lags: self.errors[select_size(lags)], validation.tolerance)
            )
            if np.isfinite(self.errors[best]):
                self._search_refinements(best)

    def _search_refinements(self, start: Candidate) -> None:
        """Refine a subspace candidate by more iterations of EM, while that lowers its error."""
        start_models = self.get_fold_models(start)

        def refine_folds(iterations: int) -> list[StateSpace]:
            stage = f"Trying {start.state_count} states (subspace), {iterations} iterations, fold"
            tasks = [
                _build_refinement(model, fold.training, f"{stage} {index}", FOLD_COVARIANCE_TOLERANCE)
                for index, (model, fold) in enumerate(
                    zip(start_models, self.validation.folds, strict=True), 1
                )
            ]
            return map_in_threads(lambda task: _refine_model(self._identifier, task, iterations), tasks)

        least_error = self.errors[start]
        for iterations in (count for count in _REFINEMENT_ITERATIONS if count <= self._identifier.iterations):
            error = self._evaluate(
                start._replace(refinement_iterations=iterations), partial(refine_folds, iterations)
            )
            if not error < least_error * (1 - self.validation.tolerance):
                break
            least_error = error

    def search_autoregressive(self) -> None:
        validation, p = self.validation, self.validation.channel_count
        if not (max_order := self._state_limit // p) or (self._state_count or 0) % p:
            return
        self._identifier.progress("Trying autoregressive noise", 0, 0)
        tune = partial(
            tune_autoregression,
            validation,
            orders=[max_order] if self._state_count else None,
            max_order=max_order,
        )

        def evaluate(options: AutoregressionOptions) -> float:
            candidate = Candidate("autoregressive", options.order * p, autoregression=options)
            return self._evaluate(candidate, lambda: [options.fit(f.training.y) for f in validation.folds])

        best = min(
            (tune(per_channel=True, pooling=weight) for weight in _POOLING_WEIGHTS[: 1 if p == 1 else None]),
            key=evaluate,
        )
        search_path([best._replace(latent_count=count) for count in _LATENT_COUNTS if count < p], evaluate)
        if p > 1:
            evaluate(tune(per_channel=False))


def select_model(
    identifier: Identifier, data: Sequences, structure: str, state_count: int | None, state_limit: int
) -> Selection:
    """Return the candidate with the fewest states among those that tie for the least error.

    A `state_count` with no other `structure` than "auto" or "shared" is that many shared latents.
    """
    if state_count and structure in ("auto", "shared"):
        return Selection(Candidate("shared", state_count), {})
    validate_transition_count(data, 1)
    search = _Search(identifier, Scaler(data).transform(data), state_count, state_limit)
    searches = {
        "subspace": search.search_subspace,
        "autoregressive": search.search_autoregressive,
        "shared": search.search_shared,
    }
    with limit_blas_threads():  # the folds occupy the cores
        for name in searches if structure == "auto" else [structure]:
            searches[name]()
    if not (errors := search.errors):
        raise WorkbenchError(
            f"structure={structure} with states={state_count or 'auto'} cannot fit "
            f"{search.validation.channel_count} varying channels and {data.trial_lengths.sum()} steps: "
            "subspace needs more states than channels and about 25 steps per channel, autoregressive needs "
            f"a multiple of the channels, and automatic sizes stop at {state_limit} states"
        )
    choice = min(search.list_ties(), key=lambda c: (c.state_count, errors[c]))
    if np.isinf(errors[choice]):
        return Selection(choice, {})
    interval_scale = search.validation.compute_interval_scale(search.get_fold_models(choice))
    return Selection(choice, errors, interval_scale, search.validation)
