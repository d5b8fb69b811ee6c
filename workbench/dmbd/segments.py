"""Division of the data into training and held-out segments, and into strata for permutation.

Segments are the rows of an integer array: trial index, start step, stop step.
"""

import math

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.dmbd.data import RawData
from workbench.evaluation.splits import compute_training_lengths

HELD_OUT_FRACTION = 0.4
_MIN_SEGMENT_STEPS, _MAX_STRATUM_SIZE, _MIN_PERMUTATION_COUNT = 4, 4, 100
_MIN_FOLDS = 6


def _select_segments(raw: RawData, segments: np.ndarray) -> RawData:
    """Return each of `segments` as a trial, without those shorter than `_MIN_SEGMENT_STEPS`."""
    trial, start, stop = segments[segments[:, 2] - segments[:, 1] >= _MIN_SEGMENT_STEPS].T
    if not len(trial):
        raise WorkbenchError(
            f"the trials are too short for training and held-out segments of {_MIN_SEGMENT_STEPS} steps"
        )
    index = trial[:, None], np.minimum(start[:, None] + np.arange((stop - start).max()), stop[:, None] - 1)
    return RawData(raw.y[index], raw.u[index], raw.r[index], stop - start)


def split_data(raw: RawData) -> tuple[RawData, RawData]:
    """Return the training data and the held-out data."""
    trials = np.flatnonzero(raw.trial_lengths >= _MIN_SEGMENT_STEPS)
    lengths = raw.trial_lengths[trials]
    split_step = compute_training_lengths(lengths, HELD_OUT_FRACTION)
    # The step before a split is dropped, because its velocity depends on the first held-out step.
    training = np.column_stack([trials, 0 * trials, split_step - (split_step < lengths)])
    held_out = np.column_stack([trials, split_step, lengths])
    return _select_segments(raw, training), _select_segments(raw, held_out)


def _split_into_blocks(raw: RawData, blocks_per_trial: int) -> RawData:
    """Return consecutive blocks as trials. The blocks of one trial have equal lengths."""
    trial, block = np.divmod(np.arange(len(raw.y) * blocks_per_trial), blocks_per_trial)
    length = raw.trial_lengths[trial] // blocks_per_trial
    return _select_segments(raw, np.column_stack([trial, block * length, (block + 1) * length]))


def split_into_folds(raw: RawData) -> RawData:
    """Return the trials, cut into blocks to make `_MIN_FOLDS`, as far as their lengths allow."""
    block_count = min(math.ceil(_MIN_FOLDS / len(raw.y)), raw.trial_lengths.max() // _MIN_SEGMENT_STEPS)
    return _split_into_blocks(raw, max(block_count, math.ceil(2 / len(raw.y))))


def build_strata(raw: RawData) -> tuple[RawData, list[np.ndarray]]:
    """Return data, and strata of their trials within which an independent part is exchangeable.

    A stratum holds trials of similar length. If those allow too few permutations, it is a pair of adjacent
    blocks of time. More blocks would not be exchangeable for a slow process, such as a random walk.
    """
    trial_count, _, part_count, _ = raw.y.shape
    if part_count < 2:
        raise WorkbenchError("the recording has only 1 part")
    order = np.argsort(-raw.trial_lengths, kind="stable")
    strata = np.array_split(order, math.ceil(trial_count / _MAX_STRATUM_SIZE))
    required_bits = math.log2(_MIN_PERMUTATION_COUNT) / (part_count - 1)
    if sum(math.log2(math.factorial(len(trials))) for trials in strata) < required_bits:
        raw = _split_into_blocks(raw, 2 * math.ceil(required_bits / trial_count))
        strata = list(np.arange(len(raw.y)).reshape(-1, 2))

    # Lengths and missing values are equalised, or simultaneous gaps would count as coupling.
    y, lengths = raw.y.astype(float), raw.trial_lengths.copy()
    for trials in strata:
        is_missing = np.isnan(y[trials]) | np.isnan(raw.r[trials]).any(axis=3, keepdims=True)
        y[trials], lengths[trials] = (
            np.where(is_missing.any(axis=0), np.nan, y[trials]),
            lengths[trials].min(),
        )
    if np.isnan(y).all():
        raise WorkbenchError("no part is observed at the same step of the held-out segments")
    return raw._replace(y=y, trial_lengths=lengths), strata
