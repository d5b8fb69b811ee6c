"""A view is written once, as rows of cards that hold plots. Pages, reports and exports draw it."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.recording import get_trial_lengths
from workbench.plotting.theme import BANNER, CAPTION

_SELECT_FRAME_JS = """
stores.forEach((store, layer) => {
  for (const [name, frames] of Object.entries(store.data)) {
    const frame = frames[Math.min(values[0] - starts[0], frames.length - 1)]
    sources[layer].data[name] = name == "image" ? [frame] : frame
  }
})"""


@dataclass(frozen=True)
class Control:
    """One keyword of a view's selection. Users choose among `labels`, and `draw` gets one of `values`."""

    name: str
    title: str
    values: Sequence[Any]
    default: Any
    labels: Sequence[str] | None = None  # by default, the values themselves
    widget: Literal["select", "slider", "player"] = "select"

    def get_label(self, value: Any) -> str:
        return str(value) if self.labels is None else self.labels[self.values.index(value)]

    def find_value(self, label: Any) -> Any:
        """Return the value that has `label`, or raise."""
        if self.labels is not None:
            if str(label) in self.labels:
                return self.values[self.labels.index(str(label))]
            raise make_choice_error(self.name, label, self.labels)
        if isinstance(steps := self.values, range):
            if str(label).removeprefix("-").isdecimal() and int(label) in steps:
                return int(label)
            raise WorkbenchError(f"{self.name}={label} must be an integer from {steps[0]} to {steps[-1]}")
        for value in self.values:
            if label == value or str(label) == str(value):
                return value
        raise make_choice_error(self.name, label, self.values)


def make_index_control(name: str, title: str, names: Any, default: Any = 0) -> Control:
    """Return a control that users set by name, and whose value is that name's index."""
    labels = [str(label) for label in names]
    if len(set(labels)) < len(labels):
        labels = [f"{index}: {label}" for index, label in enumerate(labels)]
    return Control(name, title, range(len(labels)), int(default), labels)


def make_trial_control(result: xr.Dataset, default: int | None = None) -> Control:
    """Return a control for the trials that have steps, which by default starts at the last."""
    trials = np.flatnonzero(get_trial_lengths(result)).tolist()
    labels = make_index_control("", "", result["trial"].values[trials]).labels
    return Control("trial", "Trial", trials, trials[-1] if default is None else default, labels)


def resolve_selection(controls: Iterable[Control], labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return each control's value. One that lacks the selected label takes its default."""
    values = {}
    for control in controls:
        values[control.name] = control.default
        with contextlib.suppress(KeyError, WorkbenchError):
            values[control.name] = control.find_value(labels[control.name])
    return values


class Frames(NamedTuple):
    """Data with which the browser follows `controls` by itself, so that they also work in a report.

    `columns` maps a layer's name to its columns, each with an entry for every value of the control. Other
    `code` gets the controls' `values`, and the `stores` of these columns beside the layers' `sources`.
    """

    controls: tuple[str, ...]
    columns: Mapping[str, Mapping[str, Any]]
    label: str = ""  # names the frame that is drawn
    code: str = _SELECT_FRAME_JS


@dataclass
class Card:
    """One panel of a figure: plots that are stacked on one x axis, or a table with its `html`."""

    title: str
    caption: str
    plots: Sequence[Any] = ()
    frames: Frames | None = None
    html: str = ""
    table: pd.DataFrame | None = None  # drawn in an export if there are no plots
    numbers: pd.DataFrame | None = None  # replaces the plots' data or `table` in a CSV file
    draw_figure: Callable[[], Any] | None = None  # returns a matplotlib figure, which an export saves instead
    is_zoomable: bool = False  # zooming draws the view again, with the keyword `time_range`

    @property
    def full_title(self) -> str:
        """The title in an export, where no control shows which frame it is."""
        return f"{self.title}, {self.frames.label}" if self.frames and self.frames.label else self.title


class Note(NamedTuple):
    """A line of text between rows. Exports keep only warnings."""

    text: str
    style: str = CAPTION

    @property
    def is_warning(self) -> bool:
        return self.style == BANNER


Rows = list[Sequence[Card] | Note]


def arrange_in_rows(cards: Sequence[Card], column_count: int = 2) -> Rows:
    return [cards[start : start + column_count] for start in range(0, len(cards), column_count)]


def list_cards(rows: Rows) -> list[Card]:
    return [card for row in rows if not isinstance(row, Note) for card in row]


@dataclass(frozen=True)
class View:
    """A section whose `draw(result, **selection)` returns rows of cards. Calling it gives its live pane."""

    draw: Callable[..., Rows]
    list_controls: Callable[[xr.Dataset], Sequence[Control]] = field(default=lambda _: ())
    draw_report: Callable[[xr.Dataset], Rows] | None = None  # replaces the default selection in a report
    overlays_pinned: bool = False  # `draw` takes the keyword `pinned`; otherwise that result goes underneath
    attach: Callable[[Any], object] | None = None  # connects a live pane's new figures to Python
    build_pane: Callable[[xr.Dataset], Any] | None = (
        None  # replaces the pane with one that runs in the browser
    )

    def __call__(self, result: xr.Dataset, is_live: bool = True) -> Any:
        from workbench.plotting.view_pane import ViewPane

        return self.build_pane(result) if self.build_pane else ViewPane(self, result, is_live)

    def list_keywords(self) -> list[str]:
        """Return the keywords of a selection. Keyword-only parameters of `draw` are for pages."""
        parameters = list(inspect.signature(self.draw).parameters.values())[1:]
        return [
            parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]

    def draw_selection(self, result: xr.Dataset, selection: Mapping[str, Any]) -> Rows:
        """Return the rows for a user's selection, in which controls are given by label."""
        if unknown := [name for name in selection if name not in self.list_keywords()]:
            keywords = ", ".join(self.list_keywords()) or "no selection"
            raise WorkbenchError(f"{unknown[0]}= does not apply to this view, which takes {keywords}")
        values = dict(selection)
        for control in self.list_controls(result):
            name = control.name
            values[name] = control.find_value(selection[name]) if name in selection else control.default
        return self.draw(result, **values)
