"""The GPU's code against the CPU's."""

import numpy as np
import pytest

import workbench as wb
from tests.devices import count_operations
from tests.dmbd.planted import get_signal, make_planted
from tests.interrupt import InMemoryProgress, Stopped
from workbench.core.backend import Backend
from workbench.dmbd import DMBD, restarts, select_sizes
from workbench.dmbd.batching import concatenate_models
from workbench.dmbd.data import RawData, Standardizers, to_part_recording
from workbench.dmbd.problem import InferenceProblem
from workbench.dmbd.restarts import Restart
from workbench.dmbd.settings import Settings

SETTINGS = {"roles": (1, 1, 1), "latents": (2, 1, 1), "restarts": 4, "iterations": 3, "surrogates": 19}
SIGNAL = get_signal(make_planted(50, n_steps=12, n_trials=7, n_nodes=6, obs_dim=3))
WITH_GAPS = np.where(np.random.default_rng(0).random(SIGNAL.shape) < 0.15, np.nan, SIGNAL)
UNEQUAL_TRIALS = [trial[:n] for trial, n in zip(WITH_GAPS, (12, 1, 7, 10, 12, 9, 11), strict=True)]


def run_dmbd(y, device, progress=False, **settings):
    return wb.run("dmbd", y, device=device, progress=progress, **SETTINGS | settings)


def assert_same_result(actual, expected):
    assert set(actual) == set(expected)
    for name, variable in expected.items():
        if variable.dtype.kind == "f":
            tolerance = 1e-8 if variable.dtype == np.float64 else 1e-6
            np.testing.assert_allclose(actual[name], variable, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], variable, err_msg=name)


@pytest.fixture(scope="module")
def cpu_result():
    return run_dmbd(UNEQUAL_TRIALS, "cpu")


def test_study_and_previews_match_the_cpu(device, cpu_result):
    updates = []
    assert_same_result(run_dmbd(UNEQUAL_TRIALS, device, updates.append), cpu_result)
    previews = [update.preview() for update in updates if update.preview]
    assert (previews[-1]["label"].values == cpu_result["label"].values[:1]).mean() > 0.95
    assert np.isfinite(cpu_result["coupling_p_value"])


@pytest.mark.parametrize(
    "settings",
    [
        {"transitions": "per_part", "latent_noise": "shared", "tempering": 0.5, "regressors": "y0"},
        {"batch": 3, "learning_rate": 0.5, "sweeps": 2, "roles": (0, 1, 1), "objects": 2},
    ],
    ids=["per-part transitions", "mini-batches"],
)
def test_library_calls_match_the_cpu(device, settings):
    u, outputs = np.random.default_rng(1).standard_normal((7, 12, 1)), []
    for name in (device, "cpu"):
        model = DMBD(device=name, **SETTINGS | {"restarts": 3} | settings).fit(SIGNAL, u)
        model.partial_fit(WITH_GAPS[:2], u[:2])
        outputs.append(model.label(WITH_GAPS, u).assign(score=model.score(SIGNAL, u), elbo=model.elbo[-1]))
    assert_same_result(*outputs)


@pytest.mark.parametrize(
    "settings", [{}, {"transitions": "per_part", "latent_noise": "shared", "tempering": 0.5}], ids=str
)
def test_candidate_sizes_are_one_batch_that_matches_the_cpu(device, settings, monkeypatch):
    candidates = [{"latents": (1, 0, 1)}, {"roles": (1, 1, 0)}, {"roles": (0, 1, 1), "objects": 2}]
    u, batch_sizes, run_step = np.random.default_rng(1).standard_normal((7, 12, 1)), [], restarts.run_step
    settings = SETTINGS | {"restarts": 1, "iterations": 7, "tolerance": 0.01} | settings
    expected = select_sizes(WITH_GAPS, candidates, u, device="cpu", **settings).scores
    monkeypatch.setattr(restarts, "run_step", lambda batch: (batch_sizes.append(len(batch)), run_step(batch)))
    actual = select_sizes(WITH_GAPS, candidates, u, device=device, **settings).scores
    np.testing.assert_allclose(actual["held_out_elbo"], expected["held_out_elbo"], 1e-8)
    assert batch_sizes[:8] == [3] * 8


@pytest.mark.parametrize("starts_on_gpu", [True, False])
def test_a_cancelled_run_resumes_on_the_other_device(device, cpu_result, starts_on_gpu):
    checkpoints, (first, second) = {}, (device, "cpu") if starts_on_gpu else ("cpu", device)
    with pytest.raises(Stopped):
        run_dmbd(UNEQUAL_TRIALS, first, InMemoryProgress(checkpoints, stop_at=1))
    assert_same_result(run_dmbd(UNEQUAL_TRIALS, second, InMemoryProgress(checkpoints)), cpu_result)


def test_batches_of_models_trials_and_parts_shrink_to_the_free_memory(device, monkeypatch):
    from workbench.dmbd import e_step

    smooth_hidden_states, settings = e_step.smooth_hidden_states, {"iterations": 1, "surrogates": 0}

    def fail_above_four_chains(log_likelihood, *arguments):
        if log_likelihood[:, :, 0, :, 0].numel() > 4:
            raise RuntimeError("CUDA out of memory")
        return smooth_hidden_states(log_likelihood, *arguments)

    expected = run_dmbd(UNEQUAL_TRIALS[:3], "cpu", **settings)
    monkeypatch.setattr(e_step, "smooth_hidden_states", fail_above_four_chains)
    assert_same_result(run_dmbd(UNEQUAL_TRIALS[:3], device, **settings), expected)


@pytest.mark.parametrize("settings", [{}, {"batch": 2, "transitions": "per_part", "tempering": 0.5}], ids=str)
def test_an_iteration_runs_on_meta_with_an_operation_count_independent_of_the_batch(settings):
    def count_iteration_operations(restart_count, trial_count, part_count):
        y = np.tile(WITH_GAPS[:1], (trial_count, 1, part_count, 1))[:, :, :part_count]
        raw = RawData.from_recording(to_part_recording(y), None, None)
        problem = InferenceProblem.from_raw(
            raw, Standardizers.fit(raw, True, True), Settings(**settings), Backend("meta", "float64")
        )
        fit = concatenate_models([Restart(2, problem, problem).fit] * restart_count)
        trials = problem.draw_mini_batches([np.random.default_rng(0)] * restart_count)
        fit, elbo = problem.run_iteration(fit, trials)
        assert elbo.shape == (restart_count,) and elbo.is_meta
        return count_operations(lambda: problem.run_iteration(fit, trials))

    assert count_iteration_operations(2, 3, 4) == count_iteration_operations(8, 10, 40)
