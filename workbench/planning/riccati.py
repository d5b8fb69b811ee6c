"""The LQR's backward Riccati pass, in square-root form, and the forward pass that applies its feedback law.

The state is augmented with a constant, x̃ = (x, 1), so that x̃[t+1] = transition[t] @ (u, x̃).
"""

import numpy as np

from workbench.inference.linalg import (
    cholesky,
    copy_matrix,
    invert_triangle,
    kernel,
    multiply_matrices,
    set_identity,
    triangularise,
)
from workbench.inference.simd import allocate_padded

_REGULARIZATION = 1e-12  # relative to an action's curvature; it selects the smallest of equal-cost actions


@kernel
def _run_backward_pass(
    transitions: np.ndarray,
    stage_cost: np.ndarray,
    action_cost: float,
    workspace: np.ndarray,
    law: np.ndarray,
) -> None:
    """Fill `law`. The cost-to-go is |triangle[m:, m:] x̃|², and triangularising each stage solves for u."""
    m, n = law.shape[1], len(stage_cost) - law.shape[1]
    triangle, propagated_cost, transition, inverse, right_hand_side = (
        workspace[0, :-1],
        workspace[1, :n],
        workspace[2, m:],
        workspace[3],
        workspace[4],
    )
    copy_matrix(triangle, stage_cost)
    for t in range(len(law) - 1, -1, -1):
        copy_matrix(transition, transitions[t])
        multiply_matrices(propagated_cost, triangle[m:, m:], transition)
        copy_matrix(triangle, stage_cost)
        for j in range(m):
            curvature = action_cost
            for i in range(n):
                curvature += propagated_cost[i, j] ** 2
            triangle[j, j] = np.sqrt(action_cost + _REGULARIZATION * curvature + (curvature <= 0))
        triangularise(triangle, propagated_cost)
        # triangle[:m] @ (u, x̃) = v
        invert_triangle(inverse[:m, :m], triangle)
        set_identity(right_hand_side[:m], np.intp(0))
        for i in range(m):
            for j in range(m, m + n + 1):
                right_hand_side[i, j] = -triangle[i, j]
        multiply_matrices(law[t], inverse[:m, :m], right_hand_side[:m])


def compute_feedback_law(
    transitions: np.ndarray, weights: np.ndarray, goal: np.ndarray, action_cost: float
) -> np.ndarray:
    """Return the law u[t] = law[t] @ (v[t], x̃[t]) under which the cost is its minimum plus Σ |v|²."""
    step_count, _, size = transitions.shape
    n = len(goal)
    m, weight_factor = size - n - 1, allocate_padded(n, n)
    weight_factor[:, :n] = weights
    cholesky(weight_factor)
    stage_cost, law = np.zeros((m + n, size)), allocate_padded(step_count, m, size)
    stage_cost[m:, m:-1], stage_cost[m:, -1] = weight_factor[:, :n], -weight_factor[:, :n] @ goal
    _run_backward_pass(transitions, stage_cost, action_cost, allocate_padded(5, size, size), law)
    return law


@kernel
def _run_forward_pass(
    transitions: np.ndarray,
    law: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    workspace: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Convert the deviations in `rows` to actions, in place. Each column is a path from workspace[0]."""
    m, current, successor = law.shape[1], workspace[0], workspace[1]
    for t in range(len(law)):
        u = rows[t * m : (t + 1) * m]
        copy_matrix(current[:m], u)
        multiply_matrices(u, law[t], current)
        for i in range(len(low)):
            u[i, 0] = np.minimum(np.maximum(u[i, 0], low[i]), high[i])
        copy_matrix(current[:m], u)
        multiply_matrices(successor[m:], transitions[t], current)
        current, successor = successor, current


_NO_BOUND = np.empty(0)


def compute_actions(
    transitions: np.ndarray,
    law: np.ndarray,
    start: np.ndarray,
    deviations: np.ndarray | float = 0.0,
    bounds: tuple[np.ndarray, np.ndarray] = (_NO_BOUND, _NO_BOUND),
) -> np.ndarray:
    """Return the actions of every step, concatenated."""
    step_count, m, _ = law.shape
    workspace, rows = allocate_padded(2, transitions.shape[2], 1), allocate_padded(step_count * m, 1)
    workspace[0, m:-1, 0], workspace[0, -1, 0], rows[:, 0] = start, 1, deviations
    _run_forward_pass(transitions, law, *bounds, workspace, rows)
    return rows[:, 0].copy()


def compute_sensitivity(transitions: np.ndarray, law: np.ndarray) -> np.ndarray:
    """Return ∂u/∂v, which is block lower triangular."""
    size = law.shape[0] * law.shape[1]
    rows = allocate_padded(size, size)
    np.fill_diagonal(rows, 1)
    _run_forward_pass(
        transitions, law, _NO_BOUND, _NO_BOUND, allocate_padded(2, transitions.shape[2], size), rows
    )
    return rows[:, :size]
