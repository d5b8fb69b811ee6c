"""Co-smoothing and forward prediction in bits per spike (Pei et al. 2021), beside their baselines."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from workbench.evaluation.comparison import MAX_BLOCK_COUNT, estimate_ratios
from workbench.evaluation.metrics import divide_or_nan
from workbench.kalman.batches import Task
from workbench.kalman.poisson.baselines import predict_by_gaussian_model, predict_by_smoothing
from workbench.kalman.poisson.em import smooth_for_scoring
from workbench.kalman.poisson.holdout import Holdout, compute_loglik_gains
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.sequences import Sequences
from workbench.kalman.shared_latents import Identifier

TASKS = ("co-smoothing", "forward prediction")
BASELINES = ("spike smoothing", "Gaussian LDS")


def _sum_by_block(values: Iterable[np.ndarray], test: Sequences, holdouts: Sequence[Holdout]) -> np.ndarray:
    """Return the sums (task, block, unit) of each holdout's `values` (step, unit). NaN is skipped."""
    segment_count, _, unit_count = test.y.shape
    block_count = min(segment_count, MAX_BLOCK_COUNT)
    sums = np.zeros((len(TASKS), block_count, unit_count))
    for holdout, value in zip(holdouts, values, strict=True):
        block = np.nonzero(holdout.find_steps(test))[0] * block_count // segment_count
        membership = np.arange(block_count)[:, None] == block
        sums[int(holdout.horizon > 0)][:, holdout.units] = membership @ np.nan_to_num(value).astype(float)
    return sums


def score_population(
    model: PoissonStateSpace, training: Sequences, test: Sequences, holdouts: Sequence[Holdout],
    identifier: Identifier,
) -> xr.Dataset:  # fmt: skip
    """Return the bits per spike of `model`, and of baselines that are fitted to `training`, on `test`.

    Every method sees counts that are clipped at the model's thresholds. Units that are silent in `training`
    are left out of the pooled scores.
    """
    training, test = (
        Sequences(np.minimum(data.y, model.max_counts, dtype=np.float32), data.u, data.trial_lengths)
        for data in (training, test)
    )
    identifier.progress("Population scores", 0, 0)
    tasks = [Task(model, holdout.mask_data(test)) for holdout in holdouts]
    posteriors = smooth_for_scoring(tasks, identifier.backend)
    models = {} if model.readout is None else {"Poisson LDS with readout": model}
    predictions: dict[str, Iterable[np.ndarray]] = {
        name: [
            h.select(m.compute_expected_signal(task.data, p), test)
            for h, task, p in zip(holdouts, tasks, posteriors, strict=True)
        ]
        for name, m in (models | {"Poisson LDS": model.replace()}).items()
    }
    predictions[BASELINES[0]] = predict_by_smoothing(
        training, test, holdouts, identifier.backend, model.R.diagonal()
    )
    predictions[BASELINES[1]] = predict_by_gaussian_model(training, test, holdouts, identifier, model.states)

    targets = [holdout.select(test.y, test) for holdout in holdouts]
    spikes, gains = _sum_by_block(targets, test, holdouts), []
    for rates in predictions.values():
        bounded = (np.minimum(r, model.max_counts[h.units]) for r, h in zip(rates, holdouts, strict=True))
        gains.append(_sum_by_block(map(compute_loglik_gains, bounded, targets), test, holdouts))
    is_scored = np.nansum(training.y, axis=(0, 1)) > 0
    pooled = list(map(estimate_ratios, np.swapaxes(gains, 0, 1) @ is_scored, spikes @ is_scored))
    axes, attrs = ("population_method", "population_task"), {"units": "bits per spike"}
    by_unit = divide_or_nan(np.sum(gains, axis=2), spikes.sum(axis=1))
    return xr.Dataset(
        {
            f"bits_per_spike{suffix}": (axes, np.transpose([task[suffix] for task in pooled]), attrs)
            for suffix in pooled[0]
        }
        | {"unit_bits_per_spike": ((*axes, "channel"), by_unit, attrs)},
        {"population_method": list(predictions), "population_task": list(TASKS)},
    )
