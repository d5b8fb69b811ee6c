"""A view on a page, in a notebook or in a report."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn
import xarray as xr
from bokeh.events import RangesUpdate, Reset
from bokeh.layouts import column as bokeh_column
from bokeh.models import ColorBar, ColumnDataSource, CrosshairTool, CustomJS, Div, Span, TextInput

from workbench.core.errors import WorkbenchError
from workbench.plotting import theme
from workbench.plotting.live_plot import LivePlot, describe_structure, update_source
from workbench.plotting.player import make_player
from workbench.plotting.sections import HEADING, get_sections
from workbench.plotting.time_window import parse_time_range
from workbench.plotting.view import Card, Control, Note, Rows, View, list_cards, resolve_selection
from workbench.plotting.widgets import build_widget, read_widget, update_widget

_PINNED_HEADING = Note("The pinned result", f"{HEADING};border-bottom:2px dashed {theme.PINNED}")
# Columns are changed in place, so that nothing is sent back to Python.
_FRAMES_JS = """
const values = widgets.map(widget => Number(widget.value)), starts = widgets.map(widget => widget.start ?? 0)
{code}
for (const source of sources) source.change.emit()"""


def make_pinned_heading() -> Div:
    return theme.make_text(*_PINNED_HEADING)


def mark_pinned(rows: Rows) -> Rows:
    """Return `rows` under a heading, with titles that also identify them in an export."""
    marked: Rows = [
        row if isinstance(row, Note) else [replace(card, title=f"Pinned: {card.title}") for card in row]
        for row in rows
    ]
    return [_PINNED_HEADING, *marked]


def _describe_layout(rows: Rows) -> list[Any]:
    return [
        None if isinstance(row, Note) else [(bool(c.html), *map(describe_structure, c.plots)) for c in row]
        for row in rows
    ]


def _estimate_width(figure: Any) -> int:
    """Return the width in pixels that `figure` needs, with its tick labels and colour bars."""
    bar_count = sum(isinstance(item, ColorBar) for item in figure.right)
    tick_labels = (label for axis in figure.left for label in axis.major_label_overrides.values())
    frame_width = figure.frame_width or (180 if bar_count else 140)
    return frame_width + 55 + 6 * max(map(len, tick_labels), default=4) + 65 * bar_count


class _CardPane:
    def __init__(self, card: Card, widgets: dict[str, Any], controls: list[Any]) -> None:
        self.plots: list[LivePlot] = []
        for plot in card.plots:
            self.plots.append(LivePlot(plot, self.plots[0].figure.x_range if self.plots else None))
        figures = [plot.figure for plot in self.plots]
        self.min_width = max(map(_estimate_width, figures), default=0)
        if len(figures) > 1:
            cursor = Span(dimension="height", line_color=theme.GREY, name="cursor", syncable=False)
            for figure in figures:
                figure.add_tools(CrosshairTool(overlay=cursor, visible=False))
            figures = [bokeh_column(figures, sizing_mode="stretch_width")]  # which aligns their frames
        self._stores = {name: ColumnDataSource() for name in (card.frames.columns if card.frames else ())}
        self._widgets = [widgets[name] for name in (card.frames.controls if card.frames else ())]
        if card.frames:
            sources = {name: source for plot in self.plots for name, source in plot.sources.items()}
            arguments = {
                "widgets": self._widgets,
                "stores": list(self._stores.values()),
                "sources": [sources[name] for name in self._stores],
            }
            callback = CustomJS(args=arguments, code=_FRAMES_JS.format(code=card.frames.code))
            for widget in self._widgets:
                widget.js_on_change("value", callback)
        self._html = [theme.make_html()] if card.html else []
        content = [*controls, *map(theme.isolate_layout, figures), *self._html]
        self.layout = theme.make_card(card.title, card.caption, *content)
        self._update_content(card)

    def update(self, card: Card, zoomed_range: Any) -> None:
        for live_plot, plot in zip(self.plots, card.plots, strict=True):
            live_plot.update(plot, zoomed_range)
        theme.set_card_heading(self.layout, card.title, card.caption)
        self._update_content(card)

    def _update_content(self, card: Card) -> None:
        for pane in self._html:
            pane.text = card.html
        for name, columns in card.frames.columns.items() if card.frames else ():
            if update_source(self._stores[name], {key: list(frames) for key, frames in columns.items()}):
                for widget in self._widgets:
                    widget.tags = [sum(widget.tags) + 1]  # a player starts again


class ViewPane(pn.viewable.Viewer):
    """A view with its controls. The selection outlasts `update`, and a pinned result follows it.

    Unless `is_live`, it has only the controls that act in the browser.
    """

    def __init__(self, view: View, result: xr.Dataset, is_live: bool = True, **selection: Any) -> None:
        super().__init__()
        self.view, self.result, self._is_live = view, result, is_live
        self.selection = selection  # labels for controls, and values for other keywords
        self.pinned: xr.Dataset | None = None
        self._controls: dict[str, Control] = {}
        self._widgets: dict[str, Any] = {}
        self._structure: list[Any] | None = None
        self._is_drawing = False
        self._header: list[Any] = []
        self._range_input: TextInput | None = None
        self._layout, self._error = theme.make_column(), theme.make_text("")
        self.update(result)

    def __panel__(self) -> Any:
        return self._layout

    @property
    def plots(self) -> list[LivePlot]:
        return [plot for card in self._cards for plot in card.plots]

    def get_rows(self) -> Rows:
        """Return what is on screen."""
        return self._rows

    def update(self, result: xr.Dataset) -> None:
        self.result = result
        self._controls = {control.name: control for control in self.view.list_controls(result)}
        self._draw()

    def pin(self, result: xr.Dataset | None) -> None:
        self.pinned = result
        self._draw()

    def select(self, zoomed_range: Any = None, **selection: Any) -> None:
        """Change the selection. If it cannot be drawn, the last plots stay, under the reason."""
        self.selection |= selection
        try:
            self._draw(zoomed_range)
        except WorkbenchError as error:
            self._show_error(error)

    def _show_error(self, error: WorkbenchError) -> None:
        self._error.update(text=theme.format_paragraph(error, theme.ERROR_TEXT), visible=True)

    def _resolve_selection(self, controls: Any, labels: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of `draw`."""
        others = {name: value for name, value in labels.items() if name not in self._controls}
        return others | resolve_selection(controls, labels)

    def _draw_rows(self, values: dict[str, Any]) -> Rows:
        view, pinned = self.view, self.pinned
        if not self._is_live and view.draw_report:
            return view.draw_report(self.result)
        if pinned is not None and view.overlays_pinned:
            return view.draw(self.result, **values, pinned=pinned)
        rows = view.draw(self.result, **values)
        if pinned is None or pinned is self.result:
            return rows
        if not any(getattr(other, "draw", None) == view.draw for other in get_sections(pinned).values()):
            return rows + mark_pinned([Note("The pinned result has no such view.")])
        labels = values | {name: control.get_label(values[name]) for name, control in self._controls.items()}
        return rows + mark_pinned(
            view.draw(pinned, **self._resolve_selection(view.list_controls(pinned), labels))
        )

    @contextlib.contextmanager
    def _ignore_widget_changes(self) -> Iterator[None]:
        self._is_drawing = True
        try:
            yield
        finally:
            self._is_drawing = False

    def _draw(self, zoomed_range: Any = None) -> None:
        values = self._resolve_selection(self._controls.values(), self.selection)
        rows = self._draw_rows(values)
        structure = [list(self._controls), _describe_layout(rows)]
        with theme.batch_updates(), self._ignore_widget_changes():
            if structure == self._structure:
                for pane, card in zip(self._cards, list_cards(rows), strict=True):
                    pane.update(card, zoomed_range)
                for pane, note in zip(
                    self._notes, (row for row in rows if isinstance(row, Note)), strict=True
                ):
                    pane.text = theme.format_paragraph(*note)
            else:
                self._build(rows, values)
            for name, widget in self._widgets.items():
                update_widget(widget, self._controls[name], values[name])
            if self._range_input:
                self._range_input.value = ",".join(f"{t:.7g}" for t in values.get("time_range") or ())
            self._error.visible = False
        self._rows, self._structure = rows, structure
        # A menu's default, such as the best channel, can differ in the next result.
        self.selection |= {
            n: c.get_label(values[n]) for n, c in self._controls.items() if c.widget == "select"
        }

    def _build_widgets(self, names: Any, values: dict[str, Any]) -> list[Any]:
        for name in names:
            self._widgets[name] = widget = build_widget(self._controls[name])
            update_widget(widget, self._controls[name], values[name])
        return [self._widgets[name] for name in names]

    def _build_range_input(self) -> TextInput:
        """Build the field that zooms from the keyboard."""
        style = {"stylesheets": theme.WIDGET_STYLESHEETS, "margin": (5, 10), "width": 160}
        self._range_input = TextInput(title="Zoom to times", placeholder="start,end", **style)
        self._range_input.on_change("value", self._on_range_input)
        return self._range_input

    def _build_header(self, names: list[str], values: dict[str, Any]) -> None:
        """Build the controls that call Python. They outlast the cards, so that a drag continues."""
        if self._structure is None or self._structure[0] != list(self._controls):
            self._widgets = {}
            widgets = self._build_widgets(names, values)
            for name, widget in zip(names, widgets, strict=True):
                widget.on_change("value", partial(self._on_widget_change, name))
            if self._is_live and "time_range" in self.view.list_keywords():
                widgets.append(self._build_range_input())
            row = theme.make_row(*widgets, styles={"flex-wrap": "wrap"})
            self._header = [pn.pane.Bokeh(theme.make_stack(row, self._error))] if widgets else []

    def _build_card_controls(self, names: list[str], values: dict[str, Any]) -> list[Any]:
        """Build controls that act in the browser. Python follows them once they rest."""
        items = []
        for name, widget in zip(names, self._build_widgets(names, values), strict=True):
            control = self._controls[name]
            if self._is_live:
                attribute = "value_throttled" if control.widget == "slider" else "value"
                widget.on_change(attribute, partial(self._on_widget_change, name))
            items.append(make_player(widget, control.title) if control.widget == "player" else widget)
        return [theme.make_row(*items)] if items else []

    def _build(self, rows: Rows, values: dict[str, Any]) -> None:
        unplaced = {name for card in list_cards(rows) if card.frames for name in card.frames.controls}
        self._build_header(
            [name for name in self._controls if self._is_live and name not in unplaced], values
        )
        self._cards: list[_CardPane] = []
        self._notes, objects = [], []
        for row in rows:
            if isinstance(row, Note):
                self._notes.append(theme.make_text(*row))
                objects.append(self._notes[-1])
                continue
            for card in row:
                names = [name for name in (card.frames.controls if card.frames else ()) if name in unplaced]
                unplaced -= set(names)
                self._cards.append(_CardPane(card, self._widgets, self._build_card_controls(names, values)))
                for plot in self._cards[-1].plots if self._is_live and card.is_zoomable else ():
                    plot.figure.on_event(RangesUpdate, self._on_zoom)
                    plot.figure.on_event(Reset, self._on_reset)
            panes = self._cards[-len(row) :]
            widths = [max(pane.min_width, 660 // len(row)) for pane in panes]
            objects.append(theme.make_card_row([pane.layout for pane in panes], widths))
        if self._is_live and self.view.attach:
            self.view.attach(self)
        self._layout.objects = [*self._header, theme.make_stack(*objects)]

    def _on_widget_change(self, name: str, _attribute: str, _old: Any, _new: Any) -> None:
        if not self._is_drawing:
            self.select(**{name: read_widget(self._widgets[name], self._controls[name])})

    def _on_range_input(self, _attribute: str, _old: str, text: str) -> None:
        try:
            if not self._is_drawing:
                self.select(time_range=parse_time_range(text) if text.strip() else None)
        except WorkbenchError as error:
            self._show_error(error)

    def _on_zoom(self, event: Any) -> None:
        if (time_range := (event.x0, event.x1)) != self.selection.get("time_range") and event.x0 < event.x1:
            self.select(event.model.x_range, time_range=time_range)

    def _on_reset(self, _event: Any) -> None:
        self.select(time_range=None)
