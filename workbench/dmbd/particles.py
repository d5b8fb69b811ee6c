"""Compiled loops for the two simulators with all-pairs interactions."""

import numpy as np

from workbench.core.compilation import jit


@jit(fastmath=True)
def _compute_lenia_velocity(position: np.ndarray, out: np.ndarray, field_terms: np.ndarray) -> None:
    """Write −∇(R − G(U)) at each particle to `out`. `field_terms` receives ∇U and U."""
    for i in range(len(position)):
        out[i, 0] = out[i, 1] = field_terms[i, 0] = field_terms[i, 1] = 0.0
        field_terms[i, 2] = 0.022 * np.exp(-16.0)
    for i in range(len(position)):
        for j in range(i):
            dx, dy = position[i, 0] - position[j, 0], position[i, 1] - position[j, 1]
            r = max(np.sqrt(dx * dx + dy * dy), 1e-9)
            field = 0.022 * np.exp(-((r - 4) ** 2))
            slope, repulsion = -2 * (r - 4) * field / r, max(1 - r, 0.0) / r
            for particle, sign in ((i, 1.0), (j, -1.0)):
                field_terms[particle, 0] += sign * slope * dx
                field_terms[particle, 1] += sign * slope * dy
                field_terms[particle, 2] += field
                out[particle, 0] += sign * repulsion * dx
                out[particle, 1] += sign * repulsion * dy
    for i in range(len(position)):
        standardized_field = (field_terms[i, 2] - 0.6) / 0.15
        for axis in range(2):
            out[i, axis] -= (
                2 * standardized_field / 0.15 * np.exp(-(standardized_field**2)) * field_terms[i, axis]
            )


def simulate_lenia(position: np.ndarray, frame_count: int, substep_count: int, dt: float) -> np.ndarray:
    """Return positions and velocities, shaped (frame, particle, 4)."""
    motion = np.empty((frame_count, len(position), 4))
    velocity, field_terms = np.empty_like(position), np.empty((len(position), 3))
    for step_index in range(frame_count * substep_count):
        _compute_lenia_velocity(position, velocity, field_terms)
        if step_index % substep_count == 0:
            motion[step_index // substep_count] = np.hstack([position, velocity])
        position = position + dt * velocity
    return motion


@jit(fastmath=True)
def _integrate_soup(state: np.ndarray, rate: np.ndarray, noise: np.ndarray, dt: float) -> None:
    """Take an Euler step for each row of `noise`, which is overwritten. A state is (p, v, q)."""
    for derivative in noise:
        for i in range(len(state)):
            for j in range(i):
                dx, dy = state[j, 0] - state[i, 0], state[j, 1] - state[i, 1]
                if dx * dx + dy * dy < 1:
                    r = max(
                        np.sqrt(dx * dx + dy * dy), 0.05
                    )  # bounds the force between overlapping particles
                    force = 32 * (8 * np.exp(-abs(state[i, 5] - state[j, 5])) - 4 - 1 / r) / r**2
                    for particle, other, sign in ((i, j, 1.0), (j, i, -1.0)):
                        derivative[particle, 2] += sign * force * dx
                        derivative[particle, 3] += sign * force * dy
                        derivative[particle, 4] += rate[particle] * state[other, 4]
        for i in range(len(state)):
            q1, q2, q3 = state[i, 4], state[i, 5], state[i, 6]
            for axis in range(2):
                state[i, 2 + axis] += dt * (derivative[i, 2 + axis] - 8 * state[i, 2 + axis] - state[i, axis])
                state[i, axis] += dt * (derivative[i, axis] + (1 + q3 / 64) * state[i, 2 + axis])
            state[i, 4] += dt * (derivative[i, 4] + rate[i] * 10 * (q2 - q1))
            state[i, 5] += dt * (derivative[i, 5] + rate[i] * (32 * q1 - q2 - q1 * q3))
            state[i, 6] += dt * (derivative[i, 6] + rate[i] * (q1 * q2 - 8 * q3 / 3))


def simulate_soup(
    part_count: int, frame_count: int, substep_count: int, dt: float, rng: np.random.Generator
) -> np.ndarray:
    """Return positions and velocities, shaped (frame, particle, 4)."""
    state = rng.standard_normal((part_count, 7)) * [4, 4, 0, 0, 1, 1, 1]
    rate, motion = 1 - np.exp(-4 * rng.random(part_count)), np.empty((frame_count, part_count, 4))
    for frame in motion:
        frame[:] = state[:, :4]
        _integrate_soup(state, rate, rng.standard_normal((substep_count, part_count, 7)), dt / substep_count)
    return motion
