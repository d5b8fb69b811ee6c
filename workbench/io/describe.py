"""Previews of a recording, computed from a bounded sample of its values."""

import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_name_list
from workbench.core.recording import (
    AUXILIARY_AXES,
    SECONDS_PER_UNIT,
    as_recording,
    flatten_features,
    get_sampling_interval,
    get_trial_lengths,
    get_valid_step_mask,
)
from workbench.core.results import is_result
from workbench.io.loading import open_data
from workbench.io.options import ReadOptions
from workbench.io.selection import convert_steps_to_seconds, load_values

_MAX_SAMPLE_VALUES = 4_000_000
_TRACE_COUNT = 5


class Preview(NamedTuple):
    properties: dict[str, str]
    notes: list[str]
    channels: list[str]
    traces: xr.DataArray  # (time, channel): a few channels of the first trial


def _load_sample(recording: xr.Dataset) -> xr.Dataset:
    """Return the whole signal if it is in memory, or else about its first `_MAX_SAMPLE_VALUES` values."""
    signal, indexers = recording["signal"], {}
    if not signal.variable._in_memory and signal.size > _MAX_SAMPLE_VALUES:
        values_per_trial = signal.size // recording.sizes.get("trial", 1)
        step_count = max(2, _MAX_SAMPLE_VALUES * recording.sizes["time"] // values_per_trial)
        indexers = {"trial": slice(max(1, _MAX_SAMPLE_VALUES // values_per_trial)), "time": slice(step_count)}
    sample = recording.drop_vars([name for name in recording.data_vars if name not in ("signal", "length")])
    sample = sample.isel(indexers, missing_dims="ignore")
    if "length" in sample.variables:
        sample["length"] = sample["length"].clip(max=sample.sizes["time"])
    return as_recording(load_values(sample)).compute()


def _describe_time_axis(sample: xr.Dataset, last_time: float) -> str:
    units, interval = sample["time"].attrs.get("units", ""), get_sampling_interval(sample)
    span = f"{sample['time'].values[0]:.8g} to {last_time:.8g} {units}".strip()
    if units in SECONDS_PER_UNIT:
        return f"{span}, every {interval:.6g} {units} ({1 / (interval * SECONDS_PER_UNIT[units]):.6g} Hz)"
    return f"{span}, rate unknown" if units == "steps" else f"{span}, every {interval:.6g}"


def _describe_missing_data(sample: xr.Dataset) -> str:
    values = flatten_features(sample).values
    if values.dtype.kind != "f":
        return "none"
    is_valid = get_valid_step_mask(get_trial_lengths(sample), values.shape[1])
    is_missing = np.isnan(values) & is_valid[..., None]
    if not (count := np.count_nonzero(is_missing)):
        return "none"
    text = f"{format_count(count, 'value')} ({100 * count / (is_valid.sum() * values.shape[2]):.2g}%)"
    if step_count := np.count_nonzero(is_missing.all(axis=2)):
        text += f", with {format_count(step_count, 'whole step')}"
    if channel_count := np.count_nonzero(is_missing.sum(axis=(0, 1)) == is_valid.sum()):
        text += f"; {format_count(channel_count, 'empty channel')}"
    return text


def _summarize_recording(recording: xr.Dataset) -> Preview:
    sample, sizes = _load_sample(recording), recording.sizes
    is_partial = sample["signal"].size < recording["signal"].size
    step_count = sizes["time"] if is_partial else sample.sizes["time"]
    channels = list(map(str, recording["channel"].values)) if "channel" in sizes else ["0"]
    shape = [
        format_count(sizes.get("trial", 1), "trial"),
        format_count(step_count, "step"),
        format_count(len(channels), "channel"),
    ]
    if "length" in recording.variables and (min_length := int(recording["length"].min())) < sizes["time"]:
        shape[1] = f"{min_length:,} to {shape[1]}"
    if "feature" in sizes:
        feature_names = format_name_list(recording["feature"].values, 4)
        shape.append(f"{format_count(sizes['feature'], 'feature')} ({feature_names})")
    last_time = (
        convert_steps_to_seconds(recording.isel(time=[-1]))["time"].values[0]
        if is_partial
        else sample["time"].values[-1]
    )
    scope = f" in the first {sample['signal'].size:,} values" if is_partial else ""
    properties = {
        "Shape": " × ".join(shape),
        "Time": _describe_time_axis(sample, last_time),
        "Units": str(recording["signal"].attrs.get("units") or "not given"),
        "Gaps": _describe_missing_data(sample) + scope,
        "Channels": format_name_list(channels, 6),
    }
    if time_column := recording.attrs.get("time_column"):
        properties["Time"] += f", from the column {time_column!r}"
    for name, axis in AUXILIARY_AXES.items():
        if name in recording:
            properties[name.capitalize()] = (
                format_name_list(recording[axis].values, 6) if axis in sizes else "1"
            )
    labels = [name for name in ("subject", "segment", "condition", "network") if name in recording.coords]
    if labels:
        properties["Labels"] = ", ".join(
            format_count(len(np.unique(recording[name])), name) for name in labels
        )
    first_trial = sample.isel(
        trial=[0], time=slice(max(get_trial_lengths(sample)[0], 1)), channel=slice(_TRACE_COUNT)
    )
    traces = flatten_features(first_trial)[0, :, :_TRACE_COUNT]
    return Preview(properties, str(recording.attrs.get("notes", "")).splitlines(), channels, traces)


def build_preview(data: Any, **options: Any) -> Preview:
    """Return a preview for the arguments of `load`, even of a file that exceeds the memory limit."""
    with open_data(data, ReadOptions(**options)) as recording:
        if is_result(recording):
            raise WorkbenchError(f"this is a result of {recording.attrs['study']}, not a recording")
        return _summarize_recording(recording)


def format_sparkline(values: np.ndarray, width: int = 60) -> str:
    """Return the means of `width` segments of `values` as block characters; a space if all are NaN."""
    segments = [
        segment[~np.isnan(segment)]
        for segment in np.array_split(values.astype(float), min(width, len(values)))
    ]
    means = [segment.mean() if len(segment) else math.nan for segment in segments]
    valid_means = [mean for mean in means if not math.isnan(mean)] or [0.0]
    low, span = min(valid_means), (max(valid_means) - min(valid_means)) or 1.0
    return "".join(" " if math.isnan(mean) else "▁▂▃▄▅▆▇█"[round(7 * (mean - low) / span)] for mean in means)
