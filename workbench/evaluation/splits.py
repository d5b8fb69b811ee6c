"""Division of a recording into training and held-out steps."""

import numpy as np

MIN_TRIALS_TO_HOLD_OUT = 4


def compute_training_lengths(trial_lengths: np.ndarray, held_out_fraction: float) -> np.ndarray:
    """Return each trial's number of training steps. Its remaining steps are held out.

    The last trials are held out whole. With fewer than MIN_TRIALS_TO_HOLD_OUT, the end of each trial is.
    """
    if (trial_count := len(trial_lengths)) < MIN_TRIALS_TO_HOLD_OUT:
        return trial_lengths - np.ceil(held_out_fraction * trial_lengths).astype(int)
    training_count = trial_count - max(1, round(held_out_fraction * trial_count))
    return np.where(np.arange(trial_count) < training_count, trial_lengths, 0)
