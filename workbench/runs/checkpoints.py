"""The `Progress` of a stored run, which writes checkpoints and previews to its directory."""

import contextlib
import hashlib
import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.paths import write_atomically
from workbench.core.progress import Progress, State, Update
from workbench.core.results import hash_recording
from workbench.io.netcdf import write_netcdf
from workbench.runs.processes import is_secondary_rank
from workbench.runs.records import RECORD_ERRORS
from workbench.runs.run_store import Run, get_release, read_json, write_json

CHECKPOINT_SECONDS, PREVIEW_SECONDS, _WATCH_TIMEOUT_SECONDS = 2.0, 2.0, 5.0
_INTERVAL_PER_WRITE_TIME = 30  # limits writing to about 3% of the run time


def _write_state(path: Path, state: State) -> None:
    # np.savez would take a key called "file" for its own argument.
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for key, value in state.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(value), allow_pickle=False)


class StoredRunProgress(Progress):
    def __init__(self, run: Run, recording: xr.Dataset | None, callback: Callable[[Update], object]) -> None:
        super().__init__(self._handle_update)
        self._run, self._recording, self._listener = run, recording, callback
        self._origin_path = run.checkpoint_directory / "origin.json"
        self._origin_lock, self._preview_lock = threading.Lock(), threading.Lock()
        self._due_times: dict[Path, float] = {run.preview_path: 0.0}
        self._first_due_time = time.monotonic() + CHECKPOINT_SECONDS
        self._restorable_paths = self._find_restorable_paths()

    def checkpoint(self, name: str, state: Callable[[], State], *, final: bool = False) -> None:
        path = self._get_checkpoint_path(name)
        if is_secondary_rank() or not (
            final or time.monotonic() >= self._due_times.get(path, self._first_due_time)
        ):
            return
        with self._origin_lock:
            if not self._origin_path.exists():
                self._run.checkpoint_directory.mkdir(exist_ok=True)
                write_json(self._origin_path, self._origin)
        with self._throttle_writes(path, CHECKPOINT_SECONDS):
            self._restorable_paths.discard(path)
            _write_state(path, state())

    def restore(self, name: str) -> State | None:
        if (path := self._get_checkpoint_path(name)) not in self._restorable_paths:
            return None
        try:
            with np.load(path, allow_pickle=False) as stored:
                return dict(stored)
        except (zipfile.BadZipFile, EOFError, ValueError):  # damaged by a power failure, so the loop restarts
            return None

    def _get_checkpoint_path(self, name: str) -> Path:
        return self._run.checkpoint_directory / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.npz"

    @cached_property
    def _origin(self) -> dict[str, str]:
        return {
            "input": "" if self._recording is None else hash_recording(self._recording),
            "release": get_release(),
        }

    def _find_restorable_paths(self) -> set[Path]:
        if not self._run.checkpoint_directory.exists():
            return set()
        try:
            origin = read_json(self._origin_path)
            release, input_hash = origin["release"], origin["input"]
        except RECORD_ERRORS:
            return self._discard_checkpoints("checkpoints/origin.json is damaged")
        if release != get_release():  # another release may store different state
            return self._discard_checkpoints(f"the checkpoints are from release {release}")
        if input_hash != self._origin["input"]:
            raise WorkbenchError(
                f"{self._run.source} has changed since run {self._run.id} began; restore it or run anew"
            )
        return set(self._run.checkpoint_directory.glob("[!.]*.npz"))

    def _discard_checkpoints(self, reason: str) -> set[Path]:
        if not is_secondary_rank():
            self._run.append_log(f"Run {self._run.id} starts from the beginning: {reason}")
            shutil.rmtree(self._run.checkpoint_directory)
        return set()

    @contextlib.contextmanager
    def _throttle_writes(self, path: Path, min_interval_seconds: float) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        self._due_times[path] = end_time + max(
            min_interval_seconds, _INTERVAL_PER_WRITE_TIME * (end_time - start_time)
        )

    def _is_watched(self) -> bool:
        flag_path = self._run.watch_flag_path
        return flag_path.exists() and time.time() - flag_path.stat().st_mtime < _WATCH_TIMEOUT_SECONDS

    def _handle_update(self, update: Update) -> None:
        self._listener(update)
        path = self._run.preview_path
        if update.preview is None or is_secondary_rank():
            return
        with self._preview_lock:
            if time.monotonic() >= self._due_times[path] and self._is_watched():
                is_first_preview = not self._due_times[path]
                with self._throttle_writes(path, PREVIEW_SECONDS):
                    write_netcdf(update.preview(), path)
                if is_first_preview:  # its duration included imports, so it does not set the interval
                    self._due_times[path] = time.monotonic() + PREVIEW_SECONDS
