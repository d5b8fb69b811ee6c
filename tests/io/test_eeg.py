"""EDF, BDF, FIF and EEGLAB files, and MNE's objects."""

import json
import shutil
import sys

import edfio
import mne
import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.core.errors import WorkbenchError

VOLTS = np.random.default_rng(0).normal(scale=2e-5, size=(1000, 3))
NAMES = ["Fz", "Cz", "Pz"]


@pytest.fixture
def raw():
    raw = mne.io.RawArray(VOLTS.T.copy(), mne.create_info(NAMES, 100.0, "eeg"), verbose="error")
    return raw.set_annotations(mne.Annotations([2, 4, 7], [0, 0, 0], ["left", "right", "left"]))


def write_mne_file(path, data):
    if path.suffix == ".fif":
        data.save(path, verbose="error")
    else:
        data.export(path, verbose="error")
    return path


@pytest.mark.parametrize("suffix", [".edf", ".bdf", ".fif", ".set"])
def test_files_keep_volts_names_rate_and_annotations(raw, tmp_path, suffix):
    path = write_mne_file(tmp_path / f"session{suffix}", raw)
    recording = wb.load(path, channels=["Pz", "Fz"], time_range=(1, 3))
    np.testing.assert_allclose(recording["signal"][0], VOLTS[100:300, [2, 0]], atol=1e-8)
    assert (recording["signal"].units, recording["time"].values[1]) == ("V", 1.01)
    trials = wb.load(path, align_to="left,right", window=(-0.5, 0.5))
    np.testing.assert_allclose(trials["signal"][1], VOLTS[350:450], atol=1e-8)
    assert trials["condition"].values.tolist() == ["left", "right", "left"]


@pytest.mark.parametrize("suffix", [".fif", ".set", None])
def test_epochs_keep_their_times_and_conditions(raw, tmp_path, suffix):
    epochs = mne.Epochs(raw, tmin=-0.2, tmax=0.3, baseline=None, preload=bool(suffix), verbose="error")
    recording = wb.load(write_mne_file(tmp_path / f"trials{suffix}", epochs) if suffix else epochs)
    np.testing.assert_allclose(recording["signal"][2], VOLTS[680:731], atol=1e-10)
    assert recording["time"].values[0] == pytest.approx(-0.2)
    assert recording["condition"].values.tolist() == ["left", "right", "left"]


def test_bad_channels_bad_intervals_and_triggers_are_not_data():
    trigger = np.isin(np.arange(1000), [300, 600]) * 5
    info = mne.create_info([*NAMES, "STI"], 100.0, ["eeg"] * 3 + ["stim"])
    raw = mne.io.RawArray(np.vstack([VOLTS.T, trigger]), info, first_samp=250, verbose="error")
    raw.info["bads"] = ["Cz"]
    raw.set_annotations(mne.Annotations([1, 5], [0.5, 1], ["BAD_blink", "bad"], ch_names=[[], ["Pz"]]))
    expected = VOLTS[:, [0, 2]].copy()
    expected[100:150] = expected[500:600, 1] = np.nan
    np.testing.assert_array_equal(wb.load(raw)["signal"][0], expected)
    trials = wb.load(raw, align_to="STI", window=(0, 0.1), channels=["Cz"])
    np.testing.assert_array_equal(trials["signal"][1, :, 0], VOLTS[600:610, 1])
    assert not np.isnan(raw.get_data()).any()


def test_edf_with_mixed_rates_is_the_same_in_part_and_whole(tmp_path):
    signals = [
        edfio.EdfSignal(np.sin(np.arange(10 * rate) / rate), rate, label=str(rate)) for rate in (100, 10)
    ]
    edfio.Edf(signals).write(path := tmp_path / "sleep.edf")
    np.testing.assert_array_equal(
        wb.load(path, time_range=(3, 5))["signal"], wb.load(path)["signal"][:, 300:500]
    )


def test_discontinuous_edf_is_refused(raw, tmp_path):
    path = write_mne_file(tmp_path / "a.edf", raw)
    path.write_bytes(path.read_bytes().replace(b"EDF+C", b"EDF+D"))
    assert wb.load(path).sizes["time"] == 1000
    path.write_bytes(path.read_bytes().replace(b"+8\x14\x14", b"+9\x14\x14"))
    with pytest.raises(WorkbenchError, match="discontinuous"):
        wb.load(path)


def test_eeglab_with_its_data_file_opens_from_a_zip(raw, tmp_path):
    import scipy.io

    (directory := tmp_path / "subject").mkdir()
    path = write_mne_file(directory / "a.set", raw)
    fields = {name: value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__")}
    fields["data"].T.astype("<f4").tofile(directory / "a.fdt")
    scipy.io.savemat(path, fields | {"data": "a.fdt"}, appendmat=False)
    (directory / "notes.txt").write_text("The cap was loose.\n")
    recording = wb.load(shutil.make_archive(directory, "zip", directory))
    np.testing.assert_allclose(recording["signal"][0], VOLTS, atol=1e-10)
    assert len(json.loads(recording.attrs["manifest"])) == 2


@pytest.mark.parametrize("suffix", [".edf", ".bdf", ".fif", ".set", ".slp"])
def test_corrupt_file_is_refused(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(bytes(range(256)) * 9)
    with pytest.raises(WorkbenchError, match="could not be read"):
        wb.load(path)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"), [(".edf", "mne", "eeg"), (".slp", "sleap_io", "pose")]
)
def test_absent_extra_is_named(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (path := tmp_path / f"a{suffix}").touch()
    with pytest.raises(WorkbenchError, match=rf"neuro-workbench\[{extra}\]"):
        wb.load(path)


def test_real_edf_is_resampled_around_events(recordings):
    path, events = recordings / "files" / "eeg.edf", pd.DataFrame({"cue_time": [2.0, 3.5]})
    trials = wb.load(path, resample_rate=100, events=events, align_to="cue_time", window=(-1, 2))
    assert trials["signal"].shape == (2, 300, 138)
    reference = mne.io.read_raw_edf(path, preload=True, verbose="error").resample(100, verbose="error")
    actual, expected = (
        mne.filter.filter_data(values, 100, None, 30, verbose="error")[:, 50:-50]
        for values in (trials["signal"].values[0].T.copy(), reference.get_data()[:138, 100:400])
    )
    assert np.median(np.std(actual - expected, axis=1) / np.std(expected, axis=1)) < 0.01
