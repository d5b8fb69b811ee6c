"""The scorecard as a table."""

import html

import numpy as np
import pandas as pd
import xarray as xr

from workbench.bci.labels import SIGNATURES, get_condition_labels
from workbench.plotting import theme
from workbench.plotting.view import Card, Rows, View

_DASH = "–"
_EFFECT_VARIABLES = ["effect", "effect_low", "effect_high"]
_INTERVAL_STYLE = "font-size:12px;opacity:.75;white-space:nowrap"
_CELL_STYLE = "padding:8px 5px;border-bottom:1px solid #8884;text-align:left"


def _format_value(value: float) -> str:
    return f"{value:z.2f}".replace("-", "−")


def _format_effect(estimate: float, low: float, high: float) -> str:
    if np.isnan(estimate):
        return _DASH
    interval = "" if np.isnan(low) else f"{_format_value(low)} to {_format_value(high)}"
    return f"{_format_value(estimate)}\n{interval}"


def _format_verdict(verdict: str) -> str:
    colour = (
        theme.GREEN if verdict.startswith("Beats") else theme.ORANGE if "as well" in verdict else theme.GREY
    )
    return f'<div style="border-left:4px solid {colour};padding-left:8px">{html.escape(verdict)}</div>'


def _format_reported_sign(signature: str, low: float, high: float) -> str:
    """Return the sign reported in mice, and whether the interval from `low` to `high` has that sign."""
    if not (sign := SIGNATURES[signature].reported_sign):
        return _DASH
    relation = "same sign here" if sign * low > 0 and sign * high > 0 else "no clear sign here"
    if sign * low < 0 and sign * high < 0:
        relation = "opposite sign here"
    return f"{'positive' if sign > 0 else 'negative'}\n{relation}"


def _build_table(scorecard: xr.Dataset) -> pd.DataFrame:
    """Return the scorecard as text. A cell's second line qualifies its first."""
    effects = np.stack([scorecard[name].values for name in _EFFECT_VARIABLES], axis=2)
    conditions = [label[0].upper() + label[1:] for label in get_condition_labels(scorecard)]
    columns = (scorecard[name].values for name in ("signature", "signature_title", "verdict"))
    rows = [
        [title, *(_format_effect(*v) for v in values), verdict, _format_reported_sign(name, *values[0, 1:])]
        for name, title, verdict, values in zip(*columns, effects, strict=True)
    ]
    return pd.DataFrame(rows, columns=["Signature", *conditions, "Verdict", "In mice (second-hand)"])


def _format_cell(column: str, text: str) -> str:
    first, is_qualified, second = html.escape(text).partition("\n")
    content = f'<b>{first}</b><div style="{_INTERVAL_STYLE}">{second}</div>' if is_qualified else first
    return f'<td style="{_CELL_STYLE}">{_format_verdict(text) if column == "Verdict" else content}</td>'


def format_scorecard_html(scorecard: xr.Dataset) -> str:
    table = _build_table(scorecard)
    rows = [[f'<th style="{_CELL_STYLE}">{html.escape(name)}</th>' for name in table.columns]]
    rows += [list(map(_format_cell, table.columns, row)) for row in table.to_numpy()]
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    note = (
        f"{html.escape(scorecard['effect'].attrs['interval'])}. Shuffled residuals are shifted in time. "
        "A dash marks what does not apply or cannot be measured. The signs in mice are from values in "
        "neuralml/BurstCCN-journal that appear to be digitised from Francioni et al. (2026); they were not "
        "checked against the paper."
    )
    return (
        '<table style="border-collapse:collapse;width:100%;font-size:13px">'
        f'<col style="min-width:130px">{body}</table>'
        f'<p style="{theme.CAPTION}">{note}</p>'
    )


def draw_scorecard(scorecard: xr.Dataset) -> Rows:
    numbers = scorecard[[*_EFFECT_VARIABLES, "verdict"]].assign_coords(
        condition=get_condition_labels(scorecard)
    )
    card = Card(
        "The signatures of an instructive signal",
        "Each is reported of dendrites in mice. Here it counts as evidence only if its controls lack it.",
        html=format_scorecard_html(scorecard),
        table=_build_table(scorecard),
        numbers=numbers.to_dataframe().reset_index(),
    )
    return [[card]]


SCORECARD = View(draw_scorecard)
