"""What each built-in study needs from a recording."""

import numpy as np
import xarray as xr

from workbench.bci.traces import Traces
from workbench.core.errors import WorkbenchError

_MAX_CHECKED_STEPS = 10_000


def has_counts(recording: xr.Dataset) -> bool:
    """Return whether the first trial starts with spike counts: whole numbers, many of them 0."""
    values = recording["signal"][0, :_MAX_CHECKED_STEPS].values.astype(float)
    values = values[np.isfinite(values)]
    return "feature" not in recording.sizes and values.min(initial=1) == 0 and not (values % 1).any()


def _has_dendrites(recording: xr.Dataset) -> bool:
    try:
        Traces.from_recording(recording)
    except WorkbenchError:
        return False
    return True


def list_unmet_needs(recording: xr.Dataset) -> dict[str, str]:
    """Return what the recording lacks, by the name of each study that it does not suit."""
    subject_count = len(np.unique(recording["subject"])) if "subject" in recording.coords else 1
    has_dendrites = _has_dendrites(recording)
    has_tracks = "feature" in recording.sizes and recording.sizes["channel"] > 1 and not has_dendrites
    needs = {
        "planning": ("inputs" in recording, "inputs, which you can join or name among the columns"),
        "dmbd": (has_tracks, "several parts with features, such as x and y"),
        "bci": (has_dendrites, "the soma and the dendrite of each cell, and the task's error"),
        "pairs": (subject_count > 1, "parcel time series of several subjects"),
        "spikes": (has_counts(recording), "spike times or counts"),
    }
    return {name: need for name, (is_met, need) in needs.items() if not is_met}
