"""A result's key figures: its first few scores, each beside its strongest baseline."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import xarray as xr
from markupsafe import Markup

from workbench.core.formatting import format_number
from workbench.core.results import get_scores
from workbench.core.study import Score

MAX_FIGURES = 5
HEADLINE_CSS = Path(__file__).with_name("headline.css").read_text(encoding="utf-8")
_NAME_WITH_UNITS = re.compile(r"(.+?) (?:in (.+)|\((.+)\))")
_HIGHER, _LOWER = 1, -1


class _Definition(NamedTuple):
    sign: int = 0  # of an improvement; 0 if that is unknown, or is neither
    units: str = ""  # unless the metric's name has them
    meaning: str = ""
    nominal_value: float | None = None  # the reference of a metric that has no baseline


# By the first pattern that a metric's name contains.
_DEFINITIONS = {
    "^coverage of 90%": _Definition(
        0, "share", "How many held-out values fall inside their 90% intervals.", 0.9
    ),
    "^R² of": _Definition(_HIGHER, "share of variance", "How much held-out behaviour the decoder explains."),
    "^median error of": _Definition(_LOWER, "data's units", "The decoder's median error on held-out data."),
    "^co-smoothing": _Definition(
        _HIGHER, "", "Held-out units predicted from the others, over their mean rates."
    ),
    "^forward prediction": _Definition(
        _HIGHER, "", "Future spikes predicted from past ones, over mean rates."
    ),
    "^held-out gain": _Definition(
        _HIGHER, "", "Held-out log-likelihood above that of a model with one state."
    ),
    "log-likelihood": _Definition(_HIGHER, "", "The log probability of data that the fit did not see."),
    "ELBO": _Definition(
        _HIGHER, "", "The evidence lower bound: a lower bound on the data's log probability."
    ),
    "log loss": _Definition(_LOWER, "", "The surprise of each bin, predicted from the bins before it."),
    "compressed size": _Definition(_LOWER, "", "The size of the spikes after lossless compression."),
    "cost$": _Definition(
        _LOWER, "unitless", "Summed squared distance from the goal, plus the cost of actions."
    ),
    "^final distance": _Definition(_LOWER, "data's units", "How far from the goal the plan ends."),
    "success rate": _Definition(_HIGHER, "share of episodes", "How often the cursor reaches its target."),
    "^innovation cosine": _Definition(
        _HIGHER, "cosine", "1 if the teaching signal is exact, and 0 for noise."
    ),
    "^predictor error": _Definition(_LOWER, "RMS, a.u.", "Activity that is mistaken for a teaching signal."),
    "error contrast$": _Definition(
        0, "z", "The dendritic residual while the error falls, minus while it rises."
    ),
    "correlation$": _Definition(_HIGHER, "Pearson r", "Between decoded and true values, on held-out data."),
    "accuracy$": _Definition(_HIGHER, "share correct", "How many held-out cases are classified correctly."),
    "AUC$|AUROC$": _Definition(
        _HIGHER, "area", "The area under the ROC curve: 0.5 is chance, and 1 is perfect."
    ),
    "^(denoising|completion) error": _Definition(
        _LOWER, "RMS, data's units", "The error of restored images."
    ),
    "^(forecast|one-step|masked-parcel|encoding) error": _Definition(
        _LOWER, "z-scored", "The error of predictions of held-out data; predicting the mean gives about 1."
    ),
}


class KeyFigure(NamedTuple):
    score: Score
    label: str
    units: str
    reference: Score | None  # the strongest baseline, or else control
    description: str


def _format_value(value: float) -> str:
    return format_number(round(value, 12)).replace("-", "−")


def _build_figure(model: Score, scores: list[Score]) -> KeyFigure:
    definitions = (
        definition for pattern, definition in _DEFINITIONS.items() if re.search(pattern, model.metric)
    )
    sign, units, meaning, nominal_value = next(definitions, _Definition())
    label = model.metric
    if match := _NAME_WITH_UNITS.fullmatch(label):
        label, units = match[1], match[2] or match[3]
    others = [score for score in scores if score.metric == model.metric and score.kind != "model"]
    others.sort(key=lambda score: (score.kind != "baseline", -sign * score.value))
    if nominal_value is not None:
        others.append(Score("nominal", "baseline", model.metric, nominal_value))
    interval = "" if math.isnan(model.low) else f" (95% interval {model.low:.3g} to {model.high:.3g})"
    sentences = [
        meaning,
        {_HIGHER: "Higher is better.", _LOWER: "Lower is better."}.get(sign),
        f"{model.name}: {_format_value(model.value)}{interval}.",
        *(f"{score.name} ({score.kind}): {_format_value(score.value)}." for score in others[:MAX_FIGURES]),
    ]
    return KeyFigure(
        model, label.replace("_", " "), units, next(iter(others), None), " ".join(filter(None, sentences))
    )


def list_figures(result: xr.Dataset) -> list[KeyFigure]:
    """Return a figure for each metric of the model. If any has a reference, those without one are omitted."""
    rows = get_scores(result).itertuples(index=False, name=None)
    scores = [score for score in map(Score._make, rows) if not math.isnan(score.value)]
    first_models = {score.metric: score for score in reversed(scores) if score.kind == "model"}
    metrics = dict.fromkeys(score.metric for score in scores if score.kind == "model")
    figures = [_build_figure(first_models[metric], scores) for metric in metrics]
    return [figure for figure in figures if figure.reference] or figures


def format_headline(result: xr.Dataset, pinned: xr.Dataset | None = None) -> str:
    """Return HTML tiles for `HEADLINE_CSS`, with the pinned result's value beside each."""
    pinned_values = {} if pinned is None else {f.score.metric: f.score.value for f in list_figures(pinned)}

    def format_tile(figure: KeyFigure) -> str:
        score, reference = figure.score, figure.reference
        return Markup(
            '<div class="figure" tabindex="0" role="group" aria-description="{}">'
            "<div>{}</div><div><b>{}</b><u>{}</u> <small>{}</small></div><small>{}</small></div>"
        ).format(
            figure.description,
            figure.label,
            _format_value(score.value),
            _format_value(pinned_values[score.metric]) if score.metric in pinned_values else "",
            figure.units,
            f"{reference.name}: {_format_value(reference.value)}" if reference else "",
        )

    return f'<div class="headline">{"".join(map(format_tile, list_figures(result)[:MAX_FIGURES]))}</div>'
