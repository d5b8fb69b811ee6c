"""Measurements of parts: validation, standardisation, and the array layout of the E-step."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.core.backend import Array, Backend
from workbench.core.errors import WorkbenchError
from workbench.core.recording import (
    as_recording,
    get_sampling_interval,
    get_trial_lengths,
    get_valid_step_mask,
    is_trial_list,
    stack_trials,
)
from workbench.core.validation import AXES, reject_infinities, to_numeric_array
from workbench.evaluation.scaling import Standardizer
from workbench.inference.array_trees import map_arrays


def to_part_recording(data: Any) -> xr.Dataset:
    """Return a recording whose signal has all four axes, with a name for each feature."""
    recording = as_recording(data)
    if "feature" not in recording["signal"].dims:
        signal = recording["signal"].drop_vars("feature", errors="ignore")
        recording = recording.drop_vars("feature", errors="ignore")
        recording["signal"] = signal.expand_dims(feature=["signal"], axis=3)
    if "feature" not in recording.coords:
        recording = recording.assign_coords(feature=[f"y{n}" for n in range(recording.sizes["feature"])])
    return recording.assign_coords(feature=recording["feature"].values.astype(str))


def add_velocities(positions: Any) -> xr.Dataset:
    """Add each feature's time derivative to a recording.

    Differences are central, and one-sided beside missing data or the end of a trial. An isolated sample has a
    missing velocity.

    Parameters
    ----------
    positions : xarray.Dataset, array or list of arrays
        Shape (trial, time, part, feature), with NaN for missing values.

    Returns
    -------
    xarray.Dataset
        The recording with twice the features. The derivative of ``x`` is ``vx``, in the units of ``x`` per
        unit of the time coordinate.
    """
    recording = to_part_recording(positions)
    signal = recording["signal"]
    is_valid = get_valid_step_mask(get_trial_lengths(recording), signal.shape[1])[:, :, None, None]
    values = np.where(is_valid, signal.values.astype(float), np.nan)
    differences = np.diff(values, axis=1, prepend=np.nan, append=np.nan) / get_sampling_interval(recording)
    before, after = differences[:, :-1], differences[:, 1:]
    velocity = np.where(np.isnan(before), after, np.where(np.isnan(after), before, (before + after) / 2))
    names = list(signal["feature"].values)
    if duplicates := {f"v{name}" for name in names} & set(names):
        raise WorkbenchError(
            f"velocities=true would add the feature {min(duplicates)!s}, which already exists"
        )
    combined = AXES, np.concatenate([values, velocity], axis=3)
    recording = recording.drop_dims("feature").assign(signal=combined)
    return recording.assign_coords(feature=names + [f"v{name}" for name in names])


class RawData(NamedTuple):
    """Arrays in the data's units. Values on padding are ignored."""

    y: np.ndarray  # (trial, time, part, feature)
    u: np.ndarray  # (trial, time, control)
    r: np.ndarray  # (trial, time, part or 1, regressor)
    trial_lengths: np.ndarray

    @classmethod
    def from_recording(cls, recording: xr.Dataset, u: Any, r: Any) -> "RawData":
        y, trial_lengths = recording["signal"].values, get_trial_lengths(recording)
        return cls(y, *validate_inputs(u, r, y.shape[:3], trial_lengths), trial_lengths)


def validate_inputs(
    u: Any, r: Any, shape: tuple[int, ...], trial_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return controls and regressors with all their axes, for a signal of `shape` (trial, time, part)."""
    trial_count, step_count, part_count = shape

    def expand_axes(values: Any, name: str, part_counts: set[int]) -> np.ndarray:
        if values is None:
            return np.empty((trial_count, step_count, 1, 0))
        original = stack_trials(values, name)[0] if is_trial_list(values) else to_numeric_array(values, name)
        array = original[:, None] if original.ndim == 1 else original
        array = array[None] if array.ndim == 2 else array
        array = array[:, :, None] if array.ndim == 3 else array
        has_valid_shape = array.ndim == 4 and len(array) in (1, trial_count) and array.shape[1] == step_count
        if not (has_valid_shape and array.shape[2] in part_counts):
            alternative = (
                f", or ({trial_count}, {step_count}, {part_count}, n) for each part" if name == "r" else ""
            )
            raise WorkbenchError(
                f"{name} has shape {original.shape}; it needs ({trial_count}, {step_count}, n){alternative}"
            )
        reject_infinities(array, name)
        return np.broadcast_to(array.astype(float), (trial_count, *array.shape[1:]))

    controls = expand_axes(u, "u", {1})[:, :, 0]
    if (
        is_missing := np.isnan(controls).any(axis=2) & get_valid_step_mask(trial_lengths - 1, step_count)
    ).any():
        trial, step = np.argwhere(is_missing)[0]
        raise WorkbenchError(f"the controls are missing at trial {trial}, step {step}; fill them in first")
    return controls, expand_axes(r, "r", {1, part_count})


class Standardizers(NamedTuple):
    y: Standardizer
    u: Standardizer
    r: Standardizer

    @classmethod
    def fit(cls, raw: RawData, dynamics_bias: bool, emission_bias: bool) -> "Standardizers":
        """Estimate the scaling. An input is centred only if a bias term can absorb its mean."""
        step_count = raw.y.shape[1]
        is_valid = get_valid_step_mask(raw.trial_lengths, step_count)
        y = Standardizer.fit(raw.y, is_valid, center=True)
        if np.isnan(y.mean).all():
            raise WorkbenchError("every value in the signal is missing, so there is nothing to fit")
        if not y.varies.any():
            raise WorkbenchError("every feature of the signal is constant, so there is nothing to fit")
        u = Standardizer.fit(
            raw.u, get_valid_step_mask(raw.trial_lengths - 1, step_count), center=dynamics_bias
        )
        return cls(y, u, Standardizer.fit(raw.r, is_valid, center=emission_bias))

    @property
    def column_counts(self) -> list[int]:
        """The numbers of features, controls and regressors that are not constant."""
        return [int(standardizer.varies.sum()) for standardizer in self]

    def validate_counts(self, *actual: int) -> None:
        for name, count, standardizer in zip(
            ("features", "controls", "regressors"), actual, self, strict=True
        ):
            if count != len(standardizer.mean):
                raise WorkbenchError(
                    f"{count} {name} were given, but the model was fitted with {len(standardizer.mean)}"
                )


class StandardizedData(NamedTuple):
    """Standardised data. An absent part's values, including its constant, are 0, so it adds to no sum."""

    values: np.ndarray  # (trial, time, part, ·): r, 1, y
    missing: np.ndarray | None  # (trial, time, part, feature): missing features of partly observed parts
    controls: np.ndarray  # (trial, time, ·): u, 1; all 0 where no step follows
    trial_lengths: np.ndarray
    present_rows: np.ndarray  # the flat (trial, time, part) indices of the parts that are not absent
    observed_count: int
    log_jacobian: float  # turns a log density of the standardised data into one in the data's units

    @classmethod
    def from_raw(cls, raw: RawData, standardizers: Standardizers) -> "StandardizedData":
        standardizers.validate_counts(raw.y.shape[-1], raw.u.shape[-1], raw.r.shape[-1])
        step_count, bias_index = raw.y.shape[1], standardizers.r.varies.sum()
        values = np.ones((*raw.y.shape[:3], bias_index + 1 + standardizers.y.varies.sum()))
        values[..., :bias_index] = standardizers.r.transform(raw.r)
        values[..., bias_index + 1 :] = standardizers.y.transform(raw.y)
        is_valid, is_nan = get_valid_step_mask(raw.trial_lengths, step_count), np.isnan(values)
        is_present, missing = (
            is_valid[..., None].repeat(values.shape[2], axis=2),
            is_nan[..., bias_index + 1 :],
        )
        missing_counts = np.zeros(missing.shape[3], int)
        if is_nan.any():  # reductions along the short last axis are slow
            is_present &= ~missing.all(axis=3) & ~is_nan[..., :bias_index].any(axis=3)
            values[is_nan], missing = 0.0, missing & is_present[..., None]
            missing_counts = np.array([missing[..., f].sum() for f in range(missing.shape[3])])
        if not is_present.any():
            raise WorkbenchError("every part is missing at every step, or lacks one of its regressors there")
        values[~is_present], observed_counts = 0.0, np.count_nonzero(is_present) - missing_counts
        controls = np.concatenate([standardizers.u.transform(raw.u), np.ones((*raw.u.shape[:2], 1))], axis=2)
        controls[~get_valid_step_mask(raw.trial_lengths - 1, step_count)] = 0.0
        log_jacobian = -observed_counts @ np.log(standardizers.y.scale[standardizers.y.varies])
        return cls(
            values,
            missing if missing_counts.any() else None,
            controls,
            raw.trial_lengths,
            np.flatnonzero(is_present),
            int(observed_counts.sum()),
            float(log_jacobian),
        )

    def select_trials(self, trials: slice) -> "StandardizedData":
        """Return a subset for labelling. The fields after `trial_lengths` remain those of all trials."""
        missing = None if self.missing is None else self.missing[trials]
        return StandardizedData(
            self.values[trials], missing, self.controls[trials], self.trial_lengths[trials], *self[4:]
        )


class DataBatch(NamedTuple):
    """`StandardizedData` on a device, with a leading model axis, of length 1 if the models share the data."""

    values: Array
    missing: Array | None
    chain_inputs: (
        Array  # (model or 1, trial, time, ·): the controls of this step and the last; 1 on a first step
    )
    is_valid: Array  # (model or 1, trial, time)
    trial_lengths: np.ndarray  # (model or 1, trial), on the host

    @classmethod
    def from_data(cls, data: StandardizedData, backend: Backend) -> "DataBatch":
        is_valid = get_valid_step_mask(data.trial_lengths, data.values.shape[1])
        is_first = is_valid & (np.arange(is_valid.shape[1]) == 0)
        chain_inputs = np.dstack([data.controls, np.roll(data.controls, 1, axis=1), is_first])
        batch = cls(data.values, data.missing, chain_inputs, is_valid, data.trial_lengths)
        return map_arrays(lambda array: backend.to_device(array[None]), batch)._replace(
            trial_lengths=data.trial_lengths[None]
        )

    def select_trials(self, trials: np.ndarray, backend: Backend) -> "DataBatch":
        """Return each model's `trials`, (model, trial), of shared data."""
        index = backend.to_device(trials)
        return map_arrays(lambda array: array[0][trials if array is self.trial_lengths else index], self)
