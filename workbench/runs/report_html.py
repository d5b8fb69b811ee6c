"""Render an executed notebook as one HTML file that needs no network."""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import panel as pn
import xarray as xr
from bokeh.document import Document
from bokeh.embed.bundle import Bundle
from bokeh.embed.elements import html_page_for_render_items
from bokeh.embed.util import standalone_docs_json_and_render_items
from bokeh.resources import INLINE, Resources
from markdown_it import MarkdownIt
from panel.io.resources import CDN_DIST, DIST_DIR, LOCAL_DIST, bundle_resources, set_resource_mode
from panel.io.state import set_curdoc

from workbench.core.formatting import format_number
from workbench.core.registry import get_study
from workbench.core.results import get_conclusion, get_scores
from workbench.core.settings import format_value
from workbench.plotting.headline import HEADLINE_CSS, format_headline
from workbench.plotting.sections import describe_source, stack_sections
from workbench.plotting.tuning import tune_bokeh

# Panel links to these stylesheets even with inline resources.
_STYLESHEET_URL = re.compile(
    f"(?:{re.escape(CDN_DIST)}|{LOCAL_DIST})" + r"((?:[\w@-][\w.@-]*/)+[\w.-]+\.css)(\?v=[\w.-]+)?"
)
_LEADING_TITLE = re.compile(r"\A\s*# .*")


def _inline_stylesheet(url: re.Match[str]) -> str:
    if not (path := DIST_DIR / url[1]).is_file():
        return url[0]
    return f"data:text/css;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _build_score_rows(result: xr.Dataset) -> list[list[str]]:
    rows = []
    for name, kind, metric, value, low, high in get_scores(result).itertuples(index=False):
        interval = "" if math.isnan(low) else f"{format_number(low)} to {format_number(high)}"
        rows.append([metric, name, kind, format_number(value), interval])
    return rows


def _build_provenance_table(attrs: Mapping[str, Any]) -> dict[str, str]:
    read_options, versions = json.loads(attrs["read_options"]), json.loads(attrs["versions"])
    source = attrs["source"] + (" (simulated)" if attrs["simulated"] else "")
    table = {
        "Input": source if attrs["source"] else "a simulation",
        "Read with": ", ".join(f"{name}={format_value(value)}" for name, value in read_options.items()),
        "SHA-256 of its content": attrs["source_hash"],
        "Reader's notes": " ".join(attrs.get("notes", "").splitlines()),
        "Credit": attrs["credit"],
        "Device": attrs["device"],
        "Created": attrs["created"],
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    return {name: value for name, value in table.items() if value}


@cache
def _bundle_builtin_scripts() -> Bundle:
    """Return what the built-in views need."""
    return Bundle(js_raw=Resources("inline", components=["bokeh", "bokeh-widgets"]).js_raw)


def draw_report(
    result: xr.Dataset,
    viewed_results: Mapping[int, xr.Dataset],
    cells: Sequence[str | int],
    pinned: xr.Dataset | None,
) -> str:
    """Return the report of a bundled notebook, given the results that it passed to `workbench.view`."""
    tune_bokeh()
    with set_curdoc(Document()):  # or else a thread of the app has the document of a page
        outputs = {count: stack_sections(viewed) for count, viewed in viewed_results.items()}
        return _render_report(result, cells, outputs, pinned, lambda _: _bundle_builtin_scripts())


def write_report(
    result: xr.Dataset,
    cells: Sequence[str | int],
    outputs: Mapping[int, Any],
    path: str,
    pinned: xr.Dataset | None = None,
) -> None:
    """Write the report of any notebook, from its kernel."""
    with set_curdoc(Document()), set_resource_mode("inline"):
        page = _render_report(result, cells, outputs, pinned, lambda roots: bundle_resources(roots, INLINE))
    Path(path).write_text(page, encoding="utf-8")


def _render_report(
    result: xr.Dataset,
    cells: Sequence[str | int],
    outputs: Mapping[int, Any],
    pinned: xr.Dataset | None,
    bundle_scripts: Callable[[list[Any]], Bundle],
) -> str:
    """`cells` holds each Markdown cell's source, and each code cell's key in `outputs`."""
    markdown, document = MarkdownIt("js-default"), pn.state.curdoc
    blocks: list[dict[str, Any]] = []
    roots: dict[Any, pn.viewable.Viewable] = {}
    for index, cell in enumerate(cells):
        if isinstance(cell, str):  # the template has its own title, directly above the conclusion
            blocks.append({"prose": markdown.render(cell if index else _LEADING_TITLE.sub("", cell))})
        elif isinstance(output := outputs.get(cell), pn.viewable.Viewable):
            blocks.append({"root": len(roots)})
            roots[output.get_root(document)] = output
    with document.models.freeze():
        for root in roots:
            document.add_root(root)
    page = html_page_for_render_items(
        bundle_scripts(list(roots)),
        *standalone_docs_json_and_render_items(document, suppress_callback_warning=True),
        title := get_study(result.attrs["study"]).title,
        Path(__file__).with_name("report.html").read_text(encoding="utf-8"),
        _describe_result(result, pinned) | {"study_title": title, "blocks": blocks},
    )
    for root, output in roots.items():  # Panel would keep them for the life of the app
        output._cleanup(root)
        del pn.state._views[root.ref["id"]]
    return _STYLESHEET_URL.sub(_inline_stylesheet, page)


def _describe_result(result: xr.Dataset, pinned: xr.Dataset | None) -> dict[str, Any]:
    settings = json.loads(result.attrs["settings"])
    return {
        "conclusion": get_conclusion(result),
        "source": describe_source(result),
        "headline": format_headline(result, pinned),
        "headline_css": HEADLINE_CSS,
        "score_rows": _build_score_rows(result),
        "methods": result.attrs["methods"],
        "tables": {
            "Settings": {name: format_value(value) for name, value in settings.items()},
            "Provenance": _build_provenance_table(result.attrs),
        },
    }
