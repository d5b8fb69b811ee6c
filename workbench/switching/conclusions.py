"""The scores, conclusion and methods text of a switching result."""

import json

import numpy as np
import xarray as xr

from workbench.core.formatting import format_count, format_number
from workbench.core.study import Score
from workbench.evaluation.intervals import Interval, compute_jackknife_interval

ONE_STATE, MIXTURE, CONTROL = "one state", "mixture without persistence", "stationary surrogates"
_MODEL_NAMES = {"hmm": "HMM", "arhmm": "autoregressive HMM", "slds": "switching LDS"}
_MAX_BEHAVIOUR_METRICS = 3


def is_poisson(result: xr.Dataset) -> bool:
    return json.loads(result.attrs["model_parameters"])["observations"] == "poisson"


def get_gain_units(result: xr.Dataset) -> str:
    return f"bits per {'spike' if is_poisson(result) else 'step'}"


def _pool_blocks(totals: np.ndarray, counts: np.ndarray) -> Interval:
    """Return Σ totals / Σ counts, with its jackknife interval over blocks."""
    replicates = (totals.sum() - totals) / np.maximum(counts.sum() - counts, 1)
    return compute_jackknife_interval(replicates, totals.sum() / max(counts.sum(), 1))


def _compute_gain(result: xr.Dataset, name: str = "model", reference: str = "one state") -> Interval:
    nats = result["test_loglik"].sel(tested=name).values - result["test_loglik"].sel(tested=reference).values
    return _pool_blocks(nats / np.log(2), result["test_events"].values)


def _compute_control_gain(result: xr.Dataset) -> Interval:
    if "surrogate_gain" not in result:  # one state gains nothing over itself
        return Interval(0.0)
    nats, events = (result[name].values.sum(axis=0) for name in ("surrogate_gain", "surrogate_events"))
    return _pool_blocks(nats / np.log(2), events)


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return the held-out gain over one state, and the held-out log-likelihood itself."""
    settings = json.loads(result.attrs["settings"])
    name, metric = _MODEL_NAMES[settings["model"]], f"held-out gain in {get_gain_units(result)}"
    scores = [
        Score(name, "model", metric, *_compute_gain(result)),
        Score(ONE_STATE, "baseline", metric, 0.0),
        Score(MIXTURE, "baseline", metric, *_compute_gain(result, "mixture")),
        Score(CONTROL, "control", metric, *_compute_control_gain(result)),
    ]
    model, baseline = (
        _pool_blocks(totals, result["test_values"].values)
        for totals in result["test_loglik"].sel(tested=["model", "one state"]).values
    )
    metric = f"held-out {'ELBO' if settings['model'] == 'slds' else 'log-likelihood'} in nats per value"
    return [*scores, Score(name, "model", metric, *model), Score(ONE_STATE, "baseline", metric, *baseline)]


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    units, time_units = get_gain_units(result), result["dwell_time"].attrs["units"]
    metrics = {
        "states": result.sizes["regime"],
        f"gain_in_{units.replace(' ', '_')}": _compute_gain(result).estimate,
        "gain_on_surrogates": _compute_control_gain(result).estimate,
        "median_dwell_time" + (f"_({time_units})" if time_units else ""): np.median(result["dwell_time"]),
    }
    for r2 in result.get("behaviour_r2", [])[:_MAX_BEHAVIOUR_METRICS]:
        metrics[f"R²_{r2['variable'].item()}"] = r2.item()
    return metrics


def _describe_evidence(result: xr.Dataset, settings: dict) -> str:
    state_count, gain, control = result.sizes["regime"], _compute_gain(result), _compute_control_gain(result)
    if state_count == 1:
        if result.sizes.get("candidate_states", 1) == 1:
            return "Only one state was fitted, so switching was not tested"
        return "There is no evidence of switching: cross-validation selects one state"
    statement = (
        f"{state_count} states gain {format_number(gain.estimate)} {get_gain_units(result)} over one state "
        f"on held-out data (95% interval {format_number(gain.low)} to {format_number(gain.high)})"
    )
    surrogates = f"stationary surrogates with the same spectrum ({format_number(control.estimate)})"
    negative = f"There is no evidence of switching: {statement}"
    if not gain.low > 0:
        return negative
    # The surrogates' blocks are independent of the data's, so the margins add in quadrature.
    margin = np.hypot(gain.high - gain.estimate, control.high - control.estimate)
    if not gain.estimate - control.estimate > margin:
        return f"{negative}, not clearly more than on {surrogates}"
    if not _compute_gain(result, reference="mixture").low > 0:
        mixture = format_number(_compute_gain(result, "mixture").estimate)
        return f"{negative}, not clearly more than a {MIXTURE} ({mixture})"
    return f"There is evidence of switching: {statement}, more than on {surrogates}"


def describe_conclusion(result: xr.Dataset) -> str:
    settings, caveats = json.loads(result.attrs["settings"]), []
    if not settings["states"] and result.sizes["regime"] == settings["max_states"] > 1:
        caveats.append(f"cross-validation reached max_states={settings['max_states']}")
    if unvisited_count := result.sizes["regime"] - len(np.unique(result["visit_state"])):
        caveats.append(f"the Viterbi path omits {format_count(unvisited_count, 'state')}")
    if not result["converged"]:
        caveats.append(f"EM stopped at its limit of {format_count(settings['iterations'], 'iteration')}")
    caveat = "; ".join(caveats)
    return f"{_describe_evidence(result, settings)}." + (caveat and f" {caveat[0].upper()}{caveat[1:]}.")


def describe_methods(result: xr.Dataset) -> str:
    settings, sizes = json.loads(result.attrs["settings"]), result.sizes
    model, algorithm = "A hidden Markov model", "expectation-maximisation (Rabiner 1989)"
    if settings["model"] == "arhmm":
        model = f"An autoregressive hidden Markov model of order {settings['lags']}"
    elif settings["model"] == "slds":
        model = f"A switching linear dynamical system of dimension {sizes['latent']}"
        algorithm = "structured variational expectation-maximisation (Ghahramani and Hinton 2000)"
    sentences = [
        f"{model}, with {format_count(sizes['regime'], 'state')} and "
        f"{'Poisson' if is_poisson(result) else 'Gaussian'} observations, was fitted to "
        f"{format_count(sizes['channel'], 'channel')} in {format_count(sizes['trial'], 'trial')} by "
        f"{algorithm}, from the best of {format_count(settings['restarts'], 'starting point')}, with "
        f"{settings['stickiness']:g} prior self-transitions for each state.",
        f"For evaluation, it was fitted again without a quarter of the recording, in {sizes['block']} "
        "contiguous blocks, and compared on those with a one-state model and with a mixture whose states are "
        "independent across steps. Intervals are from a jackknife over the blocks.",
    ]
    if "validation_gain" in result:
        sentences.append(
            "The number of states was the smallest within one standard error of the best in three-fold "
            "cross-validation on the other blocks."
        )
    if "surrogate_gain" in result:
        kind = (
            "that keep each unit's counts (Schreiber and Schmitz 2000), whose gain was divided by the "
            "fraction of the lag-one covariance that they retained"
            if is_poisson(result)
            else "(Prichard and Theiler 1994)"
        )
        count = format_count(sizes["surrogate"], "phase-randomised surrogate")
        sentences.append(f"The control repeated the evaluation on {count} {kind}.")
    return " ".join(sentences)
