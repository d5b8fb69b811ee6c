"""Conversion of recordings, images and class labels to the values of a layer."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.validation import to_float_array
from workbench.evaluation.scaling import Standardizer
from workbench.predictive.layers import Layer

MAX_CLASSES = 1000


def is_recording(data: Any) -> bool:
    return isinstance(data, xr.Dataset) or (isinstance(data, xr.DataArray) and "time" in data.dims)


def has_pixel_grid(signal: xr.DataArray) -> bool:
    return "row" in signal.coords and signal["row"].dims == ("channel",)


def get_images(signal: xr.DataArray) -> np.ndarray:
    """Return trials of one time step as (trial, channel)."""
    if (step_count := signal.sizes["time"]) != 1:
        raise WorkbenchError(f"a Network takes trials of 1 time step, not {step_count}; use TemporalNetwork")
    return signal.values[:, 0].astype(float)


def get_conditions(signal: xr.DataArray) -> np.ndarray:
    if "condition" not in signal.coords or signal["condition"].dims != ("trial",):
        raise WorkbenchError(
            "the recording has one time step and no `condition` for each trial; to classify the trials, "
            "give each a `condition`, or if time is another axis, say so with dims="
        )
    if (is_unlabelled := signal["condition"].isnull().values).any():
        raise WorkbenchError(f"trial {is_unlabelled.argmax()} has no condition; label it or leave it out")
    return signal["condition"].values


def list_classes(signal: xr.DataArray) -> np.ndarray:
    classes = np.unique(get_conditions(signal))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise WorkbenchError(
            f"condition has {len(classes)} different values; classifying needs 2 to {MAX_CLASSES}"
        )
    return classes


def encode_conditions(signal: xr.DataArray, classes: np.ndarray) -> np.ndarray:
    """Return each trial's condition as a one-hot row over `classes`."""
    conditions = get_conditions(signal)
    if (labels := pd.Index(classes).get_indexer(pd.Index(conditions))).min() < 0:
        raise WorkbenchError(
            f"condition {conditions[labels.argmin()]} is not among the classes {format_name_list(classes)}"
        )
    return np.eye(len(classes))[labels]


def fit_image_scaling(signal: xr.DataArray, is_training: np.ndarray | None = None) -> Standardizer:
    """Return a scaling that keeps every channel. Pixels share a scale, so quiet ones are not amplified."""
    mean, scale = Standardizer.fit(get_images(signal), is_training)
    if not scale.any():
        raise WorkbenchError("there is nothing to learn: every channel is constant or missing in training")
    uses_pooled_scale = has_pixel_grid(signal) | (scale == 0)
    return Standardizer(np.nan_to_num(mean), np.where(uses_pooled_scale, np.sqrt(np.mean(scale**2)), scale))


def broadcast_to_layers(value: Any, layer_count: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value] * layer_count
    if len(values) != layer_count:
        raise WorkbenchError(f"{name} has {len(values)} entries; give one, or {layer_count} for these sizes")
    return values


def to_layer_values(
    values: Any, layer: Layer, level: int, name: str, dtype: str, *, allow_nan: bool = True
) -> np.ndarray:
    """Return the argument `name` as the (sample, unit) values of `layer`."""
    array = to_float_array(values, name, dtype, allow_nan=allow_nan)
    if layer.softmax:
        array = _to_class_probabilities(array, layer.size)
    elif array.ndim < 2:
        array = array.reshape(-1, 1) if layer.size == 1 else array.reshape(1, -1)
    if array.ndim != 2 or array.shape[1] != layer.size or not len(array):
        hint = "; for class labels, build the network with output='softmax'"
        raise WorkbenchError(
            f"{name} has shape {np.shape(values)}, but layer {level} has {layer.size} units; "
            f"give (samples, {layer.size})" + hint * (name == "y" and np.ndim(values) == 1)
        )
    return array


def _to_class_probabilities(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return class indices as one-hot rows, or validate rows of probabilities. NaN is an unknown label."""
    if labels.ndim >= 2:
        totals = labels.sum(axis=-1, keepdims=True)
        if labels.shape[-1] == class_count and ((labels < 0).any() or (abs(totals - 1) > 1e-4).any()):
            raise WorkbenchError("each row of y must hold class probabilities, which sum to 1")
        return np.where(np.isnan(totals), np.nan, labels)
    column = labels.reshape(-1, 1)
    if (is_invalid := ~np.isnan(column) & ~np.isin(column, np.arange(class_count))).any():
        raise WorkbenchError(
            f"y holds the label {column[is_invalid][0]:g}, but the last layer has {class_count} units; "
            f"number the classes from 0 to {class_count - 1}"
        )
    return np.where(np.isnan(column), np.nan, column == np.arange(class_count))
