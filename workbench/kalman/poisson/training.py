"""Training of the nonlinear readout, on states that were inferred without the values that it predicts.

The gradient and the optimiser use the array API, since importing torch.optim takes longer than a small fit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, Backend, get_namespace, to_numpy
from workbench.evaluation.intervals import compute_t_interval
from workbench.kalman.batches import Task
from workbench.kalman.poisson.em import smooth_for_scoring
from workbench.kalman.poisson.holdout import Holdout, find_validation_segments
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.poisson.readout import Network, Readout, build_features, scale_features
from workbench.kalman.sequences import Sequences
from workbench.kalman.shared_latents import Identifier

_WIDTH, _LAYER_COUNT = 128, 3
_BATCH_SIZE, _EPOCH_COUNT, _MIN_STEPS, _MAX_STEPS = 1024, 8, 200, 2400
_LEARNING_RATE, _WARMUP_FRACTION, _WEIGHT_DECAY = 1e-2, 0.1, 0.3
_GRADIENT_DECAY, _SQUARES_DECAY = 0.9, 0.999  # of Adam's moments
_VALIDATION_PERIOD, _VALIDATION_COUNT = 10, 8
_MAX_GRADIENT_NORM = 1.0


class _Samples(NamedTuple):
    """A sample is one withheld step under one holdout."""

    features: Array  # (sample, feature)
    row: Array  # (sample,): into the flattened (segment, time)
    holdout_index: Array  # (sample,)
    linear_losses: Array  # (validation sample,): of the model's log-linear rates


def _compute_losses(log_rates: Array, counts: Array, is_scored: Array) -> Array:
    """Return each row's negative Poisson log-likelihood, up to a constant."""
    xp = get_namespace(log_rates)
    return ((xp.exp(log_rates) - counts * log_rates) * is_scored).sum(-1, dtype=xp.float64)


def _collect_samples(
    model: PoissonStateSpace, segments: Sequences, holdouts: Sequence[Holdout], is_validation: np.ndarray,
    identifier: Identifier, stage: str,
) -> _Samples:  # fmt: skip
    """Smooth `segments` under each holdout. `is_validation` is a mask of the segments."""
    parts = [(index, part) for index, h in enumerate(holdouts) for part in h.list_truncations(segments)]
    # The CPU holds one masked copy of the segments at a time.
    batch_size, blocks = len(parts) if identifier.is_batched else 1, []
    for start in range(0, len(parts), batch_size):
        identifier.progress(f"{stage}: inferring states", start, len(parts))
        batch = parts[start : start + batch_size]
        tasks = [Task(model, holdouts[index].mask_data(part)) for index, part in batch]
        for (index, part), posterior in zip(
            batch, smooth_for_scoring(tasks, identifier.backend), strict=True
        ):
            is_withheld = holdouts[index].find_steps(part)
            rows = np.ravel_multi_index(is_withheld.nonzero(), segments.y.shape[:2])
            validated = is_withheld & is_validation[:, None]
            rates = model.compute_linear_rates(posterior, part.u, validated).clip(1e-30)
            y = np.minimum(part.y[validated], model.max_counts)
            losses = _compute_losses(np.log(rates), np.fmax(y, 0), ~np.isnan(y) & holdouts[index].units)
            features = build_features(posterior, part.u)[is_withheld]
            blocks.append((features, rows, np.full(len(rows), index), losses))
    return _Samples(*map(np.concatenate, zip(*blocks, strict=True)))


def _initialize_network(feature_count: int, mean_counts: np.ndarray, rng: np.random.Generator) -> Network:
    def draw_weights(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape) / np.sqrt(shape[-2])

    return Network(
        draw_weights(feature_count, _WIDTH),
        draw_weights(_LAYER_COUNT - 1, _WIDTH, _WIDTH),
        np.zeros((_LAYER_COUNT, _WIDTH)),
        draw_weights(_WIDTH, len(mean_counts)) / 10,
        np.log(mean_counts),
    )


class AdamW:
    """AdamW (Loshchilov and Hutter 2019) with a clipped gradient, on a float32 copy of `start`."""

    def __init__(self, start: Network, backend: Backend) -> None:
        self._values = backend.to_device(np.concatenate(start, axis=None, dtype=np.float32))
        self._mean, self._squares = (backend.xp.zeros_like(self._values) for _ in range(2))
        self._xp, self._step_count, stops = backend.xp, 0, np.cumsum([a.size for a in start]).tolist()
        views = (self._values[i - a.size : i].reshape(a.shape) for a, i in zip(start, stops, strict=True))
        self.network, self._decayed = Network(*views), self._values[: stops[-2]]  # all but the output biases

    def update(self, gradients: Sequence[Array], learning_rate: float) -> None:
        """Update `network` in place. `gradients` are in the order of its values."""
        gradient = self._xp.concat([array.reshape(-1) for array in gradients])
        gradient /= ((gradient @ gradient) ** 0.5 / _MAX_GRADIENT_NORM).clip(1, None)
        self._step_count += 1
        self._mean += (1 - _GRADIENT_DECAY) * (gradient - self._mean)
        self._squares += (1 - _SQUARES_DECAY) * (gradient * gradient - self._squares)
        scale = (self._squares / (1 - _SQUARES_DECAY**self._step_count)) ** 0.5 + 1e-8
        self._decayed *= 1 - learning_rate * _WEIGHT_DECAY
        self._values -= learning_rate / (1 - _GRADIENT_DECAY**self._step_count) * self._mean / scale


def _list_learning_rates(step_count: int) -> list[float]:
    """Return a one-cycle schedule: half a cosine up from 4% of the peak, and another down to 0."""
    phase = np.interp(np.linspace(0, 1, step_count), [0, _WARMUP_FRACTION, 1], [-np.arccos(-0.92), 0, np.pi])
    return (_LEARNING_RATE * (1 + np.cos(phase)) / 2).tolist()


def fit_readout(
    model: PoissonStateSpace, segments: Sequences, holdouts: Sequence[Holdout], seed: int,
    identifier: Identifier, stage: str, start: Readout | None = None,
) -> Readout | None:  # fmt: skip
    """Return the readout with the least validation loss in co-smoothing, or None if the model's own is less.

    It covers gaps only if it is also clearly better in forward prediction. Training continues from `start`,
    if it is given.
    """
    backend, rng = identifier.backend, np.random.default_rng(seed)
    is_validation = find_validation_segments(segments, _VALIDATION_PERIOD)
    samples = _collect_samples(model, segments, holdouts, is_validation, identifier, stage)
    segment = samples.row // segments.y.shape[1]
    training, validation = np.flatnonzero(~is_validation[segment]), np.flatnonzero(is_validation[segment])
    is_forward = np.array([h.horizon > 0 for h in holdouts])[samples.holdout_index[validation]]
    bounds = start.bounds if start else np.array([samples.features.min(axis=0), samples.features.max(axis=0)])
    optimizer = AdamW(
        start.network if start else _initialize_network(bounds.shape[1], model.R.diagonal(), rng), backend
    )
    xp, network, y = backend.xp, optimizer.network, segments.y.reshape(-1, model.channels)
    max_counts = model.max_counts.astype(np.float32)
    inputs, row, holdout_index, counts, is_observed, is_target, max_log_rates = map(backend.to_device, (
        scale_features(samples.features, bounds), samples.row, samples.holdout_index,
        np.minimum(np.fmax(y, 0), max_counts), ~np.isnan(y), np.array([h.units for h in holdouts]),
        np.log(max_counts),
    ))  # fmt: skip

    def run_network(indices: Array) -> tuple[list[Array], Array, Array, Array]:
        """Return the activations and log rates of some samples, their counts, and which are scored."""
        *activations, log_rates = network.compute_activations(inputs[indices])
        rows = row[indices]
        is_scored = is_observed[rows] & is_target[holdout_index[indices]]
        return activations, xp.minimum(log_rates, max_log_rates), counts[rows], is_scored

    def iterate_validation_losses() -> Iterator[Array]:
        block_size = len(validation) if identifier.is_batched else _BATCH_SIZE
        for first in range(0, len(validation), block_size):
            yield _compute_losses(*run_network(backend.to_device(validation[first : first + block_size]))[1:])

    step_count = int(np.clip(_EPOCH_COUNT * len(training) // _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
    step_count = step_count // (1 if start is None else 2) // _VALIDATION_COUNT * _VALIDATION_COUNT
    batches = backend.to_device(rng.choice(training, (step_count, _BATCH_SIZE)))
    best_gain, best = 0.0, None
    for step, learning_rate in enumerate(_list_learning_rates(step_count), 1):
        activations, log_rates, targets, is_scored = run_network(batches[step - 1])
        errors = (xp.exp(log_rates) - targets) * is_scored / _BATCH_SIZE
        optimizer.update(network.compute_gradients(activations, errors), learning_rate)
        identifier.progress(stage, step, step_count)
        if step % (step_count // _VALIDATION_COUNT) == 0:
            gains = samples.linear_losses - to_numpy(xp.concat(list(iterate_validation_losses())))
            if (gain := gains[~is_forward].sum()) > best_gain:
                segment_gains = np.bincount(segment[validation], gains * is_forward, len(is_validation))
                # `start` may have been trained on these validation segments, so its own verdict stands too.
                covers_gaps = compute_t_interval(segment_gains[is_validation]).low > 0 and (
                    start is None or start.covers_gaps
                )
                weights = Network(*(to_numpy(array).copy() for array in network))
                best_gain, best = gain, Readout(weights, bounds, bool(covers_gaps))
    return best
