"""A stored run is a directory in the workspace, in the format of docs/runs.md. It imports nothing slow."""

import contextlib
import json
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.paths import (
    PARTIAL_FILE_PATTERN,
    RUN_INPUT_NAME,
    get_workspace_directory,
    write_atomically,
)
from workbench.io.checksum import verify_checksum
from workbench.io.relocation import find_moved_input, get_option_paths
from workbench.runs import processes
from workbench.runs.records import RECORD_ERRORS, parse_record

RUN_FORMAT_VERSION = 1
START_TIMEOUT_SECONDS = 120
HEARTBEAT_SECONDS = 10
_RESERVE_BYTES = 2**16
_LOG_TAIL_BYTES = 8000
_IDENTITY_KEYS = {"host", "pid", "born", "after_boot"}
_PROGRESS_KEYS = {"stage", "done", "total", "objective", "seconds_left", "curves"}


def get_release() -> str:
    return version("neuro-workbench")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content), encoding="utf-8")


@dataclass(frozen=True)
class RunRequest:
    """The immutable inputs of a run. The field names are the keys of request.json."""

    study: str
    source: str | None  # a path, an example's name, RUN_INPUT_NAME, or None for no recording
    read_options: dict[str, Any]
    settings: dict[str, Any]
    directory: str = field(default_factory=os.getcwd)  # the base of relative paths among the settings
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    release: str = field(default_factory=get_release)
    format_version: int = RUN_FORMAT_VERSION

    def is_equivalent(self, other: Self) -> bool:
        def get_key(request: RunRequest) -> str:
            key_fields = (
                request.study,
                request.source,
                request.read_options,
                request.settings,
                request.release,
            )
            return json.dumps(key_fields, sort_keys=True)

        return get_key(self) == get_key(other)


@dataclass(frozen=True)
class RunStatus:
    """The mutable state of a run. The field names are the keys of status.json."""

    state: str  # starting, queued, running, done, failed or cancelled
    kernel: str | None = None  # None for a command's own process
    process: processes.ProcessIdentity | None = None  # the process that computes
    launcher: processes.ProcessIdentity | None = None  # monitored until `process` is set
    device: str = ""
    error: str = ""
    explained: bool = False  # whether `error` is a complete message, so that the log is not needed
    progress: dict[str, Any] = field(default_factory=dict)  # see ProgressTracker.get_snapshot
    headline: dict[str, float] = field(default_factory=dict)  # the metrics of the result

    def __post_init__(self) -> None:
        if not self.is_active and self.state not in ("done", "failed", "cancelled"):
            raise ValueError(f"state={self.state!r} is not the state of a run")
        records = (
            (self.process, _IDENTITY_KEYS),
            (self.launcher, _IDENTITY_KEYS),
            (self.progress, _PROGRESS_KEYS),
        )
        for record, required_keys in records:
            if record and (missing_keys := required_keys - record.keys()):
                raise ValueError(f"the status lacks the keys {sorted(missing_keys)}")

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "queued", "running")


class Run:
    """A stored run. One process computes it and writes its directory; any number of others read it."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.id = directory, directory.name
        self.result_path, self.preview_path = directory / "result.nc", directory / "preview.nc"
        self.log_path, self.checkpoint_directory = directory / "log.txt", directory / "checkpoints"
        self.cancel_flag_path, self.watch_flag_path = directory / ".cancelled", directory / ".watched"
        self._status_path, self._reserve_path = directory / "status.json", directory / ".reserve"

    @classmethod
    def create(cls, request: RunRequest, kernel: str | None = None) -> Self:
        run = cls(get_workspace_directory("runs") / f"{request.study}-{secrets.token_hex(4)}")
        run.directory.mkdir()
        try:
            run._initialize_status(kernel)
            write_json(run.directory / "request.json", asdict(request))
        except BaseException:
            shutil.rmtree(run.directory)
            raise
        return run

    @cached_property
    def request(self) -> RunRequest:
        try:
            stored = read_json(self.directory / "request.json")
            if (format_version := stored["format_version"]) <= RUN_FORMAT_VERSION:
                datetime.fromisoformat(stored["created"])
                return parse_record(RunRequest, stored)
        except RECORD_ERRORS:
            raise WorkbenchError(
                f"run {self.id} is damaged: its request.json cannot be read; "
                "restore it, or export or delete the run"
            ) from None
        raise WorkbenchError(
            f"run {self.id} has format {format_version}, but this release reads up to "
            f"{RUN_FORMAT_VERSION}; upgrade the workbench"
        )

    @cached_property
    def request_error(self) -> str:
        """Why `request` raises, or an empty string if it is readable."""
        try:
            _ = self.request
        except WorkbenchError as error:
            return str(error)
        return ""

    @property
    def source(self) -> str | None:
        """The input, as an argument of `load`."""
        if (source := self.request.source) == RUN_INPUT_NAME:
            return str(self.directory / source)
        return source and find_moved_input(source, self.directory)

    @property
    def read_options(self) -> dict[str, Any]:
        """The request's read options, with the paths that the joined files now have."""
        options = self.request.read_options
        return options | {
            name: find_moved_input(path, self.directory) for name, path in get_option_paths(options).items()
        }

    @property
    def working_directory(self) -> Path:
        return Path(self.request.directory) if Path(self.request.directory).is_dir() else self.directory

    def get_status(self) -> RunStatus:
        """Return the status; `failed` if the process exited without recording a final state."""
        status = self._read_status()
        if not status.is_active or (self._is_alive(status) and not self.cancel_flag_path.exists()):
            return status
        status = self._read_status()  # it may have finished since the first read
        if not status.is_active:
            return status
        if self.cancel_flag_path.exists():
            return replace(status, state="cancelled")
        if self._is_alive(status):
            return status
        subject = f"the kernel {status.kernel!r}" if status.kernel else "the run's process"
        return replace(status, state="failed", error=f"{subject} died: it was killed, or ran out of memory")

    def has_started(self) -> bool:
        """Return whether a process has started to execute the run."""
        return self._read_status().state != "starting"

    def update_status(self, **changes: Any) -> None:
        if changes.get("state") in ("done", "failed", "cancelled"):
            self._reserve_path.unlink(missing_ok=True)
        write_json(self._status_path, asdict(replace(self._read_status(), **changes)))

    def reopen(self, kernel: str | None) -> None:
        """Reset a cancelled or failed run to `starting`. Of two concurrent callers, one gets an error."""
        with FileLock(self.directory / ".lock"):
            status = self.get_status()
            if status.is_active or status.state == "done":
                raise WorkbenchError(
                    f"run {self.id} is {status.state}; only a cancelled or failed run resumes"
                )
            if status.process and not processes.is_local(status.process) and self._is_alive(status):
                raise WorkbenchError(f"run {self.id} is still stopping on {status.process['host']}; wait")
            for partial_path in self.directory.rglob(PARTIAL_FILE_PATTERN):  # left by a killed process
                partial_path.unlink(missing_ok=True)
            self._initialize_status(kernel)
            self.cancel_flag_path.unlink(missing_ok=True)

    def cancel(self) -> None:
        """Stop the run and keep its checkpoints. A process on another machine polls the flag file."""
        if self.get_status().is_active:
            self.cancel_flag_path.touch()
            processes.kill_process_tree(self._read_status().process)

    def delete(self) -> None:
        if (status := self.get_status()).is_active:
            raise WorkbenchError(f"run {self.id} is {status.state}; cancel it before deleting it")
        shutil.rmtree(self.directory)

    def get_finished_result_path(self) -> Path:
        if (state := self.get_status().state) != "done":
            raise WorkbenchError(f"run {self.id} is {state}, so it has no result")
        return self.result_path

    def copy_result(self, target: Path) -> None:
        verify_checksum(result_path := self.get_finished_result_path())
        shutil.copyfile(result_path, target)

    def export(self, target: Path, inputs: Mapping[str, Path] | None = None) -> None:
        """Write the directory, with `inputs` by name, as a zip to unpack into another workspace's `runs`."""
        if (status := self.get_status()).is_active:
            raise WorkbenchError(f"run {self.id} is {status.state}; export it when it has stopped")
        files = [path for path in sorted(self.directory.rglob("[!.]*")) if path != self._status_path]
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for path in files:
                archive.write(path, path.relative_to(self.directory.parent))
            for name, path in (inputs or {}).items():
                archive.write(path, f"{self.id}/{name}")
            portable_status = replace(status, process=None, launcher=None)
            archive.writestr(f"{self.id}/{self._status_path.name}", json.dumps(asdict(portable_status)))

    def append_log(self, message: str) -> None:
        """Append a line to the log, ignoring a full disk."""
        with contextlib.suppress(OSError), self.log_path.open("a", encoding="utf-8") as log:
            log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}\n")

    def read_log(self) -> str:
        """Return the end of the log."""
        return read_log_tail(self.log_path)

    def _initialize_status(self, kernel: str | None) -> None:
        # This disk space is freed before the final status is written, so that a full disk can be reported.
        with write_atomically(self._reserve_path) as temporary_path:
            temporary_path.write_bytes(secrets.token_bytes(_RESERVE_BYTES))
        write_json(
            self._status_path, asdict(RunStatus("starting", kernel, launcher=processes.get_identity()))
        )

    def _read_status(self) -> RunStatus:
        try:
            return parse_record(RunStatus, read_json(self._status_path))
        except RECORD_ERRORS:
            if not self.directory.exists():
                return RunStatus("failed", error=f"run {self.id} has been deleted")
            state = "done" if self.result_path.exists() else "failed"
            return RunStatus(state, error=f"run {self.id} is damaged: its status.json cannot be read")

    def _is_alive(self, status: RunStatus) -> bool:
        identity = status.process or status.launcher
        if identity is None:
            return False
        if status.state == "starting" and processes.find_process(status.launcher):
            return True  # the launcher records the error if its kernel does not start
        status_age_seconds = time.time() - self._status_path.stat().st_mtime
        if not processes.is_local(identity):
            return status_age_seconds < 6 * HEARTBEAT_SECONDS
        if status.state == "starting" and status_age_seconds > START_TIMEOUT_SECONDS:
            processes.kill_process_tree(status.process)  # its launcher exited before sending it the run
        return processes.find_process(identity) is not None


def read_log_tail(log_path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), log_path.open("rb") as file:
        file.seek(max(0, log_path.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
    return ""


def read_last_log_line(log_path: Path) -> str:
    return read_log_tail(log_path).rpartition("\n")[2] or "its log is empty"


def _find_run_directories() -> dict[str, Path]:
    """Return the directories by run id. One with neither file is still being created."""
    runs_directory = get_workspace_directory("runs")
    paths = [*runs_directory.glob("*/request.json"), *runs_directory.glob("*/log.txt")]
    return {path.parent.name: path.parent for path in paths}


def list_runs() -> list[Run]:
    """Return the runs, newest first, and then those with a `request_error`."""
    runs = map(Run, _find_run_directories().values())
    return sorted(
        runs, key=lambda run: ("" if run.request_error else run.request.created, run.id), reverse=True
    )


def find_run(name: str) -> Run:
    directories = _find_run_directories()
    if not directories:
        raise WorkbenchError(f"there is no run {name!r}: {get_workspace_directory('runs')} holds none")
    if name not in directories:
        raise make_choice_error("run", name, directories)
    return Run(directories[name])


def find_result_path(name: str) -> Path:
    """Return the result's path, given a run's id or a directory that holds a result."""
    if not (directory := Path(name).expanduser()).is_dir():
        return find_run(name).get_finished_result_path()
    if not (path := Run(directory).result_path).is_file():
        raise WorkbenchError(f"{directory} has no {path.name}, so it is not a finished run")
    return path
