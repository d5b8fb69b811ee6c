"""Resample a sampled signal, and cut it into epochs. Only the samples that are needed are read."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import (
    AUXILIARY_AXES,
    as_recording,
    get_trial_lengths,
    get_valid_step_mask,
)
from workbench.core.time_grid import is_regular
from workbench.core.validation import AXES, reject_infinities, to_numeric_array, validate_size
from workbench.io.alignment.interpolation import infer_angular_period, interpolate_values, resample_columns
from workbench.io.alignment.session_times import get_seconds_per_unit
from workbench.io.provenance import add_notes
from workbench.io.selection import convert_steps_to_seconds, load_values

_BLOCK_VALUES = 2**23
_FILTER_HALF_WIDTH = 20  # samples at the lower of the two rates
_CUTOFF = 0.88  # of the lower Nyquist frequency; the stopband then starts at that frequency
_KAISER_BETA = 7.0  # 70 dB


def _approximate_ratio(ratio: float) -> Fraction:
    """Return `ratio` exactly if it is a simple fraction, or else within 0.01%, which bounds the filter."""
    fraction = Fraction(ratio).limit_denominator(100_000)
    if math.isclose(fraction, ratio, rel_tol=1e-12):
        return fraction
    return Fraction(ratio).limit_denominator(max(10_000, math.ceil(10 / ratio)))


def _fill_gaps(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return (time, column) `values` with NaN interpolated, so that it does not spread through the filter."""
    steps = np.arange(len(values))
    for column in np.flatnonzero(is_missing.any(axis=0) & ~is_missing.all(axis=0)):
        gaps = is_missing[:, column]
        values[gaps, column] = np.interp(steps[gaps], steps[~gaps], values[~gaps, column])
    return values


def _interpolate_to_grid(recording: xr.Dataset) -> xr.Dataset:
    """Return a one-trial table with irregular timestamps at multiples of their median interval."""
    time, attrs = recording["time"].values, dict(recording["time"].attrs)
    del attrs["irregular"]
    interval = np.median(np.diff(time))
    step_count = int(np.ptp(time) / interval) + 1
    validate_size((step_count, recording["signal"].size // len(time)), "the signal on a regular grid")
    grid = time[0] + interval * np.arange(step_count)
    regular = recording.drop_dims("time").assign_coords(time=("time", grid, attrs))
    for name, variable in recording.data_vars.items():
        values = interpolate_values(time, variable.values.reshape(len(time), -1), grid, None)
        regular[name] = (variable.dims, values.reshape(1, step_count, *variable.shape[2:]), variable.attrs)
    return add_notes(regular, "The timestamps are irregular, and the values are interpolated between them.")


class Resampler:
    """Reads ranges of a recording at `rate` Hz, or at its own rate if `rate` is None."""

    def __init__(self, recording: xr.Dataset, rate: float | None, option: str) -> None:
        self._scale = get_seconds_per_unit(recording, option)
        if recording.sizes["time"] < 2:
            raise WorkbenchError(f"{option}= needs at least two time steps")
        if recording["time"].attrs.get("irregular"):
            recording = _interpolate_to_grid(recording)
        elif "rate" not in recording["time"].attrs and not is_regular(recording["time"].values):
            recording = as_recording(load_values(recording))
        self.recording, self._sample_count = recording, recording.sizes["time"]
        self.span = tuple(self._get_times(np.array([0, self._sample_count - 1])))
        self.interval = (self.span[1] - self.span[0]) / (self._sample_count - 1)
        ratio = _approximate_ratio(rate * self.interval) if rate else Fraction(1)
        self._up, self._down = ratio.numerator, ratio.denominator
        self.step = self.interval / ratio
        if rate and math.isclose(self.step * rate, 1, rel_tol=1e-9):
            self.step = 1 / rate
        validate_size(
            [2 * _FILTER_HALF_WIDTH * max(self._up, self._down)], "the filter", advice="check resample_rate="
        )
        self._taps = None if ratio == 1 else self._design_filter()

    def _design_filter(self) -> np.ndarray:
        from scipy.signal import firwin

        factor = max(self._up, self._down)
        return firwin(2 * _FILTER_HALF_WIDTH * factor + 1, _CUTOFF / factor, window=("kaiser", _KAISER_BETA))

    def _get_times(self, indexer: Any) -> np.ndarray:
        """Return the times of the samples at `indexer`, in seconds."""
        samples = xr.Dataset(coords={"time": self.recording["time"].variable[indexer]})
        return convert_steps_to_seconds(samples)["time"].values * self._scale

    def find_samples(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the sample nearest to each time. The clock may drift, or be extrapolated."""
        indices = (times - self.span[0]) / self.interval
        if "rate" not in self.recording["time"].attrs:
            measured = np.interp(times, self._get_times(slice(None)), np.arange(self._sample_count))
            indices = np.where((times >= self.span[0]) & (times <= self.span[1]), measured, indices)
        return np.rint(indices).astype(np.int64)

    def count_steps(self, sample_count: Any) -> Any:
        return -(-sample_count * self._up // self._down)

    def _read_samples(self, name: str, trial: int, start: int, stop: int) -> np.ndarray:
        """Return the samples from `start` to `stop`, time first, with NaN outside the recording."""
        begin, end = np.clip([start, stop], 0, self._sample_count)
        part = self.recording[name].variable.isel(
            {"trial": trial, "time": slice(begin, end)}, missing_dims="ignore"
        )
        order = [axis for axis in (*AXES, *AUXILIARY_AXES.values()) if axis in part.dims]
        stored = to_numeric_array(part.load().transpose(*order).values, name)
        reject_infinities(stored, f"{name}, from step {begin},", order)
        values = np.full((stop - start, *(stored.shape[1:] or (1,))), np.nan)
        values[begin - start : end - start] = stored.reshape(len(stored), *values.shape[1:])
        return values

    def _filter_signal(self, trial: int, start: int, step_count: int) -> np.ndarray:
        """Return `step_count` steps from the sample `start`. A step with mostly missing samples is NaN."""
        from scipy.signal import resample_poly

        up, down = self._up, self._down
        margin = down * math.ceil(_FILTER_HALF_WIDTH * max(up, down) / (up * down) + 1 / up)
        stop = start + math.ceil(step_count * down / up) + margin
        samples = self._read_samples("signal", trial, start - margin, stop)
        values = samples.reshape(len(samples), -1)
        is_missing, steps = np.isnan(values), margin * up // down + np.arange(step_count)
        filtered = resample_poly(_fill_gaps(values, is_missing), up, down, window=self._taps, padtype="mean")[
            steps
        ]
        if is_missing.any():
            centres, radius = steps * down // up, down // (2 * up)
            counts = np.cumsum(np.pad(is_missing, ((1, 0), (0, 0))), axis=0)
            filtered[counts[centres + radius + 1] - counts[centres - radius] > radius] = np.nan
        return filtered.reshape(step_count, *samples.shape[1:])

    def _read_auxiliary(self, name: str, trial: int, start: int, step_count: int) -> np.ndarray:
        """Return behaviour or inputs, which are averaged: a sharp filter would ring at their steps."""
        axis, width = AUXILIARY_AXES[name], self._down / self._up
        margin = math.ceil(width) + 1
        values = self._read_samples(
            name, trial, start - margin, start + math.ceil(step_count * width) + margin
        )
        names, units = (
            self.recording[key].values.ravel() if key in self.recording.coords else [""] * values.shape[1]
            for key in (axis, f"{axis}_units")
        )
        periods = list(map(infer_angular_period, map(str, names), map(str, units), values.T))
        time = np.arange(len(values), dtype=float) - margin
        return resample_columns(time, values, periods, np.arange(step_count) * width, width, False)

    def _read_variable(
        self, name: str, trials: np.ndarray, starts: np.ndarray, step_count: int
    ) -> xr.Variable:
        """Return `step_count` steps of a variable from each sample of `starts`, in bounded blocks."""
        variable = self.recording[name].variable
        dims = [axis for axis in (*AXES[2:], *AUXILIARY_AXES.values()) if axis in variable.dims]
        shape = [variable.sizes[axis] for axis in dims] or [1]
        dtype = np.result_type(np.float32, variable.dtype)
        validate_size((len(starts), step_count, *shape), f"the resampled {name}", dtype.itemsize)
        values = np.empty((len(starts), step_count, *shape), dtype)
        block_size = self._up * max(_BLOCK_VALUES // (max(self._up, self._down) * math.prod(shape)), 1)
        for row, trial, start in zip(values, trials, starts, strict=True):
            for offset in range(0, step_count, block_size):
                block, first = row[offset : offset + block_size], start + offset // self._up * self._down
                if self._taps is None:
                    block[:] = self._read_samples(name, trial, first, first + len(block))
                elif name == "signal":
                    block[:] = self._filter_signal(trial, first, len(block))
                else:
                    block[:] = self._read_auxiliary(name, trial, first, len(block))
        return xr.Variable(
            ["trial", "time", *(dims or [AUXILIARY_AXES.get(name, "channel")])], values, variable.attrs
        )

    def read_ranges(self, trials: np.ndarray, starts: np.ndarray, time: np.ndarray) -> xr.Dataset:
        """Return one trial for each sample of `starts`, with the time coordinate `time`."""
        names = [name for name in ("signal", *AUXILIARY_AXES) if name in self.recording]
        variables = {name: self._read_variable(name, trials, starts, len(time)) for name in names}
        static = self.recording.drop_dims("time")
        if "trial" in static.dims:
            static = static.isel(trial=trials)
        attrs = {key: value for key, value in self.recording["time"].attrs.items() if key == "start"}
        recording = static.assign_coords(time=("time", np.round(time, 12), attrs | {"units": "s"})).assign(
            variables
        )
        if self._taps is None:
            return recording
        note = f"Resampled from {1 / self.interval:.6g} to {1 / self.step:.6g} Hz, after a low-pass filter."
        return add_notes(recording, note)


def resample_recording(recording: xr.Dataset, rate: float) -> xr.Dataset:
    """Return `recording` at `rate` Hz, from its first sample, with times in seconds."""
    resampler = Resampler(recording, rate, "resample_rate")
    source, trials = resampler.recording, np.arange(recording.sizes.get("trial", 1))
    validate_size([step_count := resampler.count_steps(source.sizes["time"])], "the resampled time")
    resampled = resampler.read_ranges(
        trials, 0 * trials, resampler.span[0] + resampler.step * np.arange(step_count)
    )
    if "onset" in resampled.coords:
        resampled.coords["onset"] = resampled["onset"] * get_seconds_per_unit(source, "resample_rate")
    if "length" in source.variables:
        resampled.coords["length"] = ("trial", length := resampler.count_steps(get_trial_lengths(source)))
        for name in resampled.data_vars.keys() & {"signal", *AUXILIARY_AXES}:
            resampled[name].values[~get_valid_step_mask(length, step_count)] = np.nan
    return resampled


def cut_epochs(resampler: Resampler, event_times: np.ndarray, window: tuple[float, float]) -> xr.Dataset:
    """Return a trial for each event, with the steps in the half-open `window` and one at its event."""
    first_step, stop_step = (math.ceil(edge / resampler.step - 1e-6) for edge in window)
    if stop_step <= first_step:
        raise WorkbenchError(f"align_window={window} holds no step of {resampler.step:.6g} s")
    validate_size((len(event_times), stop_step - first_step), "the trials", advice="shorten align_window=")
    time = resampler.step * np.arange(first_step, stop_step)
    starts = resampler.find_samples(event_times + time[0])
    epochs = resampler.read_ranges(np.zeros(len(starts), int), starts, time)
    return epochs.drop_vars(["length", "trial"], errors="ignore").assign_coords(onset=("trial", event_times))
