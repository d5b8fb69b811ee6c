"""Starting points for EM, from k-means clusters of short windows, and the choice among restarts."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.vq import kmeans, vq

from workbench.switching.em import EM, Fit, Task
from workbench.switching.likelihood import MarkovChain, StatePosterior

if TYPE_CHECKING:
    from workbench.switching.gaussian import GaussianLikelihood
    from workbench.switching.poisson import PoissonLikelihood

_WINDOW_LENGTHS = (8, 3, 20, 1)  # restarts cycle through these, since dwell times are unknown
_MAX_WINDOWS, _MIN_WINDOWS_PER_STATE = 1000, 4
_SEED_CANDIDATES = 4
_FEATURE_COMPONENTS, _MIN_COMPONENT_VARIANCE = 4, 1e-6
_SCREENING_ITERATIONS = 8
_INITIAL_STAY_PROBABILITY = 0.9


def multiply_by_components(residuals: np.ndarray, regressors: np.ndarray) -> list[np.ndarray]:
    """Return `residuals` times each leading whitened component of `regressors`. Both are (row, ·).

    The products' means over a window reveal a state that differs only in its regression weights.
    """
    values, vectors = np.linalg.eigh(regressors.T @ regressors / len(regressors))
    leading = (vectors / np.sqrt(np.maximum(values, _MIN_COMPONENT_VARIANCE)))[:, -_FEATURE_COMPONENTS:]
    return [residuals * component[:, None] for component in (regressors @ leading).T]


def _cluster_points(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return k-means labels, from greedy k-means++ seeds (Arthur and Vassilvitskii 2007)."""
    norms, distances, seeds = np.vecdot(points, points), np.full(len(points), 1e100), []
    for _ in range(count):
        candidates = rng.choice(len(points), _SEED_CANDIDATES, p=distances / distances.sum())
        squares = norms[candidates, None] + norms - 2 * points[candidates] @ points.T
        candidate_distances = np.clip(squares, 1e-12, distances)
        best = candidate_distances.sum(axis=1).argmin()
        distances = candidate_distances[best]
        seeds.append(points[candidates[best]])
    centroids = kmeans(points, np.array(seeds), thresh=1e-3, check_finite=False)[0]
    return vq(points, centroids, check_finite=False)[0]


def _draw_start(
    likelihood: "GaussianLikelihood | PoissonLikelihood",
    state_count: int,
    length: int,
    rng: np.random.Generator,
) -> Task:
    steps = np.flatnonzero(likelihood.is_used)
    length = round(length * likelihood.steps_per_event)  # a window of sparse counts must still hold spikes
    length = max(1, min(length, len(steps) // (_MIN_WINDOWS_PER_STATE * state_count)))
    windows = rng.permutation(steps[: len(steps) // length * length].reshape(-1, length))[:_MAX_WINDOWS]
    probability, labels = np.zeros((likelihood.is_used.size, state_count)), np.zeros(1, int)
    if state_count > 1:
        features = likelihood.compute_features(windows.ravel()).reshape(*windows.shape, -1).mean(axis=1)
        labels = _cluster_points(features, state_count, rng)
    probability[windows, labels[:, None]] = 1
    uniform = np.full(state_count, 1 / state_count)
    transition = _INITIAL_STAY_PROBABILITY * np.eye(state_count) + (1 - _INITIAL_STAY_PROBABILITY) * uniform
    emission = likelihood.update(None, StatePosterior(probability.reshape(*likelihood.is_used.shape, -1)))
    return Task(likelihood, Fit(MarkovChain(uniform[None], transition[None]), emission))


def fit_with_restarts(
    likelihoods: Sequence["GaussianLikelihood | PoissonLikelihood"], state_counts: Sequence[int], em: EM,
    restarts: int, seed: int,
) -> list[Task]:  # fmt: skip
    """Return a fit for each likelihood and state count, which continues the best of `restarts` short ones."""
    starts: list[Task] = []
    groups = []
    for likelihood, count in product(likelihoods, state_counts):
        rng, lengths = np.random.default_rng(seed), np.resize(_WINDOW_LENGTHS, restarts if count > 1 else 1)
        groups.append(slice(len(starts), len(starts) + len(lengths)))
        starts += [_draw_start(likelihood, count, length, rng) for length in lengths]
    screening = em._replace(iterations=min(em.iterations, _SCREENING_ITERATIONS))
    screened = screening.run(starts, keep_posteriors=False)
    return em.run([max(screened[group], key=lambda task: task.history[-1]) for group in groups])
