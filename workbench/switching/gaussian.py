"""The likelihood of a Gaussian or autoregressive HMM.

A missing y[t] is marginalised exactly. A missing regressor takes its channel's latest value, and that channel
is not scored until its own lags are observed again.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.validation import validate_size
from workbench.evaluation.baselines import forecast_persistence
from workbench.inference.dense import compute_cholesky, make_identity, solve_linear
from workbench.kalman.sequences import Sequences
from workbench.switching.batching import flatten_steps, make_axis_indices
from workbench.switching.initialization import multiply_by_components
from workbench.switching.kernels import add_at, compute_log_densities, sum_weighted_moments
from workbench.switching.likelihood import Likelihood, MarkovChain, StatePosterior
from workbench.switching.regression import LOG_2PI, GaussianEmission, RegressionPrior

_GROUP_VALUES = 2**20  # for each state
_MIN_VARIANCE = 1e-6  # relative to a channel's step-to-step variance
_OFFSET_PRECISION = 1e-3
_AMPLE_STEPS_PER_CHANNEL = 30


class _IncompleteRows(NamedTuple):
    """Rows that lack the same number of channels."""

    trial: Array  # (model, row)
    time: Array  # (model, row)
    is_valid: Array  # (model, row); false on a batch's padding
    pattern_index: Array  # (model, row)
    # (model, pattern, missing): the channel indices less 0, 1, 2, ..., so that zeros are a valid pattern
    pattern_offsets: Array

    @property
    def step_index(self) -> tuple[Array, ...]:
        return *make_axis_indices(self.trial, 1, 2), self.trial, self.time

    @property
    def patterns(self) -> Array:
        offsets = self.pattern_offsets
        return offsets + get_namespace(offsets).arange(offsets.shape[2], device=offsets.device)

    def index_patterns(self, values: Array) -> tuple[Array, ...]:
        """Return the index of each row's pattern in `values` (model, state, pattern, ...)."""
        return *make_axis_indices(values, 2, 3), self.pattern_index[:, None]

    def index_missing_blocks(self, matrices: Array) -> tuple[Array, ...]:
        """Return the index of each pattern's block in `matrices` (model, state, channel, channel)."""
        patterns = self.patterns[:, None]
        return *make_axis_indices(matrices, 2, 5), patterns[..., None], patterns[..., None, :]


def _group_incomplete_rows(is_scored: np.ndarray, width: int) -> dict[tuple[int, int], _IncompleteRows]:
    """Return groups of bounded size, keyed by their number of missing channels and a serial number."""
    size, groups = is_scored.shape[2], {}
    missing_counts = size - is_scored.sum(axis=2)
    for count in np.flatnonzero(np.bincount(missing_counts.ravel())[1:size]) + 1:
        steps, group_length = np.argwhere(missing_counts == count), 1 + _GROUP_VALUES // (count**2 + width)
        for serial, start in enumerate(range(0, len(steps), group_length)):
            trial, time = steps[start : start + group_length].T
            missing = np.nonzero(~is_scored[trial, time])[1].reshape(-1, count)
            offsets, pattern_index = np.unique(missing - np.arange(count), axis=0, return_inverse=True)
            fields = trial, time, np.ones(len(trial), bool), pattern_index.ravel(), offsets
            groups[int(count), serial] = _IncompleteRows(*(field[None] for field in fields))
    return groups


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    steps_per_event: ClassVar[float] = 1

    rows: Array  # (model, trial, time, width): [1, u[t], y[t-1], ..., y[t-lags], y[t]]
    is_used: Array  # (model, trial, time): whether any channel is scored
    is_complete: Array  # (model, trial, time): whether every channel is scored
    incomplete_groups: dict[tuple[int, int], _IncompleteRows]
    is_lagged: Array  # (model, regressor)
    prior: Any = None

    @classmethod
    def from_sequences(cls, data: Sequences, lags: int) -> Self:
        """Return the likelihood of `data`, whose padding is NaN, under an autoregression of order `lags`."""
        size, first_lag = data.y.shape[2], 1 + data.u.shape[2]
        shape = (*data.y.shape[:2], first_lag + (lags + 1) * size)
        validate_size(shape, f"the regression with lags={lags}")
        is_observed = ~np.isnan(data.y)
        filled = data.y if is_observed.all() else forecast_persistence(data.y)
        rows, is_scored = np.zeros(shape), is_observed.copy()
        rows[..., 0], rows[..., 1:first_lag], rows[..., -size:] = 1, data.u, filled
        for lag in range(1, lags + 1):
            column = first_lag + (lag - 1) * size
            rows[:, lag:, column : column + size] = filled[:, :-lag]
            is_scored[:, lag:] &= is_observed[:, :-lag]
        is_scored[:, :lags] = False
        value_counts = is_scored.sum(axis=(0, 1))[None]
        return cls(
            *cls.describe_steps(data),
            value_counts=value_counts,
            sample_size=value_counts.sum(axis=1, dtype=float),
            rows=rows[None],
            is_used=is_scored.any(axis=2)[None],
            is_complete=is_scored.all(axis=2)[None],
            incomplete_groups=_group_incomplete_rows(is_scored, shape[2]),
            is_lagged=np.arange(shape[2] - size)[None] >= first_lag,
        )

    @property
    def _channel_count(self) -> int:
        return self.value_counts.shape[1]

    def _sum_moments(self, is_used: Array, weights: Array) -> Array:
        return sum_weighted_moments(*map(flatten_steps, (self.rows, is_used, weights)))

    def _sum_pooled_moments(self) -> np.ndarray:
        return self._sum_moments(self.is_used, np.ones((*self.is_used.shape, 1)))

    def add_prior(self) -> Self:
        """Add a prior that is worth one step for each channel, or less for a long recording without lags."""
        size, width, is_lagged = self._channel_count, self.rows.shape[3], self.is_lagged[0]
        step_count = max(self.is_used.sum(), 1)
        # Successive differences estimate the variance within states, however far apart their means are.
        differences = np.diff(self.rows[self.is_used, -size:], axis=0)
        step_cov = differences.T @ differences / max(2 * len(differences), 1)
        step_variance = np.maximum(step_cov.diagonal(), _MIN_VARIANCE)
        moments, prior_steps = np.zeros((width, width)), float(size)
        if is_lagged.any():
            moments += size * self._sum_pooled_moments()[0, 0] / step_count
        else:
            # With ample data, a fixed strength would only inflate each state's smallest variances.
            prior_steps *= min(1, _AMPLE_STEPS_PER_CHANNEL * size / step_count)
            moments[-size:, -size:] = prior_steps * step_cov
        ridge = np.array([_OFFSET_PRECISION, *[1] * (len(is_lagged) - 1)])
        ridge[is_lagged] = np.resize(size * step_variance, is_lagged.sum())
        moments[:-size, :-size] += np.diag(ridge)
        min_variance = np.clip((size / step_count) ** 2, _MIN_VARIANCE, 0.5) * step_variance
        prior = RegressionPrior(moments[None], np.array([prior_steps]), np.sqrt(min_variance)[None])
        return replace(self, prior=prior)

    def count_step_values(self, state_count: int) -> int:
        return (2 + 2 * state_count) * self.rows.shape[3]

    def _impute(self, group: _IncompleteRows, whitening: Array) -> tuple[Array, Array]:
        """Return the rows with each state's conditional means, as (model, state, row, width).

        Also return the conditional covariance of each pattern's missing channels.
        """
        xp, root = get_namespace(whitening), whitening[..., -self._channel_count :]
        precision = root.mT @ root
        blocks = precision[group.index_missing_blocks(precision)]
        cov = solve_linear(blocks, xp.broadcast_to(make_identity(blocks), blocks.shape))
        rows = xp.tile(self.rows[group.step_index][:, None], (1, root.shape[1], 1, 1))
        patterns = group.patterns[*make_axis_indices(rows, 1, 2), group.pattern_index]
        missing = *make_axis_indices(rows, 3, 4), patterns[:, None]
        gradient = (rows @ (whitening.mT @ root))[missing]
        correction = xp.einsum("...ij,...j->...i", cov[group.index_patterns(cov)], gradient)
        rows[..., -self._channel_count :][missing] -= correction
        return rows, cov

    def infer(
        self, chain: MarkovChain, emission: GaussianEmission, previous: StatePosterior | None = None
    ) -> StatePosterior:
        xp, (whitening, log_normaliser) = get_namespace(self.rows), emission.compute_whitening()
        densities = compute_log_densities(
            flatten_steps(self.rows), flatten_steps(self.is_complete), whitening, log_normaliser
        ).reshape(*self.is_valid.shape, -1)
        for (missing_count, _), group in self.incomplete_groups.items():
            # p(observed) = p(observed, missing) / p(missing | observed), at the conditional mean.
            rows, cov = self._impute(group, whitening)
            residuals, sd = rows @ whitening.mT, xp.linalg.diagonal(compute_cholesky(cov))
            log_volume = xp.log(sd).sum(axis=3)[group.index_patterns(cov)] + missing_count * LOG_2PI / 2
            values = log_normaliser[..., None] + log_volume - xp.einsum("...i,...i", residuals, residuals) / 2
            add_at(densities, group.step_index, values.mT * group.is_valid[..., None])
        return self.smooth_states(chain, densities)

    def update(self, emission: GaussianEmission | None, posterior: StatePosterior) -> GaussianEmission:
        """Return the emission after the M step. Without `emission`, missing values keep their fill."""
        if emission is None or not self.incomplete_groups:
            return self.prior.solve(self._sum_moments(self.is_used, posterior.probability))
        xp, size, whitening = get_namespace(self.rows), self._channel_count, emission.compute_whitening()[0]
        moments = self._sum_moments(self.is_complete, posterior.probability)
        missing_cov = xp.zeros(emission.covariance.shape, dtype=moments.dtype, device=moments.device)
        for group in self.incomplete_groups.values():
            rows, cov = self._impute(group, whitening)
            weights = (posterior.probability[group.step_index] * group.is_valid[..., None]).mT
            moments += (rows * weights[..., None]).mT @ rows
            pattern_weights = xp.zeros(cov.shape[:3], dtype=cov.dtype, device=cov.device)
            add_at(pattern_weights, group.index_patterns(cov), weights)
            add_at(
                missing_cov, group.index_missing_blocks(missing_cov), cov * pattern_weights[..., None, None]
            )
        moments[..., -size:, -size:] += missing_cov
        return self.prior.solve(moments)

    def compute_log_prior(self, emission: GaussianEmission, state_mask: Array) -> Array:
        return self.prior.compute_log_density(emission, state_mask)

    def predict(self, emission: GaussianEmission, posterior: StatePosterior) -> np.ndarray:
        regressors = flatten_steps(self.rows)[..., : -self._channel_count]
        probability = flatten_steps(posterior.probability)
        terms = (
            probability[..., [k]] * (regressors @ w.mT) for k, w in enumerate(emission.weights.swapaxes(0, 1))
        )
        return np.reshape(sum(terms), (*self.is_valid.shape, -1))

    def compute_features(self, index: np.ndarray) -> np.ndarray:
        """Return features of the rows in `index` whose means differ by state: level, spread and dynamics."""
        size, rows = self._channel_count, flatten_steps(self.rows)[0, index]
        moments = sum_weighted_moments(rows[None], np.ones((1, len(rows)), bool), np.ones((1, len(rows), 1)))
        residuals = rows @ self.prior.solve(moments).compute_whitening()[0][0, 0].T
        products = multiply_by_components(residuals, rows[:, 1:-size])
        return np.hstack([rows[:, -size:], np.abs(residuals), *products])
