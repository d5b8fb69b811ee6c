"""The BCI study: simulate the rule, or look for its signatures in a recording."""

import numpy as np
import xarray as xr

from workbench.bci.labels import SIGNATURES, get_condition_labels
from workbench.bci.settings import DEFAULT_SEED_COUNT, Settings
from workbench.bci.simulation import simulate
from workbench.bci.sweeps import bands, build_bands
from workbench.core.formatting import format_count
from workbench.core.progress import SILENT, Progress
from workbench.core.study import Score

_DAILY_SCORES = {
    "success_rate": "success rate",
    "innovation_cosine": "innovation cosine",
    "predictor_error": "predictor error",
}


def across_seeds(
    result: xr.Dataset, seeds: int = DEFAULT_SEED_COUNT, progress: Progress = SILENT
) -> xr.Dataset:
    """Add bands over seeds to a simulation and, for up to 2,000 cells, a scorecard.

    Parameters
    ----------
    result : xarray.Dataset
        A result of `simulate` or of ``workbench.run``.
    seeds : int, default 10
        The number of consecutive seeds, at least 2.
    progress : Progress, optional
        Receives an update after each day.

    Returns
    -------
    xarray.Dataset
        `result` with the variables of `bands` and `scorecard`, or unchanged if it already has either.
    """
    from workbench.bci.scorecards import MAX_CELLS, score_seeds  # a single run does not import SciPy

    if "effect" in result or "success_rate_band" in result:
        return result
    settings = Settings.from_source(result)
    if settings.cell_count > MAX_CELLS:
        datasets = [bands(settings, seeds=seeds, progress=progress)]
    else:
        scorecard, summaries = score_seeds(settings, seeds, progress)
        datasets = [scorecard, build_bands(settings, summaries)]
    merged = xr.merge([result, *datasets], compat="override", join="exact", combine_attrs="override")
    # Without the single run's stored values, these are derived again and include the controls.
    merged.attrs = {
        name: value for name, value in merged.attrs.items() if name not in ("scores", "conclusion")
    }
    return merged


def run_study(recording: xr.Dataset | None, settings: Settings, progress: Progress) -> xr.Dataset:
    """Return the scorecard of `recording`, or a simulation if it is None."""
    if recording is not None:
        from workbench.bci.scorecards import analyse_traces
        from workbench.bci.traces import Traces

        return analyse_traces(Traces.from_recording(recording), settings.seed, progress)
    result = simulate(settings, progress=progress)
    return result if settings.seeds == 1 else across_seeds(result, settings.seeds, progress)


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    """Return the key figures of a simulation or of a recording's scorecard."""
    plus, minus, _ = result["error_contrast"].values
    contrasts = {"P+_contrast": plus, "P-_contrast": minus}
    if "success_rate" in result:
        return {
            "final_success": result["success_rate"].values[-1].round(6),
            "final_cosine": result["innovation_cosine"].values[-1].round(6),
            "final_predictor_error": result["predictor_error"].values[-1].round(6),
            **contrasts,
        }
    surround = result["effect"].sel(signature="surround", condition="intact").item()
    metrics = {"cells": result.sizes["cell"], "days": result.attrs["days"], "surround_accuracy": surround}
    return {name: value for name, value in (metrics | contrasts).items() if np.isfinite(value)}


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return a simulation's last day beside its first, and each measured signature beside its controls."""
    scores = []
    if "success_rate" in result:
        for name, metric in _DAILY_SCORES.items():
            values = result[name].values
            scores.append(Score("last day", "model", metric, values[-1]))
            scores.append(Score("first day", "baseline", metric, values[0]))
    if "effect" in result:
        labels = get_condition_labels(result)
        effects = np.stack([result[name].values for name in ("effect", "effect_low", "effect_high")], axis=2)
        for signature, intervals in zip(result["signature"].values, effects, strict=True):
            scores += [
                Score(
                    label,
                    "model" if name == "intact" else "control",
                    SIGNATURES[signature].metric,
                    *interval,
                )
                for name, label, interval in zip(result["condition"].values, labels, intervals, strict=True)
                if not np.isnan(interval[0])
            ]
    return scores


def _describe_verdicts(result: xr.Dataset) -> str:
    verdicts = {
        SIGNATURES[name].metric: verdict
        for name, verdict in zip(result["signature"].values, result["verdict"].values, strict=True)
        if not verdict.startswith("Cannot be measured")
    }
    if not verdicts:
        return "There are too few data to test any signature."
    passed = [metric for metric, verdict in verdicts.items() if verdict.startswith("Beats")]
    scope = f"Over {result.sizes['replicate']} seeds" if "success_rate" in result else "In this recording"
    controls = "the controls" if result.sizes["condition"] > 2 else "the shuffled control"
    total = format_count(len(verdicts), "measurable signature")
    suffix = f": {', '.join(passed)}" if passed else ""
    return f"{scope}, {len(passed)} of {total} beat chance and {controls}{suffix}."


def describe_conclusion(result: xr.Dataset) -> str:
    """Return how much a simulation learned, and which signatures beat their controls."""
    if "success_rate" not in result:
        return _describe_verdicts(result)
    success, cosine = result["success_rate"].values, result["innovation_cosine"].values
    controls = _describe_verdicts(result) if "effect" in result else "This result includes no controls."
    return (
        f"Success was {success[0]:.0%} on day 1 and {success[-1]:.0%} on day {len(success)}, when the "
        f"innovation's cosine with the exact direction was {cosine[-1]:z.2f}. {controls}"
    )


def _describe_simulation(settings: Settings) -> list[str]:
    sentences = [
        f"A network of {settings.n_plus} P+, {settings.n_minus} P− and {settings.n_background} background "
        "cells was trained for "
        f"{settings.days} days of {settings.episodes_per_day} episodes, each of up to "
        f"{settings.steps_per_episode} steps, "
        f"to move a cursor to {settings.target:g}, in a model of the task of Francioni et al. (2026).",
        "Each cell learned from the part of its dendritic signal that its soma did not predict, by the rule "
        f"of Yuren Hao's SDIL study, with forward, vectorizer and predictor rates of "
        f"{settings.forward_eta:g}, "
        f"{settings.vectorizer_eta:g} and {settings.predictor_eta:g}, a probe every "
        f"{settings.perturb_every} steps "
        f"and kappa {settings.kappa:g}.",
    ]
    if settings.velocity_weight:
        sentences.append(
            "In the workbench's own extension, probes also taught by the fall in error, "
            f"with weight {settings.velocity_weight:g}."
        )
    if settings.lesions:
        sentences.append(f"It was lesioned with {' and '.join(settings.lesions)}.")
    return sentences


def describe_methods(result: xr.Dataset) -> str:
    """Return a methods paragraph for a paper."""
    sentences = _describe_simulation(Settings.from_source(result)) if "success_rate" in result else []
    sentences.append(
        "For each cell and day, the dendrite was regressed on the soma over the steps after each trial's "
        "first, and the residual was z-scored. The error contrast is its mean at steps that a fall in error "
        "led up to, minus that after a rise, averaged over the days after the first."
    )
    if "effect" in result:
        sentences.append(
            "Decoders were ridge regressions, fitted on one half of each day and tested on the other. "
            "The shuffled control shifts each day's residuals circularly in time. "
            f"Effects have {result['effect'].attrs['interval']}."
        )
    return " ".join(sentences)
