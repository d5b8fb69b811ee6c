"""Small recordings, and a quick run on them."""

from unittest import mock

import numpy as np
import xarray as xr

import workbench as wb
from workbench.pairs import control, fitting


def make_recording(signal, **coords):
    coords = {"subject": [f"s{n}" for n in range(len(signal))]} | coords
    variables = {"signal": (("trial", "time", "channel"), signal)}
    return xr.Dataset(variables, {name: ("trial", list(values)) for name, values in coords.items()})


def make_noise(subjects=6, steps=80, parcels=8, seed=0, **coords):
    return make_recording(np.random.default_rng(seed).standard_normal((subjects, steps, parcels)), **coords)


def run_debug_study(data, surrogate_count=1, **settings):
    defaults = {"progress": False, "preset": "debug", "rollout_steps": 2}
    with mock.patch.object(control, "SURROGATE_COUNT", surrogate_count):
        return wb.run("pairs", data, **(defaults | settings))


def run_operator_study(data, **settings):
    """Run the study without the neural baselines and the surrogate control."""
    with mock.patch.dict(fitting.BASELINES_BY_TASK, dict.fromkeys(fitting.BASELINES_BY_TASK, ())):
        return run_debug_study(data, surrogate_count=0, **{"rollout_steps": 1} | settings)
