"""Selection of a recording's modelled features, controls and regressors, and matching to a fitted model."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.schema import RecordingSchema
from workbench.core.settings import format_value
from workbench.core.validation import AXES
from workbench.dmbd.data import RawData, add_velocities
from workbench.dmbd.settings import Settings

_PLACEHOLDER_NAME = re.compile(r"v?(y\d+|signal)")  # what `to_part_recording` calls unnamed features


def _split_inputs(recording: xr.Dataset, settings: Settings, u: Any, r: Any) -> tuple[xr.Dataset, Any, Any]:
    """Return the modelled features, the controls and the regressors. An explicit `u` or `r` has priority."""
    is_regressor = np.isin(recording["feature"].values, settings.regressors)
    inputs = recording["inputs"].values if "inputs" in recording else None
    if u is None and settings.inputs_as in ("controls", "both"):
        u = inputs
    if r is None:
        r = recording["signal"].values[..., is_regressor]
        if inputs is not None and settings.inputs_as in ("regressors", "both"):
            shared = inputs[:, :, None]
            r = np.concatenate([r, np.repeat(shared, r.shape[2], axis=2)], axis=3) if r.size else shared
    return recording.isel(feature=~is_regressor) if is_regressor.any() else recording, u, r


def prepare_training_data(
    recording: xr.Dataset, settings: Settings, u: Any, r: Any
) -> tuple[xr.Dataset, RawData, list[str]]:
    """Return the recording of the modelled features, its arrays, and the regressor features in order."""
    features, regressors = recording["feature"].values.tolist(), settings.regressors
    if not set(regressors) < set(features):
        raise WorkbenchError(
            f"regressors={format_value(regressors)} must be some, but not all, of the features "
            f"{format_value(features)}"
        )
    recording, u, r = _split_inputs(recording, settings, u, r)
    recording = add_velocities(recording) if settings.velocities else recording
    return recording, RawData.from_recording(recording, u, r), [f for f in features if f in regressors]


def match_features(
    recording: xr.Dataset, features: list[str], regressors: list[str], velocities: bool
) -> xr.Dataset:
    """Return `recording` with the model's `features`, and then those of `regressors` that it has.

    Features match by name, or by position if either side has none. With `velocities`, the second half of
    `features` are derivatives, which are computed unless the recording has them.
    """
    names = recording["feature"].values.tolist()
    measured_features = features[: len(features) // 2] if velocities else features
    is_unnamed = any(
        all(map(_PLACEHOLDER_NAME.fullmatch, feature_names)) for feature_names in (names, features)
    )
    if is_unnamed and set(names) not in ({*features}, {*measured_features, *regressors}):
        if len(names) not in (len(features), len(measured_features)):
            raise WorkbenchError(
                f"{len(names)} features were given, but the model was fitted with {len(features)}"
            )
        names = features[: len(names)]
        recording = recording.assign_coords(feature=names)
    regressors = [name for name in regressors if name in names]
    if velocities and set(names).isdisjoint(features[len(measured_features) :]):
        recording = add_velocities(RecordingSchema(features=measured_features + regressors).align(recording))
    return RecordingSchema(features=features + regressors).align(recording)


def match_parts(
    recording: xr.Dataset, schema: RecordingSchema, settings: Settings, u: Any, r: Any
) -> tuple[xr.Dataset, RawData]:
    """Return the recording of the modelled features and its arrays, with parts in the model's order.

    With shared transitions, parts are exchangeable, so any set is valid. Only a permutation of the model's
    own parts is reordered, so that the training data are recognised.
    """
    input_schema = replace(schema, channels=None, features=None)
    if settings.inputs_as == "nothing":
        input_schema = replace(input_schema, inputs=None)
    recording, u, r = _split_inputs(input_schema.align(recording), settings, u, r)
    raw = RawData.from_recording(recording, u, r)
    names, expected = (
        sorted(map(str, compared_schema.channels or []))
        for compared_schema in (RecordingSchema.from_recording(recording), schema)
    )
    if settings.transitions == "shared" and names != expected:
        return recording, raw
    if raw.r.shape[2] == raw.y.shape[2]:  # each part's regressors are reordered with it
        recording = recording.assign(part_regressors=((*AXES[:3], "regressor"), raw.r))
    recording = RecordingSchema(channels=schema.channels).align(recording)
    r = recording["part_regressors"].values if "part_regressors" in recording else raw.r
    return recording, raw._replace(y=recording["signal"].values, r=r)
