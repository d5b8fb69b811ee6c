"""Division of a recording into training and held-out steps, for the backtest and for cross-validation."""

from typing import NamedTuple

import numpy as np

from workbench.evaluation.splits import MIN_TRIALS_TO_HOLD_OUT, compute_training_lengths
from workbench.kalman.sequences import Sequences

FOLD_COUNT = 4
_MAX_FOLD_STEPS, _MAX_FOLD_VALUES = 20_000, 2**21  # over all folds
_CONTEXT_STEPS = 64  # filtered before a held-out block, and not scored


class Split(NamedTuple):
    training: Sequences
    test: Sequences  # the held-out steps, after any that precede them in their trial
    first_held_out_step: np.ndarray  # (test trial,)

    def find_origins(self) -> tuple[np.ndarray, ...]:
        """Return the (trial, step) indices in `test` whose next step is held out."""
        next_step = np.arange(self.test.y.shape[1]) + 1
        return np.nonzero(
            (next_step >= self.first_held_out_step[:, None]) & (next_step < self.test.trial_lengths[:, None])
        )


def split_sequences(data: Sequences, held_out_fraction: float) -> Split:
    """Hold out the last trials or, where there are few, the end of each."""
    if len(data.y) < MIN_TRIALS_TO_HOLD_OUT:
        training_lengths = compute_training_lengths(data.trial_lengths, held_out_fraction)
        return Split(data.truncate_trials(training_lengths), data, training_lengths)
    # Unit lengths count the training trials, empty ones included.
    training_count = compute_training_lengths(np.ones(len(data.y), int), held_out_fraction).sum()
    test = data.select_trials(slice(training_count, None))
    return Split(data.select_trials(slice(training_count)), test, np.zeros(len(test.y), int))


def make_folds(data: Sequences) -> list[Split]:
    """Return folds that each hold out every FOLD_COUNT-th block, of the latest blocks if there are many.

    A block is a whole trial, unless the trials are few or that trial is long.
    """
    lengths = data.trial_lengths
    has_few_trials = np.count_nonzero(lengths) < MIN_TRIALS_TO_HOLD_OUT
    max_steps = min(_MAX_FOLD_STEPS, _MAX_FOLD_VALUES // data.y.shape[2])
    max_length = lengths.max() / FOLD_COUNT if has_few_trials else 2 * lengths[lengths > 0].mean()
    block_counts = np.ceil(lengths / max(2, min(max_length, max_steps // FOLD_COUNT))).astype(int)
    trial = np.repeat(np.arange(len(lengths)), block_counts)
    block = np.arange(len(trial)) - (block_counts.cumsum() - block_counts)[trial]
    start, stop = (index * lengths[trial] // block_counts[trial] for index in (block, block + 1))
    is_recent = (stop - start)[::-1].cumsum()[::-1] <= max_steps
    trial, start, stop = trial[is_recent], start[is_recent], stop[is_recent]
    context = np.minimum(start, _CONTEXT_STEPS)
    # The backtest of a few trials never forecasts from a trial's first steps, so the folds do not either.
    first_step = np.where(start > 0, context, has_few_trials * np.minimum(stop // 4, _CONTEXT_STEPS))
    fold_index = np.arange(len(trial)) % FOLD_COUNT
    return [
        Split(
            data.gather_blocks(trial[~is_held_out], start[~is_held_out], stop[~is_held_out]),
            data.gather_blocks(trial[is_held_out], (start - context)[is_held_out], stop[is_held_out]),
            first_step[is_held_out],
        )
        for is_held_out in (fold_index == index for index in range(min(FOLD_COUNT, len(trial))))
    ]
