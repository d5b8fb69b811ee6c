"""Progress reporting and checkpoints for long computations."""

from __future__ import annotations

import contextlib
import html
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import xarray as xr

State = Mapping[str, Any]  # names to arrays, numbers and strings
COMPILING_STAGE = "Preparing; a model is compiled at its first use"
_COMPILE_NOTICE_DELAY_SECONDS = 3.0


class Update(NamedTuple):
    """The arguments of one call to a `Progress`."""

    stage: str
    done: int
    total: int
    objective: float | None = None
    preview: Callable[[], xr.Dataset] | None = None  # a partial result, built only if it will be displayed


class Progress:
    """The thread-safe object through which a study reports progress and stores checkpoints.

    Call it as ``progress(stage, done, total, objective=None, preview=None)``. Only a stored run keeps
    checkpoints; elsewhere, `checkpoint` does nothing.

    Parameters
    ----------
    callback : callable, optional
        Receives each update, as a named tuple with those five fields.
    """

    def __init__(self, callback: Callable[[Update], object] | None = None) -> None:
        self._callback = callback

    def __call__(
        self,
        stage: str,
        done: int,
        total: int,
        objective: float | None = None,
        preview: Callable[[], xr.Dataset] | None = None,
    ) -> None:
        if self._callback is not None:
            self._callback(Update(stage, done, total, objective, preview))

    def checkpoint(self, name: str, state: Callable[[], State], *, final: bool = False) -> None:
        """Offer the state from which a loop can resume.

        Parameters
        ----------
        name : str
            Identifies the loop within the run.
        state : callable
            Returns names mapped to arrays, numbers and strings. It is called only when a checkpoint is due.
        final : bool, default False
            Store the state even if no checkpoint is due.
        """

    def restore(self, name: str) -> State | None:
        """Return a loop's latest checkpoint.

        Parameters
        ----------
        name : str
            The name that was passed to `checkpoint`.

        Returns
        -------
        dict or None
            The state, with its values as NumPy arrays, or None unless the run is being resumed.
        """
        return None


SILENT = Progress()


class _NotebookStream:
    """An output stream for tqdm. Jupyter highlights standard error as if it were a failure."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._show = self._handle.display

    def write(self, text: str) -> None:
        markup = f"<pre>{html.escape(text.strip())}</pre>" if text.strip() else ""
        self._show({"text/html": markup}, raw=True)
        self._show = self._handle.update


class _ProgressBar:
    """A callback that draws a progress bar on a terminal or in a notebook's output."""

    def __init__(self) -> None:
        from tqdm import tqdm

        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        output_options: dict[str, Any] = {"file": _NotebookStream()} if in_notebook else {"disable": None}
        self._bar = tqdm(leave=False, delay=0.5, unit="step", **output_options)
        self._lock = threading.Lock()
        self._compile_notice_timer = threading.Timer(
            _COMPILE_NOTICE_DELAY_SECONDS, self, [Update(COMPILING_STAGE, 0, 0)]
        )
        if not self._bar.disable:
            self._compile_notice_timer.start()

    def __call__(self, update: Update) -> None:
        if self._bar.disable:
            return
        self._compile_notice_timer.cancel()
        with self._lock:
            if self._bar.desc != update.stage:
                self._bar.desc, self._bar.n, self._bar.last_print_n = update.stage, 0, 0
            self._bar.total, self._bar.miniters = update.total, 0
            self._bar.bar_format = None if update.total else "{desc}"
            self._bar.postfix = None if update.objective is None else f"{update.objective:.6g}"
            self._bar.update(update.done - self._bar.n)

    def close(self) -> None:
        self._compile_notice_timer.cancel()
        self._bar.close()


ProgressChoice = bool | Progress | Callable[[Update], object]


@contextlib.contextmanager
def open_progress(choice: ProgressChoice) -> Iterator[Progress]:
    """Yield a `Progress` for `choice`: True draws a bar during the block, and False is silent."""
    if choice is True:
        with contextlib.closing(_ProgressBar()) as bar:
            yield Progress(bar)
    else:
        yield choice if isinstance(choice, Progress) else Progress(choice or None)
