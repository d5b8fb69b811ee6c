"""Iteration over a recording's counts, trial by trial, in chunks of bounded size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError


def get_count_signal(recording: xr.Dataset) -> xr.DataArray:
    signal = recording["signal"]
    if "feature" in signal.dims:
        source = Path(recording.attrs.get("source", "the recording")).name
        raise WorkbenchError(f"{source} has a feature axis, but spike counts are (trial, time, channel)")
    return signal


def iterate_chunks(
    signal: Any, trial_lengths: np.ndarray, chunk_steps: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the trial index, the first step and the (time, channel) counts of each chunk."""
    for trial, stop in enumerate(trial_lengths):
        for start in range(0, stop, chunk_steps):
            yield trial, start, np.asarray(signal[trial, start : min(start + chunk_steps, stop)])


def format_bin_location(signal: xr.DataArray, trial: int, start: int, step: int, channel: int) -> str:
    """Return the trial, time and channel name of a bin in the chunk that begins at `start`."""
    location = f"time {signal['time'].values[start + step]:.10g}, channel {signal['channel'].values[channel]}"
    return f"trial {trial}, {location}" if signal.sizes["trial"] > 1 else location
