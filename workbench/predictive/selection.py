"""The split of a recording, and the choice of a temporal network on its validation steps."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import Diverged, WorkbenchError
from workbench.core.progress import Progress
from workbench.core.recording import get_valid_step_mask
from workbench.evaluation.splits import MIN_TRIALS_TO_HOLD_OUT, compute_training_lengths
from workbench.predictive.baselines import AutoregressionSettings, score_autoregression
from workbench.predictive.learning import compute_rms
from workbench.predictive.sensory_filter import SensoryFilter
from workbench.predictive.settings import Settings
from workbench.predictive.temporal_model import TemporalNetwork

VALIDATION_FRACTION = 0.2

_MAX_VALIDATION_WINDOWS = 64
_WINDOW_STEPS = 32  # each validation window has this many warm-up steps, then as many scored steps
_REFIT_FRACTION = 0.25  # of the epochs that validation chose
_ERROR_RATIO_TOLERANCE = 1.02  # by which the first candidate may trail, since it divides surprise best


class Trials(NamedTuple):
    """A (trial, time, channel) signal, and the number of steps in each trial."""

    y: np.ndarray
    length: np.ndarray

    @property
    def is_valid(self) -> np.ndarray:
        return get_valid_step_mask(self.length, self.y.shape[1])

    @property
    def zero_padded(self) -> np.ndarray:
        """The signal with zero padding, which filters faster than NaN and cannot affect valid steps."""
        return np.where(self.is_valid[..., None], self.y, 0.0)

    def select_training(self, fraction: float) -> "Trials":
        """Return the trials, or their leading steps, that remain when `fraction` is held out."""
        length = compute_training_lengths(self.length, fraction)
        if len(length) < MIN_TRIALS_TO_HOLD_OUT:
            return Trials(self.y[:, : length.max()], length)
        trial_count = np.count_nonzero(compute_training_lengths(np.ones_like(length), fraction))
        return Trials(self.y[:trial_count], length[:trial_count])


def get_held_out_mask(data: Trials, fraction: float) -> np.ndarray:
    """Return the (trial, time) mask of held-out steps that have a value and a previous step."""
    training_lengths = compute_training_lengths(data.length, fraction)
    is_after_training = np.arange(data.y.shape[1]) >= np.maximum(training_lengths, 1)[:, None]
    if not (is_scored := is_after_training & data.is_valid & ~np.isnan(data.y).all(axis=2)).any():
        raise WorkbenchError(
            "the last part of the recording has no values to test on; trim it, or raise held_out"
        )
    return is_scored


def split_training_steps(data: Trials, training: Trials) -> tuple[np.ndarray, np.ndarray]:
    """Return the (trial, time) masks of the steps of `data` that are fitted, and of those that validate."""
    is_fitted = training.select_training(VALIDATION_FRACTION).is_valid
    fitted, validated = (
        np.pad(mask, [(0, size - length) for size, length in zip(data.y.shape, mask.shape, strict=False)])
        for mask in (is_fitted, get_held_out_mask(training, VALIDATION_FRACTION))
    )
    return fitted, validated


class Candidate(NamedTuple):
    network: TemporalNetwork
    averaged: bool
    sensory_filter: SensoryFilter | None
    evaluate: Callable[[], dict[str, Any]]  # the network's current validation metrics

    @property
    def validation_error(self) -> float:
        return self.network.history["error"].min()


def _subtract_own_past(data: Trials, sensory_filter: SensoryFilter | None) -> Trials:
    return data if sensory_filter is None else Trials(data.y - sensory_filter.predict(data.y), data.length)


def _build_windows(is_validated: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return the (window, step) trial and time indices of validation windows, and the scored steps' mask."""
    trial, step = np.nonzero(is_validated)
    window_count, step_count = min(_MAX_VALIDATION_WINDOWS, len(step) // 8 + 1), is_validated.shape[1]
    selected = np.unique(np.linspace(0, len(step) - 1, window_count).astype(int))
    offsets = np.arange(min(2 * _WINDOW_STEPS, step_count))
    start = np.clip(step[selected] - _WINDOW_STEPS, 0, step_count - len(offsets))[:, None]
    index = tuple(np.broadcast_arrays(trial[selected, None], start + offsets))
    return index, is_validated[index] & ((offsets >= _WINDOW_STEPS) | (start == 0))


def _create_network(channel_count: int, settings: Settings) -> TemporalNetwork:
    hidden, rules = (settings.hidden or [32, 8])[::-1], settings.get_rule_overrides()
    if rules:
        rules |= {"exact": False, "adaptive": settings.inference_rate is None}
    activation = "linear" if settings.activation == "auto" else settings.activation
    return TemporalNetwork(
        [*hidden, channel_count], activation=activation, precision=[*[10] * len(hidden), 3],
        seed=settings.seed, device=settings.device, dtype="float64", **rules,
    )  # fmt: skip


def select_network(
    training: Trials, autoregressions: list[AutoregressionSettings], settings: Settings, progress: Progress
) -> Candidate:
    """Return the network with the lowest validation error. `autoregressions` are ranked from the best.

    The first candidate has averaged updates and no sensory filter. The other three are trained only if it
    diverges or trails the best autoregression.
    """
    is_fitted, is_validated = split_training_steps(training, training)
    index, is_scored = _build_windows(is_validated)
    window_index, step_index = (indices[:: -(-is_scored.sum() // 64)] for indices in np.nonzero(is_scored))

    def train_candidate(averaged: bool, sensory_filter: SensoryFilter | None) -> Candidate:
        network, data = (
            _create_network(training.y.shape[2], settings),
            _subtract_own_past(training, sensory_filter),
        )
        if sensory_filter is not None:
            # Start from small predictions, since little remains to be predicted.
            network.set(-1, weights=0.1 * network.copy_parameters()[f"weights_{len(network.sizes) - 1}"])
        fitting, windows = data.select_training(VALIDATION_FRACTION), data.zero_padded[index]

        def evaluate() -> dict[str, Any]:
            filtered = network.filter(windows)
            previous = [values[window_index, step_index - 1] for values in filtered.values]
            return {
                "error": compute_rms((filtered.prediction - windows)[is_scored]),
                "angle": network.compute_angles(None, windows[window_index, step_index], previous=previous),
            }

        stage = (
            "Network" + ", averaged updates" * averaged + ", sensory filter" * (sensory_filter is not None)
        )
        network.fit(
            fitting.y, lengths=fitting.length, averaged=averaged, evaluate=evaluate, monitor="error",
            progress=progress, stage=stage, **settings.get_training_options(),
        )  # fmt: skip
        return Candidate(network, averaged, sensory_filter, evaluate)

    try:
        first = train_candidate(True, None)
    except Diverged:
        candidates = [first := train_candidate(False, None)]
    else:
        baseline = autoregressions[0].fit(training.y, is_fitted)
        baseline_error = score_autoregression(baseline, training.y, index[0][is_scored], index[1][is_scored])
        if first.validation_error < _ERROR_RATIO_TOLERANCE * baseline_error:
            return first
        candidates = [first]
    per_channel = next(candidate for candidate in autoregressions if candidate.per_channel)
    sensory_filter = SensoryFilter(per_channel.fit(training.y, is_fitted))
    for options in [(False, None)] * first.averaged + [(True, sensory_filter), (False, sensory_filter)]:
        with contextlib.suppress(Diverged):
            candidates.append(train_candidate(*options))
    best = min(candidates, key=lambda candidate: candidate.validation_error)
    return first if first.validation_error < _ERROR_RATIO_TOLERANCE * best.validation_error else best


def refit_network(candidate: Candidate, training: Trials, settings: Settings, progress: Progress) -> int:
    """Continue training with the validation steps included, as the baselines do. Return the epoch count.

    The error on those steps should then fall. If it does not, the parameters are restored and the count is 0.
    """
    network, history, error_limit = candidate.network, candidate.network.history, candidate.validation_error
    epochs = max(1, round(_REFIT_FRACTION * (history["error"].argmin() + 1)))
    data, parameters = _subtract_own_past(training, candidate.sensory_filter), network.copy_parameters()
    try:
        network.fit(
            data.y, lengths=data.length, averaged=candidate.averaged, epochs=epochs, batch=settings.batch,
            learning_rate=settings.learning_rate / 2, progress=progress, stage="Network, on all steps",
        )  # fmt: skip
        has_improved = candidate.evaluate()["error"] < error_limit
    except Diverged:
        has_improved = False
    if not has_improved:
        network._trainer.load_parameters(parameters)
    network.history = history
    return epochs if has_improved else 0
