"""A validated optimal control problem."""

from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import to_numeric_array, validate_covariance, validate_shape, validate_size
from workbench.kalman.model import StateSpace

MAX_STEPS = 100_000


def _validate_bounds(bounds: Any, input_count: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (-np.inf, np.inf) if bounds is None else bounds
        low, high = (np.full(input_count, to_numeric_array(side, "bounds"), float) for side in (low, high))
    except (TypeError, ValueError):
        raise WorkbenchError(
            f"bounds={bounds!r} must be (low, high), each a number or {input_count} numbers"
        ) from None
    if (low > high).any():
        raise WorkbenchError(f"bounds={bounds!r} are reversed; give the lower bound first")
    if not ((low < np.inf) & (high > -np.inf)).all():
        raise WorkbenchError(f"bounds={bounds!r} allow no action; for an open side, give -inf or inf")
    return low, high


class Problem:
    """Minimise Σ (x[t] − goal)ᵀ W (x[t] − goal) + action_cost Σ |u[t]|² along the mean path."""

    def __init__(
        self, model: StateSpace, goal: Any, horizon: int, bounds: Any, action_cost: float, weights: Any
    ) -> None:
        if not isinstance(model, StateSpace):
            raise WorkbenchError(f"the model is a {type(model).__name__}; planning needs a StateSpace")
        if model.observations != "gaussian":
            raise WorkbenchError('planning needs Gaussian observations; fit with observations="gaussian"')
        if model.B is None or not model.inputs:
            raise WorkbenchError("the model has no inputs, so it cannot be controlled; give it a matrix B")
        if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_STEPS:
            raise WorkbenchError(f"horizon={horizon!r} must be a whole number from 1 to {MAX_STEPS:,}")
        if not validate_shape(action_cost, "action_cost", ()) >= 0:
            raise WorkbenchError(f"action_cost={action_cost!r} must be a finite number, at least 0")
        n = model.states
        validate_size((horizon, n, n + model.inputs), f"horizon={horizon}", advice="shorten the horizon")
        self.model, self.horizon, self.action_cost = model, int(horizon), float(action_cost)
        self.goal = validate_shape(goal, "goal", (n,))
        self.low, self.high = _validate_bounds(bounds, model.inputs)
        self.weights = validate_covariance(1 if weights is None else weights, "weights", n)

    def validate_start(self, start: Any, start_cov: Any) -> tuple[np.ndarray, np.ndarray]:
        n = self.model.states
        start_cov = validate_covariance(start_cov, "start_cov", n)
        return validate_shape(start, "start", (n,)), start_cov

    def get_dynamics(self, t: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return A, B and b at step `t`."""
        b = np.zeros(self.model.states) if self.model.b is None else self.model.get_at_step("b", t)
        return self.model.get_at_step("A", t), self.model.get_at_step("B", t), b

    def build_transitions(self, t: int) -> np.ndarray:
        """Return [[B, A, b], [0, 0, 1]] for each step of the horizon from step `t`."""
        model, steps, m = self.model, self.horizon, self.model.inputs
        transitions = np.zeros((steps, model.states + 1, m + model.states + 1))
        transitions[:, :-1, :m], transitions[:, :-1, m:-1] = (
            model.get_window("B", t, steps),
            model.get_window("A", t, steps),
        )
        transitions[:, :-1, -1] = 0 if model.b is None else model.get_window("b", t, steps)
        transitions[:, -1, -1] = 1
        return transitions

    def compute_squared_distance(self, states: np.ndarray) -> np.ndarray:
        error = states - self.goal
        return np.maximum(((error @ self.weights) * error).sum(axis=-1), 0)

    def compute_cost(self, states: np.ndarray, actions: np.ndarray) -> float:
        return float(self.compute_squared_distance(states).sum() + self.action_cost * (actions**2).sum())
