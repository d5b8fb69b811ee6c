"""A real auditory receptor, and a simulated population with known connectivity."""

import numpy as np
import xarray as xr

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Example


def _build_recording(counts: np.ndarray, bin_width: float, names: list[str]) -> xr.Dataset:
    time = np.round(bin_width * np.arange(counts.shape[1]), 12)
    return xr.Dataset(
        {"signal": (("trial", "time", "channel"), counts, {"units": "spikes per bin"})},
        {"time": ("time", time, {"units": "s"}), "channel": names},
    )


def load_grasshopper() -> xr.Dataset:
    """Return ten seconds of one cell's response to each of two noise stimuli, in bins of 1 ms."""
    trial, microseconds = np.loadtxt(
        get_bundled_directory("data") / "grasshopper.csv", int, delimiter=",", skiprows=1
    ).T
    counts = np.zeros((2, 10_000, 1), np.uint8)
    np.add.at(counts, (trial, microseconds // 1000, 0), 1)
    conditions = ["noise to 200 Hz", "noise to 800 Hz"]
    return _build_recording(counts, 0.001, ["receptor"]).assign_coords(condition=("trial", conditions))


def simulate_population(
    step_count: int = 30_000, lags: tuple[int, ...] = (2, 4, 6), chain_length: int = 8, seed: int = 0
) -> xr.Dataset:
    """Simulate one chain of units for each of `lags`. A spike excites the next unit that many bins later."""
    rng = np.random.default_rng(seed)
    spikes = np.zeros((len(lags) * chain_length, step_count), bool)
    for unit, spike_train in enumerate(spikes):
        lag, is_first = lags[unit // chain_length], unit % chain_length == 0
        probability = np.full(step_count, 0.035 if is_first else rng.uniform(0.005, 0.012))
        if not is_first:
            probability[lag:][spikes[unit - 1, :-lag]] = rng.uniform(0.65, 0.85)
        spike_train[:] = rng.random(step_count) < probability
        spike_train[1:] &= ~spike_train[:-1]  # refractory for one bin
    names = [f"unit {unit + 1}" for unit in range(len(spikes))]
    return _build_recording(np.ascontiguousarray(spikes.T, np.uint8)[None], 0.005, names)


EXAMPLES = {
    "spiking-population": Example("Spiking chains", "Simulated by the workbench.", simulate_population, True),
    "grasshopper": Example(
        "Grasshopper auditory receptor",
        "From nitime (BSD 3-clause); recorded by Rokem et al. (2006).",
        load_grasshopper,
        settings={"spikes": {"history": 16}},
    ),
}
