"""The compiled step, against the source model's stored runs and an eager torch reference."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import _bci_torch as eager
from workbench import bci

PARAMETERS = ("W", "A", "P", "P_bias")
SMALL = {"days": 3, "episodes_per_day": 7, "steps_per_episode": 9, "n_background": 3, "target": 0.4}


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.fixture(params=["default", "frozen", "lesioned", "velocity_kappa"])
def reference_run(request):
    run = dict(np.load(Path(__file__).parent / "reference" / f"bci_{request.param}.npz"))
    return run, json.loads(str(run["config"])), bci.Initial(run["W0"], run["A0"], run["coupling"])


def test_simulate_matches_reference_runs(reference_run):
    run, config, initial = reference_run
    draws = bci.Draws(run["context"], run["noise"], run["perturbations"])
    result = bci.simulate(draws=draws, initial=initial, record=True, **config)
    for name in (
        "cursor",
        "soma",
        "innovation",
        "success_rate",
        "role",
        *(f"{p}_by_day" for p in PARAMETERS),
    ):
        assert_close(result[name], run[name])
    for name in PARAMETERS:
        assert_close(result[name], run[f"{name}_final"])
    assert_array_equal(result.active, run["active"])
    assert_array_equal(result.success_step, run["success_step"])
    assert_close(result.base_soma.values[run["active"]], run["base_soma"][run["active"]])


def test_step_matches_reference_runs(reference_run):
    run, config, initial = reference_run
    learner = bci.Learner(initial=initial, **config)
    for day, t in np.ndindex(config["days"], config["steps_per_episode"]):
        step = learner.step(*(run[name][day, :, t] for name in ("context", "noise", "perturbations")))
        for name in ("active", "cursor", "soma", "innovation"):
            assert_close(getattr(step, name), run[name][day, :, t])
    assert_close(learner.W, run["W_final"])


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "preset": st.sampled_from(["default", "improvement"]),
            "n_plus": st.integers(1, 9),
            "n_minus": st.integers(1, 9),
            "n_background": st.integers(1, 20),
            "context_dim": st.integers(2, 9),
            "episodes_per_day": st.integers(2, 9),
            "perturb_every": st.integers(1, 12),
            "perturb_sigma": st.floats(0.01, 3),
            "kappa": st.floats(0, 2),
            "learn_predictor": st.booleans(),
            "target": st.floats(0.05, 0.8),
            "seed": st.integers(0, 99),
        }
    )
)
def test_random_shapes_match_torch_reference(changes):
    s = bci.Settings(**SMALL | changes)
    result = bci.simulate(s)
    expected = eager.train(s, bci.Initial.from_seed(s), *eager.to_tensors(bci.Draws.from_seed(s)))
    for name, values in zip(("success_rate", *PARAMETERS), expected, strict=True):
        assert_close(result[name], values)


def test_the_daily_measures_follow_from_the_recorded_steps():
    run = bci.simulate(preset="improvement", kappa=0.5, record=True, **SMALL)
    steps = ["episode", "step"]
    r, exact = run.innovation.where(run.active), run.step_error * run.role
    cosine = (r * exact).sum("cell") / np.sqrt((r**2).sum("cell") * (exact**2).sum("cell"))
    assert_close(run.innovation_cosine, cosine.mean(steps))
    assert_close(run.predictor_error, np.sqrt(((r - run.instruction) ** 2).mean([*steps, "cell"])))
    assert_close(run.error, abs(run.step_error).mean(steps))
    assert_close(run.ordinary + run.instruction, run.dendrite)
    A = run.A_by_day.values[..., 0]
    assert_close(
        run.vectorizer_cosine, A @ run.role.values / np.linalg.norm(A, axis=1) / np.linalg.norm(run.role)
    )
    for name in run.population.values:
        cells = run.soma.where(run.active & (run.cell_population == name))
        assert_close(run.activity.sel(population=name), cells.mean([*steps, "cell"]))


def test_mid_day_copy_is_independent():
    learner = bci.Learner(**SMALL)
    for _ in range(13):
        learner.step()
    clone, lesioned, before = learner.copy(), learner.copy(plasticity_gain=0), learner.W.copy()
    for copy in (clone, lesioned):
        copy.run_day(), copy.run_day()
    assert_array_equal(learner.W, before)
    assert_array_equal(lesioned.W, before)
    assert_array_equal(clone.W, bci.simulate(**SMALL).W)
    with pytest.raises(ValueError, match="n_plus"):
        learner.copy(n_plus=6)
