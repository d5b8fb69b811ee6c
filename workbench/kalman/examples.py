"""A simulated reaching experiment, for the decoder."""

import numpy as np
import xarray as xr

from workbench.core.study import Example


def simulate_reaching(trial_count: int = 80, unit_count: int = 40, seed: int = 0) -> xr.Dataset:
    """Return minimum-jerk reaches to eight targets, with Poisson units tuned to position and velocity."""
    rng = np.random.default_rng(seed)
    bin_width, time = 0.05, 0.05 * np.arange(30)
    target = np.arange(trial_count) % 8
    goal = 10 * np.exp(2j * np.pi * target / 8) + rng.normal(0, 0.5, (trial_count, 2)) @ [1, 1j]
    onset, duration = rng.uniform(0.1, 0.3, (trial_count, 1)), rng.uniform(0.7, 1.0, (trial_count, 1))
    phase = np.clip((time - onset) / duration, 0, 1)
    position = goal[:, None] * phase**3 * (10 - 15 * phase + 6 * phase**2)
    velocity = goal[:, None] * 30 * phase**2 * (1 - phase) ** 2 / duration
    kinematics = np.stack([position.real, position.imag, velocity.real, velocity.imag], axis=2)
    tuning = rng.standard_normal((4, unit_count)) * np.array([[0.03], [0.03], [0.035], [0.035]])
    counts = rng.poisson(bin_width * rng.uniform(10, 40, unit_count) * np.exp(kinematics @ tuning)).astype(
        float
    )
    counts[::4, 12:18, :3] = np.nan  # three units have intermittent dropouts
    length = np.minimum(np.ceil((onset + duration)[:, 0] / bin_width).astype(int) + 4, len(time))
    is_padding = np.arange(len(time)) >= length[:, None]
    counts[is_padding] = kinematics[is_padding] = np.nan
    return xr.Dataset(
        {
            "signal": (("trial", "time", "channel"), counts, {"units": "spikes per bin"}),
            "behaviour": (("trial", "time", "variable"), kinematics),
        },
        {
            "time": ("time", time, {"units": "s"}),
            "channel": [f"unit {index + 1}" for index in range(unit_count)],
            "variable": ["x", "y", "vx", "vy"],
            "variable_units": ("variable", ["cm", "cm", "cm/s", "cm/s"]),
            "length": ("trial", length),
            "condition": ("trial", target),
        },
    )


EXAMPLES = {
    "reaching": Example(
        "Centre-out reaches, 40 units", "Simulated by the workbench.", simulate_reaching, simulated=True
    )
}
