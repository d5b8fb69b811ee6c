"""The one-step predictions that the temporal network is compared with."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.progress import Progress
from workbench.evaluation.autoregression import Autoregression, LagMoments
from workbench.kalman import identify
from workbench.predictive.learning import compute_rms

_ORDERS, _PENALTIES = (1, 2, 4, 8, 16), (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
_POOLING_WEIGHTS, _MAX_VAR_REGRESSORS = (0.5, 1.0), 512
_MAX_WHITENING_STEPS = 5000


def predict_kalman(
    y: np.ndarray, inputs: np.ndarray, lengths: np.ndarray, training_lengths: np.ndarray, progress: Progress
) -> np.ndarray:
    """Fit a state-space model to the leading `training_lengths` steps, and predict each step of `y`."""

    def to_recording(trial_lengths: np.ndarray) -> xr.Dataset:
        index = slice(len(trial_lengths)), slice(trial_lengths.max())
        recording = xr.Dataset({"signal": (("trial", "time", "channel"), y[index])})
        if inputs.shape[2]:
            recording["inputs"] = ("trial", "time", "input"), inputs[index]
        return recording.assign_coords(length=("trial", trial_lengths))

    model = identify(to_recording(training_lengths), progress=progress)
    states, inputs = model.filter(to_recording(lengths))["state_mean"].values, inputs[:, : lengths.max()]
    drive, feedthrough = (0 if gain is None else inputs @ gain.T for gain in (model.B, model.D))
    prediction = np.roll(states @ model.A.T + drive + model.b, 1, axis=1) @ model.C.T + feedthrough + model.d
    return np.pad(prediction, ((0, 0), (0, y.shape[1] - prediction.shape[1]), (0, 0)))


def compute_forecast_errors(
    model: Autoregression, y: np.ndarray, trial: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """Return the one-step error of each channel at each (`trial`, `step`)."""
    return next(model.iterate_forecasts(y, trial, step - 1)) - y[trial, step]


def score_autoregression(model: Autoregression, y: np.ndarray, trial: np.ndarray, step: np.ndarray) -> float:
    return compute_rms(compute_forecast_errors(model, y, trial, step))


def fit_error_whitening(model: Autoregression, y: np.ndarray, is_fitted: np.ndarray) -> np.ndarray:
    """Return the (channel, channel) matrix that whitens rows of one-step errors on the mask `is_fitted`.

    Their covariance is shrunk towards its diagonal, with the weight of one step for each channel.
    """
    trial, step = np.nonzero(is_fitted[:, 1:])
    stride = -(-len(step) // _MAX_WHITENING_STEPS)
    errors = np.nan_to_num(compute_forecast_errors(model, y, trial[::stride], step[::stride] + 1))
    scatter = errors.T @ errors
    scatter += np.diag(scatter.diagonal() * len(scatter) / len(errors) + 1e-9)
    return np.linalg.inv(np.linalg.cholesky(scatter)).T


class AutoregressionSettings(NamedTuple):
    per_channel: bool
    order: int
    penalty: float
    pooling: float = 0.0

    def fit(self, y: np.ndarray, is_fitted: np.ndarray) -> Autoregression:
        """Return the fit to the steps in the (trial, time) mask `is_fitted`."""
        fitting = np.where(is_fitted[..., None], y, np.nan)
        moments = LagMoments.from_signal(fitting, self.order, per_channel=self.per_channel)
        return moments.solve(self.penalty, self.pooling)


def rank_autoregressions(
    y: np.ndarray, is_fitted: np.ndarray, is_validated: np.ndarray
) -> list[AutoregressionSettings]:
    """Return ridge AR and VAR settings, from the lowest error on the (trial, time) mask `is_validated` up."""
    fitting, validation_index = np.where(is_fitted[..., None], y, np.nan), np.nonzero(is_validated)
    errors: dict[AutoregressionSettings, float] = {}

    def select_best(moments: LagMoments, candidates: list[AutoregressionSettings]) -> AutoregressionSettings:
        for candidate in candidates:
            model = moments.solve(candidate.penalty, candidate.pooling)
            errors[candidate] = score_autoregression(model, y, *validation_index)
        return min(candidates, key=errors.__getitem__)

    for order in (order for order in _ORDERS if order < is_fitted.sum(axis=1).max()):
        for per_channel in (True, False)[: 1 + (order * y.shape[2] <= _MAX_VAR_REGRESSORS)]:
            moments = LagMoments.from_signal(fitting, order, per_channel=per_channel)
            best = select_best(moments, [AutoregressionSettings(per_channel, order, p) for p in _PENALTIES])
            if per_channel:
                select_best(moments, [best._replace(pooling=weight) for weight in _POOLING_WEIGHTS])
    return sorted(errors, key=errors.__getitem__)
