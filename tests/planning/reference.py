"""Random bounded problems, and their optimum by bounded least squares on the actions alone."""

import numpy as np
from scipy.optimize import lsq_linear

from workbench.kalman import StateSpace


def make_random_problem(seed, radius=(0.5, 1.3), max_horizon=30):
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 9), rng.integers(1, 4)
    A = rng.standard_normal((n, n))
    A *= rng.uniform(*radius) / np.abs(np.linalg.eigvals(A)).max()
    model = StateSpace(A=A, B=rng.standard_normal((n, m)), b=rng.normal(0, 0.1, n), C=np.eye(n), Q=0.01, R=1)
    return {
        "model": model,
        "start": rng.normal(0, 2, n),
        "goal": rng.normal(0, 2, n),
        "horizon": int(rng.integers(1, max_horizon + 1)),
        "bounds": (-rng.uniform(0, 2, m), rng.uniform(0.1, 2, m)),
        "action_cost": 10 ** rng.uniform(-4, 1),
        "weights": rng.uniform(0, 2, n),
    }


def solve_least_squares(model, start, goal, horizon, bounds, action_cost, weights=1.0):
    """Return the minimum cost, and the cost function of the actions."""
    m, x = model.inputs, np.asarray(start, float)
    sensitivity, rows, targets = np.zeros((model.states, horizon * m)), [], []
    for t in range(horizon):
        x, sensitivity = (
            model.get_at_step("A", t) @ x + (0 if model.b is None else model.get_at_step("b", t)),
            model.get_at_step("A", t) @ sensitivity,
        )
        sensitivity[:, t * m : (t + 1) * m] = model.get_at_step("B", t)
        rows.append(np.sqrt(weights).reshape(-1, 1) * sensitivity)
        targets.append(np.sqrt(weights) * (goal - x))
    design = np.vstack([*rows, np.sqrt(action_cost) * np.eye(horizon * m)])
    target = np.concatenate([*targets, np.zeros(horizon * m)])
    limits = [np.tile(np.broadcast_to(side, m), horizon) for side in bounds or (-np.inf, np.inf)]
    optimum = lsq_linear(design, target, limits, method="bvls", tol=1e-14, max_iter=5000).x

    def compute_cost(actions):
        return np.sum((design @ np.ravel(actions) - target) ** 2)

    return compute_cost(optimum), compute_cost
