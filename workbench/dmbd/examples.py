"""The six simulated systems, with their preset settings."""

from collections.abc import Callable
from typing import Any

import xarray as xr

from workbench.core.study import Example
from workbench.dmbd import systems


def _make_example(title: str, citation: str, build: Callable[[], xr.Dataset], **settings: Any) -> Example:
    # These have no observation noise, so without a floor, roles collapse on exactly constant segments.
    settings = {"noise_floor": 0.1, "iterations": 40} | settings
    return Example(title, f"Simulated by the workbench, after {citation}.", build, True, {"dmbd": settings})


EXAMPLES = {
    "flock": _make_example(
        "A flock that splits", "Couzin et al. 2005", systems.flock,
        roles=(1, 2, 2), latents=(4, 4, 4), objects=2, noise_floor=0.2, starts="free", restarts=4,
        dynamics_bias=False, emission_bias=False,
    ),
    "cradle": _make_example(
        "Newton's cradle", "Beck and Ramstead 2025", systems.cradle,
        roles=(1, 1, 1), latents=(1, 0, 1),
    ),
    "lorenz": _make_example(
        "The Lorenz attractor", "Lorenz 1963", systems.lorenz,
        roles=(4, 4, 4), latents=(3, 3, 3), tempering=1 / 6, starts="random",
    ),
    "fuse": _make_example(
        "A burning fuse", "Beck and Ramstead 2025", systems.fuse,
        roles=(1, 1, 1), latents=(2, 2, 2), noise_floor=0.15,
    ),
    "lenia": _make_example(
        "Particle Lenia", "Mordvintsev, Niklasson and Randazzo 2022", systems.lenia,
        roles=(0, 1, 0), latents=(12, 4, 0), objects=11, starts="free", restarts=4, iterations=25,
    ),
    "life": _make_example(
        "Life as we know it", "Friston 2013", lambda: systems.life().isel(time=slice(None, None, 8)),
        roles=(0, 1, 1), latents=(12, 4, 4), objects=6, starts="free", restarts=4, iterations=25,
    ),
}  # fmt: skip
