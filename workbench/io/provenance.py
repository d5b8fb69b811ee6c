"""Provenance attributes: the reader's notes and the hashes of the source files."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xarray as xr

from workbench.core.paths import hash_file
from workbench.core.results import parse_manifest


def add_manifest(recording: xr.Dataset, files: Iterable[Path], *others: xr.Dataset) -> xr.Dataset:
    """Add the SHA-256 of each of `files`, and the manifests of `others`, to the `manifest` attribute."""
    hashes = {
        path: digest
        for dataset in (recording, *others)
        for path, digest in parse_manifest(dataset.attrs).items()
    }
    paths = sorted({path.absolute() for path in files})
    with ThreadPoolExecutor(4) as pool:
        hashes |= zip(map(str, paths), pool.map(hash_file, paths), strict=True)
    return recording.assign_attrs(manifest=json.dumps(hashes))


def add_notes(recording: xr.Dataset, *notes: str) -> xr.Dataset:
    """Append `notes`, on what a reader ignored or assumed, to the `notes` attribute."""
    lines = [*recording.attrs.get("notes", "").splitlines(), *notes]
    return recording.assign_attrs(notes="\n".join(dict.fromkeys(lines))) if lines else recording
