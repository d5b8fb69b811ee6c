"""Convert the times of a recording, and of the files joined to it, to seconds on one clock."""

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import SECONDS_PER_UNIT

MAX_SPAN_RATIO = 100  # a joined file that spans this many recordings probably counts milliseconds or samples


def has_clock(recording: xr.Dataset) -> bool:
    """Return whether the times are convertible to seconds. Times without units are seconds."""
    attrs = recording["time"].attrs
    return "rate" in attrs or attrs.get("units", "s") in SECONDS_PER_UNIT


def get_seconds_per_unit(recording: xr.Dataset, option: str) -> float:
    """Return the length of the recording's time unit in seconds; raise if `option` cannot be applied."""
    units = recording["time"].attrs.get("units", "s")
    if not has_clock(recording):
        raise WorkbenchError(
            f"{option}= needs times in seconds, but the recording's are in {units}; give its sampling rate "
            "with rate="
        )
    return SECONDS_PER_UNIT.get(units, 1.0)


def get_session_times(recording: xr.Dataset, scale: float = 1.0) -> np.ndarray:
    """Return the (trial, time) array of times since the start of the session, multiplied by `scale`."""
    onset = recording["onset"].values if "onset" in recording.coords else np.zeros(1)
    return (onset[:, None] + recording["time"].values) * scale


def make_units_error(source: str, time: np.ndarray, session_span: tuple[float, float]) -> WorkbenchError:
    return WorkbenchError(
        f"the times in {source} have no units, and run from {time.min():.10g} to {time.max():.10g}, while "
        f"the recording runs from {session_span[0]:.10g} to {session_span[1]:.10g} s; end the column's name "
        "with its units, as in `time (s)` or `time (ms)`"
    )
