import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb


def run_quick_fit(data):
    return wb.run("kalman", data, states=4, iterations=1, horizon=1)


def measure_peak_bytes(data):
    run_quick_fit(np.random.default_rng(0).standard_normal((200, 6)))  # imports and compilation
    tracemalloc.start()
    try:
        run_quick_fit(data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_fit_beyond_free_memory_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=3e8))
    updates = []
    with pytest.raises(wb.WorkbenchError, match=r"0\.3 GB of memory is free"):
        wb.run("kalman", np.ones((30_000, 500), "u1"), states=4, progress=updates.append)
    assert not updates


def test_a_poisson_fit_beyond_free_memory_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4e8))
    counts, updates = np.random.default_rng(0).poisson(0.5, (30_000, 500)).astype("u1"), []
    with pytest.raises(wb.WorkbenchError, match=r"0\.4 GB of memory is free"):
        wb.run("kalman", counts, states=4, progress=updates.append)
    assert not updates


def test_ragged_trials_take_memory_in_proportion():
    rng = np.random.default_rng(0)
    assert measure_peak_bytes([rng.standard_normal((5000, 20)), *rng.standard_normal((100, 50, 20))]) < 3e8


@pytest.mark.parametrize("has_gaps", [False, True])
def test_result_does_not_share_memory_with_the_recording(has_gaps):
    recording = (
        wb.load("reaching").isel(trial=slice(8), channel=slice(0 if has_gaps else 3, 8)).copy(deep=True)
    )
    recording["inputs"] = ("trial", "time", "input"), np.random.default_rng(0).standard_normal((8, 30, 1))
    result = run_quick_fit(recording)
    for source in recording.data_vars.values():
        assert not any(np.shares_memory(source.values, v.values) for v in result.data_vars.values())
