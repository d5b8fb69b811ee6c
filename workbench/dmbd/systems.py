"""Six simulated systems. Each public function returns a recording."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.validation import AXES

_LIFTED_BALL_COUNTS = [(1, 0), (0, 2), (0, 1), (2, 0)]  # balls on the left and on the right
_MOTION_FEATURES = ["x", "y", "vx", "vy"]


def _make_recording(
    signal: Any, dt: float, features: list[str], plot_attrs: Any = None, **part_coords: Any
) -> xr.Dataset:
    time = "time", dt * np.arange(np.shape(signal)[1]), {"units": "a.u."}
    coords = {"time": time, "feature": features}
    coords |= {name: ("channel", value) for name, value in part_coords.items()}
    return xr.Dataset({"signal": (AXES, np.asarray(signal), plot_attrs or {})}, coords)


def _integrate_rk4(
    compute_derivative: Callable[[np.ndarray], np.ndarray], state: np.ndarray, frames: int, dt: float
) -> np.ndarray:
    """Integrate by fourth-order Runge-Kutta, with five steps per frame. Frames are the last axis."""
    h, trajectory = dt / 5, []
    for _ in range(frames):
        trajectory.append(state)
        for _ in range(5):
            k1 = compute_derivative(state)
            k2 = compute_derivative(state + h / 2 * k1)
            k3 = compute_derivative(state + h / 2 * k2)
            state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + compute_derivative(state + h * k3))
    return np.stack(trajectory, axis=-1)


def cradle(trials: int = 16, frames: int = 100, seed: int = 0) -> xr.Dataset:
    """Simulate Newton's cradle: five pendulums, with one or two lifted on either side.

    Parameters
    ----------
    trials, frames, seed : int
        The numbers of trials and time steps, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (trials, frames, 5, 4), in arbitrary units.
    """
    rng, dt, diameter = np.random.default_rng(seed), 0.25, 0.2
    angle = rng.normal(0, 0.004, (trials, 5))
    for trial in range(trials):
        left, right = _LIFTED_BALL_COUNTS[trial % len(_LIFTED_BALL_COUNTS)]
        angle[trial, :left] -= rng.uniform(np.pi / 4, np.pi / 2)
        angle[trial, 5 - right :] += rng.uniform(np.pi / 4, np.pi / 2)

    def compute_derivative(state: np.ndarray) -> np.ndarray:
        return np.stack([state[1], -np.sin(state[0]) - 0.00625 * state[1]])

    trajectory = _integrate_rk4(compute_derivative, np.stack([angle, 0 * angle]), frames, dt).swapaxes(2, 3)
    # An elastic collision of equal masses is equivalent to exchanging the indices of free pendulums.
    angle, angular_velocity = np.take_along_axis(trajectory, trajectory[:1].argsort(axis=3), axis=3)
    pivot = diameter * np.arange(-2, 3)
    motion = [
        pivot + np.sin(angle),
        -np.cos(angle),
        angular_velocity * np.cos(angle),
        angular_velocity * np.sin(angle),
    ]
    return _make_recording(
        np.stack(motion, axis=3), dt, _MOTION_FEATURES, {"radius": diameter / 2}, pivot=pivot
    )


def lorenz(trials: int = 8, frames: int = 400, seed: int = 0) -> xr.Dataset:
    """Simulate the Lorenz attractor as one part, so that the labels partition its phase space.

    Parameters
    ----------
    trials, frames, seed : int
        The numbers of trials and time steps, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (trials, frames, 1, 6), in arbitrary units.
    """
    rng, dt, transient = np.random.default_rng(seed), 0.05, 600
    sigma, rho, beta = np.array([[10], [28], [8 / 3]]) * rng.normal(1, 0.02, (3, trials))

    def compute_derivative(state: np.ndarray) -> np.ndarray:
        x, y, z = state
        return np.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    trajectory = _integrate_rk4(compute_derivative, rng.standard_normal((3, trials)), transient + frames, dt)[
        ..., transient:
    ]
    trajectory = trajectory.swapaxes(1, 2)
    signal = np.concatenate([trajectory, compute_derivative(trajectory)]).T[:, :, None]
    return _make_recording(signal, dt, ["x", "y", "z", "vx", "vy", "vz"], {"plane": "x z"})


def _compute_temperature(
    probe: np.ndarray, elapsed: np.ndarray, source: np.ndarray, heat: np.ndarray
) -> np.ndarray:
    """Return the sum of the sources' heat kernels, `elapsed` (…, source) after their ignition."""
    width = 4 * 0.5 * np.maximum(elapsed, 1e-9)[..., None, :]
    kernels = np.exp(-np.square(probe[:, None] - source) / width) / np.sqrt(np.pi * width)
    return (kernels * (heat * (elapsed > 0))[..., None, :]).sum(axis=-1)


def fuse(trials: int = 3, frames: int = 200, parts: int = 100, seed: int = 0) -> xr.Dataset:
    """Simulate a burning fuse: 50 heat sources that ignite in turn, and probes at fixed positions.

    Parameters
    ----------
    trials, frames, parts, seed : int
        The numbers of trials, time steps and parts, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (trials, frames, parts, 3), in arbitrary units.
    """
    rng, dt, signal = np.random.default_rng(seed), 0.35, []
    time, position = dt * np.arange(frames), np.linspace(0, 49, parts)
    for _ in range(trials):
        source = np.append(-1, np.arange(50) + rng.uniform(-0.1, 0.1, 50))  # source 0 is the igniter
        heat, threshold = np.append(5, rng.normal(1, 0.03, 50)), rng.uniform(0.4, 0.5)
        ignition_time = np.append(-1, np.full(50, 1e9))
        for j in range(1, 51):
            candidate_times = ignition_time[j - 1] + 0.02 * np.arange(1, 500)
            source_temperature = _compute_temperature(
                source[j : j + 1], candidate_times[:, None] - ignition_time[:j], source[:j], heat[:j]
            )
            is_ignited = source_temperature[:, 0] > threshold
            if not is_ignited.any():
                break
            ignition_time[j] = candidate_times[is_ignited.argmax()]
        # The offset gives each heat kernel a minimum width.
        elapsed = time[:, None] - ignition_time
        temperature = _compute_temperature(position, np.where(elapsed > 0, elapsed + 0.15, 0), source, heat)
        time_since_ignition = time[:, None] - np.interp(position, source, ignition_time)
        fuel = (1 - np.tanh(time_since_ignition)) / 2
        oxidiser = 1 - 0.3 * np.exp(-(time_since_ignition**2) / 2)
        signal.append(np.stack([temperature, fuel, oxidiser], 2))
    return _make_recording(signal, dt, ["temperature", "fuel", "oxidiser"], position=position)


def lenia(frames: int = 300, parts: int = 200, seed: int = 0) -> xr.Dataset:
    """Simulate Particle Lenia (Mordvintsev, Niklasson and Randazzo 2022), which forms a cell.

    Parameters
    ----------
    frames, parts, seed : int
        The numbers of time steps and parts, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (1, frames, parts, 4), in arbitrary units.
    """
    from workbench.dmbd.particles import simulate_lenia

    substeps, start = 10, np.random.default_rng(seed).uniform(-6, 6, (parts, 2))
    return _make_recording(
        simulate_lenia(start, frames, substeps, 0.1)[None], 0.1 * substeps, _MOTION_FEATURES
    )


def life(frames: int = 2048, parts: int = 128, seed: int = 0) -> xr.Dataset:
    """Simulate the primordial soup of Friston (2013), where chemical states set the forces.

    Parameters
    ----------
    frames, parts, seed : int
        The numbers of time steps and parts, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (1, frames, parts, 4), in arbitrary units.
    """
    from workbench.dmbd.particles import simulate_soup

    motion = simulate_soup(parts, frames, 16, 1 / 32, np.random.default_rng(seed))
    return _make_recording(motion[None], 1 / 32, _MOTION_FEATURES)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.abs(vectors), 1e-12)


def flock(trials: int = 3, frames: int = 100, parts: int = 100, seed: int = 0) -> xr.Dataset:
    """Simulate a two-zone flock (Couzin et al. 2005), split by two subgroups with diverging headings.

    Parameters
    ----------
    trials, frames, parts, seed : int
        The numbers of trials, time steps and parts, and the random seed.

    Returns
    -------
    xarray.Dataset
        ``signal`` has shape (trials, frames, parts, 4), in arbitrary units.
    """
    rng = np.random.default_rng(seed)
    dt = 0.2
    speed = 1.0
    repulsion_radius = 1.0
    interaction_radius = 3.0
    turn_rate = 2.0
    subgroup_sign = np.resize([1, -1], parts)
    # Points in the plane are complex numbers.
    radius = np.sqrt(parts * rng.random((trials, parts))) / 2
    position = radius * np.exp(2j * np.pi * rng.random((trials, parts)))
    heading, signal = np.exp(0.3j * rng.standard_normal((trials, parts))), []
    # After the split, each subgroup turns at its own rate.
    angular_rate = rng.uniform(0.02, 0.045, (trials, 2))[:, np.arange(parts) % 2]
    for step_index in range(-20, 2 * frames):
        if step_index >= 0 and step_index % 2 == 0:
            signal.append(
                np.stack([position.real, position.imag, speed * heading.real, speed * heading.imag], 2)
            )
        offset = position[:, None] - position[:, :, None]
        distance = np.abs(offset)
        direction = offset / (distance + 1e-12)
        is_repelled = distance < repulsion_radius
        is_neighbour = distance < interaction_radius
        social_direction = _normalize((is_neighbour * direction).sum(axis=2)) + _normalize(
            (is_neighbour * heading[:, None]).sum(axis=2)
        )
        preferred_angle = (
            np.clip(step_index / 30, 0, 1) * subgroup_sign * np.pi / 2
            + max(step_index - 60, 0) * angular_rate
        )
        desired_heading = (
            _normalize(social_direction)
            + np.exp(1j * preferred_angle)
            - _normalize((is_repelled * direction).sum(axis=2))
        )
        turn = np.clip(np.angle(desired_heading / heading), -turn_rate * dt, turn_rate * dt)
        heading = heading * np.exp(1j * (turn + 0.03 * rng.standard_normal(turn.shape)))
        position = position + dt * speed * heading
    return _make_recording(np.stack(signal, axis=1), 2 * dt, _MOTION_FEATURES, informed=subgroup_sign)
