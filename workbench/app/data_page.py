"""Open a recording, see how it was read, and choose a study for it."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.app.html_page import HtmlPage, describe_error
from workbench.app.picker import DataPicker
from workbench.app.preview import encode_gap_map, encode_raster
from workbench.app.sources import make_source_key
from workbench.app.suitability import has_counts, list_unmet_needs
from workbench.app.url import UrlWriter, read_data_query
from workbench.core.errors import WorkbenchError
from workbench.core.recording import flatten_features, get_trial_lengths, get_valid_step_mask
from workbench.core.registry import get_studies
from workbench.core.results import is_result
from workbench.evaluation.artefacts import describe_artefacts, mask_artefacts
from workbench.io.options import resolve_input_path
from workbench.io.registry import validate_path_exists
from workbench.runs.library import Entry, delete_entry, find_entry, list_entries, save_entry
from workbench.runs.source_hash import is_builtin
from workbench.runs.uploads import delete_upload, find_exclusive_uploads

_MAX_PICTURED_VALUES = 20_000_000


class Inspection(NamedTuple):
    """What the page shows beside the picker's preview."""

    unmet_needs: dict[str, str]
    artefacts: str = ""
    raster_url: str = ""
    gap_map_url: str = ""
    picture_scope: str = ""


def _inspect_recording(recording: xr.Dataset) -> Inspection:
    if is_result(recording):
        name = recording.attrs["study"]
        return Inspection({other: "a recording, not a result" for other in get_studies() if other != name})
    _, step_count, *channel_shape = recording["signal"].shape
    max_steps = max(1, _MAX_PICTURED_VALUES // int(np.prod(channel_shape)))
    sample = recording.isel(trial=slice(max(1, max_steps // step_count)), time=slice(max_steps))
    is_valid = get_valid_step_mask(get_trial_lengths(sample), sample.sizes["time"])
    values = flatten_features(sample).values[is_valid].T.astype(np.float32)
    is_partial = sample["signal"].size < recording["signal"].size
    scope = f"{'the first' if is_partial else 'all'} {values.shape[1]:,} steps"
    _, artefacts = mask_artefacts(recording)
    return Inspection(
        list_unmet_needs(recording),
        describe_artefacts(artefacts) if artefacts else "",
        encode_raster(values) if has_counts(recording) else "",
        encode_gap_map(is_missing) if (is_missing := np.isnan(values)).any() else "",
        scope + (", with the trials end to end" if sample.sizes["trial"] > 1 else ""),
    )


class DataPage(HtmlPage):
    template, route, title = "data.html", "data", "Recordings"

    def __init__(self) -> None:
        super().__init__()
        self.studies = list(get_studies().values())
        self.plugin_names = {study.name for study in self.studies if not is_builtin(study)}
        self.picker, self._url = DataPicker([None], self._on_data_change), UrlWriter(self)
        self.picker.restore(*read_data_query(None, allows_simulation=False))
        self.expanded.add(next(iter(self.picker.option_groups)))
        self.path_text = self.read_error = self.removal_warning = ""
        self.inspection: Inspection | None = None
        self._request_count = 0
        self._start_reading()

    def render(self) -> str:
        self.entries = [entry for entry in list_entries() if entry.is_listed]
        self.entry = next((entry for entry in self.entries if entry.id == self.picker.key), None)
        self.expanded |= self.picker.mark_invalid_field(self.read_error)
        return super().render()

    def open_path(self, text: str) -> None:
        self.path_text = text
        if text.strip():
            validate_path_exists(path := resolve_input_path(Path(text.strip()).expanduser()))
            self.picker.select(make_source_key(str(path)))
            self.path_text = ""

    def rename(self, entry_id: str, name: str) -> None:
        source = self._get_entry(entry_id).source
        save_entry(source, name=name.strip() or Path(source).name)

    def request_removal(self, entry_id: str) -> None:
        entry = self._get_entry(entry_id)
        names = ", ".join(path.name for path in find_exclusive_uploads([entry]))
        effect = f"permanently deletes the uploaded {names}" if names else "deletes no file"
        self.removal_warning = f"This removes {entry.name} and its read options, and {effect}."

    def remove(self, entry_id: str) -> None:
        upload_paths = find_exclusive_uploads([entry := self._get_entry(entry_id)])
        delete_entry(entry)
        for path in upload_paths:
            delete_entry(Entry(str(path), path.name))  # that of a joined file
            delete_upload(path)
        self.picker.restore(None, {})
        self._on_data_change()

    def _get_entry(self, entry_id: str) -> Entry:
        if (entry := find_entry(entry_id)) is None:
            raise WorkbenchError(f"the recording {entry_id!r} has been removed from the library")
        return entry

    def _on_data_change(self) -> None:
        self._url.record_action()
        self._url.write_query(self.picker.query if self.picker.source else [])
        self._start_reading()

    def _start_reading(self) -> None:
        self._request_count += 1
        self.inspection, self.picker.preview, self.read_error, self.removal_warning = None, None, "", ""
        self.run_in_background(self._read)

    async def _read(self) -> None:
        request_index, inspection, error = self._request_count, None, ""
        try:
            if (recording := await self.picker.load_recording()) is not None:
                inspection = await asyncio.to_thread(_inspect_recording, recording)
        except Exception as read_error:
            error = describe_error(read_error)
        if request_index == self._request_count:
            self.inspection, self.read_error = inspection, error
