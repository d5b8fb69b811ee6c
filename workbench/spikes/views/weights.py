"""The predictor's weights, by source channel, target channel and lag."""

import numpy as np
import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import (
    make_colour_scale,
    make_image,
    make_legend_entries,
    make_lines,
    make_plot,
)
from workbench.plotting.view import Card, Control, Frames, Rows, View
from workbench.spikes.views.channels import format_channel_label, select_most_active

_PROFILES_CAPTION = (
    "How a spike changes the log odds of a later one: in its own channel, and in the pairs with the largest "
    "weights. A dip at short lags is refractoriness."
)
_MATRIX_CAPTION = (
    "Red: a spike in the source makes one in the target more likely, which does not prove a synapse."
)
_MAX_CHANNELS, _MAX_PAIRS, _HEIGHT = 64, 24, 400
_SELF_COLOUR, _PAIR_COLOUR = theme.GREEN, theme.PINK


def _plot_profiles(weights: np.ndarray, peaks: np.ndarray, lag: np.ndarray, names: np.ndarray) -> Card:
    count = len(names)
    ranked = (
        divmod(int(index), count) for index in np.argsort(-np.abs(peaks), axis=None)[: _MAX_PAIRS + count]
    )
    pairs = [(k, k) for k in range(count)] + [pair for pair in ranked if pair[0] != pair[1]][
        : min(count, _MAX_PAIRS)
    ]
    lag = lag if len(lag) > 1 else np.array([0.8, 1.2])  # a line cannot show a single point
    lines = make_lines(
        [lag] * len(pairs),
        [np.resize(weights[:, source, target], len(lag)) for source, target in pairs],
        [_SELF_COLOUR if source == target else _PAIR_COLOUR for source, target in pairs],
        "pairs",
        [f"{names[source]} → {names[target]}" for source, target in pairs],
        alpha=0.6,
        line_width=2,
    )
    legend = make_legend_entries(
        {"on itself": _SELF_COLOUR, "strongest pairs": _PAIR_COLOUR} if count > 1 else {}
    )
    plot = make_plot([lines, *legend], "lag (bins)", "weight (log odds)", _HEIGHT, has_integer_x=True)
    return Card("Weights by lag", _PROFILES_CAPTION, [plot])


def draw_weights(result: xr.Dataset, lag: int = 0) -> Rows:
    channels = select_most_active(result, _MAX_CHANNELS)
    weights, names = (
        result["weights"].values[:, channels[:, None], channels].astype(np.float32),
        result["channel"].values[channels],
    )
    peaks = np.take_along_axis(weights, np.abs(weights).argmax(axis=0)[None], axis=0)[0]
    cards = [_plot_profiles(weights, peaks, result["lag"].values, names)]
    if len(channels) > 1:
        images, limit = (
            [np.ascontiguousarray(image.T) for image in (peaks, *weights)],
            np.abs(peaks).max() or 1,
        )
        scale = make_colour_scale(theme.make_signed_palette(), -limit, limit, "weight (log odds)")
        labels = [f"{role} {format_channel_label(channels, result)}" for role in ("source", "target")]
        axes = {"x_names": names, "y_names": names, "xrotation": 45, "show_grid": False}
        plot = make_plot(
            [make_image(images[lag], name="weights", **scale)], labels[0], labels[1], _HEIGHT, **axes
        )
        frames = Frames(("lag",), {"weights": {"image": images}}, f"lag {lag}" if lag else "largest weights")
        cards.append(Card("Functional connectivity", _MATRIX_CAPTION, [plot], frames))
    return [cards]


def _list_controls(result: xr.Dataset) -> list[Control]:
    title = "Lag in bins (0: each pair's largest weight)"
    lag = Control("lag", title, range(result.sizes["lag"] + 1), 0, widget="slider")
    return [lag] if result.sizes["channel"] > 1 else []


WEIGHTS = View(draw_weights, _list_controls)
