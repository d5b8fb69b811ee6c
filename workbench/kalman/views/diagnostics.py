"""Diagnostic plots of the fit and the backtest."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import (
    make_band,
    make_line,
    make_marked_line,
    make_plot,
    make_points,
    make_reference_line,
)
from workbench.plotting.view import Card, Rows

_COLOURS = {
    "kalman": theme.MODEL,
    "persistence": theme.BASELINE,
    "mean": theme.SECOND_BASELINE,
    "AR": theme.PINK,
    "VAR": theme.RED,
}
_STRUCTURE_COLOURS = {"shared": theme.BLUE, "subspace": theme.ORANGE, "autoregressive": theme.GREEN}
_CHOICE_CAPTION = "The dashed line marks the choice"


def _plot_whiteness(result: xr.Dataset) -> Card:
    correlation = result["innovation_autocorrelation"].dropna("lag", how="all")
    if not correlation.size:
        return Card("Whiteness", "The held-out part has no two one-step errors close enough to compare.")
    low, median, high = correlation.quantile([0.1, 0.5, 0.9], "channel").values
    lag = correlation["lag"].values
    layers = [
        make_band(lag, low, high, theme.MODEL, label="80% of channels"),
        *make_marked_line(lag, median, theme.MODEL, "median"),
        make_reference_line(y=0),
    ]
    is_white = result["whiteness_p"].dropna("channel") > 0.05
    caption = f"{int(is_white.sum())} of {is_white.size} channels' errors pass as white."
    plot = make_plot(layers, "lag (steps)", "error autocorrelation", has_integer_x=True)
    return Card("Whiteness", caption, [plot])


def draw_backtest(result: xr.Dataset) -> Rows:
    error, counts = result["backtest_error"], result["backtest_count"]
    layers = [
        layer
        for name in error["model"].values.tolist()
        for layer in make_marked_line(error["horizon"], error.sel(model=name), _COLOURS[name], name)
    ]
    errors = make_plot(layers, "steps ahead", "RMS error (SD of each channel)", has_integer_x=True)
    pooled = 100 * (result["coverage"] * counts).sum("horizon") / counts.sum()
    layers = [
        make_reference_line([50, 100], [50, 100]),
        *make_marked_line(100 * pooled["level"], pooled, theme.MODEL),
    ]
    coverage = make_plot(layers, "nominal coverage (%)", "observed coverage (%)")
    caption = "On the last part of the recording, from a model fitted without it. Lower is better."
    return [
        [Card("Error by horizon", caption, [errors])],
        [Card("Coverage", "Calibrated intervals lie on the diagonal.", [coverage]), _plot_whiteness(result)],
    ]


def _plot_candidates(result: xr.Dataset, curves: Iterable[tuple[Any, str, str]], y_label: str) -> list[Any]:
    """Plot `curves`: each a Series by number of states, with its colour and label."""
    layers, state_counts = [], set()
    for scores, colour, label in curves:
        layers += make_marked_line(scores.index, scores, colour, label)
        state_counts |= set(scores.index.tolist())
    ticks: list[int] = []
    for count in sorted(state_counts):
        ticks += [count] if not ticks or count >= 1.2 * ticks[-1] else []
    return [
        make_plot(
            [*layers, make_reference_line(x=result.sizes["state"])],
            "states",
            y_label,
            260,
            logx=True,
            xticks=[(n, str(n)) for n in ticks],
        )
    ]


def _plot_selection(result: xr.Dataset) -> Card | None:
    if "validation_bits_per_spike" in result:
        names = ["candidate_prior_precision", "candidate_state_count", "validation_bits_per_spike"]
        scores = result[names].to_dataframe().groupby(names[:2])[names[2]].max()
        curves = [
            (scores[precision], colour, f"prior {precision:g}")
            for precision, colour in zip(scores.index.levels[0], theme.PALETTE, strict=False)
        ]
        caption = f"{_CHOICE_CAPTION}, with a prior precision of {float(result['prior_precision']):g}."
        return Card("Size and prior", caption, _plot_candidates(result, curves, "validation bits per spike"))
    if "validation_error" in result:
        names = ["candidate_structure", "candidate_state_count", "validation_error"]
        errors = result[names].to_dataframe().groupby(names[:2])[names[2]].min()
        curves = [
            (errors[name], colour, name) for name, colour in _STRUCTURE_COLOURS.items() if name in errors
        ]
        caption = f"{_CHOICE_CAPTION}: {result['structure'].attrs['description']}."
        return Card(
            "Structure and size", caption, _plot_candidates(result, curves, "cross-validated error (SD)")
        )
    if "heldout_loglik" in result:
        curves = [(result["heldout_loglik"].to_series(), theme.MODEL, "")]
        return Card(
            "Number of states",
            f"{_CHOICE_CAPTION}.",
            _plot_candidates(result, curves, "held-out nats per value"),
        )
    return None


def draw_fit(result: xr.Dataset) -> Rows:
    loglik, angle, cards = result["loglik"], np.linspace(0, 2 * np.pi, 120), []
    if loglik.size > 1:
        y_label = "penalised ELBO (nats)" if "rate" in result else "log-likelihood (nats)"
        plot = make_plot(
            [make_line(loglik["iteration"], loglik, theme.MODEL)],
            "iteration",
            y_label,
            260,
            has_integer_x=True,
        )
        cards.append(Card("EM convergence", "It has converged once the curve is flat.", [plot]))
    real, imaginary = result["eigenvalue_real"].values, result["eigenvalue_imag"].values
    layers = [
        make_reference_line(np.cos(angle), np.sin(angle), name="decoration"),
        make_points(
            real, imaginary, theme.MODEL, size=8, alpha=0.8, hover={"modulus": np.hypot(real, imaginary)}
        ),
    ]
    spectrum = make_plot(layers, "real part", "imaginary part", 260, is_equal_aspect=True)
    cards.append(
        Card("Eigenvalues", "Modes near the circle last long; those off the axis oscillate.", [spectrum])
    )
    selection = _plot_selection(result)
    return [[selection], cards] if selection else [cards]
