"""The simulators behave as described, and the presets find what the docs say. The flock's is in test_page."""

import tracemalloc

import numpy as np
import pytest

import workbench as wb
from workbench.dmbd import systems


def find_mode(labels):
    counts = np.bincount(np.ravel(labels))
    return counts.argmax(), counts.max() / counts.sum()


def test_the_lobes_of_lorenz_fall_in_different_classes():
    result = wb.run("dmbd", "lorenz", progress=False, restarts=3, surrogates=0)
    x, label = result["signal"].sel(feature="x").values, result["label"].values
    (left, left_share), (right, right_share) = find_mode(label[x < -6]), find_mode(label[x > 6])
    assert left != right
    assert min(left_share, right_share) > 0.8


def test_the_labels_follow_the_front_of_the_fuse():
    result = wb.run("dmbd", "fuse", progress=False, restarts=2, iterations=20, surrogates=0)
    fuel, label = result["signal"].sel(feature="fuel").values, result["label"].values
    assert (fuel[:, -1] < 0.01).all()
    (burnt, burnt_share) = find_mode(label[fuel < 1e-4])
    (fresh, fresh_share) = find_mode(label[fuel > 1 - 1e-4])
    assert min(burnt_share, fresh_share) > 0.95
    assert {burnt, fresh} == {0, 2}
    assert (label[np.abs(fuel - 0.5) < 0.3] == 1).mean() > 0.9


def test_resting_balls_are_the_boundary_between_the_two_sides():
    result = wb.run("dmbd", "cradle", progress=False, restarts=2, surrogates=0)
    x, label = result["signal"].sel(feature="x").values, result["label"].values
    for class_index, mask in enumerate([x < -0.5, np.abs(x) < 0.41, x > 0.5]):
        assert (label[mask] == class_index).mean() > 0.95


def test_cradle_transfers_momentum_without_overlap():
    x = systems.cradle(trials=1)["signal"].sel(feature="x").values[0]
    assert np.diff(x).min() > 0.2 - 1e-9
    assert x[:, 0].min() < -1 and x[:, 4].max() > 1
    assert np.abs(x[:, 1:4] - [-0.2, 0, 0.2]).max() < 0.02


def test_lenia_descends_its_energy():
    motion = systems.lenia(frames=3, parts=60)["signal"].values[0, -1]
    position, velocity = motion[:, :2], motion[:, 2:]

    def compute_energy(points):
        r = np.linalg.norm(points[:, None] - position, axis=2)
        field = 0.022 * np.exp(-((r - 4) ** 2)).sum(1)
        return (np.maximum(1 - r, 0) ** 2 * (1 - np.eye(60))).sum(1) / 2 - np.exp(
            -(((field - 0.6) / 0.15) ** 2)
        )

    gradient = (
        np.stack(
            [compute_energy(position + step) - compute_energy(position - step) for step in 1e-6 * np.eye(2)],
            1,
        )
        / 2e-6
    )
    np.testing.assert_allclose(velocity, -gradient, atol=1e-6)


def test_soup_contracts_and_keeps_moving():
    signal = systems.life(frames=400)["signal"].values[0]
    assert signal[0, :, :2].std() == pytest.approx(4, rel=0.15)
    assert 1 < signal[-1, :, :2].std() < 3.5
    assert signal[-1, :, 2:].std() > 0.1


def test_lenia_with_eleven_objects_needs_little_memory(recordings):
    recording = wb.load(recordings / "lenia.nc")
    tracemalloc.start()
    try:
        sizes = {"roles": (0, 1, 0), "latents": (12, 4, 0), "objects": 11}
        result = wb.run(
            "dmbd", recording, progress=False, **sizes, iterations=1, tolerance=1.0, surrogates=19
        )
        assert tracemalloc.get_traced_memory()[1] < 500e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result["object_probability"].sum("owner"), 1, atol=1e-5)
