"""The model base class and the matching of recordings, on a model that predicts each channel's mean."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone

import workbench as wb
from workbench.core.schema import RecordingSchema


class MeanModel(wb.Model):
    def __init__(self, shrinkage=0.0, *, name="mean"):
        if shrinkage < 0:
            raise wb.WorkbenchError(f"shrinkage={shrinkage} must not be negative")
        self.shrinkage = shrinkage

    def fit(self, data):
        self.mean = self._learn_schema(data)["signal"].mean(["trial", "time"]).values * (1 - self.shrinkage)
        return self

    def predict(self, data):
        return self._align(data)["signal"].fillna(self.mean)

    def score(self, data):
        return -float(((self._align(data)["signal"] - self.mean) ** 2).mean())

    def _serialize(self):
        return xr.Dataset({"mean": ("channel", self.mean)})

    @classmethod
    def _deserialize(cls, dataset):
        model = cls()
        model.mean = dataset["mean"].values
        return model


def make_recording(channels=("a", "b", "c"), interval=0.02, units="s"):
    values = np.random.default_rng(0).normal(size=(50, len(channels))) + 10 * np.arange(len(channels))
    coords = {"time": ("time", interval * np.arange(50), {"units": units}), "channel": list(channels)}
    return wb.load(xr.DataArray(values, coords, ("time", "channel")))


@pytest.fixture
def model(tmp_path):
    path = wb.save(MeanModel().fit(make_recording()).to_dataset(), tmp_path / "model.nc")
    return MeanModel.from_dataset(xr.load_dataset(path))


def test_channels_are_matched_by_name(model):
    recording = make_recording()
    assert model.score(recording.isel(channel=[2, 0, 1])) == model.score(recording)
    assert model.score(make_recording("abcd").assign(signal=recording["signal"])) == model.score(recording)
    table = pd.DataFrame(recording["signal"].values[0], columns=list("abc"))
    assert model.score(table[["c", "b", "a"]]) == model.score(recording)


def test_an_absent_channel_is_missing(model):
    prediction = model.predict(make_recording().sel(channel=["c", "a"]))
    assert prediction["channel"].values.tolist() == ["a", "b", "c"]
    np.testing.assert_array_equal(prediction.sel(channel="b"), model.mean[1])


def test_unnamed_channels_are_matched_by_position(model):
    recording = make_recording()
    assert model.score(recording.drop_vars("channel")) == model.score(recording)
    with pytest.raises(wb.WorkbenchError, match="2 unnamed channels, but the model has 3"):
        model.score(recording.drop_vars("channel").isel(channel=[0, 1]))


def test_numeric_labels_match_their_text():
    schema = RecordingSchema.from_recording(make_recording([7, 8, 9]))
    aligned = schema.align(make_recording(["9", "7", "8"]))
    np.testing.assert_allclose(aligned["signal"].mean(["trial", "time"]), [10, 20, 0], atol=0.5)


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (make_recording("xyz"), "the recording has x, y, z, and the model has a, b, c"),
        (make_recording("aab"), "names a are repeated"),
        (make_recording(interval=0.05), "interval is 0.05 s, but the model's is 0.02 s"),
        (make_recording(units="ms"), "interval is 2e-05 s"),
        (make_recording(units="year"), "interval is 0.02 year"),
    ],
)
def test_a_mismatch_names_both_sides(model, recording, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        model.predict(recording)


def test_the_same_interval_is_accepted_in_other_units(model):
    assert model.score(make_recording(interval=20, units="ms")) == model.score(make_recording())


def test_equivalent_units_and_labels_are_accepted():
    model = MeanModel().fit(make_recording([1, 2]))
    assert model.score(make_recording([1.0, 2.0], units="seconds")) == model.score(make_recording([1, 2]))


def test_decimated_steps_are_refused():
    recording = make_recording(interval=1, units="steps")
    with pytest.raises(wb.WorkbenchError, match="is 2 steps, but the model's is 1 steps"):
        MeanModel().fit(recording).score(recording.isel(time=slice(None, None, 2)))


def test_a_newer_model_format_is_named(model):
    with pytest.raises(wb.WorkbenchError, match="model has format 2, but this release reads up to 1"):
        MeanModel.from_dataset(model.to_dataset().assign_attrs(model_format=2))


def test_parameters_follow_scikit_learn():
    model = MeanModel(0.5).fit(make_recording())
    assert clone(model).get_params() == {"shrinkage": 0.5, "name": "mean"}
    assert not hasattr(clone(model), "mean")
    with pytest.raises(wb.WorkbenchError, match="shrinkage=-1"):
        model.set_params(shrinkage=-1)
    with pytest.raises(wb.WorkbenchError, match="did you mean 'shrinkage'"):
        model.set_params(shrinkag=1)
    assert hasattr(model, "mean")
    assert model.set_params(shrinkage=0.25).shrinkage == model.get_params()["shrinkage"] == 0.25
