"""The spike study: predict each bin from the past, score the predictions, and compare compressed sizes."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count
from workbench.core.progress import Progress
from workbench.core.recording import get_trial_lengths
from workbench.core.study import Score
from workbench.core.validation import validate_size
from workbench.evaluation.comparison import describe_paired_comparison, estimate_ratios
from workbench.evaluation.conclusions import describe_comparison
from workbench.spikes.adaptive import STEP_SIZES, AdaptivePredictor
from workbench.spikes.baseline import MIN_TRAINING_STEPS, compute_glm_bits
from workbench.spikes.chunks import format_bin_location, get_count_signal, iterate_chunks
from workbench.spikes.codec import encode
from workbench.spikes.counts import find_nonzero_bins
from workbench.spikes.history import SpikeHistory
from workbench.spikes.model import CONCATENATED_TIME_UNITS, SpikePredictor
from workbench.spikes.scores import ScoreAccumulator, compute_constant_rate_bits
from workbench.spikes.settings import Settings
from workbench.spikes.sizes import (
    CODEC,
    XOR,
    XZ_BITS,
    XZ_INTERVALS,
    ZSTD_BITS,
    compress_xz,
    encode_intervals,
    measure_count_sizes,
    measure_raster_sizes,
)

MAX_CHANNELS = 4096
_LOG_LOSS, _SIZE = "log loss in bits per spike", "compressed size in bytes"
_SECOND_HALF_LOG_LOSS = f"second-half {_LOG_LOSS}"
_TOTAL_SIZE = f"{_SIZE} of the whole recording"
_PREDICTOR, _GLM = "online predictor", "GLM fitted to the first half"
_WINDOW_STEPS = 2000
_CHUNK_BINS = 1 << 18
_MAX_COMPARED_BINS, _MAX_COMPARED_SPIKES = 1 << 22, 1 << 18  # xz and zstd take seconds beyond these


def _concatenate_counts(recording: xr.Dataset) -> np.ndarray:
    """Return the validated counts of all trials, concatenated without padding, in the narrowest dtype."""
    signal, trial_lengths = get_count_signal(recording), get_trial_lengths(recording)
    channel_count, source = signal.sizes["channel"], Path(recording.attrs.get("source", "the recording")).name
    if channel_count > MAX_CHANNELS:
        raise WorkbenchError(
            f"{source} has {channel_count} channels, and the predictor's limit is {MAX_CHANNELS}; "
            "select some with channels=, or if time is the last axis, say so with dims="
        )
    validate_size((trial_lengths.sum(), channel_count), source, 2)
    counts, done = np.zeros((trial_lengths.sum(), channel_count), np.uint8), 0
    for trial, start, rows in iterate_chunks(signal.data, trial_lengths, _CHUNK_BINS // channel_count):
        step, channel, count = find_nonzero_bins(rows, 0, partial(format_bin_location, signal, trial, start))
        required_dtype = np.min_scalar_type(count.max(initial=0))
        counts = counts.astype(np.promote_types(counts.dtype, required_dtype), copy=False)
        counts[done + step, channel], done = count, done + len(rows)
    if not counts.any():
        raise WorkbenchError(f"{source} holds no spikes, so there is nothing to predict")
    return counts


def _select_window(recording: xr.Dataset, raster: np.ndarray) -> tuple[slice, tuple]:
    """Return the steps that end at the last spike, and their time coordinate."""
    last = len(raster) - int(raster.ravel()[::-1].argmax()) // raster.shape[1]
    trial_starts = np.cumsum(get_trial_lengths(recording)) - get_trial_lengths(recording)
    trial_start, first = trial_starts[trial_starts < last][-1], max(0, last - _WINDOW_STEPS)
    if trial_start == 0 or last - trial_start >= _WINDOW_STEPS // 10:
        first, time = max(first, trial_start), recording["time"]
        return slice(first, last), ("time", time.values[first - trial_start : last - trial_start], time.attrs)
    return slice(first, last), ("time", np.arange(first, last), {"units": CONCATENATED_TIME_UNITS})


def _build_size_variables(
    counts: np.ndarray, raster: np.ndarray, errors: np.ndarray, scores: ScoreAccumulator
) -> dict[str, tuple]:
    spikes = np.concatenate([[0], np.cumsum(scores.spikes.sum(axis=1))])
    steps_at_spike_limit = int(np.interp(_MAX_COMPARED_SPIKES, spikes, scores.edges))
    step_count = max(1, min(_MAX_COMPARED_BINS // counts.shape[1], steps_at_spike_limit))
    counts = counts[:step_count]
    sizes = measure_raster_sizes(raster[:step_count], errors[:step_count])
    total_size = sizes[CODEC] if step_count == len(raster) else len(encode(raster))
    variables = {
        "compressor": ("compressor", list(sizes)),
        "size": ("compressor", list(sizes.values()), {"units": "bytes"}),
        "total_size": ((), total_size, {"units": "bytes"}),
    }
    # Only the strongest baseline can stand for the others, and only this one is fast on a long raster.
    if step_count < len(raster) and sizes[XZ_INTERVALS] <= min(sizes[XZ_BITS], sizes[ZSTD_BITS]):
        variables["total_interval_size"] = (), len(compress_xz(encode_intervals(raster))), {"units": "bytes"}
    if counts.max() > 1:
        sizes = measure_count_sizes(counts)
        variables["count_compressor"] = "count_compressor", list(sizes)
        variables["count_size"] = "count_compressor", list(sizes.values()), {"units": "bytes"}
    return variables | {"compared_steps": ((), len(counts))}


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    counts = _concatenate_counts(recording)
    raster, (step_count, channel_count) = counts > 0, counts.shape
    design = SpikeHistory.from_raster(raster, get_trial_lengths(recording), settings.history)
    predictor = (
        AdaptivePredictor(design, raster)
        if settings.learning_rate is None
        else SpikePredictor(
            channel_count, settings.history, settings.learning_rate, settings.threshold, settings.seed
        )
    )
    scores = ScoreAccumulator(step_count, channel_count, int(np.count_nonzero(raster)))
    window, time = _select_window(recording, raster)
    errors, window_probability = np.empty_like(raster), np.empty(raster[window].shape, np.float32)
    done, chunk_steps = 0, _CHUNK_BINS // channel_count
    for stop in np.cumsum(get_trial_lengths(recording)):
        if isinstance(predictor, SpikePredictor):
            predictor.clear_history()
        while done < stop:
            chunk = slice(done, min(done + chunk_steps, stop))
            p = (
                predictor.run(raster[chunk])
                if isinstance(predictor, SpikePredictor)
                else predictor.advance(chunk.stop - done)
            )
            scores.add(done, raster[chunk], p)
            errors[chunk] = raster[chunk] ^ (p > settings.threshold)
            if (first := max(done, window.start)) < (last := min(chunk.stop, window.stop)):
                window_probability[first - window.start : last - window.start] = p[first - done : last - done]
            progress("Predicting", done := chunk.stop, step_count)

    progress("Compressing", 0, 1)
    constant_bits = compute_constant_rate_bits(scores.spikes, np.diff(scores.edges)[:, None])
    bins, expected, observed = scores.compute_calibration().T
    likelihood = np.where(
        raster[window], window_probability, np.maximum(1 - window_probability, 2e-9)
    )  # float32 can round p to 1
    variables = {
        "counts": (("time", "channel"), counts[window].copy()),
        "probability": (("time", "channel"), window_probability),
        "surprise": (("time", "channel"), -np.log2(likelihood), {"units": "bits"}),
        "spikes": (("period", "channel"), scores.spikes),
        "spike_count": ((), counts.sum(dtype=float)),
        "model_bits": ("period", scores.bits, {"units": "bits"}),
        "constant_bits": ("period", constant_bits, {"units": "bits"}),
        "calibration_bins": ("level", bins.astype(np.int64)),
        "calibration_predicted": ("level", expected / bins),
        "calibration_observed": ("level", observed / bins),
        "accuracy": ((), 1 - np.count_nonzero(errors) / errors.size),
        "weights": (("lag", "source", "channel"), predictor.weights_by_lag),
        "bias": ("channel", predictor.bias),
        **_build_size_variables(counts, raster, errors, scores),
    }
    if scores.edges[half := len(scores.bits) // 2] >= MIN_TRAINING_STEPS:
        glm_bits = compute_glm_bits(design, raster, scores.edges[half:].tolist(), progress)
        variables["glm_bits"] = "period", np.r_[np.full(half, np.nan), glm_bits], {"units": "bits"}
    names, lags = recording["channel"].values, ("lag", np.arange(1, settings.history + 1), {"units": "bins"})
    coords = {"time": time, "channel": names, "source": names, "period_end": ("period", scores.edges[1:])}
    return xr.Dataset(variables, coords | {"lag": lags})


def _select_second_half(result: xr.Dataset) -> xr.Dataset:
    return result.isel(period=slice(result.sizes["period"] // 2, None))


def _compute_gain(result: xr.Dataset, variable: str = "model_bits") -> float:
    """Return the log-likelihood gain of `variable` over a constant rate, in bits per spike."""
    saved_bits = result["constant_bits"].values.sum() - result[variable].values.sum()
    return float(saved_bits / max(result["spikes"].values.sum(), 1))


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    """Return the key figures. Results from before 0.3.0 lack `spike_count`, `total_size` and `glm_bits`."""
    size, second_half = result["size"].to_series(), _select_second_half(result)
    return {
        "spikes": float(result.get("spike_count", result["spikes"].sum())),
        "bits_per_spike_gained": _compute_gain(result),
        "gained_in_second_half": _compute_gain(second_half),
        **(
            {"fitted_GLM_in_second_half": _compute_gain(second_half, "glm_bits")}
            if "glm_bits" in result
            else {}
        ),
        "compressed_bytes": float(result.get("total_size", size[CODEC])),
        "%_under_xz_on_bits": 100 * (1 - size[CODEC] / size[XZ_BITS]),
        "%_under_xz_on_intervals": 100 * (1 - size[CODEC] / size[XZ_INTERVALS]),
    }


def _score_log_loss(result: xr.Dataset, metric: str) -> tuple[list[Score], dict[str, float]]:
    """Return the scores, and the 95% margin of each one's difference from the predictor's."""
    names = {"model_bits": _PREDICTOR, "constant_bits": "constant rate"}
    if metric == _SECOND_HALF_LOG_LOSS and "glm_bits" in result:
        names["glm_bits"] = _GLM
    bits = np.array([result[variable].values for variable in names])
    losses, low, high, margins = estimate_ratios(bits, result["spikes"].values.sum(axis=1)).values()
    if metric == _LOG_LOSS:  # learning dominates the first periods, so periods are not exchangeable
        low = high = margins = np.full(len(names), np.nan)
    scores = [
        Score(name, "model" if name == _PREDICTOR else "baseline", metric, *estimate)
        for name, *estimate in zip(names.values(), losses, low, high, strict=True)
    ]
    return scores, dict(zip(names.values(), margins, strict=True))


def _score_sizes(size: xr.DataArray, metric: str) -> list[Score]:
    sizes = dict(zip(size[size.dims[0]].values.tolist(), size.values.tolist(), strict=True))
    models = [Score(name, "model", metric, sizes.pop(name)) for name in (CODEC, XOR) if name in sizes]
    return models + [Score(name, "baseline", metric, value) for name, value in sizes.items()]


def _score_total_sizes(result: xr.Dataset) -> list[Score]:
    if "total_interval_size" not in result:
        return []
    return [
        Score(CODEC, "model", _TOTAL_SIZE, result["total_size"].item()),
        Score(XZ_INTERVALS, "baseline", _TOTAL_SIZE, result["total_interval_size"].item()),
    ]


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return the predictor's scores beside a constant rate and a GLM, and the codec's beside xz and zstd."""
    return [
        *_score_log_loss(result, _LOG_LOSS)[0],
        *_score_log_loss(_select_second_half(result), _SECOND_HALF_LOG_LOSS)[0],
        *_score_sizes(result["size"], _SIZE),
        *(_score_sizes(result["count_size"], f"{_SIZE}, with counts") if "count_size" in result else []),
        *_score_total_sizes(result),
    ]


def describe_conclusion(result: xr.Dataset) -> str:
    """Return one sentence on the predictor's log loss, and one on the size of the binary raster."""
    scores, compared_steps = compute_scores(result), int(result["compared_steps"])
    size = describe_comparison(scores, _SIZE)
    if "total_interval_size" in result:
        size = describe_comparison(scores, _TOTAL_SIZE)
    elif compared_steps < result["period_end"].values[-1]:
        size = f"{size.removesuffix('.')}, on the first {format_count(compared_steps, 'bin')}."
    periods, metric = (
        (_select_second_half(result), _SECOND_HALF_LOG_LOSS) if "glm_bits" in result else (result, _LOG_LOSS)
    )
    return f"{describe_paired_comparison(*_score_log_loss(periods, metric))} {size}"


def describe_methods(result: xr.Dataset) -> str:
    settings, step_count = json.loads(result.attrs["settings"]), int(result["period_end"][-1])
    compared_steps = int(result["compared_steps"])
    extent = "the whole raster" if compared_steps == step_count else f"the first {compared_steps:,} bins"
    rule = (
        f"AdaGrad at {len(STEP_SIZES)} step sizes, averaged for each channel by their likelihood so far"
        if settings["learning_rate"] is None
        else f"gradient descent at a rate of {settings['learning_rate']:g}"
    )
    baseline = (
        "As a baseline, the same regression was fitted to the first half with a ridge penalty, chosen on "
        "the last fifth of that half, and scored on the second half with its weights fixed. "
        if "glm_bits" in result
        else ""
    )
    return (
        f"For {format_count(result.sizes['channel'], 'channel')}, firing in each of {step_count:,} bins "
        f"was predicted by logistic regression on the last {settings['history']} bins of all channels, "
        f"learned online by {rule}. Every bin was "
        "predicted before it was learned from, and the history was cleared between trials. A bin with "
        "several spikes counted as one spike. The gain is the log-likelihood over that of each channel's "
        f"mean rate, in bits per spike. {baseline}"
        f"Sizes include headers and are for {extent}, range-coded under the codec's own adaptive integer "
        "model and compressed by xz -9e and zstd -19."
        + " The codec and xz on intervals were also run on the whole raster."
        * ("total_interval_size" in result)
    )
