import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.dmbd.planted import (
    compute_accuracy,
    get_signal,
    get_sizes,
    infer_oracle_labels,
    make_planted,
    score_result,
)
from tests.interrupt import run_interrupted
from workbench.core.errors import WorkbenchError
from workbench.dmbd import DMBD, add_velocities, restarts

FAST_SETTINGS = {"roles": (1, 1, 1), "restarts": 2, "iterations": 20, "surrogates": 0}
ONE_ITERATION = FAST_SETTINGS | {"restarts": 1, "iterations": 1}
SMALL_PLANTED = make_planted(50, n_steps=50, n_trials=4, n_nodes=12)


def run_dmbd(y, **settings):
    return wb.run("dmbd", y, progress=False, **{"surrogates": 0} | settings)


@pytest.fixture(scope="module")
def small_result():
    return run_dmbd(get_signal(SMALL_PLANTED), **FAST_SETTINGS)


@pytest.mark.parametrize(
    ("level", "objects", "settings", "margin"), [("medium", 1, {"restarts": 3}, 0.02), ("hard", 2, {}, 0.06)]
)
def test_default_accuracy_is_near_the_oracle(level, objects, settings, margin):
    planted = make_planted(51, level, objects)
    result = run_dmbd(get_signal(planted), **get_sizes(planted), **settings)
    assert (
        score_result(planted, result)
        > compute_accuracy(planted.labels, infer_oracle_labels(planted), objects) - margin
    )
    for name, axis in {"label": "class", "role": "role", "object": "owner"}.items():
        np.testing.assert_allclose(result[f"{name}_probability"].sum(axis), 1, atol=1e-5)
    assert result["restart_agreement"][result["restart_elbo"].argmax("restart")] > 0.999
    assert result["restart_agreement"].min() < 0.9  # the random starts find something else

    truth = {"A": planted.A, "P": planted.P, "C": planted.C}
    for name, values in truth.items():
        np.testing.assert_array_equal(result[name] != 0, values != 0)
    selected = result["predicted"].isel(role=result["role_probability"].argmax("role"))
    assert float((selected - result["signal"]).std()) == pytest.approx(planted.noise, rel=0.1)


@pytest.mark.parametrize("axes", [3, 4], ids=["whole parts", "single features"])
def test_missing_data_are_marginalised(axes):
    planted = make_planted(52)
    y = get_signal(planted)
    y[np.random.default_rng(0).random(y.shape[:axes]) < 0.1] = np.nan
    result = run_dmbd(y, **get_sizes(planted), restarts=2, iterations=30)
    assert score_result(planted, result) > 0.95
    np.testing.assert_allclose(np.diagonal(result["R"], 0, 1, 2), planted.noise**2, rtol=0.15)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"objects": 2, "latent_noise": "shared", "transitions": "per_part"},
        {"dynamics_bias": False, "emission_bias": False, "noise_floor": 0.2, "sweeps": 2},
        {"roles": (0, 1, 0), "latents": (3, 1, 0), "objects": 3},
        {"roles": (2, 0, 1), "latents": (0, 0, 2)},
    ],
    ids=str,
)
def test_elbo_is_non_decreasing(settings):
    rng = np.random.default_rng(0)
    y, u, r = get_signal(SMALL_PLANTED), rng.standard_normal((4, 50, 2)), rng.standard_normal((4, 50, 12, 1))
    y[rng.random(y.shape) < 0.2] = np.nan
    trials = [trial[:steps] for trial, steps in zip(y, (50, 1, 17, 33), strict=True)]
    model = DMBD(**{"restarts": 3, "iterations": 8, "tolerance": 0} | settings).fit(trials, u, r)
    traces = model.restarts["restart_trace"].values
    assert traces.shape == (3, 8)
    assert (np.diff(traces) > -1e-7).all()
    assert (np.diff(model.partial_fit(trials, u, r, iterations=3).elbo) > -1e-7).all()


def test_labels_ignore_units_offsets_and_constant_features(small_result):
    assert score_result(SMALL_PLANTED, small_result) > 0.95
    scale = np.array([0.001, 1e6, 1, 1e-9])
    y = get_signal(SMALL_PLANTED) * scale + [1000, 0, -1000, 0]
    extra = np.broadcast_to([0.1, np.nan], (*y.shape[:3], 2))
    changed = run_dmbd(np.concatenate([y, extra], axis=3), **FAST_SETTINGS)
    np.testing.assert_array_equal(changed["label"], small_result["label"])
    np.testing.assert_allclose(
        changed["predicted"][..., 1], 1e6 * small_result["predicted"][..., 1], atol=100
    )
    np.testing.assert_allclose(changed["predicted"][..., 4], 0.1)
    shift = -y[..., 0].size * np.log(scale).sum()
    assert float(changed["elbo"][-1] - small_result["elbo"][-1]) == pytest.approx(shift, abs=0.01)


def test_class_order_is_independent_of_seed(small_result):
    for seed in (1, 2, 3):
        assert (
            run_dmbd(get_signal(SMALL_PLANTED), **FAST_SETTINGS, seed=seed)["label"] == small_result["label"]
        ).mean() > 0.95


def test_padding_is_ignored():
    y, length = get_signal(SMALL_PLANTED), np.array([50, 20, 0, 35])
    padding = np.arange(50) >= length[:, None]
    y[padding] = 1e6
    result = run_dmbd(
        xr.Dataset({"signal": (("trial", "time", "channel", "feature"), y)}, {"length": ("trial", length)}),
        **FAST_SETTINGS | {"surrogates": 19},
    )
    from_list = run_dmbd(
        [trial[:steps] for trial, steps in zip(y, length, strict=True) if steps], **FAST_SETTINGS
    )
    np.testing.assert_allclose(result["elbo"], from_list["elbo"])
    assert (result["label"].values[padding] == -1).all()
    assert np.isnan(result["latent_mean"].values[padding]).all()
    assert (
        compute_accuracy(SMALL_PLANTED.labels.swapaxes(0, 1)[~padding], result["label"].values[~padding])
        > 0.95
    )


def test_a_saved_model_labels_new_data_learns_from_them_and_is_sampled(tmp_path):
    planted = make_planted(53, n_steps=60, n_nodes=16)
    old, new, truth = get_signal(planted)[:6], get_signal(planted)[6:], planted.labels.swapaxes(0, 1)[6:]
    result = wb.load(wb.save(run_dmbd(old, **FAST_SETTINGS), tmp_path / "fit.nc"))
    model = DMBD.from_dataset(result)
    assert (model.label(old)["label"] == result["label"]).mean() > 0.999
    assert compute_accuracy(truth[:, :, :10], model.label(new[:, :, :10])["label"].values) > 0.95
    assert model.partial_fit(old).elbo[-1] >= result["elbo"][-1]

    def count_fitted_parts():
        return float(model.to_dataset()["sum_first_roles"].sum())

    model = DMBD.from_dataset(model.partial_fit(new, iterations=2).to_dataset()).partial_fit(new)
    assert count_fitted_parts() == pytest.approx(8 * 16)
    model.partial_fit(new, total_trials=20)
    assert count_fitted_parts() == pytest.approx(20 * 16)

    model = DMBD.from_dataset(result)
    sample = model.sample(200, trials=6, seed=1)
    assert np.abs(np.diff(sample["true_label"], axis=1)).max() == 1
    assert (model.label(sample)["label"] == sample["true_label"]).mean() > 0.95
    np.testing.assert_allclose(
        sample["signal"].std(["trial", "time", "channel"]), old.std((0, 1, 2)), rtol=0.3
    )


def test_controls_and_regressors_are_recovered_in_their_own_units():
    rng = np.random.default_rng(0)
    u, regressor = 5 + 10 * rng.standard_normal((4, 80, 1)), 3 + 0.1 * rng.standard_normal((4, 80, 9))
    x, role = np.zeros((4, 80)), np.arange(9) % 3
    for t in range(79):
        x[:, t + 1] = 0.7 * x[:, t] + 0.1 * u[:, t, 0] + 0.1 * rng.standard_normal(4)
    y = 30.0 * role + x[..., None] * (role == 0) + 20 * regressor + 0.1 * rng.standard_normal(regressor.shape)
    signal = ("trial", "time", "channel", "feature"), np.stack([regressor, y], axis=3)
    recording = xr.Dataset(
        {"signal": signal, "inputs": (("trial", "time", "input"), u)}, {"feature": ["own", "y"]}
    )
    result = run_dmbd(
        recording, roles=(1, 1, 1), latents=(1, 1, 1), regressors=["own"], restarts=2, iterations=40
    )
    driven = int(result["role_probability"][:, :, 0].mean(["trial", "time"]).argmax("role"))
    np.testing.assert_allclose(result["D"], 20, rtol=0.03)
    assert (result["C"][driven].values @ result["B"].values).item() == pytest.approx(0.1, rel=0.1)
    assert run_dmbd(recording, **ONE_ITERATION, regressors="own", inputs_as="both")["D"].shape == (3, 1, 2)


def test_mini_batches_are_rescaled_and_find_the_labels():
    planted = make_planted(54)
    result = run_dmbd(
        get_signal(planted),
        **get_sizes(planted),
        restarts=2,
        iterations=60,
        batch=4,
        learning_rate=0.5,
        sweeps=2,
    )
    assert score_result(planted, result) > 0.95
    assert float(result["sum_first_roles"].sum()) == pytest.approx(8 * 24)
    assert float(result["elbo"][-20:].mean()) == pytest.approx(
        float(result["restart_elbo"].max()), abs=0.05 * planted.y.size
    )


def test_a_search_on_a_subset_of_the_trials_labels_them_all_and_resumes(monkeypatch):
    monkeypatch.setattr(restarts, "_MIN_SEARCH_STEPS", 1)
    planted = make_planted(55, n_steps=20, n_trials=40, n_nodes=8)
    y, updates = get_signal(planted), []
    result = wb.run("dmbd", y, progress=updates.append, **FAST_SETTINGS)
    assert score_result(planted, result) > 0.95
    assert np.ptp(next(update for update in updates if update.preview).preview()["latent_mean"].values) > 1
    xr.testing.assert_equal(run_interrupted("dmbd", y, 1, **FAST_SETTINGS), result)


def test_latents_are_refreshed_after_mini_batch_fitting():
    y = get_signal(make_planted(60, n_steps=20, n_trials=60, n_nodes=12))
    model = DMBD(restarts=1, iterations=20, batch=2, learning_rate=0.3).fit(y)
    cached, as_new = model.label(y), model.label(y[::-1]).isel(trial=slice(None, None, -1))
    assert (cached["label"].values == as_new["label"].values).mean() > 0.999


def test_partial_fit_on_a_mini_batch_preserves_other_statistics():
    y = get_signal(SMALL_PLANTED)
    model = DMBD(**ONE_ITERATION).fit(y).partial_fit(y[:1], total_trials=4).partial_fit(y[:1], iterations=2)
    assert float(model.to_dataset()["sum_first_roles"].sum()) == pytest.approx(4 * 12)
    with pytest.raises(WorkbenchError, match="fewer than the 4 trials"):
        model.partial_fit(y, total_trials=2)


def test_disjoint_feature_names_are_rejected():
    cradle = wb.load("cradle").isel(trial=[0], time=slice(20))
    positions = cradle.sel(feature=["x", "y"])
    model = DMBD(**ONE_ITERATION).fit(positions)
    np.testing.assert_array_equal(
        model.label(positions["signal"].values)["label"], model.label(positions)["label"]
    )
    with pytest.raises(WorkbenchError, match=r"no feature in common.*the model has x, y"):
        model.label(cradle.sel(feature=["vx", "vy"]))


def test_tempering_flattens_the_role_posterior(small_result):
    tempered = run_dmbd(get_signal(SMALL_PLANTED), **FAST_SETTINGS, tempering=0.2)
    assert (
        tempered["role_probability"].max("role").mean()
        < small_result["role_probability"].max("role").mean() - 0.01
    )


def test_resumed_run_matches_uninterrupted_run(small_result, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    for stop_at in (1, 3):
        xr.testing.assert_equal(
            run_interrupted("dmbd", get_signal(SMALL_PLANTED), stop_at, **FAST_SETTINGS), small_result
        )


def test_velocities_do_not_span_missing_data():
    x = np.array([0, 1, 4, np.nan, 16, np.nan, 36, 49])
    recording = add_velocities(
        xr.DataArray(
            x[:, None, None], {"time": 0.5 * np.arange(8), "feature": ["x"]}, ["time", "channel", "feature"]
        )
    )
    np.testing.assert_array_equal(
        recording["signal"].sel(feature="vx").squeeze(), [2, 4, 6, np.nan, np.nan, np.nan, 26, 26]
    )
    assert run_dmbd(get_signal(SMALL_PLANTED)[..., :1], **ONE_ITERATION, velocities=True)[
        "feature"
    ].values.tolist() == ["y0", "vy0"]


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (get_signal(SMALL_PLANTED), {"roles": (2, -1, 2)}, "roles=2,-1,2 has a negative size"),
        (get_signal(SMALL_PLANTED), {"roles": (2, 2)}, "must be 3 numbers"),
        (get_signal(SMALL_PLANTED), {"roles": (3, 0, 0)}, "leaves objects no roles"),
        (get_signal(SMALL_PLANTED), {"latents": (0, 0, 0)}, "makes 0 latents"),
        (get_signal(SMALL_PLANTED), {"roles": (9, 9, 9), "objects": 20}, "makes 369 roles"),
        (get_signal(SMALL_PLANTED), {"regressors": ["speed"]}, "regressors=speed must be some"),
        (get_signal(SMALL_PLANTED)[:1, :2, :1], {}, "more than the 2 measurements"),
        (get_signal(SMALL_PLANTED)[:, :1], {}, "no trial of 2 steps"),
        (np.full((2, 9, 3, 2), np.nan), {}, "every value in the signal is missing"),
        (np.ones((2, 9, 3, 2)), {}, "every feature of the signal is constant"),
        (np.zeros((1, 100_000, 1, 1)), {"latents": (80, 80, 80), "restarts": 1000}, "GB is free"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected_before_fitting(y, settings, message):
    with pytest.raises(WorkbenchError, match=message):
        wb.run("dmbd", y, progress=lambda _: pytest.fail("the fit started"), **settings)


def test_invalid_calls_raise_descriptive_errors(small_result):
    y, model = get_signal(SMALL_PLANTED), DMBD.from_dataset(small_result)
    invalid_calls = {
        "not fitted": lambda: DMBD().label(y),
        "3 features were given": lambda: model.label(y[..., :3]),
        "1 controls were given": lambda: model.sample(50, u=np.ones(50)),
        r"u has shape \(4, 49, 1\)": lambda: DMBD().fit(y, np.ones((4, 49, 1))),
        "controls are missing at trial 0, step 0": lambda: DMBD().fit(y, np.full((4, 50, 1), np.nan)),
        "seed=-1": lambda: model.sample(5, seed=-1),
        "steps=5.5": lambda: model.sample(5.5),
        "iterations=1.5": lambda: model.partial_fit(y, iterations=1.5),
        "holds no DMBD model": lambda: DMBD.from_dataset(xr.Dataset()),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(WorkbenchError, match=message):
            call()
