"""Decoders that are ridge regressions: on recent bins (the Wiener filter), or on the latent states."""

from collections.abc import Callable
from functools import reduce
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from workbench.evaluation.ridge import Moments
from workbench.evaluation.scaling import Standardizer
from workbench.kalman.decoding.data import Behaviour, Steps, invert_embedding
from workbench.kalman.memory import map_within_memory

PENALTIES = np.geomspace(1e-5, 10, 13)  # for each training step
WINDOW_EDGES = (0, 1, 2, 3, 5, 9, 17)  # lags in steps; older bins share a weight
MAX_COMPONENTS = 200  # more channels are reduced to this many principal components
MAX_HIDDEN_UNITS = 1024

_BLOCK_STEPS = 4096

Design = Callable[[np.ndarray], np.ndarray]  # from rows to their (row, regressor) matrix


class HistoryFeatures(NamedTuple):
    """Sums of the standardised signal over windows of recent bins within the trial."""

    mean: np.ndarray  # (channel,)
    projection: np.ndarray  # (channel, component)

    @classmethod
    def from_steps(cls, steps: Steps) -> Self:
        sample = steps.signal[:: -(-len(steps.signal) // 20_000)]
        mean, scale = Standardizer.fit(sample)
        varies = scale > 0
        if steps.has_counts and varies.any():  # z-scores would amplify near-silent units
            scale = np.hypot(scale, np.median(scale[varies]))
        mean, projection = np.nan_to_num(mean), np.eye(len(mean))[:, varies] / scale[varies]
        if (count := projection.shape[1]) > MAX_COMPONENTS:
            z = np.nan_to_num(sample - mean)[:, varies] / scale[varies]
            _, axes = linalg.eigh(z.T @ z, subset_by_index=(count - MAX_COMPONENTS, count - 1))
            projection = projection @ axes
        return cls(mean, projection)

    def build_design(self, steps: Steps) -> Design:
        def design(rows: np.ndarray) -> np.ndarray:
            first = max(rows[0] - WINDOW_EDGES[-1], 0)
            z = np.nan_to_num(steps.signal[first : rows[-1] + 1] - self.mean) @ self.projection
            sums = np.vstack([np.zeros(z.shape[1]), np.cumsum(z, axis=0)])
            edges = np.maximum(rows[:, None] + 1 - WINDOW_EDGES, steps.trial_start[rows, None]) - first
            windows = np.empty((len(rows), len(WINDOW_EDGES) - 1, z.shape[1]), np.float32)
            later_sums = sums[edges[:, 0]]
            for index, width in enumerate(np.diff(WINDOW_EDGES).tolist()):
                np.subtract(later_sums, later_sums := sums[edges[:, index + 1]], out=windows[:, index])
                windows[:, index] *= width**-0.5
            return windows.reshape(len(rows), -1)

        return design


class LatentFeatures(NamedTuple):
    """The whitened latent states, and a hidden layer of rectified units with fixed random weights."""

    mean: np.ndarray  # (state,)
    projection: np.ndarray  # (state, component)
    hidden_weights: np.ndarray  # (component, unit)
    hidden_bias: np.ndarray  # (unit,)

    @classmethod
    def from_steps(cls, steps: Steps, rng: np.random.Generator, *, is_linear: bool) -> Self:
        assert steps.latents is not None
        mean = steps.latents.mean(axis=0)
        variances, axes = linalg.eigh(np.atleast_2d(np.cov(steps.latents.T)))
        projection = axes / np.sqrt(np.maximum(variances, 0) + 1e-6 * variances.max() + 1e-300)
        # Most of the hidden layer should read the directions that change slowly, which noise does not.
        whitened = (steps.latents - mean) @ projection
        lagged = whitened[2:].T @ whitened[:-2] / len(whitened)
        unit_count = 0 if is_linear else min(MAX_HIDDEN_UNITS, 32 * len(mean), len(whitened) // 4)
        weights = np.linalg.matrix_power((lagged + lagged.T) / 2, 4) @ rng.standard_normal(
            (len(mean), unit_count)
        )
        weights /= np.linalg.norm(weights, axis=0) + 1e-300
        return cls(mean, projection, weights, rng.standard_normal(unit_count))

    def build_design(self, steps: Steps) -> Design:
        def design(rows: np.ndarray) -> np.ndarray:
            assert steps.latents is not None
            z = (steps.latents[rows] - self.mean) @ self.projection
            hidden = (z := z.astype(np.float32)) @ self.hidden_weights.astype(np.float32)
            hidden += self.hidden_bias.astype(np.float32)
            return np.hstack([z, np.maximum(hidden, 0, out=hidden)])

        return design


def split_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Return the increasing `rows` in blocks that each span a bounded number of steps."""
    return np.split(rows, np.flatnonzero(np.diff(rows // _BLOCK_STEPS)) + 1)


class RidgeDecoder(NamedTuple):
    features: HistoryFeatures | LatentFeatures
    weights: np.ndarray  # (regressor + 1, ..., target); the last row is the intercept
    periods: np.ndarray

    def decode(self, steps: Steps, rows: np.ndarray) -> np.ndarray:
        design, slopes = self.features.build_design(steps), self.weights[:-1].astype(np.float32)
        targets = np.concatenate([np.tensordot(design(block), slopes, 1) for block in split_rows(rows)])
        return invert_embedding(targets + self.weights[-1], self.periods)


def compute_fold_moments(design: Design, targets: Design, folds: list[np.ndarray]) -> list[Moments]:
    """Return the moments of each fold's rows, with a constant as the last regressor."""

    def build_block(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.hstack([design(rows), np.ones((len(rows), 1), np.float32)]), targets(rows).astype(
            np.float32
        )

    def sum_fold(rows: np.ndarray) -> Moments:
        return Moments.from_blocks(map(build_block, split_rows(rows)))

    return map_within_memory(sum_fold, folds, _BLOCK_STEPS * MAX_HIDDEN_UNITS)


def _solve_shifted(matrix: np.ndarray, right_hand_sides: np.ndarray) -> np.ndarray:
    """Return (matrix + penalty I)⁻¹ right_hand_sides for each of PENALTIES, as (row, penalty, column).

    The symmetric matrix is reduced to Q T Qᵀ with a tridiagonal T, which is faster than diagonalising it.
    """
    n = len(matrix)
    reflectors, diagonal, off_diagonal, tau, _ = lapack.dsytrd(matrix, lower=True, lwork=64 * n)

    def rotate(columns: np.ndarray, transposition: str) -> np.ndarray:
        work_size = 64 * (columns.shape[1] + 65)
        rotated = lapack.dormqr("L", transposition, reflectors[1:, :-1], tau, columns[1:], work_size)[0]
        return np.vstack([columns[:1], rotated])

    rotated = rotate(right_hand_sides, "T")
    solutions = [lapack.dgtsv(off_diagonal, diagonal + p, off_diagonal, rotated)[3] for p in PENALTIES]
    return rotate(np.hstack(solutions), "N").reshape(n, len(PENALTIES), -1)


def solve_ridge_path(fold_moments: list[Moments]) -> np.ndarray:
    """Return the (regressor + 1, penalty, target) weights on these folds. The intercept has no penalty."""
    xx, xy = (reduce(np.add, map(attrgetter(name), fold_moments)) for name in ("xx", "xy"))
    count = xx[-1, -1]
    x_mean, y_mean = xx[-1] / count, xy[-1] / count
    # Centring leaves the constant regressor a row of zeros.
    weights = _solve_shifted(xx / count - np.outer(x_mean, x_mean), xy / count - np.outer(x_mean, y_mean))
    weights[-1] = y_mean - np.tensordot(x_mean[:-1], weights[:-1], 1)
    return weights


class RidgeTrainer:
    """Fits every penalty to any set of folds, from moments that are computed once."""

    def __init__(
        self,
        features: HistoryFeatures | LatentFeatures,
        steps: Steps,
        behaviour: Behaviour,
        folds: list[np.ndarray],
    ) -> None:
        self._features, self._steps, self._periods = features, steps, behaviour.periods
        # Centring keeps the float32 products accurate. The intercept restores the offset.
        self._offset = behaviour.embedding[behaviour.is_known].mean(axis=0)
        self._moments = compute_fold_moments(
            features.build_design(steps),
            lambda rows: behaviour.embedding[rows] - self._offset,
            [rows[behaviour.is_known[rows]] for rows in folds],
        )

    def fit(self, fold_indices: list[int]) -> list[RidgeDecoder]:
        weights = solve_ridge_path([self._moments[index] for index in fold_indices])
        weights[-1] += self._offset
        return [RidgeDecoder(self._features, w, self._periods) for w in weights.swapaxes(0, 1)]

    def decode_held_out(self, fold_indices: list[int], rows: np.ndarray) -> np.ndarray:
        weights = np.stack([decoder.weights for decoder in self.fit(fold_indices)], axis=1)
        return RidgeDecoder(self._features, weights, self._periods).decode(self._steps, rows).swapaxes(0, 1)
