"""How a URL or a menu names a recording. A key can name no file outside the library."""

from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.paths import get_workspace_path
from workbench.io.downloads import DOWNLOADS
from workbench.io.examples import get_examples
from workbench.runs.library import find_entry, save_entry
from workbench.runs.uploads import is_upload, sanitize_filename

SIMULATION_KEY = "simulation"  # stands for no recording
_NO_HASH = "unknown"  # a directory of uploads that never exists


def is_missing_source(source: str | None) -> bool:
    """Return whether `source` stands for a key that this workspace lacks."""
    return source is not None and is_upload(source) and Path(source).parent.name == _NO_HASH


def make_source_key(source: str | None) -> str:
    """Return the key of `source`. A path that has no library entry gets an unlisted one."""
    if source is None:
        return SIMULATION_KEY
    if is_missing_source(source):
        return Path(source).name
    return save_entry(source).id if Path(source).is_absolute() else source


def resolve_source_key(key: str, allows_simulation: bool = False) -> str | None:
    """Return the source that `key` names. An unknown key gives the path of a missing upload."""
    if key == SIMULATION_KEY and allows_simulation:
        return None
    if key in get_examples() or key in DOWNLOADS:
        return key
    if entry := find_entry(key):
        return entry.source
    return str(get_workspace_path() / "uploads" / _NO_HASH / sanitize_filename(key))


def get_saved_options(source: str | None) -> dict:
    """Return the read options that the library, or a downloaded data set, has for `source`."""
    if source in DOWNLOADS:
        return dict(DOWNLOADS[source].options)
    entry = find_entry(make_source_key(source))
    return entry.read_options if entry else {}


def validate_upload_exists(source: str) -> None:
    if is_upload(source) and not Path(source).exists():
        raise WorkbenchError(
            f"the recording {Path(source).name!r} is not in this workspace; upload it, or choose another"
        )
