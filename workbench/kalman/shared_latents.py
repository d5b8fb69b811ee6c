"""Shared latents with white observation noise, fitted by EM from the principal components."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Backend
from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.kalman.batches import CPU, Task
from workbench.kalman.em import get_free_parameters
from workbench.kalman.fitting import fit_gaussian_models
from workbench.kalman.initialization import initialize_from_pca
from workbench.kalman.model import StateSpace
from workbench.kalman.scaling import Scaler
from workbench.kalman.sequences import Sequences
from workbench.kalman.splits import split_sequences

_STATE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MAX_STATES_FOR_FEW_CHANNELS = 8  # one channel can contain several oscillations, and each needs two states


def get_max_state_count(channel_count: int) -> int:
    return max(channel_count, _MAX_STATES_FOR_FEW_CHANNELS)


def list_state_counts(channel_count: int, transition_count: int) -> list[int]:
    limit = max(1, min(get_max_state_count(channel_count), transition_count // 4))
    return [count for count in _STATE_COUNTS if count <= limit]


def validate_transition_count(data: Sequences, state_count: int) -> None:
    if (actual := data.count_transitions()) < (required := state_count + data.u.shape[2] + 2):
        raise WorkbenchError(
            f"there are too few steps for states={state_count}: "
            f"a fit would have {actual} transitions, and needs {required}"
        )


def _compute_quantization_variance(data: Sequences) -> np.ndarray:
    """Return each channel's rounding variance, Δ²/12, where Δ is the least difference between its values.

    As a noise floor, it stops a nearly silent unit from taking a state for its few spikes.
    """
    differences = (np.diff(np.unique(channel[data.mask.is_valid])) for channel in np.moveaxis(data.y, 2, 0))
    return np.nan_to_num([np.fmin.reduce(values, initial=np.nan) for values in differences]) ** 2 / 12


def _find_best_state_count(scores: dict[int, float], value_count: int) -> int:
    """Return the fewest states whose penalised score is within 0.001 nats per value of the best.

    The penalty, one nat per state over all `value_count` values, stops noise from deciding short recordings.
    """
    penalized = {count: score - count / value_count for count, score in scores.items()}
    return min(count for count, score in penalized.items() if score >= max(penalized.values()) - 1e-3)


class Identifier(NamedTuple):
    """The options of a fit that do not depend on the data or on the number of states."""

    iterations: int
    tolerance: float
    noise: str
    progress: Progress
    backend: Backend = CPU

    @property
    def is_batched(self) -> bool:
        """Whether a search fits all its candidates as one batch, instead of each when it is needed."""
        return self.backend.library == "torch"

    @property
    def em_options(self) -> dict[str, Any]:
        return {"iterations": self.iterations, "tolerance": self.tolerance, "progress": self.progress}

    def select_state_count(self, data: Sequences) -> int:
        """Return the state count with the best log-likelihood on the last quarter of `data`."""
        training, test, first_step = split_sequences(data, held_out_fraction=0.25)
        validate_transition_count(training, 1)
        scaler = Scaler(training)
        training, test = scaler.transform(training), scaler.transform(test)
        is_held_out = test.mask.is_valid & (np.arange(test.y.shape[1]) >= first_step[:, None])
        value_count = max((~np.isnan(test.y[is_held_out])).sum(), 1)
        scores: dict[int, float] = {}
        counts = list_state_counts(training.y.shape[2], training.count_transitions())
        fits = [(training, count, f"Trying {count} states") for count in counts]
        models = self.fit_batch(fits) if self.is_batched else (self.fit_standardized(*fit) for fit in fits)
        for state_count, model in zip(counts, models, strict=True):
            prefix_loglik = model.loglik(test.truncate_trials(first_step)) if first_step.any() else 0
            scores[state_count] = (model.loglik(test) - prefix_loglik) / value_count
            if _find_best_state_count(scores, value_count) not in list(scores)[-2:]:
                break
        return _find_best_state_count(scores, value_count)

    def fit_standardized(self, data: Sequences, state_count: int, stage: str) -> StateSpace:
        return self.fit_batch([(data, state_count, stage)])[0]

    def fit_batch(self, fits: Sequence[tuple[Sequences, int, str]]) -> list[StateSpace]:
        """Return a model for each of `fits`: z-scored data, a state count and the name of its stage."""
        tasks = []
        for data, state_count, stage in fits:
            min_noise = _compute_quantization_variance(data)
            start = initialize_from_pca(data, state_count, self.noise == "full", min_noise)
            # A few trials cannot determine P0, and EM would shrink it to 0.
            free = get_free_parameters(start, ["P0"] if len(data.y) <= 2 * state_count else [])
            tasks.append(Task(start, data, stage, free, min_noise))
        return fit_gaussian_models(tasks, self.backend, **self.em_options)
