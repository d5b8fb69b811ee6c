import numpy as np
import pytest
from scipy.signal import lfilter

import workbench as wb
from workbench.dmbd.systems import cradle
from workbench.evaluation.artefacts import mask_artefacts


def simulate_signal(step_count=1000):
    rng = np.random.default_rng(0)
    states = lfilter([0.25], [1, -0.97], rng.standard_normal((step_count, 2)), axis=0)
    return states @ rng.standard_normal((2, 6)) + 0.3 * rng.standard_normal((step_count, 6))


def count_artefacts(data):
    return mask_artefacts(wb.load(data))[1].sizes.get("artefact", 0)


def test_artefacts_are_masked_and_listed_without_changing_the_input():
    signal = simulate_signal()
    signal[0, 1], signal[300:303, 4], signal[500, 4], signal[10:20, 4] = 500, -9999, 1e30, np.nan
    recording = wb.load(signal.copy())
    masked, table = mask_artefacts(recording)
    assert table["artefact_time"].values.tolist() == [0, 300, 301, 302, 500]
    assert table["artefact_channel"].values.tolist() == [1, 4, 4, 4, 4]
    np.testing.assert_array_equal(masked["signal"][0], np.where(abs(signal) > 100, np.nan, signal))
    np.testing.assert_array_equal(recording["signal"][0], signal)


def test_physiological_events_pass():
    rng = np.random.default_rng(0)
    impulse = np.eye(1, 5000, 2000)[0]
    noise = rng.standard_normal((3, 5000))
    channels = [
        noise[0] + lfilter([300], [1, -0.5], impulse),  # one calcium transient with a fast decay
        rng.poisson(0.02, 5000) + 200 * impulse,  # a burst in one bin
        rng.exponential(0.1, 5000) * (rng.random(5000) < 0.02) + 40 * impulse,  # deconvolved events
        noise[1] + 12 * impulse,  # an oddball
        noise[2] + 500 * np.convolve(impulse, np.ones(10), "same"),  # a sustained excursion
        impulse,
        impulse + 1e-6 * impulse[::-1],  # one event and a rounding residue
        noise[2]
        + 500 * np.convolve(impulse, [1, 1, 0, 1, 1], "same")
        + np.where(impulse, np.nan, 0),  # a gap in an excursion
        np.full(5000, np.nan),
    ]
    assert count_artefacts(np.transpose(channels)) == 0


@pytest.mark.parametrize("trial_count", [1, 4, 16])
def test_collisions_of_resting_parts_pass(trial_count):
    assert [count_artefacts(cradle(trial_count, seed=seed)) for seed in range(8)] == [0] * 8


def test_glitches_in_tracks_are_masked_although_other_parts_move_farther_or_drop_out():
    rng = np.random.default_rng(0)
    tracks = 300 + rng.standard_normal((1, 1000, 5, 2))
    tracks[0, :, 0] += 400 * np.sin(np.arange(1000) / 20)[:, None]
    tracks[0, 100:300, 1] = tracks[0, 100:900, 2] = -9999  # too long to be isolated
    tracks[0, 50, 3], tracks[0, 60, 4, 0] = 0, -9999
    assert mask_artefacts(wb.load(tracks))[1]["artefact_value"].values.tolist() == [0, 0, -9999]


def test_padding_is_not_screened():
    signal = 1000 + np.random.default_rng(0).standard_normal((2, 200, 1))
    signal[1, 198:] = 0
    assert count_artefacts(wb.load(signal).assign_coords(length=("trial", [200, 198]))) == 0


def test_sentinels_among_counts_are_masked():
    counts = np.random.default_rng(0).poisson(0.5, (500, 2))
    counts[7, 0], counts[9, 1] = -9999, 65535
    assert count_artefacts(counts) == 2


@pytest.mark.parametrize("name", ["eeg.nc", "reach.nc", "maze.nc", "cradle.nc", "lorenz.nc", "forrest.nc"])
def test_real_recordings_pass(recordings, name):
    assert count_artefacts(recordings / name) == 0


def test_a_glitch_gives_the_result_of_a_gap():
    glitch, gap = simulate_signal(), simulate_signal()
    glitch[300], gap[300] = -9999, np.nan
    screened, expected = (wb.run("kalman", y, states=2, iterations=5, progress=False) for y in (glitch, gap))
    np.testing.assert_array_equal(screened["forecast_sd"], expected["forecast_sd"])
    assert screened["forecast_sd"][0, 0].max() < 5
    assert "masked 6 isolated artefacts: -9999 in channel 0 at trial 0, time 300" in wb.summary(screened)
    unscreened = wb.run("kalman", glitch, states=2, iterations=5, screen_artefacts=False, progress=False)
    assert unscreened["signal"].min() == -9999


def test_a_glitch_leaves_the_labels_of_dmbd_as_a_gap_does():
    glitch = np.random.default_rng(0).standard_normal((2, 40, 5, 2)).cumsum(axis=1)
    gap = glitch.copy()
    glitch[1, 20, 3, 0], gap[1, 20, 3, 0] = -9999, np.nan
    screened, expected = (wb.run("dmbd", y, restarts=1, iterations=3, progress=False) for y in (glitch, gap))
    assert screened.sizes["artefact"] == 1
    np.testing.assert_array_equal(screened["C"], expected["C"])
