import json
import os
import socket
import subprocess
import sys

import dask.array
import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import workbench as wb
from tests.interrupt import run_interrupted
from tests.pairs.recordings import make_noise, make_recording, run_debug_study, run_operator_study
from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.evaluation.metrics import compute_auroc
from workbench.pairs import PairOperator, coupling_map, dataset, planted, softmax_map, study
from workbench.pairs.dry_run import describe_dry_run
from workbench.pairs.fitting import train_operator
from workbench.pairs.settings import ABLATION_SEQUENCE, Settings
from workbench.pairs.split import make_split
from workbench.pairs.tasks import Task
from workbench.runs.rerun import compare_results

SMALL = planted(subjects=6, steps=100, parcels=12, rank=1, features=2, segments=3)
OPERATOR_INDEX = {"task": "forecast", "model": "pair_operator"}


@pytest.fixture(scope="module")
def fitted():
    recording = planted(seed=11, subjects=24)
    return recording, run_operator_study(recording.isel(trial=slice(12)), preset="full", epochs=2)


def test_planted_edges_are_found_and_replicate(fitted):
    recording, result = fitted
    size, edges = abs(result.coupling.values), recording.planted.values != 0
    others = size[~edges & ~np.eye(60, dtype=bool)]
    assert compute_auroc(size[edges], others) > 0.97
    significant = result.significant.values
    assert significant.sum() > 20 and not significant.diagonal().any()
    replication = run_operator_study(recording.isel(trial=slice(12, None)), epochs=0, horizons=[1])
    assert np.mean((replication.coupling * result.coupling).values[significant] > 0) >= 0.9
    assert 0.88 < result.coverage.sel(level=0.9, **OPERATOR_INDEX) < 0.92
    assert result.mse.sel(OPERATOR_INDEX) < result.mse.sel(task="forecast", model="no_pair")
    assert not result.claim_eligible


@pytest.mark.parametrize("features", [0, 4])
def test_without_coupling_at_most_two_pairs_are_significant(features):
    assert (
        run_operator_study(
            planted(seed=12, coupling=0, features=features), epochs=0, lags=4, horizons=[1]
        ).significant.sum()
        <= 2
    )


def test_a_shared_signal_is_not_coupling():
    rng = np.random.default_rng(0)
    shared_signal = lfilter([0.6], [1, -0.8], rng.standard_normal((12, 400, 1)), axis=1)
    data = make_recording(shared_signal * rng.uniform(0.5, 1.5, 12) + rng.standard_normal((12, 400, 12)))
    result = run_operator_study(data, epochs=0, lags=4, horizons=[1])
    assert result.significant.sum() <= 2
    np.testing.assert_array_equal(result.significant, result.q_value <= 0.05)


def test_adaptive_var_learns_the_dynamics_of_each_run():
    rng = np.random.default_rng(0)
    signal, transitions = (
        rng.standard_normal((8, 300, 6)),
        0.8 * np.linalg.qr(rng.standard_normal((8, 6, 6))).Q,
    )
    for step in range(1, 300):
        signal[:, step] += np.einsum("ni,nij->nj", signal[:, step - 1], transitions)
    mse = run_operator_study(make_recording(signal), epochs=0).mse.sel(task="forecast")
    assert mse.sel(model="adaptive_var") < 0.45 and mse.sel(model="ar_var") > 0.8  # the noise floor is 0.36


def test_missing_targets_do_not_shrink_the_linear_fit():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((6, 200, 1))
    signal = np.roll(inputs, 3, axis=1) + 0.1 * rng.standard_normal((6, 200, 4))
    signal[rng.random(signal.shape) < 0.3] = np.nan
    data = make_recording(signal).assign(inputs=(("trial", "time", "input"), inputs))
    mse = run_operator_study(data, tasks="stimulus", epochs=0).mse.sel(model="lagged_ridge")
    assert mse < 0.03  # the noise floor is 0.01, and targets filled with the mean give 0.1


def test_the_map_matches_the_model_jacobian(fitted):
    recording, result = fitted
    model = PairOperator.from_result(result)
    signal = torch.tensor(recording.signal.values[12:16, :40])

    def forecast(perturbation):
        return model(signal + perturbation * (torch.arange(40) >= 36)[:, None]).mean[0, :, -1].mean(0)

    jacobian = torch.autograd.functional.jacobian(forecast, torch.zeros(60), vectorize=True).numpy()
    off_diagonal = ~np.eye(60, dtype=bool)
    assert np.corrcoef(jacobian[off_diagonal], result.coupling.values[off_diagonal])[0, 1] > 0.9
    assert np.polyfit(result.coupling.values[off_diagonal], jacobian[off_diagonal], 1)[0] == pytest.approx(
        1, abs=0.2
    )


def test_a_saved_result_rebuilds_the_model_and_its_scores(tmp_path):
    split = ["train"] * 3 + ["validation", "test", "test"]
    data = planted(subjects=6, steps=120, parcels=12, rank=1).assign_coords(split=("trial", split))
    result = wb.load(wb.save(run_operator_study(data), tmp_path / "fit.nc"))
    x = (data.signal.values[4:] - result.parcel_mean.values) / result.parcel_scale.values
    mean = PairOperator.from_result(result)(torch.tensor(x, dtype=torch.float32)).mean.detach().numpy()
    for index, horizon in enumerate([1, 2, 4]):
        for name, predicted in (("pair_operator", mean[index]), ("persistence", x)):
            expected = np.mean((predicted[:, 4:-horizon] - x[:, 4 + horizon :]) ** 2)
            actual = result.mse_by_horizon.sel(task="forecast", model=name, horizon=horizon)
            assert actual == pytest.approx(expected, rel=1e-4)
    r = np.mean([np.corrcoef(mean[0, 0, 4:-1, p], x[0, 5:, p])[0, 1] for p in range(12)])
    assert result.correlation_by_subject.sel(subject="sub-05", **OPERATOR_INDEX) == pytest.approx(r, abs=1e-4)
    in_units = mean[0, 0, :-1] * result.parcel_scale.values + result.parcel_mean.values
    np.testing.assert_allclose(result.predicted[0], in_units, atol=1e-4)


def test_every_task_and_ablation_and_the_shifted_stimulus():
    result = run_debug_study(
        SMALL, preset="ablation", epochs=1, tasks="forecast,masked,stimulus", network_blocks=True
    )
    assert np.isfinite(result.mse.sel(model=list(ABLATION_SEQUENCE))).all()
    masked = result.mse.sel(task="masked")
    assert masked.sel(model="pair_operator") < masked.sel(model="no_pair")
    shifted = run_operator_study(SMALL, tasks="stimulus", stimulus_shift=50)
    real, control = (r.correlation.sel(task="stimulus", model="pair_operator") for r in (result, shifted))
    assert real > control + 0.1


@pytest.mark.parametrize(
    "settings", [{"temporal": "gru"}, {"temporal": "transformer", "pair_top_k": 4}, {"bf16": True}]
)
def test_other_models_train(settings):
    result = run_operator_study(SMALL, **settings)
    start, end = result.validation_mse.sel(OPERATOR_INDEX).dropna("epoch").values
    assert start != end and end < 1.1 * start and not result.skipped_steps.any()


def test_a_large_map_is_stored_as_factors():
    dense, factored = (
        run_operator_study(SMALL, epochs=0),
        run_operator_study(SMALL, epochs=0, pair_confidence_max_parcels=11),
    )
    assert "coupling" not in factored and factored.coupling_factors.shape == (2, 12, factored.sizes["rank"])
    np.testing.assert_allclose(
        coupling_map(factored, slice(2, 5), [3, 7]), dense.coupling[2:5, [3, 7]], atol=1e-7
    )
    np.testing.assert_allclose(coupling_map(factored, sd=True), dense.coupling_sd)
    np.testing.assert_allclose(softmax_map(dense).sum("source"), 1, rtol=1e-5)


def test_without_pairs_the_map_is_empty():
    result = run_operator_study(SMALL, preset="no-pair", epochs=1)
    assert not result.coupling.any() and not result.significant.any()
    assert result.difference.sel(task="forecast", model="no_pair") == 0


def test_absent_and_constant_parcels_are_left_out_and_gaps_are_skipped():
    data = make_noise().assign_coords(channel=list("abcdefgh"))
    data.signal[2, :, 1], data.signal[:, :, 4], data.signal[:, 30:33] = np.nan, 7.1, np.nan
    result = run_debug_study(data)
    assert result.left_out.to_series().to_dict() == {"b": "absent", "e": "constant"}
    assert "".join(result.target.values) == "acdfgh"
    assert np.isfinite(result.mse).all()


def test_many_stimulus_features_are_reduced():
    mixing = np.random.default_rng(0).standard_normal((2, 100))
    wide = SMALL.drop_vars("inputs").assign(inputs=(SMALL.inputs.dims, SMALL.inputs.values @ mixing))
    few, many = (run_operator_study(data, tasks="stimulus", epochs=0) for data in (SMALL, wide))
    assert many.sizes["stimulus_component"] == 64
    ridge = {"task": "stimulus", "model": "lagged_ridge"}
    assert many.correlation.sel(ridge) == pytest.approx(float(few.correlation.sel(ridge)), abs=0.03)


def test_a_resumed_run_equals_an_uninterrupted_one():
    settings, stages = {"preset": "debug", "epochs": 2, "rollout_steps": 2}, []
    whole = wb.run("pairs", SMALL, progress=lambda update: stages.append(update.stage), **settings)
    stop_at = stages.index("forecast: no_pair") - 1
    assert not compare_results(whole, run_interrupted("pairs", SMALL, stop_at, **settings))


def test_a_lazy_recording_is_read_one_trial_at_a_time(monkeypatch):
    monkeypatch.setattr(dataset, "CACHE_BYTES", 0)
    chunks_read = []

    def counting(graph, keys, **options):
        chunks_read.append(len(list(dask.core.flatten(keys))))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=counting):
        lazy = run_debug_study(
            SMALL.assign({name: SMALL[name].chunk(trial=1) for name in ("signal", "inputs")})
        )
    assert set(chunks_read) == {1}
    assert not compare_results(run_debug_study(SMALL), lazy)


def test_two_processes_train_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rendezvous = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings = ["--preset", "debug", "--batch-size", "3", "--rollout-steps", "2", "--device", "cpu"]
    data, out = wb.save(SMALL, tmp_path / "data.nc"), tmp_path / "fit.nc"
    command = [sys.executable, "-m", "workbench", "run", "pairs", data, *settings, "--out", out]
    ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen(command, env=os.environ | rendezvous | loopback | rank) for rank in ranks]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    distributed, single_process = wb.load(out), run_debug_study(SMALL, batch_size=3, device="cpu")
    np.testing.assert_allclose(distributed.validation_mse, single_process.validation_mse, rtol=1e-3)
    assert np.ptp(distributed.validation_mse.sel(OPERATOR_INDEX).dropna("epoch").values) > 0


def test_the_dry_run_counts_the_parameters():
    settings = {"pair_rank": 3, "bf16": True, "device": "cpu"}
    text = describe_dry_run(wb.load(SMALL).assign_attrs(source="my data.nc"), Settings(**settings))
    model = PairOperator.from_result(run_operator_study(SMALL, preset="full", epochs=0, **settings))
    assert f"Parameters: {sum(p.numel() for p in model.parameters()):,} for forecast" in text
    assert "-m workbench run pairs 'my data.nc' --pair-rank 3 --bf16 --device cuda" in text
    assert "--grid preset=no-pair,pair,pair-stimulus,pair-uncertainty,full" in text


def test_training_stops_early_only_where_the_network_has_nothing_to_add():
    def count_epochs(signal):
        recording, settings, updates = (
            wb.load(make_recording(signal)),
            Settings(horizons=[1], learning_rate=0.01),
            [],
        )
        data = dataset.StandardizedDataset(recording, make_split(recording, ["subject"], 0), False)
        train_operator(Task.from_settings("forecast", data, settings), settings, Progress(updates.append))
        return settings.epochs * (updates[-1].done + 1) / updates[-1].total

    noise = make_noise(24, 100, 60).signal.values
    assert count_epochs(lfilter([1], [1, -0.5], noise, axis=1)) == 1
    coefficients = np.random.default_rng(0).uniform(0, 0.9, (24, 1, 60))  # differ between runs
    assert count_epochs(noise + coefficients * np.roll(noise, 1, axis=1)) > 1


def test_the_baselines_on_studyforrest(recordings):
    result = run_operator_study(recordings / "forrest.nc", preset="no-pair", epochs=0, use_stimulus=False)
    expected = {
        "train_mean": [0.998, 0.999, 1.002],
        "persistence": [1.165, 1.519, 1.734],
        "ar_ridge": [0.791, 0.932, 0.983],
        "var_ridge": [0.689, 0.876, 0.968],
        "ar_var": [0.680, 0.874, 0.968],
    }
    actual = result.mse_by_horizon.sel(task="forecast", model=list(expected))
    np.testing.assert_allclose(actual, list(expected.values()), atol=0.01)
    assert result.sizes["parcel"] == 267 and result.valid.all()
    assert json.loads(result.attrs["gate"])["items"][0]["passed"]


def make_signal_with_gap(start, stop):
    signal = np.random.default_rng(0).standard_normal((400, 4))
    signal[start:stop] = np.nan
    return signal


def test_a_fully_missing_block_is_excluded():
    signal = make_signal_with_gap(350, 378)  # the second of the three test blocks
    signal[20:70] = np.nan  # and one of the training folds
    result = run_debug_study(signal, epochs=0)
    assert list(result.subject.values) == ["block 1", "block 3"]
    assert (result.mse_by_subject > 0.5).all() and (result.rollout_mse > 0.3).all()


def test_a_fully_missing_test_set_is_rejected():
    with pytest.raises(WorkbenchError, match="so much of the test set is missing"):
        run_operator_study(make_signal_with_gap(330, 400))


def test_labels_on_other_axes_are_not_taken_for_networks_or_episodes():
    result = run_operator_study(make_noise(network="abcdef").assign_coords(episode=3), epochs=0)
    assert "network" not in result.coords


def test_exported_tables_hold_no_user_text(tmp_path):
    """So nothing in them can become a formula in a spreadsheet."""
    names = [f"=NAME{n}" for n in range(8)]
    recording = make_noise(subject=names[:6], segment=names[:3] * 2)
    recording = recording.assign_coords(channel=names, network=("channel", names))
    study.export_documents(run_debug_study(recording, epochs=0, hold_out=["subject"]), tmp_path)
    tables = [path.read_text() for path in tmp_path.glob("*.csv")]
    assert len(tables) == 2 and not any("NAME" in table for table in tables)
