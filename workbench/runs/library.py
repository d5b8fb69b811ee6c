"""The workspace's library of recordings. An entry names a file or a directory, and keeps its read options."""

import contextlib
import hashlib
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench.core.paths import get_workspace_directory, get_workspace_path, relocate_source
from workbench.io.relocation import get_option_paths
from workbench.runs.records import RECORD_ERRORS, parse_record
from workbench.runs.run_store import read_json, write_json


@dataclass(frozen=True)
class Entry:
    """The field names are the keys of the entry's JSON file."""

    source: str  # an absolute path
    name: str
    read_options: dict[str, Any] = field(default_factory=dict)
    is_listed: bool = False  # otherwise only URLs name it, as they do a joined file
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    format_version: int = 1

    @property
    def id(self) -> str:
        return get_entry_id(self.source)


def get_entry_id(source: str) -> str:
    """Return the identifier of the entry for `source`. That of an upload is the same in every workspace."""
    path = Path(source)
    identity = path.relative_to(get_workspace_path()) if path.is_relative_to(get_workspace_path()) else path
    return f"{hashlib.sha256(bytes(identity)).hexdigest()[:16]}-{path.name}"


def _get_entry_path(entry: Entry) -> Path:
    return get_workspace_directory("library") / f"{entry.id.partition('-')[0]}.json"


def _read_entry(path: Path) -> Entry:
    entry = parse_record(Entry, read_json(path))
    joined_paths = {name: relocate_source(old) for name, old in get_option_paths(entry.read_options).items()}
    return replace(
        entry, source=relocate_source(entry.source), read_options=entry.read_options | joined_paths
    )


def list_entries() -> list[Entry]:
    """Return the readable entries, newest first."""
    entries = []
    for path in get_workspace_directory("library").glob("[!.]*.json"):
        with contextlib.suppress(*RECORD_ERRORS):
            entries.append(_read_entry(path))
    return sorted(entries, key=lambda entry: entry.created, reverse=True)


def find_entry(entry_id: str) -> Entry | None:
    return next((entry for entry in list_entries() if entry.id == entry_id), None)


def save_entry(source: str, **changes: Any) -> Entry:
    """Create or update the entry for `source`. A name that another entry has gets a numeric suffix."""
    entries = {entry.id: entry for entry in list_entries()}
    stored = entries.pop(get_entry_id(source), None)
    entry = replace(stored or Entry(source, Path(source).name), **changes)
    used_names, base_name, count = (
        {other.name for other in entries.values() if other.is_listed},
        entry.name,
        1,
    )
    while entry.is_listed and entry.name in used_names:
        entry = replace(entry, name=f"{base_name} ({(count := count + 1)})")
    if entry != stored:
        write_json(_get_entry_path(entry), asdict(entry))
    return entry


def delete_entry(entry: Entry) -> None:
    """Delete the entry, and none of the files that it names."""
    _get_entry_path(entry).unlink(missing_ok=True)
