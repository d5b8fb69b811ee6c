"""The online predictor, p = sigmoid(W h + bias)."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.model import Model
from workbench.core.recording import as_recording, get_trial_lengths
from workbench.core.validation import AXES, validate_integers, validate_size
from workbench.spikes.chunks import format_bin_location, get_count_signal, iterate_chunks
from workbench.spikes.counts import LocationFormatter, find_nonzero_bins, format_position, to_count_array
from workbench.spikes.lms import predict_and_update, predict_step
from workbench.spikes.scores import compute_constant_rate_bits
from workbench.spikes.settings import Settings

CONCATENATED_TIME_UNITS = "bins, trials end to end"

CHUNK_BINS = 1 << 16  # a chunk's probabilities fit in the processor's cache
_HYPERPARAMETERS = ("history", "learning_rate", "threshold", "seed")


class SpikePredictor(Model):
    """An online Bernoulli GLM that predicts each channel's spikes from the history of all channels.

    The probabilities are p = sigmoid(W h + bias), where h is the history, flattened oldest first. After each
    step, W += learning_rate (spikes − p) hᵀ and bias += learning_rate (spikes − p). Any count above zero is
    a spike.

    Parameters
    ----------
    channels : int
        The number of channels.
    history : int, default 8
        The number of past bins in h.
    learning_rate : float, default 0.01
        The step size of the gradient update.
    threshold : float, default 0.5
        The probability above which a spike is predicted.
    seed : int, default 0
        The seed of the initial weights.
    """

    def __init__(
        self,
        channels: int,
        history: int = 8,
        learning_rate: float = 0.01,
        threshold: float = 0.5,
        seed: int = 0,
    ) -> None:
        settings = Settings(history=history, learning_rate=learning_rate, threshold=threshold, seed=seed)
        if settings.learning_rate is None:
            raise WorkbenchError(
                f"learning_rate={learning_rate!r} must be a number; only the study adapts it"
            )
        validate_integers(1, channels=channels)
        self.channels, self.history, self.seed = int(channels), settings.history, settings.seed
        self.learning_rate, self.threshold = settings.learning_rate, settings.threshold
        validate_size(
            (self.history, channels, channels),
            f"with history={history}, the array of weights",
            advice="lower history=, or keep fewer channels",
        )
        self.reset()

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Rebuild a stored predictor, with an empty history.

        Parameters
        ----------
        dataset : xarray.Dataset
            A result of the spikes study, or the output of `to_dataset`.

        Returns
        -------
        SpikePredictor
            The predictor with its final weights.
        """
        if "time" in dataset.coords and dataset["time"].attrs.get("units") == CONCATENATED_TIME_UNITS:
            dataset = dataset.drop_vars("time")  # it counts bins, so it gives no sampling interval
        return super().from_dataset(dataset)

    def _serialize(self) -> xr.Dataset:
        weights = ("lag", "source", "channel"), self.weights_by_lag.copy()
        settings = json.dumps({name: getattr(self, name) for name in _HYPERPARAMETERS})
        variables = {"weights": weights, "bias": ("channel", self.bias.copy())}
        return xr.Dataset(variables, attrs={"settings": settings})

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        settings = json.loads(dataset.attrs["settings"])
        # The study's adaptive step is stored as learning_rate=None. Further updates use the default rate.
        arguments = {name: settings[name] for name in _HYPERPARAMETERS if settings[name] is not None}
        predictor = cls(dataset.sizes["channel"], **arguments)
        predictor.weights_by_lag[:], predictor.bias[:] = dataset["weights"].values, dataset["bias"].values
        return predictor

    def fit(self, recording: Any) -> Self:
        """Learn from each trial in order, starting from the initial weights.

        Parameters
        ----------
        recording : xarray.Dataset or array_like
            Spike counts of shape (trial, time, channel) or (time, channel). Missing values are an error.

        Returns
        -------
        SpikePredictor
            This predictor, with an empty history.
        """
        fitted = type(self)(self.channels, **{name: getattr(self, name) for name in _HYPERPARAMETERS})
        recording = as_recording(fitted._learn_schema(recording))
        for _, start, counts, format_location in fitted._iterate_chunks(recording):
            if not start:
                fitted.clear_history()
            fitted._run(fitted._to_raster(counts, format_location))
        fitted.clear_history()
        vars(self).update(vars(fitted))  # only now, so that invalid data leave this predictor unchanged
        return self

    def score(self, recording: Any) -> float:
        """Return the gain of `predict` over each channel's mean rate in `recording`.

        Parameters
        ----------
        recording : xarray.Dataset or array_like
            Spike counts of shape (trial, time, channel) or (time, channel). Missing bins are not scored.

        Returns
        -------
        float
            The log-likelihood ratio, in bits per spike. Higher is better.
        """
        bits, spike_counts, bin_counts = 0.0, np.zeros(self.channels), np.zeros(self.channels)
        for _, _, counts, p in self._iterate_predictions(as_recording(self._align(recording))):
            is_observed, is_spike = ~np.isnan(counts), counts > 0
            bits -= np.log2(np.where(is_spike, p, 1 - p)).sum(where=is_observed)
            spike_counts += is_spike.sum(axis=0)
            bin_counts += is_observed.sum(axis=0)
        if not spike_counts.any():
            raise WorkbenchError("the recording holds no spikes, so bits per spike is undefined")
        is_scored = bin_counts > 0
        baseline_bits = compute_constant_rate_bits(spike_counts[None, is_scored], bin_counts[None, is_scored])
        return float((baseline_bits[0] - bits) / spike_counts.sum())

    def _iterate_chunks(
        self, recording: xr.Dataset
    ) -> Iterator[tuple[int, int, np.ndarray, LocationFormatter]]:
        signal = get_count_signal(recording)
        if (channel_count := signal.sizes["channel"]) != self.channels:
            raise WorkbenchError(f"the recording has {channel_count} channels, but channels={self.channels}")
        chunk_steps = max(1, CHUNK_BINS // self.channels)
        for trial, start, counts in iterate_chunks(signal.data, get_trial_lengths(recording), chunk_steps):
            yield trial, start, counts, partial(format_bin_location, signal, trial, start)

    def _iterate_predictions(
        self, recording: xr.Dataset
    ) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yield each chunk's trial, first step, counts and probabilities, with the weights held fixed."""
        frozen = copy.copy(self)
        frozen.learning_rate, frozen._active = 0.0, self._active.copy()
        for trial, start, counts, format_location in self._iterate_chunks(recording):
            if not start:
                frozen.clear_history()
            yield trial, start, counts, frozen._run(self._to_raster(np.nan_to_num(counts), format_location))

    def reset(self) -> None:
        """Restore the initial weights and clear the history."""
        input_count = self.history * self.channels
        self._columns = np.random.default_rng(self.seed).normal(0, 0.01, (input_count, self.channels))
        self._bias, self._delta = np.zeros(self.channels), np.zeros(self.channels)
        self._active, self._active_count = np.zeros(input_count + 1, np.uint32), 0

    def clear_history(self) -> None:
        """Clear the history to start a new trial. The weights do not change."""
        self._active_count = 0

    @property
    def bias(self) -> np.ndarray:
        """The bias in log odds, of shape (channel,)."""
        return self._bias

    @property
    def weights(self) -> np.ndarray:
        """W in log odds, of shape (channel, history × channel)."""
        return self._columns.T

    @property
    def weights_by_lag(self) -> np.ndarray:
        """A view of W of shape (lag, source, target), starting at lag 1."""
        return self._columns.reshape(self.history, self.channels, self.channels)[::-1]

    def probabilities(self) -> np.ndarray:
        """Return the probability of a spike at the next step.

        Returns
        -------
        numpy.ndarray, shape (channel,)
            One probability for each channel.
        """
        p = np.empty(self.channels)
        predict_step(self._columns, self._bias, self._active[: self._active_count], p)
        return p

    def predict(self, recording: Any = None) -> Any:
        """Predict each bin of a recording from the bins before it, or predict the next step.

        The weights and the history do not change. Each trial starts with an empty history, in which a
        missing bin counts as silent.

        Parameters
        ----------
        recording : xarray.Dataset or array_like, optional
            Spike counts of shape (trial, time, channel) or (time, channel).

        Returns
        -------
        xarray.DataArray or numpy.ndarray
            The probability of a spike in each bin, of shape (trial, time, channel), with NaN on padding.
            Without `recording`, a boolean array of shape (channel,): ``probabilities() > threshold``.
        """
        if recording is None:
            return self.probabilities() > self.threshold
        recording = as_recording(self._align(recording))
        signal = get_count_signal(recording)
        validate_size(signal.shape, "the prediction")
        probability = np.full(signal.shape, np.nan)
        for trial, start, _, p in self._iterate_predictions(recording):
            probability[trial, start : start + len(p)] = p
        return xr.DataArray(probability, signal.coords, AXES[:3], name="probability")

    def update(self, spikes: Any) -> np.ndarray:
        """Learn from one step, and append it to the history.

        Parameters
        ----------
        spikes : array_like, shape (channel,)
            Spike counts. Missing values are an error.

        Returns
        -------
        numpy.ndarray, shape (channel,)
            The probabilities that were predicted for this step.
        """
        if self.schema.channels and isinstance(spikes, (xr.DataArray, pd.Series)):
            return self.run(xr.DataArray(spikes, dims="channel").reset_coords(drop=True).expand_dims("time"))[
                0
            ]
        return self._run(self._to_raster(to_count_array(spikes)[None]))[0]

    def run(self, raster: Any) -> np.ndarray:
        """Call `update` on each step of a raster, in compiled code.

        Parameters
        ----------
        raster : array_like, shape (time, channel)
            Spike counts. Missing values are an error.

        Returns
        -------
        numpy.ndarray, shape (time, channel)
            The probabilities, each predicted from earlier steps only, in the predictor's channel order.
        """
        if self.schema.channels and isinstance(raster, (xr.DataArray, pd.DataFrame)):
            if raster.ndim != 2:
                raise WorkbenchError(f"raster has shape {raster.shape}, not (time, {self.channels})")
            labelled = raster.reset_coords(drop=True) if isinstance(raster, xr.DataArray) else raster
            signal = self._align(labelled)["signal"]
            return self._run(self._to_raster(signal.values[0], partial(format_bin_location, signal, 0, 0)))
        return self._run(self._to_raster(to_count_array(raster)))

    def _to_raster(
        self, rows: np.ndarray, format_location: LocationFormatter = format_position
    ) -> np.ndarray:
        if rows.shape[1:] != (self.channels,):
            raise WorkbenchError(f"the spikes have shape {rows.shape}, not (time, {self.channels})")
        if rows.dtype.kind == "f" or (rows.dtype.kind == "i" and rows.min(initial=0) < 0):
            find_nonzero_bins(rows, 0, format_location)
        return np.ascontiguousarray(rows, bool)

    def _run(self, raster: np.ndarray, xor_threshold: float = np.inf) -> np.ndarray:
        p = np.empty(raster.shape)
        state = (self._columns, self._bias, self._active, self._active_count, self._delta)
        self._active_count = predict_and_update(*state, float(self.learning_rate), xor_threshold, raster, p)
        return p
