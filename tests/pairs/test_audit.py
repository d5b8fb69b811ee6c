import numpy as np
import pytest
import xarray as xr
from scipy.signal import butter, sosfiltfilt

import workbench as wb
from tests.pairs.recordings import make_noise, make_recording, run_debug_study, run_operator_study
from workbench.core.errors import WorkbenchError
from workbench.pairs import gate, planted
from workbench.pairs.audit import audit_leakage
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.split import GAP_STEPS, ROLES, Span, make_split
from workbench.runs.rerun import verify_source_content

SPLIT = ["train"] * 4 + ["validation", "test"]


def make_dataset(data, hold_out=("subject", "segment")):
    recording = wb.load(data)
    return StandardizedDataset(recording, make_split(recording, hold_out, 0), use_inputs=True)


def describe_failures(dataset):
    return " ".join(check.reason for check in audit_leakage(dataset)[0] if not check.passed)


def make_filtered_noise(band, kind, steps=200):
    sos = butter(2, band, kind, fs=0.5, output="sos")
    return make_recording(sosfiltfilt(sos, make_noise(steps=steps).signal.values, axis=1))


@pytest.mark.parametrize(
    "data",
    [
        make_noise(),
        make_noise(split=SPLIT),
        make_noise(subjects=2, steps=200),
        make_noise(subjects=1, steps=300),
        make_noise(subjects=8).drop_vars("subject"),
        make_noise(subjects=8, subject="aaaaaaaa", segment="12345678"),
        make_noise(subjects=6, segment="123456"),
        planted(subjects=2, segments=4, features=1, steps=150, parcels=12),
        planted(subjects=5, segments=2, features=1, steps=200, parcels=12),
        "resting-fmri",
    ],
)
def test_clean_data_pass(data):
    assert not describe_failures(make_dataset(data))


def test_subjects_and_segments_are_held_out_together():
    split = make_dataset(planted(subjects=6, segments=5, features=1, steps=40, parcels=12)).split
    for label, count in (("subject", 6), ("segment", 5)):
        levels = [level for role in ROLES for level in split.get_levels(label, role)]
        assert len(levels) == len(set(levels)) == count


@pytest.mark.parametrize(
    "data",
    [
        make_noise(subjects=1, steps=300),
        planted(features=1, parcels=12).drop_vars("segment"),
        make_noise(steps=300, subject="aaaaaa", segment="121212"),
    ],
)
def test_one_subject_or_one_stimulus_holds_out_later_time(data):
    train, validation, test = (spans[0] for spans in make_dataset(data).split.spans.values())
    assert (validation.start - train.stop, test.start - validation.stop) == (GAP_STEPS, GAP_STEPS)


@pytest.mark.parametrize("label", ["subject", "segment", "site", "dataset"])
def test_a_label_on_both_sides_fails(label):
    actual = describe_failures(make_dataset(make_noise(split=SPLIT, **{label: "abcdea"}), [label]))
    assert f"{label} a in both train and test" in actual


def test_a_rescaled_copy_of_a_window_fails():
    data = make_noise(split=SPLIT)
    data.signal[5, 10:60] = 1.2 * data.signal.values[1, 25:75] + 0.1
    assert "Trial 5 (test) has duplicate windows of trial 1 (train)" in describe_failures(make_dataset(data))


def test_overlapping_windows_fail():
    dataset = make_dataset(make_noise(subjects=1, steps=300))
    dataset.split.spans["test"][0] = Span(0, dataset.split.spans["validation"][0].stop - 2, 300)
    assert "validation and test windows overlap" in describe_failures(dataset)


def test_statistics_from_test_data_fail():
    data = make_noise()
    dataset = make_dataset(data)
    dataset.scaling_spans = dataset.split.get_all_spans()
    assert "taken from validation or test data" in describe_failures(dataset)
    assert "standardised as a whole" in describe_failures(make_dataset(data - data.mean(["trial", "time"])))
    assert not describe_failures(make_dataset(data - data.mean("time")))


@pytest.mark.parametrize(("band", "kind"), [((0.01, 0.08), "bandpass"), (0.1, "lowpass")])
def test_filtering_is_found_even_when_volumes_were_censored(band, kind):
    data = make_filtered_noise(band, kind)
    assert "band-passed or low-passed" in describe_failures(make_dataset(data))
    data.signal[:, ::45] = np.nan
    assert "band-passed or low-passed" in describe_failures(make_dataset(data))
    assert not describe_failures(make_dataset(make_filtered_noise(0.008, "highpass")))


def test_filtering_voids_the_forecast_alone_wherever_it_is_shown():
    result = run_operator_study(make_filtered_noise((0.01, 0.08), "bandpass"), tasks="forecast,masked")
    assert result.correlation.sel(task="forecast", model="pair_operator") > 0.8
    assert result.valid.values.tolist() == [False, True]
    assert "forecast error (invalid)" in wb.summary(result)
    assert result.mean_mse.attrs["left_out"] == "forecast"
    assert any(
        "band-passed" in reason
        for reason in gate.evaluate_gate(result, verify_source=verify_source_content)["reasons"]
    )


@pytest.mark.parametrize("offset", [0, 5])
def test_white_noise_cannot_be_forecast_whatever_the_subjects_offsets(offset):
    data = make_noise(subjects=8, steps=300, parcels=20)
    data["signal"] += offset * np.random.default_rng(1).standard_normal((8, 1, 20))
    result = run_debug_study(data).sel(task="forecast")
    assert abs(result.correlation).max() < 0.03
    assert result.mse.min() > 0.99 * result.mse.sel(model="train_mean")
    assert result.valid and not result.significant.any()


@pytest.mark.parametrize("change", [lambda x: x + 3, lambda x: x * [0, np.nan, *[1] * 6]])
def test_test_trials_change_nothing_that_is_fitted(change):
    data = make_noise(split=SPLIT)
    expected = wb.load_model(run_operator_study(data)).to_dataset()
    data.signal[5] = change(data.signal.values[5])
    result = run_operator_study(data)
    xr.testing.assert_identical(wb.load_model(result).to_dataset(), expected)
    assert np.isfinite(result.mse).all() and (result.mse_by_parcel != 0).all()


def test_unused_runs_are_counted():
    result = run_operator_study(make_noise(subjects=8, split=[*SPLIT, "unused", "unused"]), epochs=0)
    assert "Unused: 2 of 8 runs." in gate.get_evidence(result)["split"]


def test_identity_risk():
    data = make_noise(subjects=8, steps=200)
    assert audit_leakage(make_dataset(data))[1]["accuracy"] < 0.5
    data.signal[:] = data.signal.values @ np.random.default_rng(1).standard_normal((8, 8, 8))
    assert audit_leakage(make_dataset(data))[1]["accuracy"] == 1


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (make_noise(subjects=1, steps=60), {}, "too little data for a split: the train set"),
        (make_noise(steps=10), {}, "no trial has 20 steps"),
        (make_noise(split=["train"] * 5 + ["test"]), {}, "the validation set has 0 usable steps"),
        (make_noise(split=["train"] * 5 + ["dev"]), {}, "split holds 'dev'"),
        (make_noise(parcels=1), {}, "pairs need 2 parcels"),
        (make_noise(steps=20, parcels=2001), {}, "the limit is 2000"),
        (make_noise(), {"hold_out": "site"}, "needs a coordinate 'site'"),
        (make_noise(), {"tasks": "stimulus"}, "needs `inputs`"),
        (make_noise(), {"pair_rank": 9}, "pair_rank=9 is more than the 8 parcels"),
        (make_noise(), {"network_blocks": True}, "needs a `network` label"),
        (make_noise(), {"horizons": "2,4"}, "must include 1"),
    ],
)
def test_bad_input_is_refused_with_the_reason(data, settings, message):
    with pytest.raises(WorkbenchError, match=message):
        run_operator_study(data, **settings)
