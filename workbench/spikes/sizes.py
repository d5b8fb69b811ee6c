"""Compressed sizes with the spike codec, and with general-purpose compressors at high settings."""

import lzma

import numpy as np
import zstandard

from workbench.core.threads import map_in_threads
from workbench.spikes.codec import encode
from workbench.spikes.labels import CODEC, XOR, XZ_BITS, XZ_INTERVALS, ZSTD_BITS

_MAX_DENSE_COUNT_BINS = 1 << 20
_MAX_SPARSE_OCCUPANCY = 1 / 8  # below this, xz and zstd do better on intervals than on one count per bin


def compress_xz(data: bytes) -> bytes:
    """Compress as xz -9e does. Limiting the dictionary to the data's size avoids 700 MB of tables."""
    size = min(max(len(data), 4096), 1 << 26)
    return lzma.compress(
        data, filters=[{"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": size}]
    )


def compress_zstd(data: bytes) -> bytes:
    """Compress as zstd -19 does."""
    return zstandard.compress(data, 19)


def pack_bits(raster: np.ndarray) -> bytes:
    """Return a (time, channel) raster in channel-major order, with eight bins in each byte."""
    return np.packbits(np.ascontiguousarray(raster.T)).tobytes()


def _find_occupied_bins(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the step and channel of each nonzero bin, in channel-major order."""
    step, channel = np.divmod(np.flatnonzero(counts), counts.shape[1])
    order = np.argsort(channel.astype(np.min_scalar_type(counts.shape[1])), kind="stable")  # a radix sort
    return step[order], channel[order]


def encode_intervals(raster: np.ndarray) -> bytes:
    """Return the inter-spike intervals of a (time, channel) raster in channel-major order, as varints."""
    step, channel = _find_occupied_bins(raster)
    remainder = np.diff(channel * len(raster) + step, prepend=0)
    digits = np.empty((len(remainder), 1 + int(remainder.max(initial=0)).bit_length() // 7), np.uint8)
    for column in digits.T:
        column[:] = (remainder & 127) | (remainder > 127) << 7
        remainder >>= 7
    is_used = digits > 0
    is_used[:, 0] = True
    return digits[is_used].tobytes()


def measure_raster_sizes(raster: np.ndarray, errors: np.ndarray) -> dict[str, int]:
    """Measure the compressed size of a binary raster with each compressor.

    Parameters
    ----------
    raster : numpy.ndarray of bool, shape (time, channel)
        Whether each bin holds a spike.
    errors : numpy.ndarray, shape (time, channel)
        The online prediction XOR `raster`, from `predict_and_xor`.

    Returns
    -------
    dict
        Sizes in bytes, by compressor name.
    """
    bits = pack_bits(raster)
    compressors = {
        XOR: lambda: compress_zstd(pack_bits(errors)),
        ZSTD_BITS: lambda: compress_zstd(bits),
        XZ_BITS: lambda: compress_xz(bits),
        XZ_INTERVALS: lambda: compress_xz(encode_intervals(raster)),
        CODEC: lambda: encode(raster),
    }
    return dict(
        zip(
            compressors,
            map_in_threads(lambda compress: len(compress()), list(compressors.values())),
            strict=True,
        )
    )


def measure_count_sizes(counts: np.ndarray) -> dict[str, int]:
    """Measure the compressed size of spike counts with each compressor.

    xz and zstd get the better of two layouts: one count for each bin, or intervals and then the nonzero
    counts. The first is skipped for large, sparse counts, where it is slow and loses.

    Parameters
    ----------
    counts : numpy.ndarray, shape (time, channel)
        Non-negative whole numbers.

    Returns
    -------
    dict
        Sizes in bytes, by compressor name.
    """
    nonzero_counts = counts[_find_occupied_bins(counts)]
    layouts = [encode_intervals(counts) + nonzero_counts.tobytes()]
    if counts.size <= _MAX_DENSE_COUNT_BINS or len(nonzero_counts) > _MAX_SPARSE_OCCUPANCY * counts.size:
        layouts.append(counts.T.tobytes())
    return {
        "counts, zstd": min(len(compress_zstd(data)) for data in layouts),
        "counts, xz": min(len(compress_xz(data)) for data in layouts),
        CODEC: len(encode(counts)),
    }
