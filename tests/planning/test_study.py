from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import workbench as wb
from workbench.planning.examples import make_puck_model
from workbench.planning.goals import GOAL_TOLERANCE
from workbench.planning.study import describe_conclusion

STORED_RESULT = Path(__file__).parents[1] / "stored" / "format1" / "planning.nc"


@pytest.mark.parametrize("source", ["new", "saved", "format 1"])
def test_load_model_returns_the_planned_model(source, tmp_path):
    result = STORED_RESULT if source == "format 1" else wb.run("planning")
    model = wb.load_model(wb.save(result, tmp_path / "plan.nc") if source == "saved" else result)
    recording = wb.load("tethered-puck").isel(time=slice(20))
    expected = make_puck_model().predict(recording)
    assert_allclose(model.predict(recording.isel(channel=[1, 0], input=[1, 0])), expected)


def test_fitted_model_carries_the_schema_of_its_recording():
    recording = wb.load("tethered-puck").isel(time=slice(200))
    for names in (["x", "y"], ["left", "right"]):
        renamed = recording.assign_coords(channel=names)
        result = wb.run("planning", renamed, states=2)
        assert wb.load_model(result).loglik(renamed.isel(channel=[1, 0])) == pytest.approx(result.loglik[-1])
    with pytest.raises(wb.WorkbenchError, match="sampling interval"):
        wb.load_model(result).score(renamed.isel(time=slice(None, None, 2)))
    assert ("limit of 100" in result.attrs["conclusion"]) == (result.sizes["iteration"] == 101)


def test_scores_and_conclusion_compare_the_planners():
    for result in (wb.run("planning"), wb.load(STORED_RESULT)):
        scores = wb.get_scores(result).query("metric == 'planned cost'")
        assert scores.kind.tolist() == ["model", "baseline"]
        assert_allclose(scores.value, result.cost)
        assert wb.summary(result).startswith("Planned cost is")
        conclusion = describe_conclusion(result)
        assert f"One run of random shooting costs {result.cost[1]:.3g}" in conclusion
        assert "better than" not in conclusion  # one random run gives no interval
    assert "the plan reaches the goal" in wb.run("planning").attrs["conclusion"]
    assert "does not reach the goal" in wb.run("planning", horizon=6).attrs["conclusion"]


@pytest.mark.parametrize("settings", [{}, {"goal": [1.0, 0.5]}])
def test_the_fitted_example_reaches_a_goal_within_its_range(settings):
    assert wb.run("planning", "tethered-puck", **settings).reached[0]


def plan_in_units(signal_unit=1, input_unit=1, input_count=2, goal=(1, 0.5), **settings):
    rng = np.random.default_rng(0)
    force = rng.uniform(-1, 1, (600, input_count))
    position = lfilter([0, 0.3], [1, -0.9], force, axis=0) + 0.02 * rng.standard_normal((600, 2))
    variables = {
        "signal": (("time", "channel"), position * signal_unit),
        "inputs": (("time", "input"), force * input_unit),
    }
    recording = xr.Dataset(variables, {"channel": ["x", "y"]})
    return wb.run("planning", recording, goal=list(np.multiply(goal, signal_unit)), states=2, **settings)


@pytest.mark.parametrize(
    ("signal_unit", "input_unit"), [(1, 1000), ([1, 1e-3], 1), (1e-6, 1), ([1e5, 1e-6], [1e-9, 1e3])]
)
def test_plan_is_invariant_to_units(signal_unit, input_unit):
    expected, result = plan_in_units(), plan_in_units(signal_unit, input_unit)
    assert_allclose(result.path.values[0, -1] / signal_unit, [1, 0.5], rtol=GOAL_TOLERANCE)
    assert_allclose(result.path.values / signal_unit, expected.path, atol=1e-4)
    assert_allclose(result.action.values / input_unit, expected.action, atol=1e-4)
    assert_allclose(result.cost, expected.cost, rtol=1e-4)
    assert result.reached[0] and "miss_cause" not in result


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"goal": (1, 5), "signal_unit": [1, 1e-3]}, "for y, because the bounds are too narrow"),
        ({"action_cost": 2}, "because action_cost=2 outweighs"),
        ({"goal": (1, 5), "action_cost": 2}, "because both the bounds and action_cost=2"),
        ({"goal": (1, -1), "input_count": 1}, "because the model's inputs cannot move"),
    ],
)
def test_conclusion_names_the_missed_channels_and_the_cause(settings, expected, tmp_path):
    result = wb.load(wb.save(plan_in_units(**settings), tmp_path / "plan.nc"))
    assert not result.reached[0]
    assert expected in result.attrs["conclusion"]
    assert describe_conclusion(result) == result.attrs["conclusion"]


@pytest.mark.parametrize("data", [None, "tethered-puck"])
def test_each_input_takes_its_own_bounds(data):
    result = wb.run("planning", data, bounds="-0.1,0.1,0,0.3", goal=[30, 30], states=4)
    assert result["bounds"].values.tolist() == [[-0.1, 0], [0.1, 0.3]]
    for name in ("action", "closed_loop_action"):
        assert (result[name].min(["planner", "step"]) >= np.array([-0.1, 0]) - 1e-12).all()
        assert result[name].max(["planner", "step"]).values == pytest.approx([0.1, 0.3])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ("-1,1,0", "two for each input"),
        ("-1,1,2,0", "reversed"),
        ("0,1,0,1,0,1", "a pair for each of the inputs"),
    ],
)
def test_bounds_that_do_not_match_the_inputs_are_refused(bounds, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.run("planning", bounds=bounds)
