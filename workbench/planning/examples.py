"""A puck in a plane, as a known model and as a simulated recording."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from workbench.core.study import Example

if TYPE_CHECKING:
    from workbench.kalman import StateSpace

SAMPLING_INTERVAL = 0.25  # s


def make_puck_model(drag: float = 0.0, spring: float = 0.0) -> "StateSpace":
    """Return a unit mass with state (x, y, vx, vy), forces as inputs, and noisy positions as channels."""
    from workbench.kalman import StateSpace

    A = np.kron(
        [[1, SAMPLING_INTERVAL], [-spring * SAMPLING_INTERVAL, 1 - drag * SAMPLING_INTERVAL]], np.eye(2)
    )
    B = np.kron([[SAMPLING_INTERVAL**2 / 2], [SAMPLING_INTERVAL]], np.eye(2))
    return StateSpace(A=A, B=B, C=np.eye(2, 4), Q=0.08**2 * B @ B.T, R=0.05**2, P0=0)


def assign_puck_labels(recording: xr.Dataset) -> xr.Dataset:
    recording["signal"].attrs["units"], recording["inputs"].attrs["units"] = "m", "N"
    time = ("time", SAMPLING_INTERVAL * np.arange(recording.sizes["time"]), {"units": "s"})
    return recording.assign_coords(time=time, channel=["x", "y"], input=["force x", "force y"])


def simulate_tethered_puck() -> xr.Dataset:
    forces = np.random.default_rng(0).uniform(-1, 1, (300, 2)).repeat(4, axis=0)
    return assign_puck_labels(
        make_puck_model(drag=0.6, spring=0.4).sample(len(forces), forces, seed=1).drop_vars("latent")
    )


EXAMPLES = {
    "tethered-puck": Example(
        "A tethered puck, pushed at random",
        "Simulated by the workbench.",
        simulate_tethered_puck,
        simulated=True,
        settings={"planning": {"goal": [1.5, -1.0], "states": 4}, "kalman": {"horizon": 20}},
    )
}
