"""Choose the input files that an exported run carries, and their names in the archive."""

import json
import os
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.paths import RUN_INPUT_NAME, hash_file
from workbench.io.directories import list_files
from workbench.io.netcdf import read_attributes
from workbench.io.relocation import INPUTS_DIRECTORY_NAME, list_input_paths
from workbench.runs.run_store import Run

_SELF_CONTAINED_SUFFIXES = (".nc", ".spk", ".zip")  # their manifests list the files they were made from


def _list_members(recorded_path: Path, path: Path, manifest: dict[str, str]) -> dict[Path, Path]:
    """Return the current path of each file that was read with an input, by its recorded path."""
    if path.is_file() and path.suffix.lower() in _SELF_CONTAINED_SUFFIXES:
        return {recorded_path: path}
    recorded_root, root = (recorded_path, path) if path.is_dir() else (recorded_path.parent, path.parent)
    names = [
        file.relative_to(recorded_root) for file in map(Path, manifest) if file.is_relative_to(recorded_root)
    ]
    if path.is_dir():
        names = names or [file.relative_to(root) for file in list_files(root)]
        return {recorded_root / name: root / name for name in names}
    siblings = {recorded_root / name: root / name for name in names if len(name.parts) == 1}
    return siblings | {recorded_path: path}


def list_archive_inputs(run: Run) -> dict[str, Path]:
    """Return the run's input files by their names in its directory. Raise if one has changed since."""
    if (run.directory / INPUTS_DIRECTORY_NAME).exists() or run.request.source == RUN_INPUT_NAME:
        return {}  # the directory holds them already
    attrs = read_attributes(run.result_path) if run.result_path.exists() else {}
    manifest = json.loads(attrs.get("manifest", "{}"))
    pairs = zip(
        map(Path, list_input_paths(run.request.source, run.request.read_options)),
        map(Path, list_input_paths(run.source, run.read_options)),
        strict=True,
    )
    if not (inputs := {recorded: path for recorded, path in pairs if recorded.is_absolute()}):
        return {}  # an example, or a simulation
    members = {
        key: file
        for recorded, path in inputs.items()
        for key, file in _list_members(recorded, path, manifest).items()
    }
    for recorded, file in members.items():
        if not file.is_file():
            raise WorkbenchError(f"the input {file} of run {run.id} no longer exists; restore it")
        if str(recorded) in manifest and hash_file(file) != manifest[str(recorded)]:
            raise WorkbenchError(f"the input {file} has changed since run {run.id}; restore it, or run again")
    root = os.path.commonpath([recorded.parent for recorded in inputs])
    return {
        f"{INPUTS_DIRECTORY_NAME}/{key.relative_to(root).as_posix()}": file for key, file in members.items()
    }
