"""Nested cross-validation of the decoding methods, and the time-shift control."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.kalman.decoding.bayesian import fit_bayesian
from workbench.kalman.decoding.data import (
    Behaviour,
    FittedMethod,
    Steps,
    combine_estimates,
    estimate_correlation_steps,
)
from workbench.kalman.decoding.ridge import (
    HistoryFeatures,
    LatentFeatures,
    RidgeTrainer,
    compute_fold_moments,
    solve_ridge_path,
)
from workbench.kalman.decoding.supervised import fit_kalman
from workbench.kalman.memory import map_within_memory

MIN_FOLD_COUNT = 3  # one each for testing, validation and training
MIN_SHIFT_CORRELATION_TIMES = 5
MIN_SHIFT_COUNT, MAX_SHIFT_COUNT = 19, 39


class Trainer(Protocol):
    """Fits one method's candidates, which differ in a hyperparameter, to some of the folds."""

    def fit(self, fold_indices: list[int]) -> Sequence[FittedMethod]: ...

    def decode_held_out(self, fold_indices: list[int], rows: np.ndarray) -> np.ndarray:
        """Return each candidate's (row, variable) behaviour at `rows`."""


class _FilterTrainer(NamedTuple):
    fit_candidates: Callable[[Steps, Behaviour, np.ndarray], Sequence[FittedMethod]]
    steps: Steps
    behaviour: Behaviour
    folds: list[np.ndarray]

    def fit(self, fold_indices: list[int]) -> Sequence[FittedMethod]:
        return self.fit_candidates(
            self.steps, self.behaviour, np.concatenate([self.folds[k] for k in fold_indices])
        )

    def decode_held_out(self, fold_indices: list[int], rows: np.ndarray) -> np.ndarray:
        return np.array([decoder.decode(self.steps, rows) for decoder in self.fit(fold_indices)])


class MethodEvaluation(NamedTuple):
    """Each array is (step, variable)."""

    decoded: np.ndarray  # held out from both the fit and the choice of candidate
    validation: list[np.ndarray]  # for each fold, its candidate's decoding of `_get_validation_rows`
    decoder: Any  # the candidate with the least error over all folds, fitted to them all


def split_contiguous_folds(steps: Steps, behaviour: Behaviour, fold_count: int) -> list[np.ndarray]:
    """Return folds of consecutive steps with equal shares of the known steps, in whole trials if possible."""
    fold_count, known_rows = max(fold_count, MIN_FOLD_COUNT), np.flatnonzero(behaviour.is_known)
    if len(known_rows) < (minimum := fold_count * (len(behaviour.periods) + 4)):
        raise WorkbenchError(
            f"the behaviour is known at only {len(known_rows)} steps; "
            f"decoding with folds={fold_count} needs {minimum}"
        )
    boundaries = known_rows[np.arange(fold_count) * len(known_rows) // fold_count]
    if len(np.unique(trial_starts := steps.trial_start[boundaries])) == fold_count:
        boundaries = trial_starts
    return np.split(np.arange(len(steps.signal)), boundaries[1:])


def build_latent_trainers(
    steps: Steps, behaviour: Behaviour, folds: list[np.ndarray], seed: int
) -> list[Trainer]:
    rng = np.random.default_rng(seed)
    features = (LatentFeatures.from_steps(steps, rng, is_linear=is_linear) for is_linear in (True, False))
    return [RidgeTrainer(feature_map, steps, behaviour, folds) for feature_map in features]


def _compute_loss(decoded: np.ndarray, behaviour: Behaviour, rows: np.ndarray) -> np.ndarray:
    """Return each variable's mean root error, which a few large errors cannot dominate."""
    return np.nanmean(np.sqrt(behaviour.compute_errors(decoded, rows)), axis=-2)


def _get_validation_rows(folds: list[np.ndarray], k: int) -> np.ndarray:
    return np.concatenate([folds[k - 1], folds[(k + 1) % len(folds)]])


def evaluate_method(
    trainers: list[Trainer], steps: Steps, behaviour: Behaviour, folds: list[np.ndarray]
) -> MethodEvaluation:
    """Cross-validate a method. Each fold's candidate is chosen on its two neighbours, without it."""
    fold_count = len(folds)

    def decode_folds(held_out: tuple[int, ...]) -> dict[int, np.ndarray]:
        training, ordered = [k for k in range(fold_count) if k not in held_out], sorted(held_out)
        rows = np.concatenate([folds[k] for k in ordered])
        decoded = np.concatenate([trainer.decode_held_out(training, rows) for trainer in trainers])
        return dict(zip(ordered, np.split(decoded, [len(folds[ordered[0]])], axis=1), strict=False))

    def select_candidate(decoded: np.ndarray, rows: np.ndarray) -> int:
        errors = _compute_loss(decoded, behaviour, rows)
        return int((errors / (errors.min(axis=0) + 1e-300)).sum(axis=1).argmin())

    omissions = [(k, (k + 1) % fold_count) for k in range(fold_count)] + [(k,) for k in range(fold_count)]
    decodings = map_within_memory(decode_folds, omissions, steps.signal.size)
    pairs, held_out = decodings[:fold_count], [decodings[fold_count + k][k] for k in range(fold_count)]
    decoded, validation = [], []
    for k in range(fold_count):
        neighbours = np.concatenate(
            [pairs[k - 1][(k - 1) % fold_count], pairs[k][(k + 1) % fold_count]], axis=1
        )
        best = select_candidate(neighbours, _get_validation_rows(folds, k))
        decoded.append(held_out[k][best])
        validation.append(neighbours[best].copy())
    best = select_candidate(np.concatenate(held_out, axis=1), np.concatenate(folds))
    decoders = [decoder for trainer in trainers for decoder in trainer.fit(list(range(fold_count)))]
    return MethodEvaluation(np.concatenate(decoded), validation, decoders[best])


def evaluate_methods(
    steps: Steps, behaviour: Behaviour, folds: list[np.ndarray], seed: int = 0, progress: Progress = SILENT
) -> dict[str, MethodEvaluation]:
    """Return the evaluation of each method that suits the data."""
    builders: dict[str, Callable[[], list[Trainer]]] = {
        "kalman": lambda: [_FilterTrainer(fit_kalman, steps, behaviour, folds)],
        "wiener": lambda: [RidgeTrainer(HistoryFeatures.from_steps(steps), steps, behaviour, folds)],
    }
    if steps.latents is not None:
        builders["latent"] = lambda: build_latent_trainers(steps, behaviour, folds, seed)
    if steps.has_counts:
        builders["bayesian"] = lambda: [_FilterTrainer(fit_bayesian, steps, behaviour, folds)]
    evaluations = {}
    for index, (name, build_trainers) in enumerate(builders.items()):
        progress("Decoding", index, len(builders))
        evaluations[name] = evaluate_method(build_trainers(), steps, behaviour, folds)
    return evaluations


def select_method_weights(estimates: np.ndarray, behaviour: Behaviour, rows: np.ndarray) -> np.ndarray:
    """Return the (method, variable) weights of the subset of methods with the least loss at `rows`."""
    subsets = np.array(sorted(itertools.product((0, 1), repeat=len(estimates)), key=sum)[1:], float)
    subsets /= subsets.sum(axis=1, keepdims=True)
    errors = []
    for weights in subsets:
        decoded = combine_estimates(
            estimates, np.tile(weights[:, None], estimates.shape[2]), behaviour.periods
        )
        errors.append(_compute_loss(decoded, behaviour, rows))
    return subsets[np.argmin(errors, axis=0)].T


def combine_methods(
    evaluations: dict[str, MethodEvaluation], behaviour: Behaviour, folds: list[np.ndarray]
) -> np.ndarray:
    """Return the held-out decoding by the methods that validation chose for each fold and variable."""
    estimates, decoded = np.array([evaluation.decoded for evaluation in evaluations.values()]), []
    for k, rows in enumerate(folds):
        validation = np.array([evaluation.validation[k] for evaluation in evaluations.values()])
        weights = select_method_weights(validation, behaviour, _get_validation_rows(folds, k))
        decoded.append(combine_estimates(estimates[:, rows], weights, behaviour.periods))
    return np.concatenate(decoded)


def run_shift_control(
    steps: Steps, behaviour: Behaviour, folds: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each variable's p-value, and the median R² of the Wiener filter on its circular shifts.

    The statistic is that filter's cross-validated error, for the real and the shifted behaviour alike. A
    variable that is too slow for MIN_SHIFT_COUNT distinct shifts has the p-value 1.
    """
    variable_count, known_index = len(behaviour.periods), np.cumsum(behaviour.is_known) - 1
    targets = behaviour.embedding[behaviour.is_known]
    targets = targets - targets.mean(axis=0)
    owners = np.concatenate([np.arange(variable_count), np.flatnonzero(behaviour.periods)])
    shifts = np.zeros((MAX_SHIFT_COUNT + 1, variable_count), int)  # the first row is the real behaviour
    shift_counts = np.zeros(variable_count, int)
    for index in range(variable_count):
        correlation_steps = estimate_correlation_steps(targets[:, owners == index])
        margin = min(MIN_SHIFT_CORRELATION_TIMES * correlation_steps, len(targets) // 3)
        count = len(targets) // correlation_steps - 2 * MIN_SHIFT_CORRELATION_TIMES
        shift_counts[index] = min(count, MAX_SHIFT_COUNT)
        spaced = np.linspace(margin, len(targets) - margin, max(shift_counts[index], MIN_SHIFT_COUNT))
        shifts[1:, index] = np.resize(spaced, MAX_SHIFT_COUNT)

    def get_shifted_targets(rows: np.ndarray) -> np.ndarray:
        indices = (known_index[rows, None, None] + shifts[:, owners]) % len(targets)
        return targets[indices, np.arange(len(owners))].reshape(len(rows), -1)

    design = HistoryFeatures.from_steps(steps).build_design(steps)
    moments = compute_fold_moments(
        design, get_shifted_targets, [rows[behaviour.is_known[rows]] for rows in folds]
    )

    def compute_residuals(k: int) -> np.ndarray:
        path = solve_ridge_path(moments[:k] + moments[k + 1 :]).swapaxes(0, 1)
        return np.array([moments[k].residualize(weights).yy for weights in path])

    residuals = np.sum(map_within_memory(compute_residuals, range(len(folds)), moments[0].xx.size), axis=0)
    ownership = owners[:, None] == np.arange(variable_count)
    errors = (residuals.reshape(len(residuals), len(shifts), -1) @ ownership).min(axis=0)
    is_distinct = np.arange(MAX_SHIFT_COUNT)[:, None] < shift_counts
    p_values = (1 + ((errors[1:] <= errors[0]) & is_distinct).sum(axis=0)) / (1 + shift_counts.clip(0))
    total = (targets**2).sum(axis=0) @ ownership
    shifted_r2 = 1 - np.median(errors[1:], axis=0) / np.where(total > 0, total, np.nan)
    return np.where(shift_counts >= MIN_SHIFT_COUNT, p_values, 1.0), shifted_r2
