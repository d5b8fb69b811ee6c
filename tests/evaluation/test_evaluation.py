"""The shared scaling, baselines and metrics, against NumPy, pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from workbench import Score
from workbench.evaluation.baselines import forecast_persistence
from workbench.evaluation.conclusions import describe_comparison
from workbench.evaluation.metrics import compute_auroc, compute_r2
from workbench.evaluation.scaling import BlockMoments, Standardizer
from workbench.evaluation.splits import compute_training_lengths


@pytest.fixture
def signal():
    rng = np.random.default_rng(0)
    values = rng.normal(5, 2, (3, 40, 4))
    return np.where(rng.random(values.shape) < 0.2, np.nan, values)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_the_standardizer_uses_observed_training_steps_in_any_units(signal, unit):
    mask = np.broadcast_to(np.arange(40) < 30, (3, 40))
    standardizer = Standardizer.fit(signal * unit, mask)
    np.testing.assert_allclose(standardizer.mean / unit, np.nanmean(signal[:, :30], (0, 1)))
    np.testing.assert_allclose(standardizer.scale / unit, np.nanstd(signal[:, :30], (0, 1)))
    np.testing.assert_allclose(
        standardizer.inverse_transform(standardizer.transform(signal * unit)), signal * unit
    )


def test_constant_and_empty_columns_are_dropped(signal):
    signal[..., 1], signal[..., 2] = 0.1, np.nan
    standardizer = Standardizer.fit(signal)
    assert standardizer.transform(signal).shape == (3, 40, 2)
    np.testing.assert_array_equal(standardizer.mean[1:3], [0.1, np.nan])


def test_block_moments_pool_to_the_overall_moments(signal):
    mean, within, between = BlockMoments.from_blocks(signal).compute_pooled_moments()
    np.testing.assert_allclose(mean, np.nanmean(signal, (0, 1)))
    np.testing.assert_allclose(within + between, np.nanvar(signal, (0, 1)))


def test_persistence_is_a_forward_fill(signal):
    expected = [pd.DataFrame(trial).ffill().fillna(-1) for trial in signal]
    np.testing.assert_array_equal(forecast_persistence(signal, -1), expected)


def test_auroc_counts_ties_as_half():
    positives, negatives = np.random.default_rng(0).integers([[1], [0]], 5, (2, 50))
    expected = roc_auc_score(np.repeat([1, 0], 50), np.concatenate([positives, negatives]))
    assert compute_auroc(positives, negatives) == pytest.approx(expected)


def test_r2_skips_missing_values(signal):
    predicted = np.nan_to_num(signal) + np.random.default_rng(1).normal(size=signal.shape)
    is_observed = ~np.isnan(signal[..., 0])
    expected = r2_score(signal[..., 0][is_observed], predicted[..., 0][is_observed])
    assert compute_r2(signal, predicted)[0] == pytest.approx(expected)


def test_whole_trials_are_held_out_when_there_are_enough():
    assert compute_training_lengths(np.array([8, 9, 10, 11]), 0.25).tolist() == [8, 9, 10, 0]
    assert compute_training_lengths(np.array([8, 10]), 0.25).tolist() == [6, 7]


@pytest.mark.parametrize(
    ("value", "relation"), [(0.1, "better than"), (0.201, "level with"), (0.3, "worse than")]
)
def test_a_conclusion_compares_with_the_best_baseline(value, relation):
    scores = [
        Score("ours", "model", "error", value),
        Score("mean", "baseline", "error", 1.0),
        Score("VAR", "baseline", "error", 0.2),
        Score("shuffled", "control", "error", 0.05),
    ]
    assert (
        describe_comparison(scores, "error") == f"Error is {value}, {relation} the best baseline (VAR, 0.2)."
    )


def test_a_baseline_inside_the_interval_is_not_beaten():
    scores = [Score("ours", "model", "error", 0.5, 0.1, 0.9), Score("VAR", "baseline", "error", 0.6)]
    assert "level with the baseline" in describe_comparison(scores, "error")
