"""The files in format1/ must decode for ever. If a test here fails, fix the code: never write them again."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from workbench.spikes import decode, decompress

FIXTURE_DIRECTORY = Path(__file__).with_name("format1")


def generate_noise(*shape):
    """Return hashed integers, which depend on no library's random generator."""
    x = np.arange(1, np.prod(shape) + 1, dtype=np.uint64).reshape(shape)
    for multiplier in (0x9E3779B97F4A7C15, 0xD1342543DE82EF95, 0xAF251AF3B0F025B5):
        x = x * np.uint64(multiplier)
        x ^= x >> np.uint64(31)
    return x


def build_counts():
    """Sparse, dense, coupled, periodic, saturated and huge counts; written in blocks of 5,000 steps."""
    x, step = generate_noise(12_000, 40), np.arange(12_000)
    values = (x % 4000 < np.arange(40)).astype(np.uint64)
    values[:, 1] = x[:, 1] % 5 == 0
    values[:, 2] = step % 37 == 0
    values[:, 3] = 1
    values[:4000, 4] = x[:4000, 4] % 3 * (x[:4000, 5] % 4)
    values[:1000, 5] = 20 + x[:1000, 6] % 17 + x[:1000, 7] % 17
    values[:130, 6] = x[:130, 8] >> (step[:130] % 64).astype(np.uint64)
    values[130, 6] = 2**64 - 1
    values[:, 30] = np.roll(values[:, 12], 5)
    values[:, 39] = np.roll(values[:, 20], -8)
    return values


def build_wide():
    return generate_noise(3, 33_000) % 500 == 0


def build_long():
    values = np.zeros(2_500_000, np.int16)
    values[[0, 1, 9, 700, 90_000, 2_400_000, -1]] = 1, 2, 1, 300, 1, 1, 4
    return values


def build_recording():
    signal, length = (generate_noise(3, 50, 2) % 7 // 3).astype(np.float32), np.array([50, 0, 21])
    signal[np.arange(50) >= length[:, None]] = np.nan
    time = (4397_000 + np.arange(50) + np.arange(50) % 3 / 64) / 1000
    return xr.Dataset(
        {
            "signal": (("trial", "time", "channel"), signal, {"units": "spikes per bin"}),
            "behaviour": (("trial", "time", "variable"), generate_noise(3, 50, 1) % 100 / 8),
        },
        {
            "time": ("time", time, {"units": "s"}),
            "channel": ["CA1 µ", "unit 2"],
            "length": ("trial", length),
            "condition": ("trial", ["left", "right", "left"]),
        },
        {"credit": "Made up."},
    )


def build_regular():
    time = np.round(0.5 + 0.02 * np.arange(300), 12)
    signal = (generate_noise(1, 300, 3) % 9 == 0).astype(np.uint8)
    return xr.Dataset(
        {"signal": (("trial", "time", "channel"), signal)}, {"time": time, "channel": [7, 8, 3]}
    )


@pytest.mark.parametrize("build", [build_counts, build_wide, build_long])
def test_arrays_of_format_1_decode(build):
    np.testing.assert_array_equal(
        decode((FIXTURE_DIRECTORY / f"{build.__name__.removeprefix('build_')}.spk").read_bytes()),
        build(),
        strict=True,
    )


@pytest.mark.parametrize("build", [build_recording, build_regular])
def test_recordings_of_format_1_decode(build):
    restored = decompress(FIXTURE_DIRECTORY / f"{build.__name__.removeprefix('build_')}.spk")
    del restored.attrs["source"]
    xr.testing.assert_identical(restored, build())
