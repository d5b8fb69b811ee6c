"""Selection of the channels to plot, and their axis labels."""

import numpy as np
import xarray as xr


def select_most_active(result: xr.Dataset, limit: int) -> np.ndarray:
    """Return the sorted indices of the `limit` channels with the most spikes."""
    return np.sort(np.argsort(-result["spikes"].values.sum(axis=0), kind="stable")[:limit])


def format_channel_label(channel_indices: np.ndarray, result: xr.Dataset) -> str:
    channel_count = result.sizes["channel"]
    return (
        f"channel ({len(channel_indices)} most active of {channel_count})"
        if len(channel_indices) < channel_count
        else "channel"
    )
