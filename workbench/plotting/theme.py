"""The colours, figure style and layout helpers that every view shares."""

import contextlib
import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import panel as pn
import xarray as xr
from bokeh.models import Column, Div, Pane, Row
from bokeh.plotting import figure as bokeh_figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, SKY, PINK, YELLOW = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#F0E442",
)  # fmt: skip
GREY = "#8a8a8a"
PALETTE = [BLUE, ORANGE, GREEN, RED, SKY, PINK, YELLOW]
OBSERVED, MODEL, BASELINE, SECOND_BASELINE, WARNING, PINNED = GREY, BLUE, ORANGE, GREEN, RED, ORANGE

HEIGHT = 280
TOOLS = ["pan", "box_zoom", "reset", "save"]

# Styles for `make_text`.
INTRO, CAPTION = "font-size:15px;margin-top:10px", "font-size:13px;opacity:.75"
ERROR_TEXT = f"color:{WARNING};font-weight:600"
BANNER = f"padding:8px 10px;border-left:4px solid {WARNING};background:{WARNING}22"

# Pass as `stylesheets` to a Bokeh widget inside a section, so that it suits light, dark and reports alike.
WIDGET_STYLESHEETS = [Path(__file__).with_name("control.css").read_text(encoding="utf-8")]
_BLOCK_CSS = ".bk-clearfix {display: block !important}"
_FULL_WIDTH: dict[str, Any] = {"sizing_mode": "stretch_width", "min_width": 0}


def escape_tex(text: object) -> str:
    """Escape `text` for a Bokeh label, which typesets anything that resembles TeX."""
    return re.sub(r"(\$(?=\$)|\\(?=[\[(]))", "\\1\u200b", str(text))


def escape_html(content: object) -> str:
    """Escape `content` for an HTML pane."""
    return html.escape(escape_tex(content))


def format_axis_label(array: xr.DataArray, name: object = None) -> str:
    """Return `name (units)`."""
    units = array.attrs.get("units")
    return f"{array.name if name is None else name}" + (f" ({units})" if units else "")


def format_member_label(array: xr.DataArray, member: xr.DataArray) -> str:
    """Return the axis label of one channel or input. A numeric label is prefixed with its axis name."""
    name = str(member.item())
    return format_axis_label(array, f"{member.name} {name}" if re.fullmatch(r"[-\d.]+", name) else name)


def format_variable_label(result: xr.Dataset, index: int) -> str:
    """Return the axis label of one behavioural variable."""
    units = result["variable_units"].values[index] if "variable_units" in result.coords else ""
    return f"{result['variable'].values[index]}" + (f" ({units})" if units else "")


def make_opacity_palette(colour: str, exponent: float = 1) -> list[str]:
    """Return `colour` from transparent to opaque, which suits light and dark pages alike."""
    return [f"{colour}{round(255 * (level / 63) ** exponent):02x}" for level in range(64)]


def make_signed_palette() -> list[str]:
    """Return blue for negative values and red for positive ones. Zero is transparent."""
    return make_opacity_palette(BLUE)[::-1] + make_opacity_palette(RED)


def decimate_min_max(values: np.ndarray, limit: int = 2000) -> np.ndarray:
    """Return the indices of about `limit` points of a trace: each block's minimum and maximum.

    Both ends are kept, and a NaN between any two of these points that have one between them.
    """
    if len(values) <= limit:
        return np.arange(len(values))
    size = -(-2 * len(values) // limit)
    blocks = np.pad(values.astype(float), (0, -len(values) % size), mode="edge").reshape(-1, size)
    low, high = np.nan_to_num(blocks, nan=np.inf).argmin(1), np.nan_to_num(blocks, nan=-np.inf).argmax(1)
    starts = np.arange(len(blocks)) * size
    extremes = np.concatenate([[0, len(values)], starts + low, starts + high])
    indices, missing = np.unique(np.minimum(extremes, len(values) - 1)), np.flatnonzero(np.isnan(values))
    next_missing = np.searchsorted(missing, indices)
    return np.union1d(indices, missing[next_missing[next_missing < len(missing)]])


def style_figure(plot: Any) -> Any:
    """Apply the shared style to a Bokeh figure."""
    plot.toolbar.update(logo=None, autohide=True)
    plot.axis.axis_label_text_font_style, plot.axis.minor_tick_line_color = "normal", None
    plot.grid.grid_line_color, plot.grid.grid_line_alpha = GREY, 0.15
    return plot


def make_figure(x_label: str, y_label: str, height: int | None = HEIGHT, **options: Any) -> Any:
    options = {"tools": TOOLS, "sizing_mode": "stretch_width"} | options
    labels = {"x_axis_label": escape_tex(x_label), "y_axis_label": escape_tex(y_label)}
    return style_figure(bokeh_figure(height=height, **labels, **options))


def batch_updates() -> contextlib.AbstractContextManager:
    """Send the block's changes as one message. Until a page has loaded, Panel would drop them instead."""
    return pn.io.hold() if pn.state.loaded else contextlib.nullcontext()


def format_paragraph(content: object, style: str = "") -> str:
    """Return escaped `content` as an HTML paragraph."""
    return f'<p style="margin:0;font-size:14px;{style}">{escape_html(content)}</p>'


def make_html(markup: str = "", stylesheets: Sequence[str] = (), **options: Any) -> Div:
    """Return a block that shows `markup`, in which scripts do not run."""
    options = {"margin": (5, 10), "stylesheets": [_BLOCK_CSS, *stylesheets]} | _FULL_WIDTH | options
    return Div(text=markup, disable_math=True, **options)


def make_text(content: object, style: str = "") -> Div:
    """Return a block that shows `content` literally."""
    return make_html(format_paragraph(content, style), margin=(2, 10))


def isolate_layout(item: Any) -> Any:
    """Wrap a plot in a Pane, which excludes it from the page-wide layout pass after each widget change."""
    pane = Pane(elements=[item], styles={"display": "block", "width": "100%", "contain": "inline-size"})
    return Column(pane, sizing_mode="stretch_width", margin=(0, 10))


def _format_heading(title: str, caption: str) -> str:
    title_style = "font-weight:600;font-size:15px;margin-bottom:4px"
    return format_paragraph(title, title_style) + format_paragraph(caption, CAPTION)


def make_stack(*models: Any, **options: Any) -> Column:
    """Return Bokeh models one above the other."""
    return Column(*models, **_FULL_WIDTH, **options)


def make_row(*models: Any, **options: Any) -> Row:
    return Row(*models, **_FULL_WIDTH, **options)


def make_card(title: str, caption: str, *content: Any) -> Column:
    """Return Bokeh models under a title and a one-sentence caption."""
    heading = make_html(_format_heading(title, caption), margin=(2, 10))
    return make_stack(heading, *content, margin=(6, 0))


def set_card_heading(card: Column, title: str, caption: str) -> None:
    card.children[0].text = _format_heading(title, caption)


def make_card_row(cards: Sequence[Column], widths: Sequence[int]) -> Any:
    """Return cards side by side, which wrap where they would be narrower than their `widths`."""
    if len(cards) == 1:
        return cards[0]
    for card, width in zip(cards, widths, strict=True):
        card.styles = {"flex": f"1 1 {width}px"}
    return make_row(*cards, styles={"flex-wrap": "wrap"})


class _Column(pn.Column):
    """A column that needs neither Panel's scripts nor its stylesheets."""

    _bokeh_model = Column
    _rename = pn.Column._rename | dict.fromkeys(set(pn.Column.param) - set(pn.Row.param))  # of scrolling

    def _process_param_change(self, params: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in super()._process_param_change(params).items() if k != "stylesheets"}


def make_column(*items: Any, **options: Any) -> pn.Column:
    """Return a Panel column of any objects that Panel shows."""
    return _Column(*items, sizing_mode="stretch_width", **options)
