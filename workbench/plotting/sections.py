"""A result's views are named sections, each built on demand."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import panel as pn
import xarray as xr

from workbench.core.registry import get_study, has_study
from workbench.core.results import get_conclusion
from workbench.plotting.default_views import build_default_sections
from workbench.plotting.theme import format_paragraph, make_column, make_text
from workbench.plotting.view import View

Section = Callable[[xr.Dataset], Any]
Sections = Mapping[str, Section]

HEADING = "font-size:20px;font-weight:600;margin-top:14px"


def get_sections(result: xr.Dataset) -> Sections:
    """Return the views of the result's study, or default views if it has none or is not installed."""
    if has_study(name := result.attrs["study"]) and (build_sections := get_study(name).views):
        return build_sections(result)
    return build_default_sections(result)


def has_method(section: Any, method: str) -> bool:
    """Return whether a section can `update` or `pin` in place."""
    return isinstance(section, pn.viewable.Viewer) and hasattr(section, method)


def describe_source(result: xr.Dataset) -> str:
    attrs = result.attrs
    name = Path(attrs["source"]).name or "a simulation"
    if attrs["source"] and attrs["simulated"] and "simulated" not in attrs["credit"].lower():
        name += " (simulated)"
    return " ".join(
        f"{sentence}." for sentence in (f"Showing {name}", attrs["credit"].rstrip(".")) if sentence
    )


def format_conclusion(result: xr.Dataset) -> str:
    """Return the result's conclusion as an HTML paragraph."""
    paragraph = format_paragraph(get_conclusion(result), "font-size:16px;font-weight:500;max-width:110ch")
    return f'<div class="conclusion" style="margin:4px 0 8px">{paragraph}</div>'


@cache
def load_notebook_extension() -> bool:
    """In a notebook, load Panel's resources inline, so that plots work offline. Return whether it is one."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is None or not shell.display_formatter.active_types:
        return False
    pn.extension(inline=True)
    return True


def stack_sections(result: xr.Dataset) -> pn.Column:
    """Return every section in one column."""
    load_notebook_extension()
    parts = []
    for name, build in get_sections(result).items():
        parts += [
            make_text(name, HEADING),
            build(result, False) if isinstance(build, View) else build(result),
        ]
    return make_column(*parts)
