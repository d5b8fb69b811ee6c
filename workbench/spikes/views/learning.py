"""The predictor's learning curve beside a constant rate, and its calibration."""

import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import (
    make_line,
    make_marked_line,
    make_plot,
    make_points,
    make_reference_line,
)
from workbench.plotting.view import Card, Note, Rows

_LEARNING_CAPTION = (
    "What each stretch cost to predict, per spike. Where blue is under orange, the past told the predictor "
    "more than each channel's mean rate could."
)
_CALIBRATION_CAPTION = (
    "Bins grouped by their predicted probability. On the diagonal, spikes came as often as predicted. "
    "Under it they came less often, as they do while the predictor is still learning the rates."
)
_HEIGHT = 400
_COST_TICKS = [
    (bits, str(bits)) for bits in (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 50, 100, 200, 500, 1000)
]


def draw_learning(result: xr.Dataset) -> Rows:
    spikes, period_ends = result["spikes"].values.sum(axis=1), result["period_end"].values
    model, constant = (
        result[f"{name}_bits"].values[spikes > 0] / spikes[spikes > 0] for name in ("model", "constant")
    )
    layers = [
        make_line(period_ends[spikes > 0], constant, theme.BASELINE, "constant rate"),
        *make_marked_line(period_ends[spikes > 0], model, theme.MODEL, "online predictor"),
    ]
    loss = make_plot(
        layers, "time (bins)", "log loss (bits per spike)", _HEIGHT, logy=True, yticks=_COST_TICKS
    )
    predicted, observed = (result[f"calibration_{name}"].values for name in ("predicted", "observed"))
    layers = [
        make_reference_line(predicted[[0, -1]], predicted[[0, -1]]),
        make_points(predicted[observed > 0], observed[observed > 0], theme.MODEL, size=7),
    ]
    calibration = make_plot(
        layers, "predicted probability", "observed probability", _HEIGHT, logx=True, logy=True
    )
    silent_fraction = 1 - spikes.sum() / (period_ends[-1] * result.sizes["channel"])
    note = (
        f"Accuracy says little: the predictor got {float(result['accuracy']):.2%} of bins right, "
        f"and always predicting silence gets {silent_fraction:.2%}."
    )
    cards = [
        Card("Learning over time", _LEARNING_CAPTION, [loss]),
        Card("Calibration", _CALIBRATION_CAPTION, [calibration]),
    ]
    return [cards, Note(note, "")]
