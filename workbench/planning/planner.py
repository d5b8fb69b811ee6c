"""Open-loop planning."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.validation import validate_integers
from workbench.kalman.datasets import Variables, build_dataset
from workbench.kalman.model import StateSpace
from workbench.planning.goals import GOAL_TOLERANCE
from workbench.planning.optimal import OptimalPlanner
from workbench.planning.problem import Problem
from workbench.planning.shooting import ShootingPlanner

METHODS = ("optimal", "shooting")


def make_planner(
    problem: Problem, method: str, candidates: int, rng: np.random.Generator, t: int = 0
) -> Callable[[np.ndarray], np.ndarray]:
    if method not in METHODS:
        raise make_choice_error("method", method, METHODS)
    return OptimalPlanner(problem, t) if method == "optimal" else ShootingPlanner(problem, candidates, rng, t)


def build_outcome_variables(
    problem: Problem, start: np.ndarray, states: np.ndarray, actions: np.ndarray
) -> Variables:
    """Return the variables that `plan` and `control` have in common."""
    cost = problem.compute_cost(states, actions)
    if not np.isfinite(cost):
        raise WorkbenchError(
            f"the state overflows within horizon={len(states)}; shorten it or widen the bounds"
        )
    initial_distance, final_distance = np.sqrt(
        problem.compute_squared_distance(np.array([start, states[-1]]))
    )
    # For a start at the goal, the tolerance is relative to one step's process noise.
    scale = max(initial_distance, np.sqrt(np.vdot(problem.weights, problem.model.get_at_step("Q", 0))))
    return {
        "action": (("step", "input"), actions),
        "cost": ((), np.array(cost)),
        "distance": ((), np.array(final_distance)),
        "reached": ((), np.array(final_distance <= GOAL_TOLERANCE * scale)),
    }


@np.errstate(over="ignore", invalid="ignore")
def plan(
    model: StateSpace,
    start: Any,
    goal: Any,
    horizon: int = 20,
    bounds: Any = (-1, 1),
    action_cost: float = 0.01,
    *,
    weights: Any = None,
    method: str = "optimal",
    candidates: int = 10,
    start_cov: Any = 0,
    seed: int = 0,
) -> xr.Dataset:
    """Plan bounded actions that steer a model's mean state to a goal.

    The cost is ``Σ (x[t] − goal)ᵀ weights (x[t] − goal) + action_cost Σ u[t]ᵀ u[t]``.

    Parameters
    ----------
    model : StateSpace
        A model with an input matrix ``B``.
    start, goal : array_like
        The initial state and the target state, (state,).
    horizon : int, default 20
        The number of steps to plan.
    bounds : tuple or None, default (-1, 1)
        (low, high) in the inputs' units, each a scalar or (input,). None leaves the actions unbounded.
    action_cost : float, default 0.01
        The weight of the squared actions.
    weights : array_like, optional
        The weights of the state's error, (state,) or (state, state). By default, 1.
    method : {"optimal", "shooting"}, default "optimal"
        The exact optimum, or greedy random shooting.
    candidates : int, default 10
        The number of actions that shooting draws at each step.
    start_cov : array_like, default 0
        The initial state's covariance: a matrix, its diagonal or a scalar.
    seed : int, default 0
        The random seed.

    Returns
    -------
    xarray.Dataset
        ``action`` (step, input), the ``state_mean`` and ``state_cov`` after each action, the ``cost``, the
        final ``distance`` from the goal, and whether the goal was ``reached``.
    """
    problem = Problem(model, goal, horizon, bounds, action_cost, weights)
    validate_integers(0, seed=seed)
    start, start_cov = problem.validate_start(start, start_cov)
    actions = make_planner(problem, method, candidates, np.random.default_rng(seed))(start)
    mean, cov = model.propagate_mean(start, actions), model.propagate_covariance(start_cov, horizon)
    variables = build_outcome_variables(problem, start, mean, actions)
    variables["state_mean"] = ("step", "state"), mean
    variables["state_cov"] = ("step", "state", "state_column"), cov
    return build_dataset(variables, numbered_axis="step")
