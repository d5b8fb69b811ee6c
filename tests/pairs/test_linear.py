import numpy as np
import pytest
import torch
from scipy import linalg, sparse, stats

import workbench as wb
from workbench.evaluation.intervals import compute_jackknife_sd, compute_t_interval
from workbench.evaluation.ridge import PENALTIES, Moments, RidgeFit, RidgePath
from workbench.pairs import linear, planted
from workbench.pairs.coupling import compute_partial_correlation, control_false_discoveries
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.priors import build_prior_factor
from workbench.pairs.settings import Settings
from workbench.pairs.split import make_split
from workbench.pairs.tasks import Task


def make_task(name, **settings):
    recording = wb.load(planted(subjects=5, steps=90, parcels=12, rank=1, features=2, segments=3))
    dataset = StandardizedDataset(
        recording, make_split(recording, ["subject", "segment"], 0), use_inputs=True
    )
    task = Task.from_settings(name, dataset, Settings(device="cpu", **settings))
    return task, *(
        linear.compute_moments(task, dataset.split.spans[role]) for role in ("train", "validation")
    )


def test_one_decomposition_finds_the_penalty_that_direct_solves_do():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((160, 30))
    y = x @ rng.normal(0, 0.2, (30, 4)) + rng.standard_normal((160, 4))
    train, validation = (
        Moments.from_blocks([(x[:40], y[:40]), (x[40:80], y[40:80])]),
        Moments.from_blocks([(x[80:], y[80:])]),
    )
    scale = np.linspace(0.5, 2, 30)
    fits = [
        np.linalg.solve(x[:80].T @ x[:80] + np.diag(80 * p / scale**2), x[:80].T @ y[:80]) for p in PENALTIES
    ]
    errors = [np.mean((y[80:] - x[80:] @ w) ** 2) for w in fits]
    choice = RidgePath(train, validation, sparse.diags_array(scale)).select_penalty(train, validation)
    assert choice.penalty == PENALTIES[np.argmin(errors)]
    assert choice.error == pytest.approx(min(errors), rel=1e-5)
    np.testing.assert_allclose(choice.solve(train), fits[np.argmin(errors)], atol=1e-10)


def test_a_prior_factor_multiplies_as_its_matrix_does():
    task, train, _ = make_task("forecast")
    kernel = np.random.default_rng(0).standard_normal((16, 3))
    factor, xx = build_prior_factor(task, [1, 0.5], kernel), train.xx.double()
    matrix = linalg.block_diag(np.kron(np.eye(4, 2) * [1, 0.5], np.eye(12)), np.kron(kernel, np.eye(2)))
    np.testing.assert_allclose(factor @ torch.eye(30, dtype=torch.float64), matrix)
    np.testing.assert_allclose(factor.T @ xx @ factor, matrix.T @ xx.numpy() @ matrix, atol=1e-9)


@pytest.mark.parametrize("reverse_time", [False, True])
def test_moments_of_unequal_spans_are_those_of_their_rows(reverse_time):
    task, *_ = make_task("forecast", horizons=[1], lags=2, use_stimulus=False)
    spans = [span._replace(stop=60 + 10 * n) for n, span in enumerate(task.dataset.split.spans["train"][:3])]
    offsets, margin = ([2, 3], 3) if reverse_time else ([0, -1], 1)
    signals = [task.dataset.read(span).signal for span in spans]
    rows = [(signal, step) for signal in signals for step in range(4, len(signal) - margin)]
    x = np.array([signal[np.add(step, offsets)].ravel() for signal, step in rows])
    actual = linear.compute_moments(task, spans, reverse_time=reverse_time)
    np.testing.assert_allclose(actual.xx, x.T @ x, atol=1e-3)
    np.testing.assert_allclose(actual.xy, x.T @ [signal[step + 1] for signal, step in rows], atol=1e-3)


def test_unpenalized_self_lags_match_a_solve_for_each_parcel():
    task, train, _ = make_task("forecast", horizons=[1], use_stimulus=False)
    train, ridge = train.astype("float64"), RidgeFit(0, 0.5, build_prior_factor(task, np.ones(4)))
    actual = linear.solve_with_unpenalized_self_lags(task, train, ridge)
    for parcel in range(12):
        is_own, xx, xy = np.arange(48) % 12 == parcel, train.xx.numpy(), train.xy.numpy()
        penalty = np.where(is_own, 1 / (1 / 0.5 + 1 / PENALTIES[0]), 0.5) * train.row_count
        expected = np.linalg.solve(xx + np.diag(penalty), xy[:, parcel])
        np.testing.assert_allclose(actual[:, parcel], expected, atol=1e-8, rtol=0)


def test_the_autoregression_is_the_best_ridge_at_each_horizon():
    task, train, validation = make_task("forecast", use_stimulus=False)
    actual = linear.fit_autoregression(task, train, validation)
    for horizon in range(3):
        fits = np.zeros((len(PENALTIES), 48, 12), np.float32)
        for parcel in range(12):
            xx, xy = (
                train.xx.numpy()[parcel::12, parcel::12],
                train.xy.numpy()[parcel::12, 12 * horizon + parcel],
            )
            fits[:, parcel::12, parcel] = [
                np.linalg.solve(xx + p * train.row_count * np.eye(4), xy) for p in PENALTIES
            ]
        moments = validation.select_outputs(slice(12 * horizon, 12 * horizon + 12))
        best = min(torch.tensor(fits), key=moments.compute_mse)
        np.testing.assert_allclose(actual[horizon], linear.get_self_weights(task, best)[0], atol=1e-3)


def test_the_masked_baseline_is_the_gaussian_conditional():
    task, train, validation = make_task("masked")
    fit = linear.fit_masked(task, train, validation, 2)
    hidden, penalty = task.groups == 0, fit.tuning["gaussian_conditional"]["penalty"][0]
    precision = np.linalg.inv(train.xx[:12, :12].numpy() / train.row_count + penalty * np.eye(12))
    expected = -np.linalg.solve(precision[hidden][:, hidden], precision[hidden][:, ~hidden])
    weights = fit.baselines["gaussian_conditional"].numpy()[:12, hidden]
    np.testing.assert_allclose(weights[~hidden].T, expected, atol=1e-5)
    assert not weights[hidden].any()


@pytest.mark.parametrize("name", ["forecast", "stimulus"])
@pytest.mark.parametrize(
    ("settings", "lag"), [({}, 1), ({"stimulus_lag_steps": 3}, 3), ({"include_current_stimulus": True}, 0)]
)
def test_the_newest_visible_stimulus(name, settings, lag):
    task, *_ = make_task(name, **settings)
    span = task.dataset.split.spans["test"][0]
    batch, trial, predicted = task.build_batch([span]), task.dataset.read(span), 30 + task.horizons[0]
    np.testing.assert_array_equal(batch.target[0, 0, 30], trial.signal[predicted])
    np.testing.assert_array_equal(batch.stimulus[0, 30], trial.stimulus[predicted - lag])


def test_partial_correlation_is_the_correlation_of_residuals():
    rng = np.random.default_rng(0)
    x = stats.zscore(rng.standard_normal((20_000, 4)) @ (np.eye(4) + 0.3))
    residuals = x[:, :2] - x[:, 2:] @ np.linalg.lstsq(x[:, 2:], x[:, :2])[0]
    actual = compute_partial_correlation(np.split(x, 4))
    assert actual[0, 1] == pytest.approx(np.corrcoef(residuals.T)[0, 1], abs=1e-3)


def test_the_statistics_of_the_map():
    values = np.random.default_rng(0).random(40) ** 3
    np.testing.assert_allclose(
        compute_t_interval(values)[1:], stats.ttest_1samp(values, 0).confidence_interval()
    )
    np.testing.assert_allclose(control_false_discoveries(values), stats.false_discovery_control(values))
    without_each = (values.sum() - values) / 39
    assert compute_jackknife_sd(without_each) == pytest.approx(values.std(ddof=1) / 40**0.5)
