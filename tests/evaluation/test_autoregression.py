import numpy as np
import pytest
from numpy.testing import assert_allclose

from workbench.evaluation.autoregression import Autoregression, LagMoments


def solve_ridge(centred, order, penalty):
    """Regress each complete step of `centred` (trial, time, channel) on the preceding steps."""
    rows = np.array([trial[t - order : t + 1].ravel() for trial in centred for t in range(order, len(trial))])
    rows, p = rows[~np.isnan(rows).any(axis=1)], centred.shape[2]
    design = np.vstack([rows[:, :-p], np.sqrt(penalty * len(rows)) * np.eye(order * p)])
    return np.linalg.lstsq(design, np.vstack([rows[:, -p:], np.zeros((order * p, p))]))[0]


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_fit_equals_least_squares_on_complete_windows(penalty):
    signal = np.random.default_rng(0).standard_normal((2, 60, 3)).cumsum(axis=1)
    signal[0, 20, 1] = signal[1, 45:] = np.nan
    centred = signal - np.nanmean(signal, axis=(0, 1))
    var, ar = (LagMoments.from_signal(signal, 2, per_channel=flag).solve(penalty) for flag in (False, True))
    assert_allclose(var.coefficients.reshape(6, 3), solve_ridge(centred, 2, penalty), atol=1e-10)
    for channel in range(3):
        assert_allclose(ar.coefficients[:, [channel]], solve_ridge(centred[..., [channel]], 2, penalty))


def test_full_pooling_gives_every_channel_the_same_coefficients():
    signal = np.random.default_rng(0).standard_normal((1, 50, 3))
    coefficients = LagMoments.from_signal(signal, 2, per_channel=True).solve(0.1, pooling=1).coefficients
    assert_allclose(coefficients, coefficients[:, [0, 0, 0]])


def test_forecasts_iterate_through_missing_values():
    model = Autoregression(np.array([10.0]), np.array([[0.25], [0.5]]))
    signal = 10 + np.array([4, 8, np.nan, 99])[None, :, None]
    forecasts = model.iterate_forecasts(signal, np.array([0, 0]), np.array([1, 2]))
    assert_allclose([next(forecasts)[:, 0] - 10 for _ in range(2)], [[5, 4.5], [4.5, 3.5]])
