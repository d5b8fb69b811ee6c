import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy.stats import bernoulli, poisson

import workbench as wb
from workbench.core.errors import WorkbenchError
from workbench.spikes import Reader, Writer, codec, decode, encode
from workbench.spikes.sizes import compress_xz, encode_intervals, pack_bits

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9)


def assert_round_trip(counts):
    restored = decode(encode(counts))
    assert restored.dtype.name == counts.dtype.name
    assert np.array_equal(restored, counts)


@given(hnp.arrays(hnp.unsigned_integer_dtypes() | hnp.boolean_dtypes(), SHAPES))
def test_unsigned_arrays_round_trip(counts):
    assert_round_trip(counts)
    assert_round_trip(counts.T)


@given(hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes(), SHAPES, elements=st.integers(0, 127)))
def test_whole_numbers_of_any_dtype_round_trip(counts):
    assert_round_trip(counts)


@given(st.integers(0, 2**32), st.floats(0, 1), st.integers(0, 64), st.integers(1, 400), st.integers(1, 70))
def test_streaming_is_independent_of_chunk_boundaries(seed, density, bits, block_steps, channels):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 2**bits, (300, channels), np.uint64) * (rng.random((300, channels)) < density**3)
    files = io.BytesIO(), io.BytesIO()
    for file, split_indices in zip(files, ([], np.sort(rng.integers(0, 300, 5))), strict=True):
        with Writer(file, channels, np.uint64, block_steps=block_steps) as writer:
            for chunk in np.split(counts, split_indices):
                writer.write(chunk)
    assert files[0].getvalue() == files[1].getvalue()
    assert np.array_equal(np.concatenate(list(Reader(files[0]))), counts)
    assert np.array_equal(decode(files[0].getvalue()), counts)


@pytest.mark.parametrize("value", [0, 1, 255, 2**31, 2**53 + 1, 2**63, 2**63 + 1, 2**64 - 1])
def test_silent_and_saturated_rasters_are_small(value):
    counts = np.full((3000, 3), value, np.uint64)
    assert_round_trip(counts)
    assert len(encode(counts)) < (100 if value < 256 else 1.2 * counts.nbytes)


@pytest.mark.parametrize("shape", [(0, 5), (10**9, 0), (2, 70_000), (2_200_000, 1)])
def test_extreme_shapes(shape):
    assert_round_trip(np.random.default_rng(0).random(shape) < 1e-3)


def test_lists_keep_their_largest_integers():
    assert decode(encode([[2**64 - 1, 0]])).tolist() == [[2**64 - 1, 0]]
    assert decode(encode(np.array([2**63 + 1, 1], object))).tolist() == [2**63 + 1, 1]
    assert_round_trip(np.array([2.0**64 - 2048, 1.0]))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([[0, 1], [0, -1]], "step 1, channel 1 is negative"),
        ([[0.5]], "fractional"),
        ([[np.nan]], "missing"),
        (np.ma.masked_equal([[1, 2]], 2), "channel 1 is missing"),
        (np.array([[np.inf]]), "too large"),
        (np.array([[2.0**64]]), "too large"),
        *((invalid, "whole numbers") for invalid in ([[2**64]], [[None]], [["1"]], [[1j]], [[1], [1, 2]])),
        (np.broadcast_to(False, (2, 10**8)), "time must be the first axis"),
    ],
)
def test_invalid_counts_are_rejected(counts, message):
    with pytest.raises(WorkbenchError, match=message):
        encode(counts)


def test_writer_rejects_overflow_wrong_shape_and_writes_after_close():
    writer = Writer(io.BytesIO(), 2, np.uint8)
    for counts, message in (([[256, 0]], "cannot hold"), ([[1, 2, 3]], r"not \(time, 2\)")):
        with pytest.raises(WorkbenchError, match=message):
            writer.write(counts)
    writer.close()
    with pytest.raises(WorkbenchError, match="closed"):
        writer.write([1, 0])


def test_an_interrupted_writer_keeps_its_finished_blocks(monkeypatch):
    counts, run_coder = np.random.default_rng(0).poisson(1, (64, 2)), codec._run_coder

    def run_and_interrupt(*args, **kwargs):
        run_coder(*args, **kwargs)
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Writer(file := io.BytesIO(), 2, block_steps=32) as writer:
        writer.write(counts[:32])
        monkeypatch.setattr(codec, "_run_coder", run_and_interrupt)
        writer.write(counts[32:])
    with pytest.warns(UserWarning, match="incomplete.*after 32 steps"):
        assert np.array_equal(decode(file.getvalue()), counts[:32])


@pytest.mark.filterwarnings("ignore:.*incomplete")
def test_only_an_interrupted_writer_marks_its_file_as_incomplete():
    with Writer(complete_file := io.BytesIO(), 2) as writer:
        writer.write([1, 0])
    with pytest.raises(KeyboardInterrupt), Writer(interrupted_file := io.BytesIO(), 2) as writer:
        writer.write([1, 0])
        raise KeyboardInterrupt
    assert (Reader(complete_file).is_complete, Reader(interrupted_file).is_complete) == (True, False)
    assert Reader(interrupted_file).read().tolist() == [[1, 0]]


def test_an_attachment_is_kept_without_a_description():
    with Writer(file := io.BytesIO(), 2, attachment=b"probe\nmap") as writer:
        writer.write([1, 0])
    assert Reader(file).attachment == b"probe\nmap"


@pytest.mark.parametrize("key", ["shape", "recording", "channel_names", "bin_width"])
def test_reserved_metadata_keys_are_rejected(key):
    with pytest.raises(WorkbenchError, match=f"about= cannot have the key '{key}'"):
        Writer(file := io.BytesIO(), 2, about={key: "square"})
    assert not file.getvalue()
    Writer(file, 2, about={f"arena_{key}": "square"}).close()
    assert Reader(file).about == {f"arena_{key}": "square"}


def test_names_and_bin_width_are_kept():
    reader = Reader(io.BytesIO(encode(np.eye(2), channel_names=["µ\n1", "=b"], bin_width=0.02)))
    assert (reader.shape, reader.channel_names, reader.bin_width) == ((2, 2), ["µ\n1", "=b"], 0.02)
    with pytest.raises(WorkbenchError, match="1 channel_names for 2"):
        encode(np.eye(2), channel_names=["a"])


def test_memory_does_not_grow_with_the_recording(tmp_path):
    chunk = np.random.default_rng(0).random((2**14, 64)) < 1e-3

    def measure_peak_memory(chunk_count):
        tracemalloc.start()
        with (tmp_path / "long.spk").open("w+b") as file:
            with Writer(file, 64, bool) as writer:
                for _ in range(chunk_count):
                    writer.write(chunk)
            assert sum(map(np.count_nonzero, Reader(file))) == chunk_count * chunk.sum()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1)
    assert measure_peak_memory(120) < 1.05 * measure_peak_memory(12)


@pytest.mark.parametrize(
    "distribution", [bernoulli(0.003), bernoulli(0.1), bernoulli(0.9), poisson(0.5), poisson(20)]
)
def test_noise_costs_little_more_than_its_entropy(distribution):
    counts = distribution.rvs((int(1e4 / min(distribution.entropy(), 1)), 4), random_state=0)
    bits = -distribution.logpmf(counts).sum() / np.log(2)
    assert 0.999 < 8 * len(encode(counts)) / bits < 1.04


def test_delayed_channel_copies_add_under_five_percent():
    spikes = np.random.default_rng(0).random((50_000, 6)) < 0.02
    copies = np.hstack([spikes, np.roll(spikes[:, [3, 0, 5]], 4, axis=0)])
    assert len(encode(copies)) < 1.05 * len(encode(spikes))


def test_intervals_are_varints():
    raster = np.zeros((400, 2), bool)
    raster[[0, 5, 305], 0] = raster[3, 1] = True
    assert encode_intervals(raster) == bytes([0, 5, 0xAC, 0x02, 98])


def assert_beats_xz(raster):
    size = len(encode(raster))
    assert size <= 0.9 * len(compress_xz(pack_bits(raster)))
    assert size <= 0.98 * len(compress_xz(encode_intervals(raster)))


@pytest.mark.parametrize("name", ["grasshopper", "spiking-population"])
def test_the_examples_beat_xz(name):
    assert_beats_xz(np.concatenate(wb.load(name)["signal"].values) > 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear-track-spikes.csv", {"bin_width": 0.001, "time_range": (4397, 5297)}),
        ("linear-track-spikes.csv", {"bin_width": 0.02}),
        ("units.nwb", {"bin_width": 0.001}),
        ("reach.nc", {}),
    ],
)
def test_real_recordings_beat_xz(recordings, name, options):
    counts = np.concatenate(wb.load(recordings / name, **options)["signal"].values)
    counts = counts[~np.isnan(counts[:, 0])]
    assert_beats_xz(counts > 0)
    assert_round_trip(counts)
