"""Handwritten digits, and a simulated recording with oddballs in it."""

import numpy as np
import xarray as xr

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Example


def load_digits() -> xr.Dataset:
    """Return each image as a one-step trial whose condition is its digit. Every fourth is held out."""
    table = np.loadtxt(get_bundled_directory("data") / "digits.csv.gz", np.int64, delimiter=",")
    row, column = np.divmod(np.arange(64), 8)
    signal = ("trial", "time", "channel"), table[:, None, :64].astype(np.float32), {"units": "ink, 0 to 16"}
    coords = {
        "condition": ("trial", table[:, 64]),
        "split": ("trial", np.where(np.arange(len(table)) % 4 == 3, "test", "train")),
        "row": ("channel", row),
        "column": ("channel", column),
    }
    return xr.Dataset({"signal": signal}, coords)


def simulate_oddballs(steps: int = 2000, channels: int = 16, seed: int = 0) -> xr.Dataset:
    """Return a mixture of three noisy rhythms. `oddball` is 1 at sensor glitches and 2 at phase jumps.

    Neither kind lies far outside the signal's usual range.
    """
    rng = np.random.default_rng(seed)
    kind = np.zeros(steps, np.int64)
    oddball_steps = np.arange(60, steps - 20, 110)
    kind[oddball_steps + rng.integers(-20, 20, len(oddball_steps))] = 1 + np.arange(len(oddball_steps)) % 2
    jumps = (kind == 2)[:, None] * rng.choice([-1, 1], (steps, 3)) * rng.uniform(0.6, 1.2, (steps, 3))
    phase_increments = 2 * np.pi * np.array([2, 6, 10]) / 100 + rng.normal(0, 0.06, (steps, 3)) + jumps
    phase = np.cumsum(phase_increments, axis=0)
    signal = np.hstack([np.cos(phase), np.sin(phase)]) @ rng.normal(0, 3**-0.5, (6, channels))
    signal += np.where(kind == 1, 0.5, 0.15)[:, None] * rng.standard_normal(signal.shape)
    coords = {
        "time": ("time", np.arange(steps) / 100, {"units": "s"}),
        "channel": [f"sensor {index + 1}" for index in range(channels)],
        "oddball": ("time", kind),
    }
    return xr.Dataset({"signal": (("time", "channel"), signal, {"units": "a.u."})}, coords)


EXAMPLES = {
    "digits": Example(
        "Handwritten digits, 8 × 8",
        "E. Alpaydin and C. Kaynak, UCI Machine Learning Repository (CC BY 4.0).",
        load_digits,
    ),
    "oddballs": Example(
        "Rhythms with oddballs, 16 sensors", "Simulated by the workbench.", simulate_oddballs, True
    ),
}
