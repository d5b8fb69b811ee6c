"""Store uploaded files, and delete those that nothing uses any longer."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from workbench.core.paths import get_workspace_directory, get_workspace_path, write_atomically
from workbench.io.relocation import list_input_paths
from workbench.runs.library import Entry, list_entries
from workbench.runs.run_store import Run, list_runs


def sanitize_filename(name: str) -> str:
    """Return `name` as a single path component."""
    safe_name = re.sub(r"[^\w.+-]", "_", name).encode()[-200:].decode(errors="ignore").lstrip(".")
    return safe_name or "upload"


def store_upload(content: bytes | bytearray, name: str) -> Path:
    """Store an upload under its content's hash, so that results made from it can be run again."""
    directory = get_workspace_directory("uploads", hashlib.sha256(content).hexdigest()[:32])
    with write_atomically(path := directory / sanitize_filename(name)) as temporary_path:
        temporary_path.write_bytes(content)
    return path


def is_upload(source: str) -> bool:
    return Path(source).parent.parent in (path := get_workspace_path() / "uploads", path.resolve())


def _find_uploads(users: Iterable[Run | Entry]) -> set[Path]:
    readable = (user for user in users if isinstance(user, Entry) or not user.request_error)
    paths = (path for user in readable for path in list_input_paths(user.source, user.read_options))
    return {Path(path) for path in paths if is_upload(path) and Path(path).is_file()}


def find_exclusive_uploads(users: Sequence[Run | Entry]) -> list[Path]:
    """Return the uploaded files that `users` read, and that no other run or listed entry does."""
    ids = {user.id for user in users}
    all_users: list[Run | Entry] = [*list_runs(), *(entry for entry in list_entries() if entry.is_listed)]
    return sorted(_find_uploads(users) - _find_uploads(user for user in all_users if user.id not in ids))


def delete_upload(path: Path) -> None:
    """Delete an uploaded file. The last file of a content hash also takes the unpacked copy of a zip."""
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # the same content may have been uploaded under another name
        path.parent.rmdir()
        shutil.rmtree(get_workspace_path() / "unpacked" / path.parent.name)
