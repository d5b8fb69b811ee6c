"""Rows of cards as one matplotlib figure, at a journal's size and with editable text."""

import contextlib
import logging
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import holoviews as hv
import matplotlib as mpl
import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import font_manager, ticker, transforms
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from workbench.plotting import theme
from workbench.plotting.holoviews_plots import get_axes_style, get_options
from workbench.plotting.matplotlib_options import add_matplotlib_options
from workbench.plotting.view import Card, Note, Rows, list_cards

_POINTS_PER_MM, _POINTS_PER_PIXEL = 72 / 25.4, 0.46
_FONT_SIZE, _CHARACTER_WIDTH, _LINE_HEIGHT = 7, 3.7, 9  # in points
_MIN_CARD_WIDTH, _MIN_TICK_SPACING = 150, 6.5
_EQUAL_SCALES = "equal scales"  # the label of axes that have them
_STYLE = {
    "font.size": _FONT_SIZE,
    "axes.labelsize": _FONT_SIZE,
    "xtick.labelsize": 6,
    "ytick.labelsize": 6,
    "legend.fontsize": 6,
    "axes.linewidth": 0.5,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 8),
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "savefig.dpi": 600,
}
_lock = threading.Lock()  # matplotlib's style is global

logging.getLogger("fontTools").setLevel(logging.ERROR)


def _wrap(text: str, width: float) -> str:
    return textwrap.fill(text, max(int(width / _CHARACTER_WIDTH), 8), break_long_words=False)


def _list_legend_handles(plot: Any) -> dict[str, Any]:
    """Return a handle for each label. HoloViews' own legend omits areas, rectangles and segments."""
    handles = {}
    for element in plot.traverse(specs=[hv.Element]):
        options = get_options(element, "matplotlib")
        colour = options.get("color") if mpl.colors.is_color_like(options.get("color")) else theme.GREY
        if element.label and "color" in options:
            if isinstance(element, hv.Scatter | hv.Points):
                style = {"marker": options.get("marker", "o"), "markersize": 3.5, "linestyle": ""}
            else:
                style = {"linewidth": 1.2, "linestyle": options.get("linestyle", "-")}
            is_filled = isinstance(element, hv.Area | hv.Rectangles)
            patch = Patch(color=colour, alpha=options.get("alpha"), linewidth=0)
            handles[element.label] = patch if is_filled else Line2D([], [], color=colour, **style)
    return handles


def _draw_legend(axes: Any, plot: Any, width: float) -> float:
    """Draw the legend above the axes, and return its height in points."""
    handles, labels = axes.get_legend_handles_labels()
    entries = _list_legend_handles(plot) or dict(zip(labels, handles, strict=True))
    if not entries or get_options(plot).get("show_legend") is False:
        return 0
    widths = [3.1 * len(label) + 24 for label in entries]
    column_count = len(entries) if sum(widths) <= width else max(int(width / max(widths)), 1)
    spacing = {
        "borderpad": 0,
        "borderaxespad": 0.3,
        "columnspacing": 1,
        "handlelength": 1.6,
        "handletextpad": 0.4,
    }
    position = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": column_count, "frameon": False}
    axes.legend(entries.values(), entries.keys(), labelspacing=0.3, **position, **spacing)
    return 8 * -(-len(entries) // column_count) + 1


def _format_log_axis(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers, because mathtext is off."""
    low, high = sorted(axis.get_view_interval())
    if isinstance(axis.get_major_locator(), ticker.LogLocator):
        subdivisions = (1,) if high > 60 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
        locator = (
            ticker.LogLocator(subs=subdivisions, numticks=8) if high > 2 * low else ticker.MaxNLocator(5)
        )
        axis.set(major_locator=locator, major_formatter=ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _equalize_scales(axes: Any) -> None:
    """Widen the limits of one axis to the other's scale."""
    x_limits, y_limits, aspect = axes.get_xlim(), axes.get_ylim(), axes.bbox.height / axes.bbox.width
    half_width = np.array([-0.5, 0.5]) * max(np.ptp(x_limits), np.ptp(y_limits) / aspect)
    axes.set(xlim=np.mean(x_limits) + half_width, ylim=np.mean(y_limits) + aspect * half_width)


def _thin_ticks(axes: Any) -> None:
    """Keep as many of an axis's fixed ticks as its length can label."""
    for axis, length in zip((axes.xaxis, axes.yaxis), axes.bbox.size * 72 / axes.figure.dpi, strict=True):
        if isinstance(axis.get_major_locator(), ticker.FixedLocator) and axis.get_visible():
            positions, labels = axis.get_majorticklocs(), [text.get_text() for text in axis.get_ticklabels()]
            if (step := int(np.ceil(_MIN_TICK_SPACING * len(positions) / length))) > 1:
                axis.set_ticks(positions[::step], labels[::step])


def _arrange_axes(figure: Figure) -> None:
    """Lay the figure out, and set what depends on the size of its axes."""
    engine = ConstrainedLayoutEngine(h_pad=0.06, w_pad=0.1)
    for _ in range(2):  # the margins of axes that have a fixed shape or scale depend on their size
        engine.execute(figure)
        for axes in figure.axes:
            axes.apply_aspect()
            _thin_ticks(axes)
            if axes.get_label() == _EQUAL_SCALES:
                _equalize_scales(axes)
        if not any(axes.get_label() == _EQUAL_SCALES or axes.get_box_aspect() for axes in figure.axes):
            break


def _style_axes(axes: Any, plot: Any, width: float, height: float) -> None:
    options, style = get_options(plot), get_axes_style(plot)
    axes.set(
        title="",
        aspect="auto",
        xlabel=_wrap(axes.get_xlabel(), width),
        ylabel=_wrap(axes.get_ylabel(), height),
    )
    if "frame_width" in options and "frame_height" in options:
        axes.set_box_aspect(options["frame_height"] / options["frame_width"])
        axes.set_anchor("NW")
    elif style.is_equal_aspect:
        axes.set_label(_EQUAL_SCALES)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(length=2, width=0.5, pad=2)
    if style.has_integer_x:
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if options.get("xrotation"):
        for label in axes.get_xticklabels():
            label.set(horizontalalignment="right", rotation_mode="anchor")
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        if axis.get_scale() == "log":
            _format_log_axis(axis)
        if options.get(f"{name}axis") == "top":
            axes.spines[:].set_visible(False)
            axes.tick_params(length=0)


def _draw_colour_bar(axes: Any, mappable: Any, label: str, index: int, height: float) -> None:
    inches = axes.figure.dpi_scale_trans + transforms.ScaledTranslation(1, 0, axes.transAxes)
    transform = transforms.blended_transform_factory(inches, axes.transAxes)
    bar_axes = axes.inset_axes([(5 + 42 * index) / 72, 0, 5 / 72, 1], transform=transform)
    bar = axes.figure.colorbar(mappable, cax=bar_axes, label=_wrap(label, height))
    bar.solids.set(rasterized=True, edgecolor="none")
    bar_axes.tick_params(length=2, width=0.5, pad=2)
    if bar_axes.get_yscale() == "log":
        _format_log_axis(bar_axes.yaxis)


def _draw_plot(axes: Any, plot: Any, width: float, height: float) -> float:
    """Draw a HoloViews element or overlay, and return the height of its legend."""
    overrides = {"show_title": False, "show_legend": False, "show_grid": False, "colorbar": False}
    styled = add_matplotlib_options(plot, aspect="auto", **overrides)
    rendered = hv.renderer("matplotlib").get_plot(styled, fig=axes.figure, axis=axes)
    _style_axes(axes, plot, width, height)
    layers = [layer for layer in rendered.traverse() if get_options(layer.hmap.last).get("colorbar")]
    for index, layer in enumerate(layers):
        _draw_colour_bar(axes, layer.handles["artist"], layer.clabel or "", index, height)
    return _draw_legend(axes, styled, width - 25)


def _wrap_table(table: pd.DataFrame, width: float) -> tuple[list[list[str]], np.ndarray]:
    """Return the wrapped cells, under their header, and each column's share of the width."""
    cells = [list(map(str, row)) for row in (table.columns, *table.to_numpy())]
    lengths = np.array([[max(map(len, cell.split("\n"))) for cell in row] for row in cells]).max(axis=0)
    shares = (lengths + 8) ** 0.7 / ((lengths + 8) ** 0.7).sum()
    return [
        [
            "\n".join(_wrap(line, 1.1 * share * width) for line in cell.split("\n"))
            for cell, share in zip(row, shares, strict=True)
        ]
        for row in cells
    ], shares


def _measure_table_rows(cells: list[list[str]]) -> np.ndarray:
    return np.array([7.2 * max(cell.count("\n") + 1 for cell in row) + 5 for row in cells])


def _draw_table(axes: Any, table: pd.DataFrame, width: float) -> None:
    cells, shares = _wrap_table(table, width)
    edges = np.cumsum([0, *_measure_table_rows(cells)])
    axes.set(xlim=(0, 1), ylim=(edges[-1], 0))
    axes.set_axis_off()
    axes.hlines(edges, 0, 1, color=theme.GREY, linewidth=0.3, clip_on=False)
    for index, (row, top) in enumerate(zip(cells, edges, strict=False)):
        for cell, left in zip(row, np.cumsum(shares) - shares, strict=True):
            axes.text(
                left, top + 3, cell, size=6, va="top", weight="normal" if index else "bold", in_layout=False
            )


def _measure_content(card: Card, width: float) -> list[float]:
    """Return the height in points of each plot of `card`, or of its table."""
    if not card.plots:
        return [_measure_table_rows(_wrap_table(card.table, width)[0]).sum() - 12]
    heights = []
    for options in map(get_options, card.plots):
        if "frame_width" in options and "frame_height" in options:
            frame_width = min(width - 95, 0.6 * options["frame_width"])
            heights.append(options["frame_height"] / options["frame_width"] * frame_width + 30)
        else:
            heights.append(_POINTS_PER_PIXEL * (options.get("height") or theme.HEIGHT))
    return heights


def _draw_card(figure: Figure, cell: Any, card: Card, letter: str, width: float) -> None:
    heights = _measure_content(card, width)
    grid = cell.subgridspec(len(heights), 1, height_ratios=heights)
    stack = [figure.add_subplot(grid[index]) for index in range(len(heights))]
    legend_heights = [
        _draw_plot(axes, plot, width - 20, height + 5)
        for axes, plot, height in zip(stack, card.plots, heights, strict=False)
    ]
    if not card.plots:
        _draw_table(stack[0], card.table, width)
    for axes in stack[1:]:
        axes.set_xlim(stack[0].get_xlim())
    figure.align_ylabels(stack)
    title = _wrap(f"{letter}  {card.full_title}".strip(), width - 45)
    y = None if stack[0].xaxis.get_ticks_position() == "top" else 1  # automatic placement is slow
    stack[0].set_title(
        title, loc="left", y=y, size=_FONT_SIZE, weight="bold", pad=4 + sum(legend_heights[:1])
    )


def _split_rows(rows: Rows, width: float) -> list[list[Card]]:
    """Return the cards that have content, in rows that fit `width`."""
    limit, split_rows = max(int(width // _MIN_CARD_WIDTH), 1), []
    for row in rows:
        cards = [card for card in list_cards([row]) if card.plots or card.table is not None]
        split_rows += [cards[start : start + limit] for start in range(0, len(cards), limit)]
    return split_rows


def build_figure(rows: Rows, width: float) -> Figure:
    """Return the cards as lettered panels, `width` points wide, in the current matplotlib style."""
    warnings = "\n".join(_wrap(row.text, width) for row in rows if isinstance(row, Note) and row.is_warning)
    if draw_figure := next((card.draw_figure for card in list_cards(rows) if card.draw_figure), None):
        figure = draw_figure()
        figure.set_size_inches(figure.get_size_inches() * width / 72 / figure.get_figwidth())
    else:
        card_rows = _split_rows(rows, width)
        heights = [max(sum(_measure_content(card, width / len(row))) for card in row) for row in card_rows]
        height = sum(heights) + 30 * len(heights) + _LINE_HEIGHT * len(warnings.splitlines())
        figure = Figure((width / 72, height / 72), dpi=144)
        grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
        letters = iter(ascii_lowercase if sum(map(len, card_rows)) > 1 else "")
        for index, row in enumerate(card_rows):
            ratios = [get_options(c.plots[0]).get("frame_width", 300) if c.plots else 300 for c in row]
            cells = grid[index].subgridspec(1, len(row), width_ratios=ratios)
            for column, card in enumerate(row):
                _draw_card(figure, cells[column], card, next(letters, ""), width / len(row))
    if warnings:
        figure.suptitle(warnings, x=0.01, ha="left", color=theme.WARNING, size=_FONT_SIZE)
    if not draw_figure:
        _arrange_axes(figure)
    return figure


@contextlib.contextmanager
def use_paper_style() -> Iterator[None]:
    installed = font_manager.get_font_names()
    fonts = [name for name in ("Arial", "Helvetica", "Liberation Sans") if name in installed][:1]
    with _lock, mpl.style.context(["default", _STYLE | {"font.family": [*fonts, "DejaVu Sans"]}]):
        yield


def save_figure(rows: Rows, path: Path, width_mm: float) -> None:
    """Write the cards as the lettered panels of one figure, in the format of `path`'s suffix."""
    with use_paper_style():
        build_figure(rows, width_mm * _POINTS_PER_MM).savefig(path)
