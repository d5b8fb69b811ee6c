"""Bokeh widgets for a view's controls. They also work in reports."""

from typing import Any

from bokeh.models import CategoricalSlider, Select, Slider

from workbench.plotting.theme import WIDGET_STYLESHEETS
from workbench.plotting.view import Control


def _is_numeric_slider(control: Control) -> bool:
    return control.widget != "select" and isinstance(control.values, range)


def build_widget(control: Control) -> Any:
    """Return a widget without options, which `update_widget` fills. That of a player is never visible."""
    style = {
        "title": control.title,
        "stylesheets": WIDGET_STYLESHEETS,
        "margin": (5, 10),
        "name": f"{control.name}_control",
    }
    if control.widget == "select":
        label_length = max(map(len, control.labels or map(str, control.values)), default=0)
        return Select(width=min(max(7 * label_length + 40, 160), 320), **style)
    slider = Slider if _is_numeric_slider(control) else CategoricalSlider
    return slider(sizing_mode="stretch_width", min_width=6 * len(control.title) + 50, **style)


def update_widget(widget: Any, control: Control, value: Any) -> None:
    values = control.values
    is_visible = len(values) > 1 and control.widget != "player"
    if isinstance(values, range) and _is_numeric_slider(control):
        end = max(values[-1], values.start + values.step)
        widget.update(start=values.start, end=end, step=values.step, value=value, visible=is_visible)
    elif control.widget == "select":
        options = [(str(index), label) for index, label in enumerate(control.labels or map(str, values))]
        widget.update(options=options, value=str(values.index(value)), visible=is_visible)
    else:
        widget.update(categories=list(control.labels or map(str, values)), value=control.get_label(value))


def read_widget(widget: Any, control: Control) -> str:
    """Return the label that the widget shows."""
    if control.widget == "select":
        return control.get_label(control.values[int(widget.value)])
    return str(round(widget.value)) if _is_numeric_slider(control) else widget.value
