from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy.stats import bernoulli

import workbench as wb
from tests.spikes.reference import compute_reference_probabilities
from workbench.core.errors import WorkbenchError
from workbench.spikes import SpikePredictor, encode, sizes, study


def test_scores_match_a_direct_sum(monkeypatch):
    monkeypatch.setattr(study, "_CHUNK_BINS", 1000)
    counts = np.random.default_rng(0).poisson(np.geomspace(0.02, 1, 6), (2500, 6))
    spikes, result = counts > 0, wb.run("spikes", counts, history=3, learning_rate=0.01)
    p, weights, _ = compute_reference_probabilities(spikes, SpikePredictor(6, history=3).weights)
    bits, constant = (
        -bernoulli.logpmf(spikes, probability) / np.log(2) for probability in (p, spikes.mean(axis=0))
    )
    gain = study.compute_metrics(result)["bits_per_spike_gained"]
    assert gain == pytest.approx((constant.sum() - bits.sum()) / spikes.sum())
    scores = wb.get_scores(result).set_index(["metric", "name"])["value"]
    expected = {"online predictor": bits.sum() / spikes.sum(), "constant rate": constant.sum() / spikes.sum()}
    assert scores["log loss in bits per spike"].to_dict() == pytest.approx(expected)
    assert scores["compressed size in bytes, with counts", "spike codec"] == len(encode(counts))
    assert study.compute_metrics(result)["spikes"] == counts.sum() > spikes.sum()
    first = int(result["period_end"][0])
    assert result["model_bits"][0] == pytest.approx(bits[:first].sum())
    assert result["constant_bits"][0] == pytest.approx(constant[:first].sum())
    np.testing.assert_allclose(result["probability"], p[result["time"]], rtol=1e-6)
    np.testing.assert_allclose(result["surprise"], bits[result["time"]], rtol=1e-4)
    np.testing.assert_allclose(result["weights"].sel(lag=1), weights[:, -6:].T, atol=1e-12)
    assert result["accuracy"] == pytest.approx(((p > 0.5) == spikes).mean())
    lowest = np.argsort(p, axis=None)[: int(result["calibration_bins"][0])]
    assert result["calibration_predicted"][0] == pytest.approx(p.flat[lowest].mean())
    assert result["calibration_observed"][0] == pytest.approx(spikes.flat[lowest].mean())
    assert result["size"].sel(compressor="spike codec") == len(encode(spikes))
    assert result["count_size"].sel(count_compressor="spike codec") == len(encode(counts))


def test_simulated_connectivity_is_recovered_and_the_model_reloads(tmp_path):
    result = wb.load(wb.save(wb.run("spikes"), tmp_path / "fit.nc"))
    weights = result["weights"].values
    planted = {((2, 4, 6)[unit // 8] - 1, unit - 1, unit) for unit in range(24) if unit % 8}
    largest = np.unravel_index(np.argsort(-weights, axis=None)[: len(planted)], weights.shape)
    assert set(zip(*largest, strict=True)) == planted
    assert study.compute_metrics(result)["gained_in_second_half"] > 2
    predictor = SpikePredictor.from_dataset(result)
    for step in (np.arange(24) == 0, np.zeros(24)):
        predictor.update(step)
    assert np.flatnonzero(predictor.predict()).tolist() == [1]


def test_the_receptor_is_refractory():
    result = wb.run("spikes", "grasshopper")
    assert result["spikes"].sum() == 1797
    assert (result["weights"].sel(lag=[1, 2, 3]) < -1).all()
    assert study.compute_metrics(result)["bits_per_spike_gained"] > 0.3


def test_history_does_not_cross_trials():
    trials = [np.array([[0], [0], [1]]), np.array([[0], [1]])] * 20
    result = wb.run("spikes", trials, learning_rate=0.01)
    assert (result["weights"].values == SpikePredictor(1).weights_by_lag).all()
    assert not wb.run("spikes", trials)["weights"].any()


def test_sizes_say_when_they_cover_only_the_start(monkeypatch):
    monkeypatch.setattr(study, "_MAX_COMPARED_BINS", 50_000)
    uniform = np.random.default_rng(0).random((60_000, 1))
    result = wb.run("spikes", uniform < 0.5, history=1)
    assert all("the first 50,000 bins" in result.attrs[name] for name in ("methods", "conclusion"))
    assert study.compute_metrics(result)["compressed_bytes"] == len(encode(uniform < 0.5))
    sparse = wb.run("spikes", uniform < 0.02, history=1)
    expected = len(sizes.compress_xz(sizes.encode_intervals(uniform < 0.02)))
    assert f"of the whole recording is {sparse['total_size'].item():,}," in sparse.attrs["conclusion"]
    assert f"(intervals, xz, {expected:,})" in sparse.attrs["conclusion"]


@pytest.mark.parametrize("rate", [0.002, 0.12, 3])
def test_the_count_baselines_are_no_worse_than_on_one_count_per_bin(rate, monkeypatch):
    monkeypatch.setattr(sizes, "_MAX_DENSE_COUNT_BINS", 0)
    counts = np.random.default_rng(0).poisson(rate, (10_000, 8)).astype(np.uint8)
    measured = sizes.measure_count_sizes(counts)
    assert measured["counts, xz"] <= len(sizes.compress_xz(counts.T.tobytes()))
    assert measured["counts, zstd"] <= len(sizes.compress_zstd(counts.T.tobytes()))


def test_intervals_are_varints_in_channel_major_order():
    raster = np.zeros((20_000, 2), bool)
    raster[[0, 127, 255], 0] = raster[255, 1] = True
    assert list(sizes.encode_intervals(raster)) == [0, 127, 128, 1, 160, 156, 1]


@pytest.mark.parametrize("counts", [np.ones((1, 1)), np.eye(100), np.arange(5000) == 0, np.ones((9, 4, 2))])
def test_degenerate_recordings_run_and_render(counts):
    result = wb.run("spikes", counts, history=1)
    assert all(np.isfinite(value) for value in study.compute_metrics(result).values())
    assert len(wb.view(result)) == 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((50, 2)), "holds no spikes"),
        ("resting-fmri", "spike counts are whole numbers"),
        (np.ones((2, 5000)), "5000 channels"),
        (np.ones((1, 5, 2, 2)), "feature axis"),
        (
            xr.DataArray([[1, np.nan]], {"time": [2.5], "channel": ["a", "b"]}),
            "time 2.5, channel b is missing",
        ),
    ],
)
def test_invalid_recordings_are_rejected(data, message):
    with pytest.raises(WorkbenchError, match=message):
        wb.run("spikes", data)


def test_the_conclusion_reports_gains_and_losses():
    assert "better than the best baseline (GLM" in wb.run("spikes", "grasshopper").attrs["conclusion"]
    noise = np.random.default_rng(0).random((3000, 4)) < 0.02
    assert "level with the best baseline" in wb.run("spikes", noise).attrs["conclusion"]
    assert "worse than the best baseline" in wb.run("spikes", noise, learning_rate=0.001).attrs["conclusion"]


def test_a_difference_within_its_paired_interval_is_no_finding():
    result = wb.run("spikes", "grasshopper")
    score = wb.get_scores(result).query("metric.str.startswith('second-half')").iloc[0]
    assert score.low < score.value < score.high
    noise = np.resize([1.0, -1.0], result.sizes["period"])
    for scale, expected in ((0, "better than"), (100, "level with")):
        changed = result.assign(glm_bits=result["model_bits"] + 3 + scale * noise)
        assert f"{expected} the best baseline (GLM" in study.describe_conclusion(changed)


def test_a_format_1_result_has_scores_and_a_conclusion():
    result = wb.load(Path(__file__).parents[1] / "stored/format1/spikes.nc")
    predictor, constant_rate = wb.get_scores(result)["value"][:2]
    assert constant_rate - predictor == pytest.approx(-4.878, abs=1e-3)
    conclusion = wb.summary(result).splitlines()[0]
    assert "worse than the baseline" in conclusion
    assert "Compressed size in bytes is 164, better than the best baseline" in conclusion
