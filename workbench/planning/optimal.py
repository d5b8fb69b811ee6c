"""The exact optimum: a Riccati pass and, where it violates a bound, a quadratic programme.

The pass writes each action as feedback plus a deviation, u = K x + k + L v, which makes the cost a
constant plus |v|². The programme finds the minimum-norm v that keeps every u within its bounds. The
feedback stabilises the dynamics, whose powers would otherwise make the programme ill-conditioned.
"""

from functools import cached_property

import daqp
import numpy as np

from workbench.core.errors import Diverged, WorkbenchError
from workbench.inference.trajectories import factor_covariance
from workbench.planning import riccati
from workbench.planning.problem import Problem

MAX_BOUNDED_ACTIONS = 2000  # the programme is dense
_SOLVER_INFINITY = 1e30
_MAX_RELIABLE_DEVIATION = 1e3  # relative to the worst violation; larger ones have lost precision


class OptimalPlanner:
    """Plans from any state at step `t`. What does not depend on that state is computed once."""

    def __init__(self, problem: Problem, t: int = 0) -> None:
        self._problem, self._t, self._transitions = problem, t, problem.build_transitions(t)
        cost_terms = problem.weights, problem.goal, problem.action_cost
        self._law = riccati.compute_feedback_law(self._transitions, *cost_terms)

    def _make_divergence_error(self) -> Diverged:
        problem = self._problem
        return Diverged(
            f"the state diverged with horizon={problem.horizon}, "
            f"bounds=({problem.low.tolist()}, {problem.high.tolist()}); reduce horizon or widen bounds"
        )

    @cached_property
    def _sensitivity(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of ∂u/∂v scaled to unit norm, and their norms."""
        if (size := self._problem.horizon * self._problem.model.inputs) > MAX_BOUNDED_ACTIONS:
            raise WorkbenchError(
                f"horizon={self._problem.horizon} makes {size} bounded actions, and the limit is "
                f"{MAX_BOUNDED_ACTIONS}; shorten it, or replan in closed loop"
            )
        sensitivity = riccati.compute_sensitivity(self._transitions, self._law)
        norms = np.sqrt(np.einsum("ij,ij->i", sensitivity, sensitivity))
        return sensitivity / norms[:, None], norms

    def __call__(self, start: np.ndarray) -> np.ndarray:
        low, high = self._problem.low, self._problem.high
        unconstrained = riccati.compute_actions(self._transitions, self._law, start).reshape(-1, len(low))
        if not np.isfinite(unconstrained).all():
            raise self._make_divergence_error()
        lower_margin, upper_margin = (low - unconstrained).ravel(), (high - unconstrained).ravel()
        violation = np.maximum(lower_margin, -upper_margin)
        if violation.max() <= 0:
            return unconstrained
        # Rows and the worst violation are scaled to 1, so that the solver's tolerances are unitless.
        (rows, norms), size = self._sensitivity, unconstrained.size
        scale = (violation / norms).max()
        upper, lower = (
            np.minimum(upper_margin / (norms * scale), _SOLVER_INFINITY),
            np.maximum(lower_margin / (norms * scale), -_SOLVER_INFINITY),
        )
        deviations, _, status, _ = daqp.solve(
            np.eye(size), np.zeros(size), rows, upper, lower, np.zeros(size, np.intc),
            primal_tol=1e-10, iter_limit=100 * size,
        )  # fmt: skip
        if status < 1:
            return self._solve_bounded_least_squares(start)
        actions = riccati.compute_actions(
            self._transitions, self._law, start, scale * deviations, (low, high)
        )
        actions = actions.reshape(unconstrained.shape)
        if np.abs(deviations).max() < _MAX_RELIABLE_DEVIATION:
            return actions
        return min(
            actions,
            self._solve_bounded_least_squares(start),
            key=lambda candidate: self._compute_cost(start, candidate),
        )

    def _compute_cost(self, start: np.ndarray, actions: np.ndarray) -> float:
        return self._problem.compute_cost(
            self._problem.model.propagate_mean(start, actions, self._t), actions
        )

    def _solve_bounded_least_squares(self, x: np.ndarray) -> np.ndarray:
        """Solve for the actions directly, for when the bounds are too tight to stabilise the state."""
        from scipy.optimize import lsq_linear

        problem, m = self._problem, self._problem.model.inputs
        size, weight_factor = problem.horizon * m, factor_covariance(problem.weights).T
        state_sensitivity = np.zeros((len(x), size))
        rows, targets = [np.sqrt(problem.action_cost) * np.eye(size)], [np.zeros(size)]
        for step in range(problem.horizon):
            A, B, b = problem.get_dynamics(self._t + step)
            x, state_sensitivity = A @ x + b, A @ state_sensitivity
            state_sensitivity[:, step * m : (step + 1) * m] = B
            rows.append(weight_factor @ state_sensitivity)
            targets.append(weight_factor @ (problem.goal - x))
        design, target = np.vstack(rows), np.concatenate(targets)
        if not np.isfinite(np.vdot(design, design) + target @ target):
            raise self._make_divergence_error()
        low, high = np.tile(problem.low, problem.horizon), np.tile(problem.high, problem.horizon)
        actions = lsq_linear(
            design, target, (low, np.nextafter(high, np.inf)), "bvls", 1e-14, max_iter=50 * size
        ).x
        return actions.clip(low, high).reshape(-1, m)
