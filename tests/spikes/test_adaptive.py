import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import expit, logit
from scipy.stats import bernoulli
from sklearn.linear_model import LogisticRegression

import workbench as wb
from workbench.spikes import baseline
from workbench.spikes.adaptive import STEP_SIZES, AdaptivePredictor
from workbench.spikes.examples import simulate_population
from workbench.spikes.history import SpikeHistory
from workbench.spikes.study import compute_metrics

HISTORY, TRIAL_LENGTHS = 3, np.array([400, 2, 1098])


@pytest.fixture(scope="module")
def raster():
    return simulate_population(TRIAL_LENGTHS.sum(), lags=(2,), chain_length=3)["signal"].values[0] > 0


def build_dense_design(raster):
    trials = [
        np.pad(trial, ((HISTORY, 0), (0, 0))) for trial in np.split(raster, TRIAL_LENGTHS.cumsum()[:-1])
    ]
    return np.array([trial[t : t + HISTORY].ravel() for trial in trials for t in range(len(trial) - HISTORY)])


def test_adaptive_predictor_matches_a_dense_reference(raster):
    design = np.c_[build_dense_design(raster), np.ones(len(raster))]
    step_sizes = np.array([[*[size] * 9, 0.1] for size in STEP_SIZES])[..., None]
    weights, squares, posterior, expected = (
        np.zeros((4, 10, 3)),
        np.ones((4, 10, 3)),
        np.full((4, 3), 0.25),
        [],
    )
    for t, (regressors, spikes) in enumerate(zip(design, raster, strict=True)):
        logits = logit((raster[:t].sum(axis=0) + 0.5) / (t + 1)) + regressors @ weights
        expected.append(expit((posterior * logits).sum(axis=0)))
        posterior = np.maximum(posterior, 1e-6) * np.where(spikes, expit(logits), expit(-logits))
        posterior /= posterior.sum(axis=0)
        gradient = regressors[:, None] * (spikes - expit(logits))[:, None]
        squares += gradient**2
        weights += step_sizes * gradient / np.sqrt(squares)
    predictor = AdaptivePredictor(SpikeHistory.from_raster(raster, TRIAL_LENGTHS, HISTORY), raster)
    np.testing.assert_allclose(
        np.vstack([predictor.advance(700), predictor.advance(800)]), expected, rtol=1e-3
    )
    averaged = (posterior[:, None] * weights).sum(axis=0)
    np.testing.assert_allclose(predictor.weights_by_lag[::-1].reshape(9, 3), averaged[:-1], atol=1e-3)
    np.testing.assert_allclose(
        predictor.bias, averaged[-1] + logit((raster.sum(axis=0) + 0.5) / 1501), atol=1e-3
    )


def test_fitted_glm_matches_scikit_learn(raster, monkeypatch):
    monkeypatch.setattr(baseline, "_PENALTIES", (0.5,))
    monkeypatch.setattr(baseline, "_BLOCK_CHANNELS", 2)
    design, expected = build_dense_design(raster), 0
    for spikes in raster.T:
        fitted = LogisticRegression(C=2, tol=1e-8).fit(design[:900], spikes[:900])
        expected -= bernoulli.logpmf(spikes[900:], fitted.predict_proba(design[900:])[:, 1]).sum() / np.log(2)
    bits = baseline.compute_glm_bits(
        SpikeHistory.from_raster(raster, TRIAL_LENGTHS, HISTORY), raster, [900, 1000, 1500]
    )
    assert bits.sum() == pytest.approx(expected, rel=0.005)


def test_gain_is_positive_on_a_large_population():
    rng = np.random.default_rng(0)
    latent = lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.standard_normal((3000, 1)), axis=0)
    counts = rng.poisson(0.2 * np.exp(0.7 * latent * rng.choice([-1, 1], 100) - 0.25))
    metrics = compute_metrics(wb.run("spikes", counts))
    assert min(metrics["gained_in_second_half"], metrics["fitted_GLM_in_second_half"]) > 0.1


def test_gain_on_the_linear_track(recordings):
    metrics = compute_metrics(wb.run("spikes", recordings / "linear-track-spikes.csv", bin_width=0.02))
    assert metrics["bits_per_spike_gained"] > 0.67
    assert metrics["spikes"] == 28_829
