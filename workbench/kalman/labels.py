"""Names of channels and inputs, for the data that `Model._align` does not see."""

from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from workbench.core.schema import RecordingSchema


def label_last_axis(values: Any, axis: str, *, is_single_step: bool = False) -> xr.DataArray | None:
    """Return `values` as a DataArray with names along `axis`, or None if they have no names.

    A DataFrame's names are its columns. A Series is indexed by name if `is_single_step`, else by time.
    """
    if isinstance(values, xr.DataArray):
        return values if axis in values.indexes else None
    has_names = isinstance(values, pd.DataFrame) or (is_single_step and isinstance(values, pd.Series))
    if not has_names or isinstance(values.axes[-1], pd.RangeIndex):
        return None
    return xr.DataArray(values.to_numpy(), {axis: list(values.axes[-1])}, ("time", axis)[-values.ndim :])


def align_inputs(u: Any, schema: RecordingSchema, *, is_single_step: bool = False) -> Any:
    """Return labelled inputs in the order of `schema`. Inputs without names are unchanged."""
    if (
        schema.inputs is None
        or (inputs := label_last_axis(u, "input", is_single_step=is_single_step)) is None
    ):
        return u
    return replace(schema, channels=None).align(inputs.to_dataset(name="inputs"))["inputs"]


def merge_schemas(schema: RecordingSchema, fallback: RecordingSchema) -> RecordingSchema:
    """Return `schema`, with what it does not specify taken from `fallback`."""
    return replace(fallback, **{name: value for name, value in vars(schema).items() if value})


def restrict_schema(schema: RecordingSchema, channel_count: int, input_count: int) -> RecordingSchema:
    """Return `schema` without the names of any axis whose size differs from the model's."""
    for name, count in (("channels", channel_count), ("inputs", input_count)):
        if (names := getattr(schema, name)) is not None and len(names) != count:
            schema = replace(schema, **{name: None})  # type: ignore[arg-type]
    return schema


def read_schema(dataset: xr.Dataset) -> RecordingSchema:
    """Return the schema of a stored model or a result, with each feature of a channel as a channel."""
    schema = RecordingSchema.from_dataset(dataset)
    if schema.features or (schema.channels and len(schema.channels) != dataset.sizes["channel"]):
        return replace(schema, channels=RecordingSchema.from_recording(dataset).channels, features=None)
    return schema
