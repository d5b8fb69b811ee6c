"""A Kalman filter whose state is the behaviour itself (Wu et al. 2006)."""

from typing import NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.recording import stack_trials
from workbench.inference.regression import fit_ridge
from workbench.kalman.decoding.data import Behaviour, Steps
from workbench.kalman.model import StateSpace
from workbench.kalman.scaling import Scaler
from workbench.kalman.sequences import Sequences

LAGS = (0, 1, 2, 5)  # steps by which the signal leads the behaviour

_MAX_TRAINING_STEPS, _STRETCH_STEPS = 10_000, 500


def _estimate_shrunk_covariance(residual: np.ndarray) -> np.ndarray:
    """Shrink correlations towards 0 according to their sampling variance (Schäfer and Strimmer 2005)."""
    count = len(residual)
    sd = np.sqrt(np.maximum((residual**2).mean(axis=0), 1e-6))
    z = residual / sd
    correlation, off_diagonal = z.T @ z / count, ~np.eye(len(sd), dtype=bool)
    sampling_variance = ((z**2).T @ z**2 / count - correlation**2)[off_diagonal].sum() / count
    shrinkage = np.clip(sampling_variance / max((correlation[off_diagonal] ** 2).sum(), 1e-300), 1e-3, 1)
    return np.where(off_diagonal, (1 - shrinkage) * correlation, 1) * np.outer(sd, sd)


def _fit_supervised(data: Sequences, x: np.ndarray) -> StateSpace:
    """Return the least-squares model whose states are `x`, from the steps at which `x` is known."""
    n, is_known = x.shape[2], data.mask.is_valid & ~np.isnan(x).any(axis=2)
    is_transition = is_known[:, 1:] & is_known[:, :-1]
    if is_transition.sum() < n + 2:
        raise WorkbenchError(
            f"the behaviour is known at only {is_transition.sum()} pairs of steps; decoding needs {n + 2}"
        )
    mean, sd = x[is_known].mean(axis=0), x[is_known].std(axis=0)
    sd[sd == 0] = 1
    z = np.concatenate([(x - mean) / sd, is_known[..., None]], axis=2)
    dynamics, Q = fit_ridge(z[:, :-1][is_transition], z[:, 1:, :n][is_transition])

    scaler = Scaler(data)
    signal, regressors = scaler.transform(data).y[is_known], z[is_known]
    is_observed = ~np.isnan(signal)
    has_signal = is_observed.any(axis=1)  # a lag leaves the first steps of a trial without one
    signal, is_observed, all_regressors = signal[has_signal], is_observed[has_signal], regressors
    regressors = regressors[has_signal]
    emission, _ = fit_ridge(regressors, np.nan_to_num(signal))
    for channel in np.flatnonzero(~is_observed.all(axis=0) & is_observed.any(axis=0)):
        rows = is_observed[:, channel]
        emission[channel] = fit_ridge(regressors[rows], signal[rows, channel, None])[0]
    observed_fraction = np.maximum(is_observed.mean(axis=0), 1 / len(signal))
    R = _estimate_shrunk_covariance(
        np.nan_to_num(signal - regressors @ emission.T) / np.sqrt(observed_fraction)
    )

    # With few trials, the prior on the first state is the behaviour's marginal distribution.
    initial_states = z[is_known[:, 0], 0, :n] if is_known[:, 0].sum() > 2 * n else all_regressors[:, :n]
    A, C, cov_scale = sd[:, None] * dynamics[:, :n] / sd, emission[:, :n] / sd, np.outer(sd, sd)
    model = StateSpace(
        A=A, b=mean + sd * dynamics[:, n] - A @ mean, Q=Q * cov_scale,
        C=C, d=emission[:, n] - C @ mean, R=R,
        m0=mean + sd * initial_states.mean(axis=0), P0=np.atleast_2d(np.cov(initial_states.T)) * cov_scale,
    )  # fmt: skip
    return scaler.unscale_model(model)


def _to_lagged_sequences(steps: Steps, rows: np.ndarray, lag: int, is_start: np.ndarray) -> Sequences:
    """Return `rows` as trials that begin at `is_start`, with the signal from `lag` steps earlier."""
    signal = steps.signal[np.maximum(rows - lag, 0)].astype(float)
    signal[rows - lag < steps.trial_start[rows]] = np.nan
    y, lengths = stack_trials(np.split(signal, np.flatnonzero(is_start)[1:]))
    return Sequences(y, np.zeros((*y.shape[:2], 0)), lengths)


class KalmanDecoder(NamedTuple):
    model: StateSpace
    lag: int = 0

    def decode(self, steps: Steps, rows: np.ndarray) -> np.ndarray:
        data = _to_lagged_sequences(steps, rows, self.lag, steps.find_segment_starts(rows))
        return self.model.infer_posterior(data, smooth=False)[0].mean[data.mask.is_valid]


def fit_kalman(steps: Steps, behaviour: Behaviour, rows: np.ndarray) -> list[KalmanDecoder]:
    """Return a decoder for each lag, fitted to `rows`. Of a long recording, every nth stretch is used."""
    rows = rows[behaviour.is_known[rows]]
    rows = rows[np.arange(len(rows)) // _STRETCH_STEPS % -(-len(rows) // _MAX_TRAINING_STEPS) == 0]
    is_start = steps.find_segment_starts(rows) | ((rows - steps.trial_start[rows]) % _STRETCH_STEPS == 0)
    longest_trial = (np.arange(len(steps.signal)) - steps.trial_start).max() + 1
    decoders = []
    for lag in (lag for lag in LAGS if not lag or 4 * lag <= longest_trial):
        data = _to_lagged_sequences(steps, rows, lag, is_start)
        x = np.full((*data.y.shape[:2], len(behaviour.periods)), np.nan)
        x[data.mask.is_valid] = behaviour.values[rows]
        decoders.append(KalmanDecoder(_fit_supervised(data, x), lag))
    return decoders
