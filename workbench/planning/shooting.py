"""Greedy random shooting, the baseline planner. It follows that of sc-neurocore."""

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integers
from workbench.planning.problem import Problem


class ShootingPlanner:
    """At each step, selects the one of `candidates` uniform draws whose next state is nearest the goal."""

    def __init__(self, problem: Problem, candidates: int, rng: np.random.Generator, t: int = 0) -> None:
        if not (np.isfinite(problem.low).all() and np.isfinite(problem.high).all()):
            raise WorkbenchError("shooting draws actions within the bounds, so it needs finite bounds=")
        validate_integers(1, candidates=candidates)
        self._problem, self._candidates, self._rng, self._t = problem, candidates, rng, t

    def __call__(self, start: np.ndarray) -> np.ndarray:
        problem, x = self._problem, start
        actions = np.empty((problem.horizon, problem.model.inputs))
        for step in range(problem.horizon):
            A, B, b = problem.get_dynamics(self._t + step)
            draws = self._rng.uniform(problem.low, problem.high, (self._candidates, problem.model.inputs))
            next_states = A @ x + b + draws @ B.T
            best = problem.compute_squared_distance(next_states).argmin()
            actions[step], x = draws[best], next_states[best]
        return actions
