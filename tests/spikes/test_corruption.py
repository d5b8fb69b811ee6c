"""A damaged file gives an error, and never wrong spikes."""

import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.core.errors import WorkbenchError
from workbench.spikes import Reader, Writer, decode
from workbench.spikes.archive import Archive

COUNTS = np.random.default_rng(0).poisson([0.05, 0.5, 30], (90, 3))


def encode_counts(**options):
    with Writer(file := io.BytesIO(), 3, block_steps=32, **options) as writer:
        writer.write(COUNTS)
    return file.getvalue()


@pytest.fixture(scope="module")
def valid_data():
    return encode_counts(channel_names="abc")


def recompute_file_checksum(data):
    """Return `data` with a valid file checksum, so that the corruption reaches the decoder."""
    return bytes(data[:-4]) + struct.pack("<I", zlib.crc32(data[:-4]))


def test_every_truncation_extension_and_flipped_bit_is_refused(valid_data):
    assert np.array_equal(decode(valid_data), COUNTS)
    flipped = [
        valid_data[:i] + bytes([valid_data[i] ^ 1 << bit]) + valid_data[i + 1 :]
        for i in range(len(valid_data))
        for bit in range(8)
    ]
    for data in [
        *(valid_data[:size] for size in range(len(valid_data))),
        valid_data + b"\0",
        valid_data + valid_data,
        *flipped,
    ]:
        with pytest.raises(WorkbenchError, match=r"damaged|not compressed spikes"):
            Reader(io.BytesIO(data))


@settings(max_examples=600)
@given(
    st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=12), st.booleans()), min_size=1, max_size=3)
)
def test_corruption_with_a_valid_file_checksum_never_yields_wrong_spikes(valid_data, edits):
    data = bytearray(valid_data)
    for position, replacement, keeps_length in edits:
        position %= len(data)
        data[position : position + (len(replacement) if keeps_length else 3)] = replacement
    blocks = [COUNTS[:0]]
    with contextlib.suppress(WorkbenchError):
        blocks.extend(Reader(io.BytesIO(recompute_file_checksum(data))))
        assert sum(map(len, blocks)) == len(COUNTS)
    decoded = np.concatenate(blocks)
    assert np.array_equal(decoded, COUNTS[: len(decoded)])


@given(
    st.binary(min_size=1, max_size=300) | st.sampled_from([b"\0" * 999, b"\xff" * 999]), st.integers(1, 3000)
)
def test_arbitrary_streams_raise_without_crashing(stream, steps):
    data = struct.pack("<4sBBIIIII", b"\x89SPK", 1, 4, 40, steps, 0, len(stream), 0) + stream
    with pytest.raises(WorkbenchError, match="do not match their checksum"):
        decode(recompute_file_checksum(data + struct.pack("<QI", steps, 0)))


@pytest.mark.parametrize(
    ("layout", "position", "value", "message"),
    [
        ("<Q", -12, 2**64 - 1, "claims 18,446,744,073,709,551,615 steps"),
        ("<Q", -12, 10**6, "claims 1,000,000 steps"),
        ("<Q", -12, 64, "holds more than its header claims"),
        ("<I", 6, 2**32 - 1, "claims blocks"),
        ("<I", 10, 2**32 - 1, "claims blocks"),
        ("<I", 10, 0, "claims blocks"),
        ("<I", 14, 2**32 - 1, "more than a file of this size"),
        ("<B", 4, 2, "format 2.*upgrade"),
        ("<B", 4, 0, "claims format 0"),
    ],
)
def test_invalid_headers_are_rejected(valid_data, layout, position, value, message):
    data = bytearray(valid_data)
    struct.pack_into(layout, data, position, value)
    with pytest.raises(WorkbenchError, match=message):
        decode(recompute_file_checksum(data))


def test_a_shape_beyond_memory_is_refused_before_any_decoding():
    data = (
        struct.pack("<4sBBIII", b"\x89SPK", 1, 4, 4096, 4096, 0)
        + bytes(9000)
        + struct.pack("<QI", 4096_000, 0)
    )
    with pytest.raises(WorkbenchError, match="too large for memory"):
        decode(recompute_file_checksum(data))


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": [10**12, 10**12, 3]},
        {"shape": "abc"},
        {"channel_names": ["a"]},
        {"recording": []},
        *(
            {
                "recording": {
                    "sizes": sizes,
                    "attrs": {},
                    "signal": {},
                    "skips_padding": skips,
                    "variables": {},
                }
            }
            for sizes in ({"trial": 10**12, "time": 90, "channel": 3}, {"trial": 1, "time": 90, "channel": 4})
            for skips in (True, False)
        ),
    ],
)
def test_inconsistent_descriptions_are_rejected(layout):
    with pytest.raises(WorkbenchError):
        Archive(Reader(io.BytesIO(encode_counts(layout=layout))))
