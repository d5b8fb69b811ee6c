"""A page's URL holds its recording, read options and settings, and the stored run that it shows."""

import contextlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import panel as pn
import xarray as xr

from workbench.app.html_page import HtmlPage
from workbench.app.sources import get_saved_options, make_source_key, resolve_source_key
from workbench.core.errors import WorkbenchError
from workbench.core.settings import coerce_value, format_value
from workbench.core.study import Study
from workbench.io.options import PATH_OPTIONS, ReadOptions
from workbench.runs.compute import build_example_settings
from workbench.runs.run_store import Run, find_run

_HISTORY_INTERVAL_SECONDS = 1  # closer actions, such as the steps of a drag, share a history entry
_NO_OPTIONS = {"options": "none"}  # without this or a read option, a URL means the library's options


class PageQuery(NamedTuple):
    source: str | None
    read_options: dict[str, Any]  # not yet validated
    settings: dict[str, Any]  # likewise
    run: Run | None
    run_is_missing: bool


def get_url_arguments() -> dict[str, list[str]]:
    return {name: [v.decode() for v in values] for name, values in (pn.state.session_args or {}).items()}


def _read_options() -> dict[str, Any]:
    parameters, options = ReadOptions.get_parameters(), dict[str, Any]()
    for name, values in get_url_arguments().items():
        if name in PATH_OPTIONS:
            options[name] = resolve_source_key(values[0])
        elif name in parameters:
            options[name] = values[0] if len(values) == 1 else [value for value in values if value]
            with contextlib.suppress(WorkbenchError):  # the form reports it
                options[name] = coerce_value(parameters[name], options[name])
    return options


def read_data_query(default_source: str | None, allows_simulation: bool) -> tuple[str | None, dict[str, Any]]:
    """Return the source and the read options in the session's URL, which names no other path."""
    arguments, options = get_url_arguments(), _read_options()
    if not (key := arguments.get("data", [""])[0]):
        return default_source, options
    source = resolve_source_key(key, allows_simulation)
    return source, options if options or _NO_OPTIONS.keys() <= arguments.keys() else get_saved_options(source)


def read_url(study: Study, examples: Sequence[str | None]) -> PageQuery:
    arguments = {name: values[0] for name, values in get_url_arguments().items()}
    settings = {name: value for name, value in arguments.items() if name in study.settings.get_parameters()}
    with contextlib.suppress(WorkbenchError):
        if "run" in arguments and (run := find_run(arguments["run"])).request.study == study.name:
            options = run.read_options | _read_options()
            return PageQuery(run.source, options, run.request.settings | settings, run, False)
    return PageQuery(*read_data_query(examples[0], study.simulates), settings, None, "run" in arguments)


def build_data_query(source: str | None, read_options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the arguments that name `source` and exactly these read options, whatever the library's are."""
    arguments = []
    for name, value in read_options.items():
        if isinstance(value, list) and any("," in str(item) for item in value):
            arguments += [(name, item) for item in [*value, ""]]  # repeated, so that it is not split
        elif value is not None:
            arguments.append((name, make_source_key(value) if name in PATH_OPTIONS else format_value(value)))
    if not arguments and source and Path(source).is_absolute():
        arguments += _NO_OPTIONS.items()
    return [("data", make_source_key(source)), *arguments]


def build_query(study: Study, result: xr.Dataset, examples: Sequence[str | None]) -> list[tuple[str, str]]:
    """Return the minimal query that reproduces `result`."""
    values, source = json.loads(result.attrs["settings"]), result.attrs["source"] or None
    preset = {"preset": values["preset"]} if "preset" in values else {}
    preset_values, defaults = (
        build_example_settings(study, source, arguments).to_dict() for arguments in (preset, {})
    )
    query = {
        name: format_value(value)
        for name, value in values.items()
        if format_value(value) != format_value(preset_values.get(name, value))
    }
    query |= {name: format_value(value) for name, value in preset.items() if value != defaults[name]}
    data_argument, *options = build_data_query(source, json.loads(result.attrs["read_options"]))
    return [*query.items(), *([data_argument] if source != examples[0] else []), *options]


class UrlWriter:
    """Sets a page's query, with one history entry for each user action."""

    def __init__(self, page: HtmlPage) -> None:
        self._page, self._entry_index, self._last_action_time = page, 0, -math.inf

    def record_action(self) -> None:
        """Make the next write a new history entry, unless it continues the previous action."""
        if (now := time.monotonic()) > self._last_action_time + _HISTORY_INTERVAL_SECONDS:
            self._entry_index += 1
        self._last_action_time = now

    def write_query(self, arguments: Sequence[tuple[str, str]]) -> None:
        self._page.query, self._page.history_index = urlencode(arguments), self._entry_index
