"""Sentences that compare a model's score with its baselines'."""

import math
from collections.abc import Iterable, Mapping

from workbench.core.formatting import format_number
from workbench.core.study import Score

_TIE_TOLERANCE = 0.01  # relative


def describe_comparison(
    scores: Iterable[Score],
    metric: str,
    *,
    higher_is_better: bool = False,
    margins: Mapping[str, float] | None = None,
) -> str:
    """Return a sentence that compares the first model with the best baseline on `metric`.

    `margins` maps each baseline to the half-width of the interval of its difference from the model.
    """
    valid_scores = [score for score in scores if score.metric == metric and not math.isnan(score.value)]
    subject = metric[0].upper() + metric[1:]
    if not (model := next((score for score in valid_scores if score.kind == "model"), None)):
        return f"{subject} could not be measured."
    statement = f"{subject} is {format_number(model.value)}"
    if not (baselines := [score for score in valid_scores if score.kind == "baseline"]):
        return f"{statement}, with no baseline to compare it with."
    sign = 1 if higher_is_better else -1
    best = max(baselines, key=lambda score: sign * score.value)
    if margins is None:
        is_within_interval = model.low <= best.value <= model.high
    else:
        is_within_interval = abs(model.value - best.value) <= margins.get(best.name, math.nan)
    if is_within_interval or math.isclose(model.value, best.value, rel_tol=_TIE_TOLERANCE):
        relation = "level with"
    else:
        relation = "better than" if sign * model.value > sign * best.value else "worse than"
    reference = "the best baseline" if len(baselines) > 1 else "the baseline"
    return f"{statement}, {relation} {reference} ({best.name}, {format_number(best.value)})."
