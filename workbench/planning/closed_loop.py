"""Model predictive control: observe, filter, replan and act."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.progress import SILENT, Progress
from workbench.core.validation import validate_integers
from workbench.inference.trajectories import factor_covariance
from workbench.kalman.datasets import build_dataset
from workbench.kalman.model import StateSpace
from workbench.kalman.online import OnlineFilter
from workbench.planning.planner import build_outcome_variables, make_planner
from workbench.planning.problem import Problem


@np.errstate(over="ignore", invalid="ignore")
def control(
    model: StateSpace,
    start: Any,
    goal: Any,
    horizon: int = 20,
    bounds: Any = (-1, 1),
    action_cost: float = 0.01,
    *,
    steps: int | None = None,
    weights: Any = None,
    method: str = "optimal",
    candidates: int = 10,
    start_cov: Any = 0,
    seed: int = 0,
    progress: Progress = SILENT,
) -> xr.Dataset:
    """Run model predictive control on a noisy simulation, replanning at each step from the filtered state.

    Parameters
    ----------
    model : StateSpace
        The model, which is also the simulated plant.
    start, goal, horizon, bounds, action_cost
        As in `plan`.
    steps : int, optional
        The number of steps to simulate. By default, ``horizon``.
    weights, method, candidates, start_cov
        As in `plan`.
    seed : int, default 0
        The random seed. One seed gives every method the same noise.
    progress : Progress, optional
        Receives each step.

    Returns
    -------
    xarray.Dataset
        ``action`` (step, input), the ``true_state`` and the filter's ``state_mean`` (step, state) after each
        action, and the true path's ``cost``, ``distance`` and ``reached``.
    """
    problem = Problem(model, goal, horizon, bounds, action_cost, weights)
    steps = horizon if steps is None else steps
    validate_integers(1, steps=steps)
    validate_integers(0, seed=seed)
    start, start_cov = problem.validate_start(start, start_cov)
    model = model.replace(m0=start, P0=start_cov, D=None)  # D u is known, so it cancels
    plant_rng, planner_rng = np.random.default_rng(seed).spawn(2)
    noise_factors = {name: factor_covariance(model.get_with_time_axis(name)) for name in ("P0", "Q", "R")}

    def draw_noise(name: str, t: int) -> np.ndarray:
        factor = noise_factors[name][min(t, len(noise_factors[name]) - 1)]
        return factor @ plant_rng.standard_normal(len(factor))

    online, x = OnlineFilter(model), model.m0 + draw_noise("P0", 0)
    actions, states, estimates, planner = [], [x], [], None
    step_limit = min(model.varying.values(), default=np.inf)
    for t in range(steps + 1):
        y = (
            model.get_at_step("C", t) @ x
            + model.compute_offset_at_step("D", "d", np.empty(0), t)
            + draw_noise("R", t)
        )
        estimates.append(online.update(y).mean)
        if t == steps:
            break
        if planner is None or model.varying:
            # Shooting is greedy, so its first action does not depend on the horizon.
            lookahead = 1 if method == "shooting" else int(min(horizon, step_limit - t))
            window = Problem(model, goal, lookahead, bounds, action_cost, weights)
            planner = make_planner(window, method, candidates, planner_rng, t)
        actions.append(planner(online.mean)[0])
        A, B, b = problem.get_dynamics(t)
        states.append(x := A @ x + B @ actions[-1] + b + draw_noise("Q", t))
        online.predict(actions[-1])
        progress(f"Closed loop, {method}", t + 1, steps)
    path = {"true_state": np.array(states[1:]), "state_mean": np.array(estimates[1:])}
    variables = build_outcome_variables(problem, model.m0, path["true_state"], np.array(actions))
    variables |= {name: (("step", "state"), values) for name, values in path.items()}
    return build_dataset(variables, numbered_axis="step")
