"""The binary decisions that describe a block of spikes, and the features that predict them.

Channels are coded in order. After each spike, three types of decision locate the next:

- span: whether the next span of bins holds a spike. Spans double in width while the channel is silent.
- split: which half of that span holds its first spike, repeated down to one bin.
- count: the bin's excess, which is its spike count minus one.

So the cost is proportional to the spikes, not the bins. The features come from the channel's history, and
from two sources among the channels already coded: their sum (the population) and one partner channel.
A source is (cumulative counts, mean rate). A `context` is (coder, stream, channel state, population,
partner, parameter tables).

The encoder and the decoder are the same code. The decoder ignores the `true_step` and `true_excess`
arguments, and reads each decision from the stream.
"""

from typing import Any

import numpy as np

from workbench.core.compilation import jit
from workbench.spikes.format1.arithmetic import (
    CODER_DTYPE,
    ONE,
    PROBABILITY_SCALE,
    clip,
    code_bit,
    code_bits,
    finish_coder,
    floor_log2,
    jit_inline,
    log2,
    logistic,
    start_coder,
)
from workbench.spikes.format1.mixer import BIAS_DTYPE, WEIGHT_BITS, WEIGHTS_DTYPE, code_decision

PARTNER_COUNT, LAG_COUNT = 32, 16  # a partner is one of the last 32 channels, delayed by -8 to 7 bins

_DECAY_SHIFTS = (0, 3, 5, 7, 10)  # a channel's rate is averaged over about 2 ** shift spikes
_SPAN_CLASS_COUNT = 20  # one class for each doubling of the silence; longer silences share the last
_MAX_SILENT_BINS = 1 << 40
_MAX_TRACKED_EXCESS = 1 << 28
_SATURATION_LOGIT = 7 * ONE  # above this prior logit, the mixer is bypassed
_MAX_BUCKETS = 12  # beyond these, a count is escape-coded as raw bits
_MAX_CHANNEL_STATES = 1 << 15  # further channels reuse the states of earlier ones

_SCALAR_FIELDS = (
    "silent_bins",  # empty bins since the last spike
    "last_interval",  # empty bins before the last spike
    "previous_interval",  # empty bins before the spike before that
    "spike_count",  # saturates at 64
    "last_excess",  # in 256ths, like its three moving averages below
    "fast_mean",
    "slow_mean",
    "mean_deviation",
    "population_log_odds",  # of a spike in the channels coded earlier in this block
    "partner_offset",  # the number of channels between this one and its partner
    "partner_lag",
    "partner_gain",  # ONE if the encoder chose the partner, otherwise 0
)
# Exponentially decaying sums, one for each decay shift: spikes in 65,536ths and intervals in 256ths.
_SUM_FIELDS = ("spike_sums", "log_spike_sums", "interval_sums")
_CHANNEL_DTYPE = np.dtype(
    [(name, np.int64) for name in _SCALAR_FIELDS]
    + [(name, np.int64, len(_DECAY_SHIFTS)) for name in _SUM_FIELDS]
)

# The offset of each decision type (span, split, count) in each parameter table, and the table's size.
# Shared weights are indexed by span class, split level and bucket.
_SPAN_WEIGHTS, _SPLIT_WEIGHTS, _COUNT_WEIGHTS, _WEIGHTS_SIZE = 0, 20, 44, 52
# Shared biases are indexed by prior logit, split level, and (mean excess, bucket).
_SPAN_SHARED_BIAS, _SPLIT_SHARED_BIAS, _COUNT_SHARED_BIAS, _SHARED_BIAS_SIZE = 0, 64, 88, 88 + 8 * 8
# Channel biases are indexed by span class, (span class, node in the first three splits), and bucket.
_SPAN_CHANNEL_BIAS, _SPLIT_CHANNEL_BIAS = 0, _SPAN_CLASS_COUNT
_COUNT_CHANNEL_BIAS, _CHANNEL_BIAS_SIZE = 9 * _SPAN_CLASS_COUNT, 9 * _SPAN_CLASS_COUNT + 8

_INITIAL_SPAN_WEIGHTS = (0, 0, 10, -4, 4, 2, 0, 0, 0, 0, 10, 10, 10, 10, 0, 0)  # in 64ths
_INITIAL_SPLIT_WEIGHTS = (0, 20, 10, 10, 0, 0)
_INITIAL_COUNT_WEIGHTS = (64, 20, 0, 0, 0, 0, 0, 0)


def create_model_state(channel_count: int) -> tuple[np.ndarray, ...]:
    """Return the initial coder state, channel states and mixer parameters."""
    channel_count = min(channel_count, _MAX_CHANNEL_STATES)
    shared_weights = np.zeros(_WEIGHTS_SIZE, WEIGHTS_DTYPE)
    for rows, initial_weights in (
        (slice(_SPAN_WEIGHTS, _SPLIT_WEIGHTS), _INITIAL_SPAN_WEIGHTS),
        (slice(_SPLIT_WEIGHTS, _COUNT_WEIGHTS), _INITIAL_SPLIT_WEIGHTS),
        (slice(_COUNT_WEIGHTS, _WEIGHTS_SIZE), _INITIAL_COUNT_WEIGHTS),
    ):
        weights = np.array(initial_weights, np.int64) << (WEIGHT_BITS - 6)
        shared_weights["values"][rows, : len(weights)] = weights
    channel_weights = np.zeros((channel_count, 3), WEIGHTS_DTYPE)
    channel_biases = np.zeros((channel_count, _CHANNEL_BIAS_SIZE), BIAS_DTYPE)
    return (
        np.zeros(1, CODER_DTYPE),
        np.zeros(channel_count, _CHANNEL_DTYPE),
        shared_weights,
        channel_weights,
        np.zeros(_SHARED_BIAS_SIZE, BIAS_DTYPE),
        channel_biases,
    )


@jit_inline
def _clamp_unsigned(excess: int, limit: int) -> int:
    return excess if 0 <= excess < limit else limit  # values from 2 ** 63 are negative as int64


@jit_inline
def _compute_activity(source: Any, start: int, stop: int, margin: int) -> int:
    """Return log2(observed / expected spikes) of `source` from `start - margin` to `stop + margin`."""
    cumulative, rate = source
    start, stop = max(start - margin, 0), min(stop + margin, len(cumulative) - 1)
    observed = cumulative[np.uint64(stop)] - cumulative[np.uint64(start)]
    return log2(observed * ONE + ONE) - log2((rate * (stop - start) >> 16) + ONE)


@jit_inline
def _has_spikes(source: Any, start: int, stop: int) -> bool:
    return source[0][np.uint64(stop)] > source[0][np.uint64(start)]


@jit_inline
def _estimate_log_odds(channel: Any, timescale: int, silent_bins: int) -> int:
    """Return the log odds of a spike in one bin after `silent_bins`, with pseudocounts of half a bin."""
    return (
        channel.log_spike_sums[timescale]
        - log2(channel.interval_sums[timescale] + silent_bins * ONE + ONE // 2)
        + 7 * ONE
    )


@jit_inline
def _code_span(context: Any, start: int, width: int, span_class: int, logit: int, true_step: int) -> bool:
    """Code whether a span holds a spike. `logit` is the prior, from the channel's longest timescale."""
    coder, stream, channel, population, partner, tables = context
    shared_weights, channel_weights, shared_biases, channel_biases = tables
    silent_bins, stop = channel.silent_bins, start + width
    if silent_bins == 0 and logit > _SATURATION_LOGIT:
        return code_bit(coder, stream, logistic(logit), true_step < stop)
    silence_at_midpoint, log_odds = silent_bins + width // 2, logit - log2(width)
    has_repeat = silent_bins <= channel.last_interval < silent_bins + width
    features = (
        ONE // 4,
        # The shorter timescales and the population's rate, relative to the prior.
        clip(_estimate_log_odds(channel, 0, silence_at_midpoint) - log_odds, 8 * ONE) >> 1,
        clip(channel.population_log_odds - log_odds, 2 * ONE),
        clip(_estimate_log_odds(channel, 1, silence_at_midpoint) - log_odds, 4 * ONE),
        clip(_estimate_log_odds(channel, 2, silence_at_midpoint) - log_odds, 4 * ONE),
        clip(_estimate_log_odds(channel, 3, silence_at_midpoint) - log_odds, 4 * ONE),
        min(log2((channel.last_excess + channel.fast_mean >> 1) + ONE) - 8 * ONE, 3 * ONE),
        clip(logit + 2 * ONE, 4 * ONE) >> 2,
        # Whether this span would repeat the last interval: approximately, and exactly.
        max(ONE - abs(log2(channel.last_interval + 1) - log2(silence_at_midpoint + 1)), 0),
        (2 * has_repeat - 1)
        * ONE
        * (channel.last_interval == channel.previous_interval and channel.last_interval > 0),
        _compute_activity(population, start, stop, 0),
        _compute_activity(population, start, stop, 1),
        _compute_activity(population, start, stop, 10),
        _compute_activity(population, start, stop, 150),
        (2 * _has_spikes(partner, start, stop) - 1) * channel.partner_gain
        + _compute_activity(partner, start, stop, 0),
        _compute_activity(partner, start, stop, 10),
    )
    bias_index = _SPAN_SHARED_BIAS + (clip(logit, 8 * ONE - 1) >> 7) + 16 + 32 * (width > 1)
    parameters = (
        shared_weights[_SPAN_WEIGHTS + span_class],
        channel_weights[0],
        shared_biases[bias_index],
        channel_biases[_SPAN_CHANNEL_BIAS + span_class],
    )
    return code_decision(coder, stream, true_step < stop, logit, features, parameters)


@jit_inline
def _compute_contrast(source: Any, start: int, middle: int, stop: int, margin: int) -> int:
    return _compute_activity(source, start, middle, margin) - _compute_activity(source, middle, stop, margin)


@jit_inline
def _code_spike_step(
    context: Any, start: int, width: int, span_class: int, logit: int, true_step: int
) -> int:
    """Code the step of a span's first spike by bisection, and return it."""
    coder, stream, channel, population, partner, tables = context
    shared_weights, channel_weights, shared_biases, channel_biases = tables
    repeat_step, stop, node = start + channel.last_interval - channel.silent_bins, start + width, 1
    repeat_gain = ONE * (2 if channel.last_interval == channel.previous_interval else 0)
    # A high rate favours the first half. Regular firing favours the half nearer the mean interval.
    early_prior = 4 * ONE >> min(max(2 * ONE - logit, 0) // ONE, 16)
    log_mean_interval = -_estimate_log_odds(channel, 2, 0)
    interval_start = start - channel.silent_bins
    interval_gain = 16 * ONE * width // (channel.silent_bins + width)
    while stop - start > 1:
        middle, level = (start + stop) >> 1, floor_log2(stop - start - 1)
        partner_side = (
            1 if _has_spikes(partner, start, middle) else -np.int64(_has_spikes(partner, middle, stop))
        )
        features = (
            ONE // 4,
            _compute_contrast(population, start, middle, stop, 0),
            _compute_contrast(population, start, middle, stop, 1 + ((stop - start) >> 1)),
            _compute_contrast(partner, start, middle, stop, 0),
            repeat_gain * (np.int64(start <= repeat_step < middle) - np.int64(middle <= repeat_step < stop)),
            early_prior,
            channel.partner_gain * partner_side,
            clip((log2(middle - interval_start) - log_mean_interval) * interval_gain >> 8, 2 * ONE) >> 1,
        )
        bias = channel_biases[_SPLIT_CHANNEL_BIAS + (8 * span_class + node if node < 8 else 0)]
        parameters = (
            shared_weights[_SPLIT_WEIGHTS + level],
            channel_weights[1],
            shared_biases[_SPLIT_SHARED_BIAS + level],
            bias,
        )
        split_logit = log2(middle - start) - log2(stop - middle)
        if code_decision(coder, stream, true_step < middle, split_logit, features, parameters):
            stop, node = middle, 2 * node
        else:
            start, node = middle, 2 * node + 1
        early_prior, interval_gain = early_prior >> 1, interval_gain >> 1
    return start


@jit_inline
def _code_excess(context: Any, step: int, true_excess: int) -> int:
    """Code a bin's excess: its side of the mean, its bucket in unary, then its offset in the bucket."""
    coder, stream, channel, population, partner, tables = context
    shared_weights, channel_weights, shared_biases, channel_biases = tables
    centre = channel.slow_mean >> 8
    shift = max(floor_log2(3 * channel.mean_deviation + 1) - 9, 0)
    scale = (1 << 32) // (channel.mean_deviation + ONE // 2)
    boundary = centre * ONE + ONE // 2
    features = (
        clip((channel.slow_mean - boundary) * scale >> 24, 4 * ONE),
        clip((channel.fast_mean - channel.slow_mean) * scale >> 24, 4 * ONE),
        min(log2(channel.silent_bins + 1), 4 * ONE) >> 1,
        clip(log2(channel.mean_deviation + 4) - (8 + shift) * ONE, 6 * ONE) >> 1,
        clip(_estimate_log_odds(channel, 1, 0) - _estimate_log_odds(channel, 4, 0), 4 * ONE) >> 1,
        _compute_activity(population, step, step + 1, 0),
        _compute_activity(population, step, step + 1, 1),
        _compute_activity(partner, step, step + 1, 0),
    )
    bias_offset, biases = _COUNT_SHARED_BIAS + 8 * min(centre, 7), channel_biases[_COUNT_CHANNEL_BIAS:]
    is_above = true_excess > centre or true_excess < 0
    distance = _clamp_unsigned(true_excess, 1 << 62) - centre - 1 if is_above else centre - true_excess
    parameters = shared_weights[_COUNT_WEIGHTS], channel_weights[2], shared_biases[bias_offset], biases[0]
    is_above = code_decision(coder, stream, is_above, 0, features, parameters)
    for bucket in range(_MAX_BUCKETS):
        is_last = not is_above and (bucket + 1) << shift > centre
        if not is_last:
            slot = 1 + min(bucket, 3) if is_above else 5 + min(bucket, 2)
            parameters = (
                shared_weights[_COUNT_WEIGHTS + slot],
                channel_weights[2],
                shared_biases[bias_offset + slot],
                biases[slot],
            )
            is_further = distance >> shift != bucket
            is_last = (
                code_decision(coder, stream, is_further == is_above, 0, features, parameters) != is_above
            )
        if is_last:
            offset = bucket << shift | code_bits(coder, stream, shift, distance)
            return centre + 1 + offset if is_above else centre - offset
    width = 1 + code_bits(coder, stream, 6, floor_log2(true_excess | 1))
    return code_bits(coder, stream, width, true_excess)


@jit_inline
def _update_channel(channel: Any, excess: int) -> None:
    """Update a channel's statistics with a bin that holds `excess` + 1 spikes."""
    for index in range(len(_DECAY_SHIFTS)):
        shift = _DECAY_SHIFTS[index]
        channel.spike_sums[index] += ONE * ONE - (channel.spike_sums[index] >> shift)
        channel.interval_sums[index] += channel.silent_bins * ONE - (channel.interval_sums[index] >> shift)
        channel.log_spike_sums[index] = log2(channel.spike_sums[index] + ONE * ONE // 2) - 15 * ONE
    channel.previous_interval = channel.last_interval
    channel.last_interval = channel.silent_bins
    channel.silent_bins = 0
    channel.last_excess = ONE * _clamp_unsigned(excess, _MAX_TRACKED_EXCESS)
    channel.spike_count = min(channel.spike_count + 1, 64)
    shift, deviation = floor_log2(channel.spike_count), channel.last_excess - channel.slow_mean
    channel.mean_deviation += (
        (abs(deviation) if shift else 0) - channel.mean_deviation + (1 << shift >> 1)
    ) >> shift
    channel.slow_mean += (deviation + (1 << shift >> 1)) >> shift
    channel.fast_mean += (channel.last_excess - channel.fast_mean) >> min(shift, 2)


@jit_inline
def _code_channel(context: Any, has_counts: bool, steps: np.ndarray, excess: np.ndarray) -> int:
    """Code one channel's spikes, and return its number of nonzero bins."""
    coder, _, channel, population, _, _ = context
    start, step_count, spike_index = 0, len(population[0]) - 1, 0
    while start < step_count:
        true_step = steps[spike_index] if spike_index < len(steps) else step_count
        log_silence = floor_log2(2 * channel.silent_bins + 1)
        span_class = min(log_silence, _SPAN_CLASS_COUNT - 1)
        width = min((1 << log_silence) - channel.silent_bins, step_count - start)
        logit = _estimate_log_odds(channel, 4, channel.silent_bins + width // 2) + log2(width)
        if not _code_span(context, start, width, span_class, logit, true_step):
            channel.silent_bins = min(channel.silent_bins + width, _MAX_SILENT_BINS)
            start += width
            continue
        step = _code_spike_step(context, start, width, span_class, logit, true_step)
        channel.silent_bins += step - start
        spike_excess = _code_excess(context, step, excess[spike_index]) if has_counts else 0
        if coder.decoding:
            steps[spike_index], excess[spike_index] = step, spike_excess
        _update_channel(channel, spike_excess)
        start, spike_index = step + 1, spike_index + 1
    return spike_index


@jit_inline
def _add_cumulative_counts(
    totals: np.ndarray, steps: np.ndarray, excess: np.ndarray, lag: int, mask: int
) -> None:
    """Set `totals` to `totals & mask` plus a channel's cumulative counts, delayed by `lag`."""
    start = total = 0
    for index in range(len(steps) + 1):
        stop = max(1, min(steps[index] + lag + 1, len(totals))) if index < len(steps) else len(totals)
        for step in range(np.uint64(start), np.uint64(stop)):
            totals[step] = (totals[step] & mask) + total
        if index < len(steps):
            start, total = stop, total + 1 + _clamp_unsigned(excess[index], 62)


@jit_inline
def _code_partner(coder: Any, stream: np.ndarray, channel: Any, choice: int) -> None:
    """Code a change of partner, if there is one. The initial partner is the preceding channel."""
    current_choice = (
        LAG_COUNT * channel.partner_offset + channel.partner_lag + LAG_COUNT // 2
        if channel.partner_gain
        else -1
    )
    is_new = choice >= 0 and choice != current_choice
    if code_bit(coder, stream, PROBABILITY_SCALE // 64, is_new):
        choice = code_bits(coder, stream, floor_log2(PARTNER_COUNT * LAG_COUNT), choice)
        channel.partner_offset, channel.partner_lag = choice // LAG_COUNT, choice % LAG_COUNT - LAG_COUNT // 2
        channel.partner_gain = ONE


@jit(error_model="numpy", _nrt=False)
def code_block(
    model: Any,
    stream: np.ndarray,
    decoding: bool,
    offsets: np.ndarray,
    steps: np.ndarray,
    excess: np.ndarray,
    partners: np.ndarray,
    cumulative: np.ndarray,
) -> int:
    """Encode a block's spikes to `stream` or decode them from it, and return the stream's length.

    `offsets`, `steps` and `excess` are the fields of a `SparseBlock`. `cumulative` is a zeroed work array
    of shape (2, step_count + 1), for the cumulative counts of the population and of the partner.
    """
    coders, channels, shared_weights, channel_weights, shared_biases, channel_biases = model
    coder, step_count = coders[0], cumulative.shape[1] - 1
    start_coder(coder, stream, decoding)
    has_counts = False
    for index in range(0 if decoding else len(excess)):
        has_counts |= excess[index] != 0
    has_counts = code_bits(coder, stream, 1, np.int64(has_counts)) == 1
    for channel_index in range(len(offsets) - 1):
        slot = channel_index % _MAX_CHANNEL_STATES
        channel = channels[slot]
        tables = (shared_weights, channel_weights[slot], shared_biases, channel_biases[slot])
        _code_partner(coder, stream, channel, -1 if decoding else partners[channel_index])
        partner_index = channel_index - 1 - channel.partner_offset
        partner_range = (
            slice(offsets[partner_index], offsets[partner_index + 1]) if partner_index >= 0 else slice(0, 0)
        )
        _add_cumulative_counts(
            cumulative[1], steps[partner_range], excess[partner_range], channel.partner_lag, 0
        )
        population = cumulative[0], (np.int64(cumulative[0, step_count]) << 24) // step_count
        partner = cumulative[1], (np.int64(cumulative[1, step_count]) << 24) // step_count
        first = offsets[channel_index]
        channel.population_log_odds = log2(2 * first + 1) - log2(2 * (channel_index * step_count - first) + 1)

        context = coder, stream, channel, population, partner, tables
        end = len(steps) if decoding else offsets[channel_index + 1]
        end = first + _code_channel(context, has_counts, steps[first:end], excess[first:end])
        offsets[channel_index + 1] = end
        _add_cumulative_counts(cumulative[0], steps[first:end], excess[first:end], 0, -1)
    return finish_coder(coder, stream)
