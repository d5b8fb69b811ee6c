"""The spike codec beside xz and zstd, and the online predictor beside dense NumPy."""

import lzma

import numpy as np
import zstandard

import workbench as wb
from benchmarks._timing import format_duration, measure_seconds, print_table
from tests.spikes.reference import compute_reference_probabilities
from workbench.spikes import SpikePredictor, decode, encode, predict_and_xor
from workbench.spikes.sizes import (
    CODEC,
    XZ_BITS,
    XZ_INTERVALS,
    compress_xz,
    compress_zstd,
    encode_intervals,
    measure_raster_sizes,
    pack_bits,
)

CHANNEL_COUNTS = (32, 64, 128, 256, 512, 1024)
RECORDINGS = {
    "Track, 1 ms, first 900 s": ("linear-track-spikes.csv", {"bin_width": 0.001, "time_range": (4397, 5297)}),
    "Track, 20 ms": ("linear-track-spikes.csv", {"bin_width": 0.02}),
    "units.nwb, 1 ms": ("units.nwb", {"bin_width": 0.001}),
    "Reach, 100 ms": ("reach.nc", {}),
}


def generate_noise(step_count, channel_count, density=0.02):
    return np.random.default_rng(channel_count).random((step_count, channel_count)) < density


def load_counts(data, **options):
    counts = np.concatenate(wb.load(data, **options)["signal"].values)
    return counts[~np.isnan(counts[:, 0])].astype(np.uint8)


def measure_throughput(call, bins):
    """Return millions of bins a second."""
    return bins / measure_seconds(call, repeats=5, budget=0.5) / 1e6


def build_size_row(name, raster):
    sizes = measure_raster_sizes(raster, predict_and_xor(raster)[0])
    savings = (f"{1 - sizes[CODEC] / sizes[peer]:.1%}" for peer in (XZ_BITS, XZ_INTERVALS))
    return name, *(f"{size:,}" for size in sizes.values()), *savings


def unpack_bits(data, raster):
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=raster.size)
    return np.ascontiguousarray(bits.reshape(raster.shape[::-1]).T)


def build_peer_row(name, raster):
    codec_data = encode(raster)
    xz_data = compress_xz(pack_bits(raster))
    zstd_data = compress_zstd(pack_bits(raster))
    assert np.array_equal(decode(codec_data), raster)
    calls = [
        lambda: encode(raster),
        lambda: compress_xz(pack_bits(raster)),
        lambda: compress_zstd(pack_bits(raster)),
        lambda: compress_xz(encode_intervals(raster)),
        lambda: decode(codec_data),
        lambda: unpack_bits(lzma.decompress(xz_data), raster),
        lambda: unpack_bits(zstandard.decompress(zstd_data), raster),
    ]
    return name, *(f"{measure_throughput(call, raster.size):,.0f}" for call in calls)


def measure_reference_throughput(raster):
    """Time enough steps that the initial copy of the weights is negligible."""
    prefix = raster[: max(40, 2**21 // raster.shape[1] ** 2)]
    weights = SpikePredictor(raster.shape[1]).weights
    weights = np.ascontiguousarray(weights)
    return measure_throughput(lambda: compute_reference_probabilities(prefix, weights), prefix.size)


def build_codec_row(name, counts, reference_throughput):
    data = encode(counts)
    speeds = (
        measure_throughput(lambda: encode(counts), counts.size),
        measure_throughput(lambda: decode(data), counts.size),
    )
    return (
        name,
        *(f"{speed:,.0f}" for speed in speeds),
        f"{reference_throughput:.3g}",
        f"{min(speeds) / reference_throughput:,.0f}×",
    )


def build_predictor_row(channel_count, reference_throughput):
    raster, predictor = generate_noise(2**20 // channel_count, channel_count), SpikePredictor(channel_count)
    batch = measure_throughput(lambda: predictor.run(raster), raster.size)
    stepwise = measure_throughput(
        lambda: [predictor.update(step) for step in raster[:1000]], 1000 * channel_count
    )
    times = (f"{channel_count / speed:,.2f}" for speed in (reference_throughput, batch, stepwise))
    return (
        channel_count,
        *times,
        f"{batch / reference_throughput:.0f}×",
        f"{stepwise / reference_throughput:.0f}×",
    )


def build_slider_row(example):
    recording = wb.load(example)
    return example, format_duration(measure_seconds(lambda: wb.run("spikes", recording, progress=False)))


def run(options):
    counts = {
        "Grasshopper, 1 ms": load_counts("grasshopper"),
        "Simulated chains": load_counts("spiking-population"),
    }
    if options.recordings:
        counts |= {
            name: load_counts(options.recordings / file, **read_options)
            for name, (file, read_options) in RECORDINGS.items()
        }
    rasters = {name: values > 0 for name, values in counts.items()} | {
        "Noise, 2%, 64 channels": generate_noise(20_000, 64)
    }
    methods = ["XOR, zstd", "Bits, zstd", "Bits, xz", "Intervals, xz", "Codec"]
    print_table(
        ["Binary raster (bytes)", *methods, "Under bits, xz", "Under intervals, xz"],
        (build_size_row(*item) for item in rasters.items()),
    )
    print_table(
        [
            "Million bins/s",
            "Encode",
            "Bits, xz",
            "Bits, zstd",
            "Intervals, xz",
            "Decode",
            "Bits, xz",
            "Bits, zstd",
        ],
        (build_peer_row(*item) for item in rasters.items()),
    )

    reference_throughput = {
        channel_count: measure_reference_throughput(generate_noise(2048, channel_count))
        for channel_count in CHANNEL_COUNTS
    }
    cases = [
        (f"2%, {n} channels", generate_noise(2**23 // n, n), reference_throughput[n]) for n in CHANNEL_COUNTS
    ]
    cases += [("50%, 32 channels", generate_noise(2**15, 32, 0.5), reference_throughput[32])]
    cases += [
        (
            f"Poisson counts of mean {mean}, 32 channels",
            np.random.default_rng(0).poisson(mean, (2**14, 32)),
            reference_throughput[32],
        )
        for mean in (1, 20)
    ]
    cases += [
        (f"{name}, counts", values, measure_reference_throughput(values[:5000] > 0))
        for name, values in counts.items()
    ]
    print_table(
        ["Million bins/s", "Encode", "Decode", "NumPy predictor", "Slower way over NumPy"],
        (build_codec_row(*case) for case in cases),
    )
    print_table(
        ["Channels at 2%", "NumPy (µs a step)", "`run`", "`update`", "`run` speed-up", "`update` speed-up"],
        (build_predictor_row(*item) for item in reference_throughput.items()),
    )
    print_table(
        ["Computing after a slider moves", "Time"],
        map(build_slider_row, ("spiking-population", "grasshopper")),
    )
