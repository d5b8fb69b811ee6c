import numpy as np
import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.kalman.reference import make_random_model
from tests.planning.reference import make_random_problem, solve_least_squares
from workbench.kalman import StateSpace
from workbench.planning import control, plan
from workbench.planning.examples import make_puck_model


def test_the_optimum_of_200_bounded_problems():
    for seed in range(200):
        problem = make_random_problem(seed)
        planned, (optimum, compute_cost) = plan(**problem), solve_least_squares(**problem)
        low, high = problem["bounds"]
        assert ((low <= planned.action) & (planned.action <= high)).all()
        assert planned.cost == pytest.approx(compute_cost(planned.action), rel=1e-6)
        assert planned.cost == pytest.approx(optimum, rel=1e-3), seed


@pytest.mark.parametrize("seed", [1045, 1140])
def test_state_that_the_bounds_cannot_stabilize(seed):
    problem = make_random_problem(seed, (0.9, 1.6), 50)
    planned, (optimum, _) = plan(**problem), solve_least_squares(**problem)
    assert 1e12 < planned.cost < 1.001 * optimum
    assert not planned.reached


def test_the_optimum_of_long_and_very_unstable_problems():
    for seed in range(5000, 5200):
        problem = make_random_problem(seed, (0.5, 1.6), 50)
        if np.abs(np.linalg.eigvals(problem["model"].A)).max() ** problem["horizon"] > 1e4:
            assert plan(**problem).cost < 1.001 * solve_least_squares(**problem)[0], seed


@pytest.mark.parametrize("bounds", [None, (-0.2, 0.3), (0, np.inf)])
def test_a_model_that_varies_in_time(bounds):
    model = make_random_model(np.random.default_rng(0), 3, 2, 2, steps=12)
    arguments = model, np.ones(3), np.array([2.0, -1, 0]), 12, bounds, 0.1
    assert plan(*arguments).cost == pytest.approx(solve_least_squares(*arguments)[0], rel=1e-8)
    assert control(*arguments, steps=11).sizes["step"] == 11


@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_plan_is_invariant_to_units(scale):
    goal = np.array([3, 2, 0, 0])
    reference = plan(make_puck_model(), np.zeros(4), goal)
    scaled = plan(make_puck_model(), np.zeros(4), scale * goal, bounds=(-scale, scale))
    assert_allclose(scaled.action / scale, reference.action, atol=1e-7)


def test_shooting_is_seeded_greedy_and_worse():
    arguments = make_puck_model(), np.zeros(4), [3, 2, 0, 0]
    shooting_plan = plan(*arguments, method="shooting", seed=3)
    assert shooting_plan.equals(plan(*arguments, method="shooting", seed=3))
    assert shooting_plan.cost > plan(*arguments).cost
    walk = StateSpace(A=1, B=1, C=1, Q=1, R=1)
    draws = np.random.default_rng(5).uniform(-1, 1, 10)
    assert (
        plan(walk, 0, 0.3, 1, method="shooting", seed=5).action.item() == draws[np.abs(draws - 0.3).argmin()]
    )


def test_unreachable_goal_reports_the_final_distance():
    walk = StateSpace(A=1, B=1, C=1, Q=0.01, R=1)
    far, near = plan(walk, 0, 25, horizon=10), plan(walk, 0, 5, horizon=10)
    assert not far.reached
    assert far.distance == pytest.approx(15)
    assert near.reached


def test_closed_loop_stabilizes_a_plant_that_diverges_in_open_loop():
    pole = StateSpace(A=[[1, 0.2], [0.2, 1]], B=[0, 0.2], C=[1, 0], Q=1e-4, R=1e-3, P0=0)
    arguments = pole, [0.3, 0], [0, 0]
    controlled = control(*arguments, steps=80)
    assert np.abs(controlled.true_state[20:]).max() < 0.5
    assert np.sqrt(plan(*arguments, horizon=80).state_cov[-1, 0, 0]) > 100
    assert np.abs(controlled.state_mean - controlled.true_state)[:, 0].max() < 0.1


def test_a_plan_from_a_fitted_model_steers_the_true_system():
    result, truth = wb.run("planning", "tethered-puck"), make_puck_model(drag=0.6, spring=0.4)
    state = truth.filter(wb.load("tethered-puck")).state_mean[0, -1]
    actual = truth.rollout(state, 0, result.action.sel(planner="optimal").values).mean
    assert np.linalg.norm(actual[-1, :2] - result.goal) < 0.2
    assert result.closed_loop_cost.sel(planner="optimal") < result.closed_loop_cost.sel(planner="shooting")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": StateSpace.random(4, 2)}, "no inputs"),
        ({"bounds": (1, -1)}, "reversed"),
        ({"bounds": (np.nan, 1)}, "allow no action"),
        ({"bounds": (0, None)}, "for an open side, give -inf or inf"),
        ({"action_cost": "low"}, "action_cost holds str"),
        ({"bounds": ([1, 2, 3], 4)}, "each a number or 2 numbers"),
        ({"bounds": None, "method": "shooting"}, "finite bounds"),
        ({"goal": [1, 2]}, "goal has shape"),
        ({"horizon": 0}, "horizon=0"),
        ({"seed": -1}, "seed=-1"),
        ({"start_cov": -1}, "start_cov is not"),
        ({"horizon": 5000}, "limit is 2000"),
        ({"action_cost": -1}, "action_cost=-1"),
        ({"method": "optimum"}, "did you mean 'optimal'"),
    ],
)
def test_invalid_problems_raise(change, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        plan(**({"model": make_puck_model(), "start": np.zeros(4), "goal": np.full(4, 9)} | change))


def test_recording_without_inputs_raises():
    with pytest.raises(wb.WorkbenchError, match="no inputs"):
        wb.run("planning", "nile")


def test_steering_an_unobserved_channel_raises():
    recording = wb.load("tethered-puck")
    recording["signal"] = recording["signal"].where(recording["channel"] != "y")
    with pytest.raises(wb.WorkbenchError, match="channel y has no values"):
        wb.run("planning", recording)


def test_plan_is_invariant_to_input_offset():
    recording = wb.load("tethered-puck")
    reference, shifted = (
        wb.run("planning", data, states=4, goal=[1.0, 1.0], action_cost=0)
        for data in (recording, recording.assign(inputs=recording.inputs + 100))
    )
    assert_allclose(shifted.start, reference.start, atol=1e-6)
    assert_allclose(shifted.path, reference.path, atol=1e-4)


def test_plan_includes_feedthrough():
    truth = StateSpace(A=0.5, B=0.5, C=1, D=1, Q=1e-4, R=1e-4, P0=0)  # settles at twice the input
    recording = truth.sample(400, np.random.default_rng(0).uniform(-1, 1, 400))
    result = wb.run("planning", recording, states=1, goal=[1.0], action_cost=0).sel(planner="optimal")
    assert result.action[-1].item() == pytest.approx(0.5, abs=0.02)


def test_plans_share_no_labels():
    first, second = (plan(make_puck_model(), np.zeros(4), np.ones(4)) for _ in range(2))
    first["action"].to_pandas().index.name = "renamed"
    assert second["action"].to_pandas().index.name == "step"


def test_oversized_plan_raises():
    with pytest.raises(wb.WorkbenchError, match=r"more than the limit.*; shorten the horizon"):
        plan(StateSpace.random(150, 1, 1), np.zeros(150), np.ones(150), horizon=100_000)
