"""The files that users ask for, and the rules for replacing an existing one. See docs/runs.md."""

import contextlib
import os
import stat
import zipfile
from collections.abc import Iterable
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.paths import (
    find_unused_path,
    get_bundled_directory,
    get_workspace_path,
    validate_output_path,
    write_atomically,
)

PathLike = str | os.PathLike[str]

SWEEP_PLOT_PREFIX = '<!doctype html><meta charset="utf-8"><title>A sweep of '
MOVIE_COMMENT = "An animation by neuro-workbench"
_REPORT_MARKERS = (b"<h2>Methods</h2>", b"<h2>Provenance</h2>", b"Bokeh")
# No reader of a directory opens these, so they are not part of an input directory that holds them.
_DERIVED_KINDS = ("result", "sweep", "model", "report", "sweep plot", "run", "spike file", "movie")


def detect_output_kind(path: Path) -> str | None:
    """Return the kind of output that the file at `path` holds, or None if it is unknown or unreadable."""
    suffix = path.suffix.lower()
    with contextlib.suppress(WorkbenchError, OSError, zipfile.BadZipFile):
        if suffix == ".nc":
            from workbench.io.netcdf import read_dataset_kind

            return read_dataset_kind(path)
        if suffix == ".spk":
            return "spike file"
        if suffix in (".gif", ".mp4"):
            with path.open("rb") as file:  # a GIF has its comment at the start, and an MP4 at the end
                start = file.read(4096)
                file.seek(max(path.stat().st_size - 4096, 0))
                return "movie" if MOVIE_COMMENT.encode() in start + file.read() else None
        if suffix == ".html":
            page = path.read_bytes()
            if page.startswith(SWEEP_PLOT_PREFIX.encode()):
                return "sweep plot"
            return "report" if all(marker in page for marker in _REPORT_MARKERS) else None
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                roots, _, names = zip(
                    *(name.partition("/") for name in archive.namelist() or [""]), strict=True
                )
            return "run" if len(set(roots)) == 1 and {"request.json", "status.json"} <= set(names) else None
    return None


def _is_within(path: Path, root: Path) -> bool:
    """Return whether `path`, or the file that it links to, is `root` or is under it."""
    resolved, parent = Path(os.path.realpath(path)), path.parent.resolve()
    candidates = {resolved, *resolved.parents, parent, *parent.parents}
    return root.exists() and any(candidate.exists() and candidate.samefile(root) for candidate in candidates)


def _is_input_member(path: Path, source: Path) -> bool:
    """Return whether `path` is a file of `source`: a directory, an archive, an example or a data set."""
    if source.is_dir():
        links = (entry for entry in source.rglob("*") if entry.is_symlink())
        return _is_within(path, source) or any(_is_within(path, link) for link in links)
    if source.is_file():
        return source.suffix.lower() == ".zip" and _is_within(path, get_workspace_path() / "unpacked")
    roots = get_bundled_directory("data"), get_workspace_path() / "data" / source.name
    return any(_is_within(path, root) for root in roots)


class OutputFile:
    """An output path, validated on construction, before any computation, and again when it is written.

    An existing file is replaced if it is a writable output of the same `kind`, or with `overwrite`, which
    a `kind` of None always needs. A file of `inputs` is never replaced. If `path` is None, the path is the
    first of `default_name`, `NAME-2.SUFFIX` and so on that is unused, with `companion_suffixes` too.
    """

    def __init__(
        self,
        path: PathLike | None,
        kind: str | None,
        inputs: Iterable[PathLike | None] = (),
        *,
        overwrite: bool = False,
        default_name: str = "",
        suffix: str | None = None,
        companion_suffixes: tuple[str, ...] = (),
    ) -> None:
        self._kind, self._overwrite, self._companion_suffixes = kind, overwrite, companion_suffixes
        self._inputs: list[Path] = []
        self._default_name = "" if path else default_name
        self.path = validate_output_path(self._find_default_path() or path or "", suffix=suffix)
        self.add_inputs(inputs)

    def add_inputs(self, inputs: Iterable[PathLike | None]) -> None:
        """Protect `inputs`, and raise if the path cannot be replaced."""
        self._inputs += [Path(source).expanduser() for source in inputs if source]
        self._validate_replacement()

    def write(self) -> contextlib.AbstractContextManager[Path]:
        """Yield a temporary path, and rename it to `self.path` only if the block succeeds."""
        return write_atomically(self.path, self._claim_path)

    def _find_default_path(self) -> Path | None:
        stem, dot, extension = self._default_name.rpartition(".")
        return find_unused_path(stem, dot + extension, *self._companion_suffixes) if dot else None

    def _claim_path(self) -> Path:
        """Create `self.path` exclusively, so that of two concurrent writers only one finds it unused."""
        while True:
            with contextlib.suppress(FileExistsError):
                self.path.touch(exist_ok=False)
                return self.path
            if not (unused_path := self._find_default_path()):
                self._validate_replacement()
                return self.path
            self.path = unused_path

    def _validate_replacement(self) -> None:
        path = self.path
        if not os.path.lexists(path):
            return
        if path.exists() and not path.is_file():
            raise WorkbenchError(f"{path} is not a regular file; choose another name for the output")
        for source in self._inputs:
            validate_output_path(path, source)
        existing_kind = detect_output_kind(path)
        is_same_kind = existing_kind is not None and existing_kind == self._kind
        is_empty = path.is_file() and not path.stat().st_size
        if not (is_same_kind or existing_kind in _DERIVED_KINDS):
            for source in self._inputs:
                if _is_input_member(path, source):
                    raise WorkbenchError(
                        f"{path} is part of the input {source}; choose another name for the output"
                    )
        if self._overwrite:
            return
        if not (is_same_kind or (self._kind and is_empty)):
            contents = f"a {existing_kind}, not" if existing_kind else "not"
            reason = f"exists, and is {contents} a {self._kind}" if self._kind else "exists"
        elif not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            reason = "is read-only"
        else:
            return
        raise WorkbenchError(
            f"{path} {reason}; choose another name, or replace it with --overwrite (overwrite=True in Python)"
        )
