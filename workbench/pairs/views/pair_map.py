"""The map of pairs and the chosen pair's traces. On a page, pair_map.js redraws them in the browser."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import panel as pn
import xarray as xr
from bokeh import layouts, models
from scipy.special import ndtri

from workbench.pairs import gate
from workbench.pairs.coupling import coupling_map
from workbench.pairs.views.checklist import build_warnings
from workbench.pairs.views.matrices import (
    COUPLING_LABEL,
    MATRIX_SIZE,
    PALETTE,
    compute_colour_limit,
    make_signed_image,
    plot_matrix,
    sort_by_network,
)
from workbench.plotting import theme
from workbench.plotting.elements import (
    make_band,
    make_horizontal_bars,
    make_labels,
    make_line,
    make_plot,
    make_points,
)
from workbench.plotting.live_plot import LivePlot
from workbench.plotting.view import (
    Card,
    Control,
    Rows,
    View,
    list_cards,
    make_index_control,
    resolve_selection,
)
from workbench.plotting.view_pane import make_pinned_heading, mark_pinned
from workbench.plotting.widgets import build_widget, read_widget, update_widget

_SIGNS, _PARTNERS, _Z_90 = (theme.BLUE, theme.RED), 6, float(ndtri(0.95))
_CAPTION = (
    "Predictive coupling, not causal connectivity. Confidence answers “will this replicate?”, and "
    "shared input that arrives with unequal delays replicates too. Hover, scroll to zoom, or click a pair."
)
_WIDE: dict[str, Any] = {"sizing_mode": "stretch_width"}
_WRAPPING = _WIDE | {"styles": {"flex-wrap": "wrap"}}
_HOVER = """
const [target, source] = [Math.round(special_vars.y), Math.round(special_vars.x)], names = parcels.data.name
if (format === "pair") return `${names[source]} → ${names[target]}`
if (format === "confidence") return `${pairs.data.confidence[target * names.length + source]}%`
if (format === "q") return pairs.data.q_value[target * names.length + source].toPrecision(2)
const {left, right} = factors.data, rank = left.length / names.length
let sum = 0
for (let r = 0; r < rank && target !== source; r++) sum += left[target * rank + r] * right[source * rank + r]
return sum.toFixed(4)
"""


def _plot_traces(result: xr.Dataset, target: int, source: int, task: str) -> Any:
    time, observed = result["time"].values, result["observed"].values
    predicted, sd = (result[name].sel(task=task).values[:, target] for name in ("predicted", "predicted_sd"))
    layers = [
        make_band(time, predicted - _Z_90 * sd, predicted + _Z_90 * sd, theme.MODEL),
        make_line(
            time,
            observed[:, source] + (np.nan if source == target else 0),
            theme.ORANGE,
            "source",
            1,
            alpha=0.7,
        ),
        make_line(time, observed[:, target], theme.OBSERVED, "target", 1.5),
        make_line(time, predicted, theme.MODEL, "predicted, 90% band", 1.5, name="predicted"),
    ]
    return make_plot(
        layers,
        theme.format_axis_label(result["time"]),
        theme.format_axis_label(result["observed"], "signal"),
        240,
    )


def _plot_top_sources(result: xr.Dataset, coupling: np.ndarray, target: int) -> Any:
    sources = np.argsort(-abs(coupling[target]), kind="stable")[: min(_PARTNERS, len(coupling) - 1)]
    values, confidence = coupling[target, sources], result["confidence"].values[target, sources]
    texts = [
        f" {percent}%  {name} ({value:+.3f})"
        for percent, name, value in zip(confidence, result["parcel"].values[sources], values, strict=True)
    ]
    layers = [
        make_horizontal_bars(abs(values), [_SIGNS[int(value > 0)] for value in values], 0.3, name="partners"),
        make_labels(0, np.arange(len(sources)) - 0.42, texts, text_align="left", name="partner_names"),
    ]
    axes = {"xlim": (0, None), "ylim": (-0.9, len(sources) - 0.7), "invert_yaxis": True, "yaxis": None}
    return make_plot(layers, "size of coupling (SD per SD)", "", 240, tools=[], show_grid=False, **axes)


def draw_pair_map(result: xr.Dataset, target: int, source: int, task: str, confidence: int) -> Rows:
    result = sort_by_network(result)
    coupling, names, percent = (
        coupling_map(result).values,
        result["parcel"].values,
        result["confidence"].values,
    )
    limit = compute_colour_limit(coupling, bool(result["significant"].any()))
    image = make_signed_image(np.where(percent >= confidence, coupling, np.nan), COUPLING_LABEL, limit, "map")
    marker = make_points(source, target, theme.GREEN, size=16, fill_alpha=0, line_width=2, name="choice")
    pair = f"{names[source]} → {names[target]}: {coupling[target, source]:.3f}"
    pair += f", confidence {percent[target, source]}%"
    return [
        *build_warnings(result, gate.get_tasks(result)),
        [
            Card(
                f"Pairs with confidence of at least {confidence}%",
                "",
                [plot_matrix(result, image, marker, size=MATRIX_SIZE)],
            ),
            Card(
                "The target's strongest sources, with confidence",
                "",
                [_plot_top_sources(result, coupling, target)],
            ),
        ],
        [
            Card(
                str(names[target]) if source == target else pair,
                "",
                [_plot_traces(result, target, source, task)],
            )
        ],
    ]


def _list_controls(result: xr.Dataset) -> list[Control]:
    """Return controls that start at the strongest confident pair, and at the significance threshold."""
    result, tasks = sort_by_network(result), gate.get_tasks(result)
    strength, names = (
        abs(coupling_map(result).values) * (1 + result["confidence"].values),
        result["parcel"].values,
    )
    target, source = divmod(int(strength.argmax()), len(names))
    threshold = round(100 * (1 - json.loads(result.attrs["settings"])["false_discovery_rate"]))
    threshold = min(threshold, 99) if result["significant"].any() else 0
    return [
        make_index_control("target", "Target parcel", names, target),
        make_index_control("source", "Source parcel", names, source),
        Control("task", "Prediction", tasks, tasks[0]),
        Control("confidence", "Least confidence (%)", range(100), threshold, widget="slider"),
    ]


def _build_stores(result: xr.Dataset) -> dict[str, Any]:
    """Return the data from which the browser draws any pair. The map itself is sent as its factors."""
    store, (left, right) = models.ColumnDataSource, result["coupling_factors"].values
    series = {"observed": "observed", "predicted": "predicted", "sd": "predicted_sd"}
    return {
        "parcels": store({"name": [str(name) for name in result["parcel"].values]}),
        "factors": store({"left": left.ravel(), "right": right.ravel()}),
        "pairs": store(
            {name: result[name].values.ravel() for name in ("confidence", "q_value") if name in result}
        ),
        "series": [
            store({key: result.sel(task=task)[name].values.T.ravel() for key, name in series.items()})
            for task in gate.get_tasks(result)
        ],
    }


def _prepare_matrix(plot: LivePlot, result: xr.Dataset, stores: dict[str, Any]) -> None:
    """Replace the image with RGBA pixels, which the browser fills much faster than it maps colours."""
    figure, count = plot.figure, result.sizes["parcel"]
    plot.sources["map"] = models.ColumnDataSource(
        {"image": [np.zeros((count, count), np.uint32)]}, name="map"
    )
    image = figure.image_rgba("image", source=plot.sources["map"], x=-0.5, y=-0.5, dw=count, dh=count)
    figure.update(renderers=[image, *figure.renderers[1:-1]], syncable=False)
    tips = [("pair", "$x{pair}"), ("coupling", "$x{coupling}"), ("confidence", "$x{confidence}")]
    tips += [("q-value", "$x{q}")] * ("q_value" in result)
    hover = models.CustomJSHover(args={k: stores[k] for k in ("parcels", "factors", "pairs")}, code=_HOVER)
    figure.add_tools(models.HoverTool(renderers=[image], tooltips=tips, formatters={"$x": hover}))


def _list_labels(control: Control) -> list[str]:
    return list(control.labels or map(str, control.values))


def _match_options(menu: Control, control: Control) -> dict[str, Any]:
    """Return the index in `control` of each option of `menu`, and the index to use where that is None."""
    indices = {label: index for index, label in enumerate(_list_labels(control))}
    fallback = control.values.index(control.default)
    return {"indices": [indices.get(label) for label in _list_labels(menu)], "fallback": fallback}


class PairMap(pn.viewable.Viewer):
    """The pair map, whose controls act in the browser, on a pinned result too. They outlast `update`."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__()
        self._layout = theme.make_column()
        self._controls: dict[str, Control] = {}
        self._widgets: dict[str, Any] = {}
        self._pinned: xr.Dataset | None = None
        self.update(result)

    def __panel__(self) -> Any:
        return self._layout

    def _read_selection(self) -> dict[str, str]:
        return {name: read_widget(self._widgets[name], control) for name, control in self._controls.items()}

    def _draw(self, result: xr.Dataset) -> Rows:
        return draw_pair_map(result, **resolve_selection(_list_controls(result), self._read_selection()))

    def _get_other_pinned(self) -> xr.Dataset | None:
        return None if self._pinned is self._result else self._pinned

    def get_rows(self) -> Rows:
        pinned = self._get_other_pinned()
        return self._draw(self._result) + ([] if pinned is None else mark_pinned(self._draw(pinned)))

    def update(self, result: xr.Dataset) -> None:
        self._result = result
        self._build({name: label for name, label in self._read_selection().items() if name != "confidence"})

    def pin(self, result: xr.Dataset | None) -> None:
        previous, self._pinned = self._get_other_pinned(), result
        if self._get_other_pinned() is not previous:
            self._build(self._read_selection())

    def _build(self, selection: dict[str, str]) -> None:
        self._controls = {control.name: control for control in _list_controls(self._result)}
        self._widgets = {name: build_widget(control) for name, control in self._controls.items()}
        for name, value in resolve_selection(self._controls.values(), selection).items():
            update_widget(self._widgets[name], self._controls[name], value)
        objects = self._build_card(self._result, layouts.row(list(self._widgets.values()), **_WRAPPING))
        if (pinned := self._get_other_pinned()) is not None:
            objects += [make_pinned_heading(), *self._build_card(pinned)]
        self._layout.objects = objects

    def _build_card(self, result: xr.Dataset, *controls: Any) -> list[Any]:
        """Return the panes of `result`: its warnings, and a card of `controls` and plots."""
        matrix, partners, traces = (LivePlot(card.plots[0]) for card in list_cards(self._draw(result)))
        partners.figure.title = "The target's strongest sources, with confidence"
        style = {"font-size": "13px", "font-weight": "600", "overflow-wrap": "anywhere"}
        title = models.Div(render_as_text=True, disable_math=True, styles=style, name="title", **_WIDE)
        matrix.figure.frame_align = False  # or it would stretch to the plots that wrap under it
        self._connect_browser(sort_by_network(result), matrix, partners, traces, title)
        details = layouts.column(title, traces.figure, partners.figure, min_width=340, **_WIDE)
        count, task = result.sizes["parcel"], result["coupling_factors"].attrs["task"]
        share = f"{int(result['significant'].sum()):,} of {count * (count - 1):,}"
        heading = f"{share} pairs are significant in the {task} model"
        warnings = [theme.make_text(*note) for note in build_warnings(result, gate.get_tasks(result))]
        plots = layouts.row(layouts.column(matrix.figure), details, **_WRAPPING)
        content = map(theme.isolate_layout, [*controls, plots])
        return [*warnings, theme.make_card(heading, _CAPTION if controls else "", *content)]

    def _connect_browser(
        self, result: xr.Dataset, matrix: LivePlot, partners: LivePlot, traces: LivePlot, title: Any
    ) -> None:
        stores = _build_stores(result)
        _prepare_matrix(matrix, result, stores)
        layers = {
            name: source for plot in (matrix, partners, traces) for name, source in plot.sources.items()
        }
        constants = {
            "limit": matrix.figure.select_one({"type": models.ColorBar}).color_mapper.high,
            "z90": _Z_90,
            "colours": _SIGNS,
            "palette": np.frombuffer(bytes.fromhex("".join(f"{c[1:]}ff" for c in PALETTE)), "<u4").tolist(),
        }
        arguments = stores | constants | {"layers": layers, "widgets": self._widgets, "title": title}
        menus = {c.name: _match_options(self._controls[c.name], c) for c in _list_controls(result)[:-1]}
        arguments |= {"matrix": matrix.figure, "menus": menus}
        script = models.CustomJS(
            args=arguments, code=Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
        )
        for widget in self._widgets.values():
            widget.js_on_change("value", script)
        # After a change of tab, the server sends the undrawn models again. The browser either creates them,
        # which sets `inner_width` (so the figure is not `syncable`), or resets the `data` of its own.
        matrix.figure.js_on_change("inner_width", script)
        for source in layers.values():
            source.js_on_change("data", script)
        for plot in (matrix, partners):
            plot.figure.js_on_event("tap", script)


PAIR_MAP = View(draw_pair_map, _list_controls, build_pane=PairMap)
