"""The provenance of the data and the stimulus features, verified against file hashes."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.paths import RUN_INPUT_NAME, hash_file

_TRANSCRIPTS = {".txt", ".srt", ".vtt"}


def _hash_if_readable(path: str | Path) -> str | None:
    try:
        return hash_file(Path(path)) if Path(path).is_file() else None
    except (OSError, ValueError):
        return None


def _parse_json(text: str | bytes, description: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"{description} is not valid JSON: {error}") from None


def build_source_manifest(recording: xr.Dataset) -> dict[str, str]:
    """Return the hashes that the reader listed, and that of the recording's own file."""
    manifest = _parse_json(recording.attrs.get("manifest", "{}"), "the recording's manifest")
    source = str(recording.attrs.get("source", ""))
    if Path(source).name == RUN_INPUT_NAME and Path(source).with_name("request.json").exists():
        return {}  # a stored run's copy of in-memory data has no provenance
    if source not in manifest and "example" not in recording.attrs and (digest := _hash_if_readable(source)):
        manifest[source] = digest
    return manifest


def verify_manifest(manifest: dict[str, str]) -> list[str]:
    actual_hash = {path: _hash_if_readable(path) for path in manifest}
    return [
        f"{path} has changed since the run" if digest else f"{path} is missing"
        for path, digest in actual_hash.items()
        if digest != manifest[path]
    ]


def load_feature_sets(recording: xr.Dataset, path: str) -> list[dict[str, Any]]:
    """Return the declared feature sets, from a JSON file or else the attribute `stimulus_provenance`.

    Relative paths are made absolute, from the directory of the file that declares them.
    """
    description, origin = (
        f"stimulus_provenance={path}",
        Path(path or recording.attrs.get("source", "")).expanduser(),
    )
    if path and not origin.is_file():
        raise WorkbenchError(f"{description} is not a file")
    feature_sets = _parse_json(
        origin.read_bytes() if path else recording.attrs.get("stimulus_provenance", "[]"), description
    )
    feature_sets = [feature_sets] if isinstance(feature_sets, dict) else feature_sets
    if not isinstance(feature_sets, list) or not all(isinstance(entry, dict) for entry in feature_sets):
        raise WorkbenchError(f"{description} must hold one JSON object for each set of features")
    for entry in feature_sets:
        for key in ("path", "manifest"):
            if entry.get(key):
                entry[key] = str((origin.parent / Path(str(entry[key])).expanduser()).absolute())
    return feature_sets


def _resolve_local_file(entry: dict[str, Any], declared: str) -> Path | str:
    """Return the file that should have the declared hash, or the reason why there is none."""
    if entry.get("path"):
        return Path(entry["path"])
    if entry.get("uri"):
        uri = urlsplit(str(entry["uri"]))
        local = uri.scheme == "file" and uri.netloc in ("", "localhost")
        return Path(url2pathname(uri.path)) if local else "its uri is not a local file:// URI"
    if not entry.get("manifest"):
        return "its hash is self-attested: no path, manifest or uri leads to a file"
    manifest = Path(entry["manifest"])
    try:
        names = {str(digest).lower(): name for name, digest in json.loads(manifest.read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return f"its manifest {manifest} is not a readable JSON object of paths and hashes"
    return manifest.parent / names[declared] if declared in names else "its manifest does not list its hash"


def verify_feature_set(entry: dict[str, Any]) -> str | None:
    """Return the reason why a feature set cannot support a claim, if any."""
    if missing := [key for key in ("source", "modalities", "sha256", "status") if not entry.get(key)]:
        return f"it does not declare its {' or '.join(missing)}"
    described = f"{entry['status']} {entry['source']}".lower()
    if re.search(r"transcript[\s_-]*hash", described):
        return "it is a transcript hash, not a set of features"
    if "synthetic" in described:
        return "its features are synthetic"
    if entry["status"] not in ("real", "precomputed"):
        return f"its status is {entry['status']!r}, not real or precomputed"
    declared = str(entry["sha256"]).lower()
    if isinstance(file := _resolve_local_file(entry, declared), str):
        return file
    if file.suffix.lower() in _TRANSCRIPTS:
        return f"{file.name} is a transcript, so this is a transcript hash, not a hash of features"
    if (actual_hash := _hash_if_readable(file)) is None:
        return f"its file {file} is missing"
    return None if actual_hash == declared else f"the hash of {file.name} does not match the declared one"


def verify_feature_sets(feature_sets: list[dict[str, Any]]) -> list[str]:
    if not feature_sets:
        return ["the stimulus features have no declared provenance"]
    problems = (
        (entry.get("source") or f"number {n}", verify_feature_set(entry))
        for n, entry in enumerate(feature_sets, 1)
    )
    return [f"feature set {name}: {problem}" for name, problem in problems if problem]
