"""Open a path, an example's name or in-memory data with the reader for its kind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from workbench.core.errors import make_choice_error
from workbench.core.recording import assign_axis_names, is_trial_list
from workbench.core.results import is_result, validate_result
from workbench.io.downloads import DOWNLOADS, open_download
from workbench.io.eeg import convert_mne_object, is_mne_object
from workbench.io.examples import get_examples
from workbench.io.netcdf import choose_variable
from workbench.io.options import ReadOptions, resolve_input_path
from workbench.io.registry import open_path
from workbench.io.relocation import relocate_inputs
from workbench.io.spike_trains import bin_spike_trains, find_spike_trains


@contextmanager
def _open_by_name(name: str | os.PathLike[str], options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open an example, a downloaded data set or a path."""
    path = Path(name).expanduser()
    if isinstance(name, str) and not path.is_file() and name in get_examples():
        example = get_examples()[name]
        metadata = {"title": example.label, "credit": example.credit, "simulated": int(example.simulated)}
        yield choose_variable(example.build(), options, name).assign_attrs(
            source=name, example=name, **metadata
        )
        return
    if isinstance(name, str) and name in DOWNLOADS and not path.exists():
        with open_download(name, options) as dataset:
            yield dataset
        return
    if not os.path.lexists(path) and not path.suffix and len(path.parts) == 1:
        raise make_choice_error("file or example", str(name), [*get_examples(), *DOWNLOADS])
    path = resolve_input_path(path)
    with open_path(path, options) as dataset:
        if is_result(dataset):
            dataset.attrs |= relocate_inputs(dataset.attrs, path.parent)
        else:
            for attribute in ("example", "read_options"):
                dataset.attrs.pop(attribute, None)
            dataset.attrs["source"] = str(path)
        yield dataset


def _to_dataframe(data: Any, options: ReadOptions) -> pd.DataFrame | None:
    """Return `data` as one DataFrame, or None if it is not tabular. Trials are matched by column name."""
    if is_trial_list(data) and all(isinstance(trial, pd.DataFrame) for trial in data):
        if options.dims and [axis for axis in options.dims if axis != "trial"] != ["time", "channel"]:
            return None
        trial_indexes = [
            pd.Index([index] * len(trial), name="trial number") for index, trial in enumerate(data)
        ]
        return pd.concat(
            trial.set_index(index, append=True) for trial, index in zip(data, trial_indexes, strict=True)
        )
    return pd.DataFrame(data) if isinstance(data, pd.DataFrame | pd.Series) else None


def _is_analog_signal(data: Any) -> bool:
    return type(data).__name__ in ("AnalogSignal", "IrregularlySampledSignal")


def _convert_analog_signal(signal: Any) -> xr.Dataset:
    """Return a Neo AnalogSignal, or IrregularlySampledSignal, with its times, units and channel names."""
    coords = {"time": ("time", signal.times.rescale("s").magnitude, {"units": "s"})}
    if "channel_names" in signal.array_annotations:
        coords["channel"] = signal.array_annotations["channel_names"].astype(str)
    units = {"units": signal.dimensionality.string}
    return xr.Dataset({"signal": (("time", "channel"), signal.magnitude, units)}, coords)


def _convert_analog_trials(signals: Any) -> xr.Dataset:
    """Return Neo signals as trials, in the units of the first."""
    trials = [_convert_analog_signal(signal.rescale(signals[0].units))["signal"] for signal in signals]
    recording = assign_axis_names(trials)
    recording["signal"].attrs = trials[0].attrs
    return recording


@contextmanager
def open_source(data: Any, options: ReadOptions) -> Iterator[Any]:
    """Yield a validated result, or data for `select_subset`. Values may be lazy until the block ends."""
    if isinstance(data, str | os.PathLike):
        with _open_by_name(data, options) as dataset:
            yield validate_result(dataset) if is_result(dataset) else dataset
    elif (frame := _to_dataframe(data, options)) is not None:
        from workbench.io.tables.reader import convert_dataframe

        yield convert_dataframe(frame, options.replace(dims=None) if is_trial_list(data) else options)
    elif is_mne_object(data):
        yield convert_mne_object(data, options)
    elif _is_analog_signal(data):
        yield _convert_analog_signal(data)
    elif is_trial_list(data) and all(map(_is_analog_signal, data)):
        yield _convert_analog_trials(data)
    elif trials := find_spike_trains(data, options):
        yield bin_spike_trains(data, trials, options)
    elif is_result(data):
        yield validate_result(data)
    else:
        yield choose_variable(data, options, "the Dataset") if isinstance(data, xr.Dataset) else data
