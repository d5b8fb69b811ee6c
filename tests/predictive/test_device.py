"""Training on torch: its results, its host round trips, its CUDA graph and its checkpoints."""

from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.devices import count_operations
from tests.interrupt import InMemoryProgress, Stopped
from tests.predictive.fast_study import FAST_SETTINGS, limit_kalman_baseline
from workbench.predictive import Network, TemporalNetwork, cuda_graph, hierarchy, temporal_model
from workbench.predictive.examples import simulate_oddballs
from workbench.predictive.linear_system import LinearSystem, Observation
from workbench.predictive.state import Batch
from workbench.predictive.training import LearningOptions

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(16, 4)), RNG.integers(3, size=16)
INCOMPLETE_X = np.where(X > 1.5, np.nan, X)
RULES = {"gate": 0.01, "clip": 3, "window": 2, "normalise": True, "adaptive": True, "inference_steps": 4}


def train_descending_networks(**options):
    static = Network([4, 6, 5, 3], output="softmax", dtype="float64", **RULES, **options)
    static.fit(INCOMPLETE_X, LABELS, epochs=3, batch=4, precision_rate=0.05)
    temporal = TemporalNetwork([3, 4], activation="tanh", dtype="float64", inference_steps=2, **options)
    temporal.fit(INCOMPLETE_X, epochs=1, batch=2)
    return static, temporal


@pytest.fixture(scope="module", autouse=True)
def shorten_temporal_epochs():
    with mock.patch.object(temporal_model, "UPDATES_PER_EPOCH", 16):
        yield


def assert_same_networks(networks, expected_networks):
    for network, expected in zip(networks, expected_networks, strict=True):
        assert_allclose(network.history["energy"], expected.history["energy"], atol=1e-8)
        assert_allclose(network.predict(INCOMPLETE_X), expected.predict(INCOMPLETE_X), atol=1e-8)
        for name, value in expected.copy_parameters().items():
            assert_allclose(network.copy_parameters()[name], value, atol=1e-8)


@pytest.fixture(scope="module")
def cpu_networks():
    return train_descending_networks()


def test_descent_trains_as_on_the_cpu(device, cpu_networks):
    assert_same_networks(train_descending_networks(device=device), cpu_networks)


def test_a_linear_temporal_network_trains_as_on_the_cpu(device):
    actual, expected = (
        TemporalNetwork([2, 3, 4], dtype="float64", device=name).fit(
            INCOMPLETE_X, epochs=1, batch=4, averaged=True
        )
        for name in (device, "cpu")
    )
    assert_same_networks([actual], [expected])


def record_graph(function, _device):
    """Emulate a CUDA graph: a replay repeats the recorded operations on the same tensors, without Python."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output = operation(*args, **(kwargs or {}))
            assert isinstance(output, torch.Tensor | tuple | list), f"{operation} reads from the device"
            assert "lift_fresh" not in str(operation), "a tensor is copied from the host"
            if not operation.is_view:
                calls.append((operation, args, kwargs or {}, output))
            return output

    def replay():
        for operation, args, kwargs, output in calls:
            output.copy_(operation(*args, **kwargs))

    with Recorder():
        return function(), replay


def test_replayed_inference_trains_as_eager_inference_does(monkeypatch, cpu_networks):
    graphs = []
    monkeypatch.setattr(cuda_graph, "capture_graph", lambda *args: graphs.append(1) or record_graph(*args))
    monkeypatch.setattr(cuda_graph, "can_capture", lambda *_: True)
    assert_same_networks(train_descending_networks(library="torch"), cpu_networks)
    assert len(graphs) == 4  # each network's batches with and without missing values


def test_auto_moves_a_network_to_the_gpu_only_for_a_long_fit(device, monkeypatch):
    expected, networks = (train_descending_networks(device=name) for name in ("cpu", "auto"))
    assert all(network.backend.library == "numpy" for network in networks)
    monkeypatch.setattr(hierarchy, "read_crossover", lambda _settings: 1e-6)
    for static, temporal in (expected, networks):
        static.fit(INCOMPLETE_X, LABELS, epochs=1, batch=8)
        temporal.fit(INCOMPLETE_X, epochs=1, batch=2, inference_steps=1)
    assert [network.backend.library for network in (*expected, *networks)] == ["numpy"] * 2 + ["torch"] * 2
    assert_same_networks(networks, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"backprop": True}, RULES | {"precision_rate": 0.05}],
    ids=["plain", "backprop", "all rules"],
)
@pytest.mark.parametrize("has_missing", [False, True])
def test_an_update_runs_on_meta_with_a_constant_operation_count(options, has_missing):
    def count_update_operations(sample_count):
        network = Network([4, 6, 5, 3], output="softmax", device="meta", inference_steps=3)
        clamps = (network.backend.zeros(sample_count, size) for size in (4, 3))
        batch, learning = (
            Batch(*clamps, None, (has_missing,) * 2),
            LearningOptions.from_keywords(network.rules, **options),
        )
        return count_operations(lambda: network._trainer.propose_update(batch, learning))

    assert count_update_operations(2) == count_update_operations(500)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_linear_update_runs_on_meta_with_a_constant_operation_count(value):
    def count_update_operations(sample_count):
        network = TemporalNetwork([2, 3, 4], device="meta")
        backend, system = network.backend, LinearSystem(network.backend, network.layers)
        observation = Observation.from_values(backend, np.where(np.eye(sample_count, 4), value, 0))
        moments, previous = [0 * system.parameters for _ in range(2)], backend.zeros(sample_count, 9)
        arguments = (
            system,
            moments,
            previous,
            observation,
            LearningOptions(network.rules, precision_rate=0.05),
        )
        return count_operations(lambda: network._trainer.update_linear_system(*arguments))

    assert count_update_operations(2) == count_update_operations(500)


@pytest.mark.parametrize("starts_on_cpu", [True, False])
@pytest.mark.parametrize(
    ("load_data", "stop_at", "tolerance"),
    [
        (lambda: wb.load("digits").isel(trial=slice(48)), 5, 1e-4),
        (lambda: simulate_oddballs(120, 2), 1, 1e-7),
    ],
    ids=["images", "recording"],
)
@limit_kalman_baseline
def test_a_checkpoint_resumes_on_the_other_device(device, starts_on_cpu, load_data, stop_at, tolerance):
    data, checkpoints = load_data(), {}
    first, second = ("cpu", device) if starts_on_cpu else (device, "cpu")
    with pytest.raises(Stopped):
        wb.run(
            "predictive", data, device=first, progress=InMemoryProgress(checkpoints, stop_at), **FAST_SETTINGS
        )
    resumed = wb.run(
        "predictive", data, device=second, progress=InMemoryProgress(checkpoints), **FAST_SETTINGS
    )
    expected = wb.run("predictive", data, device="cpu", **FAST_SETTINGS)
    xr.testing.assert_allclose(resumed, expected, rtol=10 * tolerance, atol=tolerance)
