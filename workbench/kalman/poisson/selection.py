"""Initialisation of a Poisson model, and the choice of its size and prior on validation data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh

from workbench.core.errors import WorkbenchError
from workbench.kalman.batches import DEFAULT_PRIOR_PRECISION, Task
from workbench.kalman.em import get_free_parameters
from workbench.kalman.labels import restrict_schema
from workbench.kalman.poisson.counts import (
    compute_max_counts,
    compute_mean_counts,
    mask_late_starts,
    to_counts,
    validate_counts,
)
from workbench.kalman.poisson.em import fit_poisson_models, smooth_for_scoring
from workbench.kalman.poisson.holdout import (
    compute_loglik_gains,
    cut_segments,
    find_validation_segments,
    make_holdouts,
)
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.sequences import Sequences
from workbench.kalman.shared_latents import Identifier, list_state_counts, validate_transition_count

MAX_FIT_VALUES = 2**25
_MAX_SELECTION_VALUES, _MAX_SELECTION_STEPS = 2**22, 40_000
_SHORT_ITERATIONS, _SELECTION_ITERATIONS, _LONG_ITERATIONS = 10, 20, 50
_STATE_COUNTS = (1, 2, 4, 8, 16, 32)
_MIN_PATH_LENGTH = 3  # of _STATE_COUNTS, since one or two states can miss an oscillation
_STRONGER_PRECISIONS, _WEAKER_PRECISIONS = [20.0, 80.0, 320.0], [1.25, 0.3, 0.08]
_VALIDATION_PERIOD, _VALIDATION_HORIZON = 4, 10
_TIE_TOLERANCE = 1e-3  # bits per spike that each step along a path must gain
_LAG_COUNT = 4


def initialize_model(segments: Sequences, state_count: int, max_counts: np.ndarray) -> PoissonStateSpace:
    """Return a model whose loadings are the principal axes of the lagged covariance of Pearson residuals.

    Lagged covariances contain no Poisson noise.
    """
    counts, n = to_counts(segments, max_counts), state_count
    mean_counts = compute_mean_counts(counts)
    scale, p = np.sqrt(mean_counts + mean_counts.mean() / 10), len(mean_counts)
    residuals = (counts.y - mean_counts.astype(np.float32)) / scale.astype(np.float32)
    residuals *= counts.patterns[counts.pattern_index]
    future = np.zeros_like(residuals)
    for lag in range(1, _LAG_COUNT + 1):
        future[:, :-lag] += residuals[:, lag:]
    lagged = residuals.reshape(-1, p).T @ future.reshape(-1, p) / (_LAG_COUNT * counts.length.sum())
    variances, axes = eigh((lagged + lagged.T) / 2, subset_by_index=(max(p - n, 0), p - 1))
    # A sign convention, so that the states do not flip between machines.
    axes = axes * np.where(np.cos(np.arange(p)) @ axes < 0, -1, 1) * np.sqrt(np.maximum(variances, 1e-3))
    C = axes[:, ::-1][:, np.arange(n) % p] / scale[:, None]
    C /= np.maximum(np.linalg.norm(C, axis=1, keepdims=True), 1)
    decay = 0.9 ** (1 + np.arange(n) // p)  # states that share an axis differ in time scale
    return PoissonStateSpace(
        A=np.diag(decay), Q=1 - decay**2, C=C, d=np.log(mean_counts) - (C**2).sum(axis=1) / 2, R=mean_counts,
        B=np.zeros((n, segments.u.shape[2])) if segments.u.shape[2] else None, max_counts=max_counts,
    )  # fmt: skip


def prepare_segments(data: Sequences) -> Sequences:
    """Return the segments of `data` that a fit uses."""
    return mask_late_starts(cut_segments(data, MAX_FIT_VALUES))


def split_for_validation(segments: Sequences) -> tuple[Sequences, Sequences]:
    """Return training and validation segments, from a bounded sample of `segments`."""
    sample = cut_segments(segments, min(_MAX_SELECTION_VALUES, _MAX_SELECTION_STEPS * segments.y.shape[2]))
    is_validation = find_validation_segments(sample, _VALIDATION_PERIOD)
    if is_validation.all():
        return sample, sample
    return sample.select_trials(~is_validation), sample.select_trials(is_validation)


class Candidate(NamedTuple):
    state_count: int
    prior_precision: float
    iterations: int

    def build_task(self, start: PoissonStateSpace | None, segments: Sequences, stage: str) -> Task:
        """Return the fit to `segments`, with their outlier thresholds, from `start` or from a new start."""
        max_counts = compute_max_counts(segments)
        start = (start or initialize_model(segments, self.state_count, max_counts)).replace(
            max_counts=max_counts
        )
        return Task(
            start, segments, stage, get_free_parameters(start, ["R"]), prior_precision=self.prior_precision
        )


class Selection(NamedTuple):
    """The chosen candidate, its model of the selection's sample, and each candidate's bits per spike."""

    choice: Candidate
    model: PoissonStateSpace
    scores: dict[Candidate, float]
    stops_early: bool  # whether validation preferred `choice.iterations` to more

    def fit(
        self, identifier: Identifier, segments: Sequences, start: PoissonStateSpace, stage: str
    ) -> PoissonStateSpace:
        """Continue EM on `segments` from `start` or, to stop early, run it from a new start."""
        if self.stops_early:
            identifier = identifier._replace(iterations=self.choice.iterations)
        task = self.choice.build_task(None if self.stops_early else start, segments, stage)
        return fit_poisson_models([task], identifier.backend, **identifier.em_options)[0]


class _Search:
    """Scores of candidates: bits per spike of the withheld values of validation segments."""

    def __init__(self, identifier: Identifier, segments: Sequences) -> None:
        self.training, self.validation = training, validation = split_for_validation(segments)
        self.is_whole = len(training.y) + len(validation.y) >= len(segments.y)
        self._identifier, self._holdouts = identifier, make_holdouts(segments.y.shape[2], _VALIDATION_HORIZON)
        self._masked = [holdout.mask_data(validation) for holdout in self._holdouts]
        clipped = np.minimum(validation.y, compute_max_counts(segments))
        self._targets = [holdout.select(clipped, validation) for holdout in self._holdouts]
        self.fits: dict[Candidate, tuple[PoissonStateSpace, float]] = {}
        self.scores: dict[Candidate, float] = {}  # of the candidates on the search's path

    def _fit_batch(self, candidates: list[Candidate]) -> None:
        """Fit and score `candidates`, which have the same `iterations`."""
        identifier = self._identifier._replace(iterations=candidates[0].iterations)
        stage = "Trying {} states, prior precision {:g}, {} iterations"
        tasks = [c.build_task(None, self.training, stage.format(*c)) for c in candidates]
        models = fit_poisson_models(tasks, identifier.backend, **identifier.em_options)
        tasks = [Task(model, data) for model in models for data in self._masked]
        posteriors = iter(smooth_for_scoring(tasks, identifier.backend))
        for candidate, model in zip(candidates, models, strict=True):
            gain = 0.0
            for holdout, counts in zip(self._holdouts, self._targets, strict=True):
                rates = model.compute_expected_signal(self.validation, next(posteriors))
                gain += compute_loglik_gains(holdout.select(rates, self.validation), counts).sum()
            self.fits[candidate] = model, float(gain / max(sum(map(np.nansum, self._targets)), 1))

    def prepare(self, candidates: list[Candidate]) -> None:
        """On a device, fit every candidate that the search may reach as one batch."""
        if self._identifier.is_batched and (new := [c for c in candidates if c not in self.fits]):
            self._fit_batch(new)

    def compute_loss(self, candidate: Candidate) -> float:
        """Return the negative score, plus a margin for each step from the simplest choice."""
        if candidate not in self.fits:
            self._fit_batch([candidate])
        self.scores[candidate] = self.fits[candidate][1]
        prior_steps = abs(np.log(candidate.prior_precision / DEFAULT_PRIOR_PRECISION) / np.log(4))
        step_count = np.log2(candidate.state_count) + prior_steps - np.log2(max(candidate.iterations, 1))
        return _TIE_TOLERANCE * step_count - self.scores[candidate]

    def descend(self, best: Candidate, field: str, values: Sequence[Any]) -> Candidate:
        """Return the last candidate that improves on the one before, as `field` takes each of `values`."""
        for candidate in [best._replace(**{field: value}) for value in values]:
            if not self.compute_loss(candidate) < self.compute_loss(best):
                break
            best = candidate
        return best


def select_model(
    identifier: Identifier, segments: Sequences, state_count: int | None, state_limit: int
) -> Selection:
    """Choose the state count, unless it is given, then the prior's precision, and then when EM stops."""
    validate_transition_count(segments, state_count or 1)
    if not np.nansum(segments.y):
        raise WorkbenchError("every channel is silent or missing over the steps to be fitted")
    search, iterations = _Search(identifier, segments), min(identifier.iterations, _SELECTION_ITERATIONS)
    limit = min(state_limit, list_state_counts(segments.y.shape[2], search.training.count_transitions())[-1])
    counts = [state_count] if state_count else [count for count in _STATE_COUNTS if count <= limit]
    search.prepare(sizes := [Candidate(count, DEFAULT_PRIOR_PRECISION, iterations) for count in counts])
    best = min(sizes[:_MIN_PATH_LENGTH], key=search.compute_loss)
    best = search.descend(best, "state_count", counts[_MIN_PATH_LENGTH:])
    search.prepare([best._replace(prior_precision=p) for p in _STRONGER_PRECISIONS + _WEAKER_PRECISIONS])
    best = search.descend(best, "prior_precision", _STRONGER_PRECISIONS)
    if best.prior_precision > DEFAULT_PRIOR_PRECISION:  # a stronger prior can support more states
        larger_counts = [count for count in counts if count > best.state_count]
        search.prepare([best._replace(state_count=count) for count in larger_counts])
        best = search.descend(best, "state_count", larger_counts)
    elif search.scores[best._replace(prior_precision=_STRONGER_PRECISIONS[0])] < search.scores[best]:
        best = search.descend(best, "prior_precision", _WEAKER_PRECISIONS)

    # A sample of the segments would overfit sooner than all of them, so it cannot decide when to stop.
    stops_early, long_iterations = False, min(identifier.iterations, _LONG_ITERATIONS)
    if search.is_whole and len(search.fits[best][0].history) > iterations > _SHORT_ITERATIONS:
        best = search.descend(best, "iterations", [_SHORT_ITERATIONS])
        if best.iterations == iterations < long_iterations:
            best = search.descend(best, "iterations", [long_iterations])
        stops_early = best.iterations < long_iterations
    return Selection(best, search.fits[best][0], search.scores, stops_early)


def identify_poisson_model(
    identifier: Identifier, data: Sequences, state_count: int | None, state_limit: int
) -> PoissonStateSpace:
    """Return the selected model, fitted to all of `data` and with their schema."""
    validate_counts(data)
    segments = prepare_segments(data)
    selection = select_model(identifier, segments, state_count, state_limit)
    model = selection.fit(identifier, segments, selection.model, "EM")
    model.schema = restrict_schema(data.schema, model.channels, model.inputs)
    return model
