"""The parts of the Kalman study that are specific to Poisson observations."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.formatting import format_count, format_number
from workbench.core.study import Score
from workbench.evaluation.comparison import describe_paired_comparison
from workbench.inference.smoother import Posterior
from workbench.kalman.memory import compute_state_limit, validate_memory
from workbench.kalman.parameters import compute_projected_variance
from workbench.kalman.poisson.distribution import compute_dispersion
from workbench.kalman.poisson.holdout import GROUP_COUNT, cut_segments, make_holdouts
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.poisson.scores import BASELINES, TASKS, score_population
from workbench.kalman.poisson.selection import MAX_FIT_VALUES, Selection, prepare_segments, select_model
from workbench.kalman.poisson.training import fit_readout
from workbench.kalman.sequences import Sequences
from workbench.kalman.settings import Settings
from workbench.kalman.shared_latents import Identifier
from workbench.kalman.splits import Split

_MIN_READOUT_STEPS = 5000
_BYTES_PER_FITTED_VALUE, _BYTES_PER_STATE = 30, 120  # the latter at each step of the longest trial


def _validate_memory(data: Sequences, state_count: int) -> None:
    segment_bytes = _BYTES_PER_FITTED_VALUE * min(
        int(data.trial_lengths.sum()) * data.y.shape[2], MAX_FIT_VALUES
    )
    validate_memory(
        data, state_count, segment_bytes + _BYTES_PER_STATE * int(data.trial_lengths.max()) * state_count
    )


def _tabulate_selection(selection: Selection) -> xr.Dataset:
    state_counts, precisions, iterations = zip(*selection.scores, strict=True)
    return xr.Dataset(
        {
            "structure": ((), "shared", {"description": "shared latents with Poisson observations"}),
            "prior_precision": selection.choice.prior_precision,
            "validation_bits_per_spike": ("candidate", list(selection.scores.values())),
            "candidate_state_count": ("candidate", list(state_counts)),
            "candidate_prior_precision": ("candidate", list(precisions)),
            "candidate_iterations": ("candidate", list(iterations)),
        }
    )


def fit_models(
    identifier: Identifier, data: Sequences, split: Split, settings: Settings
) -> tuple[PoissonStateSpace, PoissonStateSpace, xr.Dataset]:
    """Return the model of the training part, that of all `data`, and the tables of selection and scores."""
    _validate_memory(data, settings.states or 1)
    training = prepare_segments(split.training)
    test = cut_segments(split.test, MAX_FIT_VALUES // 4, split.first_held_out_step)
    holdouts = make_holdouts(data.y.shape[2], settings.horizon)
    selection = select_model(identifier, training, settings.states, compute_state_limit(data))
    _validate_memory(data, selection.choice.state_count)
    backtest_model = selection.fit(identifier, training, selection.model, "Backtest")
    if settings.readout == "auto" and training.trial_lengths.sum() >= _MIN_READOUT_STEPS:
        backtest_model.readout = fit_readout(
            backtest_model, training, holdouts, settings.seed, identifier, "Backtest readout"
        )
    scores = score_population(backtest_model, training, test, holdouts, identifier)
    del training, test

    segments = prepare_segments(data)
    model = selection.fit(identifier, segments, backtest_model, "EM")
    if backtest_model.readout is not None:
        start = None if selection.stops_early else backtest_model.readout  # a new start has other states
        model.readout = fit_readout(model, segments, holdouts, settings.seed, identifier, "Readout", start)
    model.schema = data.schema
    return backtest_model, model, _tabulate_selection(selection).merge(scores)


def compute_imputation_variance(
    model: PoissonStateSpace, data: Sequences, posterior: Posterior, rates: np.ndarray
) -> np.ndarray:
    """Return each count's predictive variance, given its mean in `rates`. It is 0 where observed."""
    variance = compute_dispersion(compute_projected_variance(model.C, posterior.cov))[posterior.cov_index]
    variance *= rates
    variance += 1
    variance *= rates
    variance *= np.isnan(data.y)
    return variance


def compute_metrics(result: xr.Dataset) -> dict[str, Any]:
    scores = result["bits_per_spike"]
    cosmoothing, forward = (scores.sel(population_task=task) for task in TASKS)
    return {
        "co-smoothing_bits_per_spike": cosmoothing[0],
        "baseline_co-smoothing": cosmoothing.sel(population_method=list(BASELINES)).max(),
        "forward_bits_per_spike": forward[0],
    }


def compute_scores(result: xr.Dataset) -> list[Score]:
    table = result[["bits_per_spike", "bits_per_spike_low", "bits_per_spike_high"]].to_dataarray()
    return [
        Score(
            name,
            "baseline" if name in BASELINES else "model",
            f"{task} in bits per spike",
            *table.sel(population_task=task, population_method=name).values,
        )
        for task in TASKS
        for name in result["population_method"].values.tolist()
    ]


def describe_cosmoothing(result: xr.Dataset) -> str:
    scores = compute_scores(result)[: result.sizes["population_method"]]
    if scores[0].low <= 0 and not any(score.low > 0 for score in scores):
        value = format_number(scores[0].value)
        return f"Co-smoothing is {value} bits per spike, not clearly better than each unit's mean rate."
    margins = result["bits_per_spike_margin"][:, 0].to_series().to_dict()
    return describe_paired_comparison(scores, margins, higher_is_better=True)


def describe_methods(result: xr.Dataset) -> list[str]:
    """Return the sentences on the fit and on the population scores."""
    sizes = result.sizes
    sentences = [
        f"A Poisson state-space model with {format_count(sizes['state'], 'state')} (Macke et al. 2011) was "
        f"fitted to {format_count(sizes['channel'], 'unit')} in {format_count(sizes['trial'], 'trial')} "
        "by variational expectation-maximisation, with posterior covariances from each unit's mean count and "
        f"a Gaussian prior of precision {float(result['prior_precision']):g} on the loadings.",
        "Validation segments within the backtest's training part selected the prior, whether to stop early "
        "and, unless it was set, the number of states.",
        "Missing values were marginalised, counts above an outlier threshold for each unit were clipped, and "
        "a unit that started late was fitted from its first spike.",
        f"Co-smoothing (Pei et al. 2021) withheld each of {GROUP_COUNT} groups of units in turn, and forward "
        "prediction the last steps of each segment, in the backtest's held-out part.",
        "Their baselines were ridge Poisson regressions on smoothed spikes and on the states of a Gaussian "
        "model of square-root counts, tuned on the same validation segments.",
        "Count intervals are quantiles of a moment-matched negative binomial, and their coverage is that of "
        "the randomised probability integral transform.",
    ]
    if "readout_bounds" in result:
        sentences.append(
            "Expected counts came from a multilayer perceptron, trained on states that were inferred without "
            "the values that it predicted."
        )
    if not result.get("readout_covers_gaps", True):
        sentences.append(
            "Steps with no observed unit kept their log-linear rates, since validation did not prefer the "
            "perceptron in forward prediction."
        )
    return sentences
