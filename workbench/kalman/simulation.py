"""Random models, and recordings that are sampled from a model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integers, validate_size
from workbench.inference.trajectories import factor_covariance, propagate_states
from workbench.kalman.labels import align_inputs
from workbench.kalman.parameters import Parameters, apply_matrices
from workbench.kalman.sequences import Sequences, to_trial_array, validate_inputs

if TYPE_CHECKING:
    from workbench.kalman.model import StateSpace


def draw_parameters(states: int, channels: int, inputs: int, seed: int) -> dict[str, Any]:
    """Return the parameters of `StateSpace.random`."""
    rng = np.random.default_rng(seed)
    modes = np.diag(rng.uniform(0.85, 0.98, states))
    for i in range(0, states - 1, 2):
        eigenvalue = modes[i, i] * np.exp(1j * rng.uniform(0.05, 0.5))
        modes[i : i + 2, i : i + 2] = [
            [eigenvalue.real, -eigenvalue.imag],
            [eigenvalue.imag, eigenvalue.real],
        ]
    basis = np.linalg.qr(rng.standard_normal((states, states)))[0]
    A = basis @ modes @ basis.T
    C, R = rng.standard_normal((channels, states)) / np.sqrt(states), rng.uniform(0.1, 0.4, channels)
    B = 0.3 * rng.standard_normal((states, inputs)) if inputs else None
    return {"A": A, "B": B, "C": C, "Q": np.eye(states) - A @ A.T, "R": R, "P0": 1}


def draw_noise(
    model: Parameters, name: str, trial_count: int, step_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return Gaussian noise (trial, time, ·) with the covariance `name`."""
    factor = factor_covariance(model.get_with_time_axis(name))
    return apply_matrices(factor, rng.standard_normal((trial_count, step_count, factor.shape[-1])))


def sample_recording(model: "StateSpace", steps: int, u: Any, trials: int | None, seed: int) -> xr.Dataset:
    """Return the recording of `StateSpace.sample`."""
    u = align_inputs(u, model.schema)
    if trials is None:
        trials = 1 if u is None else len(to_trial_array(u, "u")[0])
    validate_integers(1, steps=steps, trials=trials)
    validate_integers(0, seed=seed)
    if model.diffuse:
        raise WorkbenchError("a diffuse initial state cannot be sampled; give P0 as a covariance")
    validate_size((trials, steps, model.channels + model.states), "the sample", advice="draw fewer steps")
    trial_lengths = np.full(trials, steps)
    u = np.zeros((trials, steps, model.inputs)) if u is None else validate_inputs(u, trial_lengths, steps)
    model.validate_data(Sequences(np.empty((0, steps, model.channels)), u, trial_lengths))
    rng = np.random.default_rng(seed)
    initial_state = model.m0 + draw_noise(model, "P0", trials, 1, rng)[:, 0]
    x = propagate_states(
        model.get_with_time_axis("A"),
        initial_state,
        draw_noise(model, "Q", trials, steps, rng) + model.compute_offset("B", "b", u),
    )
    y = model.draw_observations(
        apply_matrices(model.get_with_time_axis("C"), x) + model.compute_offset("D", "d", u), rng
    )
    variables = {"signal": (("trial", "time", "channel"), y), "latent": (("trial", "time", "state"), x)}
    if model.inputs:
        variables["inputs"] = (("trial", "time", "input"), u)
    return xr.Dataset(variables, attrs={"simulated": 1})
