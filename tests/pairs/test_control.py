import numpy as np
import pytest
from scipy import stats
from scipy.fft import dct, idct

import workbench as wb
from tests.pairs.recordings import make_noise, make_recording, run_debug_study
from workbench.pairs import surrogates
from workbench.pairs.control import compute_excess_interval
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.split import make_split


def make_correlated_dataset(subjects, steps=600):
    data = make_noise(subjects, steps, 12)
    data.signal[:] += data.signal.values[..., :1]
    data.signal[1, 5:9, 2] = np.nan
    recording = wb.load(data)
    return StandardizedDataset(recording, make_split(recording, ["subject"], 0), use_inputs=False)


def test_the_spectral_surrogate_has_the_spectrum_and_gaps_but_independent_parcels():
    dataset = make_correlated_dataset(6)
    surrogate = surrogates.make_spectral_surrogate(dataset, 0)
    expected, actual = dataset.read_trial(0).signal, surrogate.read_trial(0).signal
    np.testing.assert_allclose(abs(dct(actual, axis=0)), abs(dct(expected, axis=0)), atol=1e-3)
    assert np.corrcoef(expected.T).min() > 0.4 and abs(np.triu(np.corrcoef(actual.T), 1)).max() < 0.2
    np.testing.assert_array_equal(surrogate.read_trial(1).is_observed, dataset.read_trial(1).is_observed)


def test_the_permuted_surrogate_moves_whole_traces_within_each_role():
    dataset = make_correlated_dataset(20)
    surrogate = surrogates.make_permuted_surrogate(dataset, 0)
    for spans in dataset.split.spans.values():
        for parcel in range(12):
            expected, actual = (
                sorted(data.read(span).signal[:, parcel].tolist() for span in spans)
                for data in (dataset, surrogate)
            )
            assert actual == expected
        assert all(((trial.signal != 0) == trial.is_observed).all() for trial in map(surrogate.read, spans))
    correlations = np.corrcoef(np.vstack([surrogate.read(s).signal for s in dataset.split.spans["train"]]).T)
    assert correlations[np.triu_indices(12, 1)].mean() < 0.12  # 0.5 in the data, in strata of 6 and 7


def test_runs_of_unequal_length_exchange_traces_with_both_ends_intact():
    data = make_noise(12, 100, 6)
    for trial in range(12):
        data.signal[trial, 100 - 3 * trial :] = np.nan
    recording = wb.load(data)
    dataset = StandardizedDataset(recording, make_split(recording, ["subject"], 0), use_inputs=False)
    surrogate, spans = surrogates.make_permuted_surrogate(dataset, 0), dataset.split.spans["train"]
    expected, actual = (
        np.array([data.read(span).signal[np.r_[:30, -30:0]].T for span in spans])
        for data in (dataset, surrogate)
    )
    is_same_trace = (expected[:, None] == actual).all(axis=3)  # (source, destination, parcel)
    assert (is_same_trace.sum(axis=0) == 1).all() and is_same_trace.diagonal().mean() < 0.3


def test_one_run_has_no_permuted_surrogate():
    assert surrogates.make_permuted_surrogate(make_correlated_dataset(2), 0) is None


@pytest.mark.parametrize(("unit_sd", "fit_sd"), [(1, 0), (0.01, 1), (1, 1)])
def test_the_excess_interval_covers_both_sources_of_variance(unit_sd, fit_sd):
    rng = np.random.default_rng(0)
    draws = rng.normal(0, unit_sd, (2000, 4, 5)) + rng.normal(0, fit_sd, (2000, 4, 1))
    false_count = sum(compute_excess_interval(draw[0], draw[1:]).low > 0 for draw in draws)
    assert false_count <= stats.binom.ppf(0.99, 2000, 0.025)
    assert compute_excess_interval(draws[0, 0] + 20, draws[0, 1:]).low > 0


def test_long_ar_forecasts_high_passed_noise():
    cosines = dct(make_noise(10, 200, 12).signal.values, axis=1) * (np.arange(200) >= 7)[:, None]
    result = run_debug_study(make_recording(idct(cosines, axis=1)), epochs=0).sel(task="forecast")
    assert result.mse.sel(model="long_ar") < 0.93 * result.mse.sel(model="ar_ridge")
