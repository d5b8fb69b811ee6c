"""The recording that a page has selected, with its read options and its preview."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.app.form import SettingsForm
from workbench.app.preview import format_sparklines
from workbench.app.sources import (
    SIMULATION_KEY,
    get_saved_options,
    is_missing_source,
    make_source_key,
    resolve_source_key,
    validate_upload_exists,
)
from workbench.app.url import build_data_query
from workbench.core.errors import WorkbenchError
from workbench.io.describe import Preview, build_preview
from workbench.io.downloads import DOWNLOADS, is_fetched
from workbench.io.examples import get_examples
from workbench.io.loading import load
from workbench.io.options import JOINED_OPTIONS, ReadOptions
from workbench.io.relocation import get_option_paths, list_input_paths
from workbench.runs.library import list_entries, save_entry

_OPTION_GROUPS = {
    "Time and channels": ["bin_width", "rate", "time_range", "variable", "channels"],
    "Join behaviour and inputs": [
        *("behaviour", "behaviour_rate", "behaviour_column"),
        *("inputs", "input_rate", "input_column"),
    ],
    "Align trials": ["events", "align_window", "align_to", "condition_column"],
}


def _try_preview(data: Any, **options: Any) -> Preview | None:
    with contextlib.suppress(WorkbenchError):  # loading reports the error
        return build_preview(data, **options)
    return None


class DataPicker:
    """`source` is an example's name, a path, or None for no recording. `picker.html` draws the controls."""

    title = "Preview, channels and reading"
    joined_options = JOINED_OPTIONS

    def __init__(self, examples: Sequence[str | None], on_change: Callable[[], object]) -> None:
        self._examples, self._on_change = examples, on_change
        self.form = SettingsForm(ReadOptions, self._on_edit)
        grouped_names = {name for names in _OPTION_GROUPS.values() for name in names}
        other_names = [name for name in self.form.names if name not in grouped_names]
        self.option_groups = _OPTION_GROUPS | {"More read options": other_names}
        self._edited_options: dict[str | None, dict[str, Any]] = {}  # of the sources outside the library
        self._cached_recording: tuple[Any, xr.Dataset] | None = None
        self._load_lock = asyncio.Lock()
        self.restore(examples[0], {})

    def get_read_options(self) -> dict[str, Any]:
        return ReadOptions(**self.form.values).get_overrides()

    def restore(self, source: str | None, read_options: Mapping[str, Any]) -> None:
        """Show this source and these unvalidated options, without calling `on_change`."""
        self.source, self.key = source, make_source_key(source)
        self.form.set_values(ReadOptions().to_dict() | dict(read_options))
        self.preview: Preview | None = None
        self.sparklines: list[tuple[str, str]] = []
        self._channel_names: list[str] = []
        self._update_keys()

    def select(self, key: str) -> None:
        """Select the recording that `key` names, with its saved read options. A file joins the library."""
        source = resolve_source_key(key, None in self._examples)
        if key == self.key and not is_missing_source(source) and is_missing_source(self.source):
            options = self.get_read_options()  # those of the URL that named this file
        else:
            options = self._edited_options.get(source, get_saved_options(source))
        if source and Path(source).is_absolute() and not is_missing_source(source):
            save_entry(source, is_listed=True, read_options=options)
        self.restore(source, options)
        self._on_change()

    def join(self, name: str, key: str) -> None:
        """Set the path option `name` to the file that `key` names. An empty key clears it."""
        self.form.edit(name, resolve_source_key(key) if key else None)

    def set_channels(self, names: list[str]) -> None:
        self.form.edit("channels", names or None)

    def list_choices(self) -> dict[str, dict[str, str]]:
        """Return the labels of the selectable recordings, by group and by key."""
        examples = {
            name or SIMULATION_KEY: get_examples()[name].label if name else "Simulation"
            for name in self._examples
        }
        own = self._entry_names | {name: name for name in DOWNLOADS if is_fetched(name)}
        other = {} if self.key in examples | own else {self.key: Path(self.source or "").name}
        return {"Your recordings": other | own, "Examples": examples}

    def list_joinable(self, name: str) -> dict[str, str]:
        """Return the labels of the files that the path option `name` can take, by key."""
        current = (
            {self.joined_keys[name]: Path(self.form.values[name]).name} if name in self.joined_keys else {}
        )
        return (
            {"": "none"} | current | {key: text for key, text in self._entry_names.items() if key != self.key}
        )

    def list_channels(self) -> dict[str, str]:
        return {name: name for name in [*self._channel_names, *(self.form.values["channels"] or [])]}

    def mark_invalid_field(self, error: str) -> set[str]:
        """Outline the read option that `error` names. Return the titles to expand, if it is a new one."""
        if "`inputs`" in error:  # a study needs this variable, which the option below creates
            error = "input_column=auto"
        if not self.form.mark_invalid_field(error):
            return set()
        groups = (title for title, names in self.option_groups.items() if self.form.invalid_name in names)
        return {self.title, *groups}

    async def load_recording(self) -> xr.Dataset | None:
        """Return the selected recording and update the preview, even of a recording too large to load."""
        async with self._load_lock:  # the fit and the preview share one load
            request = source, options = self.source, self.get_read_options()
            if source is None:
                return None
            if self._cached_recording and self._cached_recording[0] == request and self.preview:
                return self._cached_recording[1].copy()
            for path in list_input_paths(source, options):
                validate_upload_exists(path)
            try:
                recording = await asyncio.to_thread(load, source, **options)
            except WorkbenchError:
                await self._update_preview(source, source, options)
                raise
            self._cached_recording = request, recording
            await self._update_preview(source, recording, {})
            return recording.copy()

    async def _update_preview(self, source: str, data: Any, options: dict[str, Any]) -> None:
        preview = unselected = await asyncio.to_thread(_try_preview, data, **options)
        if self.form.values["channels"]:
            all_channel_options = self.form.values | {"channels": None}
            unselected = (
                None
                if self._channel_names
                else await asyncio.to_thread(_try_preview, source, **all_channel_options)
            )
        if source == self.source:
            self.preview, self.sparklines = preview, format_sparklines(preview) if preview else []
            self._channel_names = unselected.channels if unselected else self._channel_names

    def _update_keys(self) -> None:
        self._entry_names = {entry.id: entry.name for entry in list_entries() if entry.is_listed}
        self.joined_keys = {
            name: make_source_key(p) for name, p in get_option_paths(self.form.values).items()
        }
        self.query = build_data_query(self.source, self.form.values)

    def _on_edit(self) -> None:
        with contextlib.suppress(WorkbenchError):  # the page shows the invalid value's error
            if self.source and self.key in self._entry_names:
                save_entry(self.source, read_options=self.get_read_options())
            else:
                self._edited_options[self.source] = self.get_read_options()
        self._update_keys()
        self._on_change()
