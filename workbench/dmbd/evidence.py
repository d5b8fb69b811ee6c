"""What a result's held-out tests show, as scores and as text for the conclusion and the animation."""

import numpy as np
import xarray as xr

from workbench.core.formatting import format_number
from workbench.core.study import Score
from workbench.dmbd.settings import SIGNIFICANCE_LEVEL
from workbench.evaluation.intervals import Interval, compute_t_interval

_UNCONSTRAINED = "unconstrained"
_REMOVED_ZEROS = {
    _UNCONSTRAINED: "its zeros",
    "unconstrained A": "the zeros in the latents' dynamics",
    "unconstrained P": "the zeros in the roles' transitions",
}


def get_coupling_p_value(result: xr.Dataset) -> float:
    """Return the p-value, or NaN if coupling was not tested."""
    return float(result.get("coupling_p_value", np.nan))


def _get_alternatives(result: xr.Dataset) -> dict[str, np.ndarray]:
    """Return each fold's held-out ELBO under each model that lacks some of the blanket's zeros."""
    return {_UNCONSTRAINED: result["unconstrained_elbo"].values} | {
        f"unconstrained {elbo['relaxed'].item()}": elbo.values for elbo in result.get("relaxed_elbo", ())
    }


def compute_blanket_gain(result: xr.Dataset, alternative: str = _UNCONSTRAINED) -> Interval:
    """Return the held-out ELBO of the blanket model minus that of `alternative`."""
    return compute_t_interval(result["held_out_elbo"].values - _get_alternatives(result)[alternative])


def find_contradiction(result: xr.Dataset) -> str | None:
    """Return the first alternative that predicts held-out data significantly better than the blanket."""
    return next(
        (name for name in _get_alternatives(result) if compute_blanket_gain(result, name).high < 0), None
    )


def compute_held_out_scores(result: xr.Dataset) -> list[Score]:
    scores = []
    if not np.isnan(p_value := get_coupling_p_value(result)):
        metric, surrogates = "coupling test ELBO (nats per value)", result["surrogate_elbo"].values
        low, high = np.quantile(surrogates, [0.025, 0.975])
        scores += [
            Score("DMBD", "model", "coupling_p_value", p_value),
            Score("DMBD", "model", metric, float(result["coupling_elbo"])),
            Score("permuted parts", "control", metric, surrogates.mean(), low, high),
        ]
    if "held_out_elbo" in result:
        metric = "held-out ELBO (nats per value)"
        scores.append(Score("DMBD", "model", metric, float(result["held_out_elbo"].mean())))
        for name, elbo in _get_alternatives(result).items():
            scores += [
                Score(name, "baseline", metric, elbo.mean()),
                Score(
                    "DMBD", "model", f"gain over {name} (nats per value)", *compute_blanket_gain(result, name)
                ),
            ]
    return scores


def describe_evidence(result: xr.Dataset) -> str:
    """Return one sentence on both tests."""
    if np.isnan(p_value := get_coupling_p_value(result)):
        reason = f" ({result['coupling_p_value'].attrs['reason']})" if "coupling_p_value" in result else ""
        return f"Coupling between parts was not tested{reason}, so the labels do not show a Markov blanket."
    test = f"p = {p_value:.2g} against {result.sizes['surrogate']:,} surrogates on held-out data"
    if p_value > SIGNIFICANCE_LEVEL:
        return (
            f"There is no evidence that the parts are coupled ({test}), so the labels do not show a Markov "
            "blanket."
        )
    contradiction = find_contradiction(result)
    gain = compute_blanket_gain(result, contradiction or _UNCONSTRAINED)
    if contradiction:
        zeros = _REMOVED_ZEROS[contradiction]
        comparison = f"but the data contradict the blanket: the model without {zeros} predicts better"
    elif gain.low > 0:
        comparison = "and the blanket's zeros predict better than the unconstrained model"
    else:
        comparison = "but the comparison of the blanket's zeros with the unconstrained model is inconclusive"
    estimate, low, high = map(format_number, gain)
    return (
        f"The parts are coupled ({test}), {comparison} (the zeros gain {estimate} nats per value, "
        f"95% interval {low} to {high})."
    )


def describe_warning(result: xr.Dataset) -> str:
    """Return a line to show with the labels, or "" if neither test is against them."""
    if "restart_elbo" not in result:  # the output of `DMBD.label`
        return ""
    if np.isnan(p_value := get_coupling_p_value(result)):
        return "Coupling was not tested: these labels do not show a Markov blanket."
    if p_value > SIGNIFICANCE_LEVEL:
        return f"No evidence of coupling (p = {p_value:.2g}): these labels do not show a Markov blanket."
    if find_contradiction(result):
        return "The parts are coupled, but held-out data contradict the blanket's zeros."
    return ""
