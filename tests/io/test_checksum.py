"""A damaged netCDF file gives an error, and an edited one opens."""

import h5py
import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.test_formats import STORED
from workbench.io import netcdf


@pytest.fixture
def result_path(tmp_path):
    return wb.save(wb.load(STORED / "kalman.nc"), tmp_path / "fit.nc")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_zeroed_bytes_are_detected_at_every_offset(result_path, is_chunked):
    if is_chunked:
        wb.save(wb.load(result_path).chunk(), result_path)
    content = result_path.read_bytes()
    for offset in np.linspace(0, len(content) - 64, 200).astype(int):
        if any(content[offset : offset + 64]):
            result_path.write_bytes(content[:offset] + bytes(64) + content[offset + 64 :])
            with pytest.raises(wb.WorkbenchError, match=r"fit\.nc is damaged"):
                wb.load(result_path)


def test_a_result_is_verified_above_the_size_limit_of_recordings(result_path, monkeypatch):
    monkeypatch.setattr(netcdf, "_MAX_VERIFIED_RECORDING_BYTES", 0)
    result_path.write_bytes(result_path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(wb.WorkbenchError, match="is damaged"):
        wb.load(result_path)


@pytest.mark.parametrize("write_dataset", [wb.save, xr.Dataset.to_netcdf])
@pytest.mark.parametrize("read_dataset", [wb.load, xr.load_dataset])
def test_an_edited_result_loads(result_path, read_dataset, write_dataset):
    edited = read_dataset(result_path).assign(extra=1.5).assign_attrs(mouse="m2")
    write_dataset(edited, result_path)
    xr.testing.assert_identical(wb.load(result_path), edited)


def test_a_result_edited_in_place_loads(result_path):
    with h5py.File(result_path, "r+") as file:
        file["forecast_mean"][...] = 7
    assert (wb.load(result_path)["forecast_mean"] == 7).all()
    wb.save(wb.load(result_path), result_path)
    xr.Dataset({"extra": 1.5}).to_netcdf(result_path, mode="a")
    assert wb.load(result_path)["extra"] == 1.5


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_large_recording_is_verified_in_the_parts_that_are_read(tmp_path, monkeypatch, is_lazy):
    monkeypatch.setattr(netcdf, "_MAX_VERIFIED_RECORDING_BYTES", 0)
    signal = np.random.default_rng(0).normal(size=(100_000, 4))
    path = wb.save(wb.load(signal).chunk() if is_lazy else wb.load(signal), tmp_path / "large.nc")
    content = path.read_bytes()
    offset = content.index(signal[90_000].tobytes())
    path.write_bytes(content[:offset] + bytes(64) + content[offset + 64 :])
    np.testing.assert_array_equal(wb.load(path, time_range=(0, 100))["signal"][0], signal[:100])
    with pytest.raises(wb.WorkbenchError, match=r"large\.nc"):
        wb.load(path)
