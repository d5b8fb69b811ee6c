"""The linear response of a signal to a recording's inputs. The temporal network predicts what remains."""

from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import get_trial_lengths
from workbench.evaluation.scaling import Standardizer

_LAG_COUNTS, _PENALTIES = (1, 2, 4, 8, 16, 32, 64), (1e-4, 1e-2, 1.0)  # penalties are per sample
_MAX_REGRESSORS, _MAX_DESIGN_VALUES = 1024, 2**24


def get_inputs(recording: xr.Dataset) -> np.ndarray:
    """Return the recording's (trial, time, input) inputs, with 0 on padding. Missing values are an error."""
    from workbench.kalman.sequences import validate_inputs  # the Kalman package imports numba, which is slow

    return validate_inputs(
        recording["inputs"], get_trial_lengths(recording), recording.sizes["time"], "inputs"
    )


def _build_design(inputs: np.ndarray, is_selected: np.ndarray, lag_count: int) -> tuple[np.ndarray, tuple]:
    """Return rows of [1, u(t), u(t − 1), ...] for evenly spaced selected steps, and the steps' indices."""
    stride = 1 + is_selected.sum() * lag_count * inputs.shape[2] // _MAX_DESIGN_VALUES
    trial, step = (indices[::stride] for indices in np.nonzero(is_selected))
    lagged_steps = step[:, None] - np.arange(lag_count)
    lagged = inputs[trial[:, None], np.maximum(lagged_steps, 0)] * (lagged_steps >= 0)[..., None]
    return np.c_[np.ones(len(step)), lagged.reshape(len(step), -1)], (trial, step)


class InputFilter(NamedTuple):
    """A finite impulse response. Inputs before a trial's start are taken to equal `centre`."""

    centre: np.ndarray  # (input,)
    weights: np.ndarray  # (lag, input, channel), from lag 0, in SDs of the channel per unit of the input

    @classmethod
    def fit(cls, inputs: np.ndarray, y: np.ndarray, is_fitted: np.ndarray, is_validated: np.ndarray) -> Self:
        """Fit a ridge regression of the standardised `y` on the steps in the (trial, time) mask `is_fitted`.

        The steps in `is_validated` choose the lag count and the penalty, or zero weights if nothing helps.
        """
        mean, scale = Standardizer.fit(inputs, is_fitted)
        scale, input_count = np.where(scale > 0, scale, np.inf), inputs.shape[2]
        lag_counts = [count for count in _LAG_COUNTS if count == 1 or count * input_count <= _MAX_REGRESSORS]
        (design, index), (validation_design, validation_index) = (
            _build_design((inputs - mean) / scale, mask, lag_counts[-1]) for mask in (is_fitted, is_validated)
        )
        targets, validation_targets = y[index], y[validation_index]
        gram = design.T @ design / len(design)
        # Each channel's cross-moments are averaged over the steps at which it was observed.
        cross = design.T @ np.nan_to_num(targets) / np.maximum((~np.isnan(targets)).sum(axis=0), 1)
        candidates = [cross[:1].repeat(1 + input_count, axis=0) * np.eye(1 + input_count, 1)]
        for size in (1 + count * input_count for count in lag_counts):
            ridge = np.diag(np.arange(size) > 0)
            candidates += [np.linalg.solve(gram[:size, :size] + p * ridge, cross[:size]) for p in _PENALTIES]
        best = min(
            candidates,
            key=lambda w: np.nansum((validation_design[:, : len(w)] @ w - validation_targets) ** 2),
        )
        return cls(mean, best[1:].reshape(-1, input_count, y.shape[2]) / scale[:, None])

    def compute_response(self, recording: xr.Dataset) -> np.ndarray:
        """Return the (trial, time, channel) response to the recording's inputs, in SDs of each channel."""
        if recording.sizes.get("input") != len(self.centre) or "inputs" not in recording:
            raise WorkbenchError(
                f"the model was fitted with {len(self.centre)} inputs; give a recording that has them"
            )
        centred = get_inputs(recording) - self.centre
        response = centred @ self.weights[0]
        for lag, weights in enumerate(self.weights[1:], 1):
            response[:, lag:] += centred[:, :-lag] @ weights
        return response

    def to_variables(self) -> dict[str, tuple]:
        return {
            "input_centre": ("input", self.centre),
            "input_weights": (("input_lag", "input", "varying_channel"), self.weights),
        }

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self | None:
        if "input_weights" not in dataset:
            return None
        return cls(dataset["input_centre"].values, dataset["input_weights"].values)
