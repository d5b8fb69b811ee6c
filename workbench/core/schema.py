"""The labels and sampling interval of training data, and alignment of new recordings to them."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import SECONDS_PER_UNIT, flatten_features, get_sampling_interval

SCHEMA_ATTRIBUTE = "recording_schema"

_INTERVAL_TOLERANCE = 0.01  # relative; files round their timestamps
_UNIT_SYNONYMS = {"sec": "s", "second": "s", "seconds": "s", "msec": "ms", "milliseconds": "ms", "us": "µs"}


def _get_labels(data: xr.Dataset | xr.DataArray, axis: str) -> list[Any] | None:
    if axis not in data.coords or data[axis].dims != (axis,):
        return None
    labels = data[axis].values
    if labels.dtype.kind == "f" and not (labels % 1).any():
        labels = labels.astype(int)
    return (labels if labels.dtype.kind in "iuf" else labels.astype(str)).tolist()


def _get_interval(data: xr.Dataset | xr.DataArray) -> tuple[float | None, str]:
    """Return the sampling interval and its units, in seconds where they convert."""
    if "time" not in data.coords or data["time"].size < 2 or data["time"].dtype.kind not in "iuf":
        return None, ""
    interval, units = get_sampling_interval(data), str(data["time"].attrs.get("units", ""))
    units = _UNIT_SYNONYMS.get(units.lower(), units) or ("steps" if interval == 1 else "")
    return (interval * SECONDS_PER_UNIT[units], "s") if units in SECONDS_PER_UNIT else (interval, units)


def _match_labels(recording: xr.Dataset, axis: str, expected: list[Any] | None) -> xr.Dataset:
    """Return `recording` with `axis` in the order of `expected`, and NaN for labels that it lacks."""
    if expected is None or axis not in recording.dims:
        return recording
    if (actual := _get_labels(recording, axis)) is None:
        if recording.sizes[axis] != len(expected):
            raise WorkbenchError(
                f"the recording has {recording.sizes[axis]} unnamed {axis}s, but the model has "
                f"{len(expected)} {axis}s ({format_name_list(expected)}); name them, or give all in order"
            )
        return recording.assign_coords({axis: expected})
    actual_names, expected_names = list(map(str, actual)), list(map(str, expected))
    if actual_names == expected_names:
        return recording
    counts = Counter(actual_names) | Counter(expected_names)
    if repeated := [name for name in dict.fromkeys(expected_names) if counts[name] > 1]:
        raise WorkbenchError(f"the {axis} names {format_name_list(repeated)} are repeated; make them unique")
    if set(actual_names).isdisjoint(expected_names):
        raise WorkbenchError(
            f"the recording and the model have no {axis} in common: the recording has "
            f"{format_name_list(actual)}, and the model has {format_name_list(expected)}"
        )
    is_known = np.isin(actual_names, expected_names)
    known = recording.assign_coords({axis: actual_names}).isel({axis: is_known})
    return known.reindex({axis: expected_names}).assign_coords({axis: expected})


@dataclass(frozen=True)
class RecordingSchema:
    """The labels and the sampling interval of a recording. A field is None if the recording lacks it."""

    channels: list[Any] | None = None
    features: list[Any] | None = None
    inputs: list[Any] | None = None
    sampling_interval: float | None = None
    time_units: str = ""

    @classmethod
    def from_recording(cls, recording: xr.Dataset | xr.DataArray) -> Self:
        labels = (_get_labels(recording, axis) for axis in ("channel", "feature", "input"))
        channels, features, inputs = labels
        return cls(channels, features, inputs, *_get_interval(recording))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Return the schema that a result or a stored model holds, or else that of its coordinates."""
        if SCHEMA_ATTRIBUTE in dataset.attrs:
            return cls(**json.loads(dataset.attrs[SCHEMA_ATTRIBUTE]))
        return cls.from_recording(dataset)

    def to_attrs(self) -> dict[str, str]:
        return {SCHEMA_ATTRIBUTE: json.dumps(asdict(self))}

    def align(self, recording: xr.Dataset) -> xr.Dataset:
        """Return a validated `recording` with the model's channels, features and inputs, in its order.

        Labels that the recording lacks become NaN, and labels that the model lacks are dropped. An axis
        without labels is matched by position.
        """
        self._validate_interval(recording)
        if self.channels and "feature" in recording["signal"].dims:
            signal = flatten_features(recording)
            if not set(self.channels).isdisjoint(signal["channel"].values.tolist()):
                # The model treats each feature of a channel as a channel.
                recording = recording.drop_dims(["channel", "feature"]).assign(signal=signal)
        for axis, expected in (
            ("channel", self.channels),
            ("feature", self.features),
            ("input", self.inputs),
        ):
            recording = _match_labels(recording, axis, expected)
        return recording

    def _validate_interval(self, recording: xr.Dataset) -> None:
        interval, units = _get_interval(recording)
        if interval is None or self.sampling_interval is None:
            return
        if (units == "steps") != (self.time_units == "steps"):  # one of the two rates is unknown
            return
        units_differ = units and self.time_units and units != self.time_units
        if units_differ or not math.isclose(interval, self.sampling_interval, rel_tol=_INTERVAL_TOLERANCE):
            actual, expected = f"{interval:.6g} {units}", f"{self.sampling_interval:.6g} {self.time_units}"
            raise WorkbenchError(
                f"the recording's sampling interval is {actual.strip()}, but the model's is "
                f"{expected.strip()}; resample the recording, or fit the model again"
            )
