"""Observations and inputs, validated and laid out as (trial, time, ·) arrays."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import (
    flatten_features,
    get_trial_lengths,
    get_valid_step_mask,
    is_trial_list,
    stack_trials,
)
from workbench.core.schema import RecordingSchema
from workbench.core.validation import reject_infinities, to_numeric_array
from workbench.inference.trials import Trials
from workbench.kalman.labels import label_last_axis
from workbench.kalman.observations import ObservationMask


@dataclass(frozen=True)
class Sequences:
    """The data of one inference or fit."""

    y: np.ndarray  # (trial, time, channel); NaN is missing; float64 unless `keep_dtype` was set
    u: np.ndarray  # (trial, time, input); finite on padding
    trial_lengths: np.ndarray  # (trial,)
    coords: dict[Any, Any] = field(default_factory=dict)  # empty for bare arrays and for subsets

    @cached_property
    def mask(self) -> ObservationMask:
        return ObservationMask(self.y, self.trial_lengths)

    @property
    def schema(self) -> RecordingSchema:
        if not self.coords:
            return RecordingSchema()
        return RecordingSchema.from_recording(xr.Dataset(coords=self.coords))

    def get_coords(self, *axes: str) -> dict[Any, Any]:
        """Return the coordinates that lie along `axes`."""
        return {name: coord for name, coord in self.coords.items() if set(coord.dims) <= set(axes)}

    def count_observed_by_channel(self) -> np.ndarray:
        mask = self.mask
        step_counts = np.bincount(mask.pattern_index[mask.is_valid], minlength=len(mask.patterns))
        return np.einsum("k,kc->c", step_counts, mask.patterns)

    def count_observed_values(self) -> int:
        return int(self.count_observed_by_channel().sum())

    def count_transitions(self) -> int:
        return int(np.maximum(self.trial_lengths - 1, 0).sum())

    def to_trials(self) -> Trials:
        """Return the arrays, with an observation pattern of its own for padding."""
        mask = self.mask
        patterns = np.vstack([mask.patterns, np.zeros(self.y.shape[2], bool)])
        pattern_index = np.where(mask.is_valid, mask.pattern_index, len(mask.patterns))
        return Trials(self.y, self.u, patterns, pattern_index, self.trial_lengths)

    def select_trials(self, index: Any) -> "Sequences":
        return Sequences(self.y[index], self.u[index], self.trial_lengths[index])

    def gather_blocks(self, trial: np.ndarray, start: np.ndarray, stop: np.ndarray) -> "Sequences":
        """Return steps `start` to `stop` of each `trial` as a trial of its own, padded with NaN."""
        steps = start[:, None] + np.arange((stop - start).max(initial=1))
        index = trial[:, None], np.minimum(steps, stop[:, None] - 1)
        y = self.y[index].astype(float, copy=False)
        y[steps >= stop[:, None]] = np.nan
        return Sequences(y, self.u[index], stop - start)

    def truncate_trials(self, max_lengths: np.ndarray) -> "Sequences":
        lengths = np.minimum(self.trial_lengths, max_lengths)
        return Sequences(self.y[:, : lengths.max()], self.u[:, : lengths.max()], lengths)

    def drop_leading_gaps(self) -> "Sequences":
        """Return each trial from its first step with an observation."""
        is_observed = np.take(self.mask.patterns.any(axis=1), self.mask.pattern_index) & self.mask.is_valid
        first_step = np.where(is_observed.any(axis=1), is_observed.argmax(axis=1), self.trial_lengths)
        if not first_step.any():
            return self
        trial_count, step_count = is_observed.shape
        index = np.arange(trial_count)[:, None], (first_step[:, None] + np.arange(step_count)) % step_count
        return Sequences(self.y[index], self.u[index], self.trial_lengths - first_step)


def to_trial_array(data: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a bare array or a list of trials as (trial, time, ·), and the length of each trial."""
    values, lengths = (
        stack_trials(data, name) if is_trial_list(data) else (to_numeric_array(data, name), None)
    )
    if not 1 <= values.ndim <= 3:
        raise WorkbenchError(f"{name} has shape {values.shape}; give (time), (time, ·) or (trial, time, ·)")
    values = values[None, :, None] if values.ndim == 1 else values[None] if values.ndim == 2 else values
    reject_infinities(values, name)
    if lengths is None:
        lengths = np.array([values.shape[1]] * len(values), int)
    return np.ascontiguousarray(values, float), lengths


def validate_inputs(u: Any, trial_lengths: np.ndarray, step_count: int, name: str = "u") -> np.ndarray:
    """Return `u` as (trial, time, input), with 0 on padding. One sequence is broadcast to every trial."""
    values, _ = to_trial_array(u, name)
    if len(values) not in (1, len(trial_lengths)) or values.shape[1] != step_count:
        raise WorkbenchError(
            f"{name} has {len(values)} trials of {values.shape[1]} steps; "
            f"it needs {len(trial_lengths)} of {step_count}, one row for each step"
        )
    values = np.where(get_valid_step_mask(trial_lengths, step_count)[..., None], values, 0.0)
    if (is_missing := np.isnan(values)).any():
        trial, t, index = np.argwhere(is_missing)[0]
        raise WorkbenchError(
            f"the inputs are missing at trial {trial}, step {t}, input {index}; "
            "impute them, or omit them (use_inputs=False in the Kalman and switching studies)"
        )
    return values


def to_sequences(y: Any, u: Any = None, *, use_inputs: bool = True, keep_dtype: bool = False) -> Sequences:
    """Convert a validated recording, an array or a list of trials. `u` overrides a recording's inputs.

    `keep_dtype` avoids a float64 copy of a recording's signal, which EM needs and inference does not.
    """
    if isinstance(y, Sequences):
        return y
    coords = {}
    if isinstance(y, xr.Dataset):
        signal = flatten_features(y)
        values = signal.values if keep_dtype else np.ascontiguousarray(signal.values, float)
        lengths = get_trial_lengths(y)
        coords = {name: coord.variable for name, coord in signal.coords.items()}
        if u is None and use_inputs:
            u = y.get("inputs")
    else:
        values, lengths = to_trial_array(y, "y")
    if values.size == 0:
        raise WorkbenchError(f"there are no data: y has shape {values.shape}")
    if u is None:
        return Sequences(values, np.zeros((*values.shape[:2], 0)), lengths, coords)
    if (labelled_inputs := label_last_axis(u, "input")) is not None:
        coords["input"] = labelled_inputs["input"].variable
    return Sequences(values, validate_inputs(u, lengths, values.shape[1]), lengths, coords)
