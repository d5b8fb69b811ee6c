"""Simulated recordings with known states: spikes of a foraging animal, and field potentials in sleep."""

import numpy as np
import xarray as xr

from workbench.core.study import Example


def _draw_states(mean_lengths: list[int], step_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a state sequence with gamma-distributed dwell times, which no Markov chain matches exactly."""
    states: list[int] = []
    state = 0
    while len(states) < step_count:
        states += [state] * (1 + round(rng.gamma(3, mean_lengths[state] / 3)))
        state = (state + int(rng.integers(1, len(mean_lengths)))) % len(mean_lengths)
    return np.array(states[:step_count])


def _build_recording(
    signal: np.ndarray, units: str, names: list[str], interval: float, states: np.ndarray
) -> xr.Dataset:
    time = np.round(interval * np.arange(len(signal)), 12)
    return xr.Dataset(
        {"signal": (("trial", "time", "channel"), signal[None], {"units": units})},
        {
            "time": ("time", time, {"units": "s"}),
            "channel": names,
            "true_state": (("trial", "time"), states[None]),
        },
    )


def simulate_foraging(step_count: int = 3000, unit_count: int = 24, seed: int = 0) -> xr.Dataset:
    """Return Poisson units whose rates differ between rest, walking and running, with the animal's speed."""
    rng = np.random.default_rng(seed)
    states, bin_width = _draw_states([60, 35, 20], step_count, rng), 0.1
    preference = np.arange(unit_count) * 3 // unit_count == np.arange(3)[:, None]
    rates = rng.uniform(1.5, 5, unit_count) * np.exp(1.1 * preference + rng.normal(0, 0.2, preference.shape))
    counts = rng.poisson(bin_width * rates[states]).astype(np.uint8)
    speed = np.array([0.5, 9.0, 28.0])[states] * rng.lognormal(0, 0.25, step_count)
    speed = np.convolve(np.pad(speed, 2, "edge"), np.full(5, 0.2), "valid")
    names = [f"unit {index + 1}" for index in range(unit_count)]
    return (
        _build_recording(counts, "spikes per bin", names, bin_width, states)
        .assign(behaviour=(("trial", "time", "variable"), speed[None, :, None]))
        .assign_coords(variable=["speed"], variable_units=("variable", ["cm/s"]))
    )


def simulate_rhythms(step_count: int = 6000, channel_count: int = 4, seed: int = 0) -> xr.Dataset:
    """Return field potentials whose rhythm switches between 2, 7 and 13 Hz, with little change in power."""
    rng = np.random.default_rng(seed)
    states, interval = _draw_states([250, 150, 80], step_count, rng), 0.01
    poles = 0.96 * np.exp(2j * np.pi * interval * np.array([2, 7, 13]))
    sources = rng.standard_normal((step_count, channel_count))
    gains = np.sqrt((1 - abs(poles) ** 2) * abs(1 - poles**2) ** 2 / (1 + abs(poles) ** 2))  # unit variance
    for t, state in enumerate(states[2:], 2):
        pole = poles[state]
        sources[t] = (
            gains[state] * sources[t] + 2 * pole.real * sources[t - 1] - abs(pole) ** 2 * sources[t - 2]
        )
    mixing = 40 * (np.eye(channel_count) + rng.uniform(0, 0.4, (channel_count, channel_count)))
    names = [f"electrode {index + 1}" for index in range(channel_count)]
    return _build_recording(sources @ mixing, "µV", names, interval, states)


EXAMPLES = {
    "foraging": Example("Rest, walking and running", "Simulated by the workbench.", simulate_foraging, True),
    "rhythms": Example(
        "Three brain rhythms",
        "Simulated by the workbench.",
        simulate_rhythms,
        simulated=True,
        settings={"switching": {"model": "arhmm"}},
    ),
}
