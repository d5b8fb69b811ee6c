"""Standardisation of the data for a fit, and conversion of the fitted model to the data's units."""

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.evaluation.scaling import Standardizer
from workbench.kalman.model import StateSpace
from workbench.kalman.sequences import Sequences

_CONSTANT_CHANNEL_NOISE = 1e-12  # relative to the other channels' median variance
_BLOCK_VALUES = 2**20


class Scaler:
    """Fits use z-scores of the channels that vary, so they do not depend on units or offsets."""

    def __init__(self, data: Sequences) -> None:
        self._training_data = data
        block_count = min(data.y.shape[2], 1 + data.y.size // _BLOCK_VALUES)
        blocks = [
            Standardizer.fit(y, data.mask.is_valid) for y in np.array_split(data.y, block_count, axis=2)
        ]
        self.signal = Standardizer(*np.concatenate(blocks, axis=1))
        self._input_mean, input_sd = Standardizer.fit(data.u, data.mask.is_valid)
        self._input_sd = np.where(input_sd > 0, input_sd, 1)  # a constant input is kept
        if not self.signal.varies.any():
            raise WorkbenchError("every channel is constant or missing over the steps to be fitted")

    def transform(self, data: Sequences) -> Sequences:
        """Return the z-scores of the channels that vary, with NaN as padding."""
        y = np.full((*data.y.shape[:2], self.signal.varies.sum()), np.nan)
        steps = np.argwhere(data.mask.is_valid)
        for block in np.array_split(steps, 1 + len(steps) * data.y.shape[2] // _BLOCK_VALUES):
            y[*block.T] = self.signal.transform(data.y[*block.T])
        return Sequences(y, (data.u - self._input_mean) / self._input_sd, data.trial_lengths)

    def unscale_model(self, model: StateSpace) -> StateSpace:
        """Return a `model` of z-scores in the training data's units, and with their schema.

        A constant channel is modelled as its value, with negligible noise.
        """
        data, varies = self._training_data, self.signal.varies
        to_data_units, sd = np.diag(self.signal.scale)[:, varies], self.signal.scale[varies]
        R = np.diag(~varies * _CONSTANT_CHANNEL_NOISE * np.median(sd**2))
        R[np.ix_(varies, varies)] = model.R * np.outer(sd, sd)
        d = np.nan_to_num(self.signal.mean) + to_data_units @ model.d
        changes = {"C": to_data_units @ model.C, "d": d, "R": R}
        if model.B is not None and model.D is not None:
            B, D = model.B / self._input_sd, to_data_units @ model.D / self._input_sd
            changes |= {"B": B, "D": D, "b": model.b - B @ self._input_mean, "d": d - D @ self._input_mean}
        unscaled = model.replace(**changes, schema=data.schema)
        unscaled.history = model.history - data.count_observed_by_channel()[varies] @ np.log(sd)
        return unscaled
