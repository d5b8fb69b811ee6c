"""Debouncing for pages that compute after every edit."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import panel as pn
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress, Update

DEBOUNCE_SECONDS = 0.3  # idle time before slower work starts, so that it does not compete with a slider drag
_POLL_SECONDS = 0.05


class Cancelled(Exception):
    """Raised inside a computation that has been cancelled or superseded."""


class DebouncedTask:
    """Runs slow tasks in a thread. A new request cancels the previous one, whose result is discarded.

    A task is suspended while `should_wait()`, which leaves the cores to more urgent work.
    """

    def __init__(
        self,
        on_result: Callable[[xr.Dataset], object],
        on_error: Callable[[str], object],
        should_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self._on_result, self._on_error, self._should_wait = on_result, on_error, should_wait
        self._current_task: Callable[..., xr.Dataset] | None = None

    def request(self, task: Callable[..., xr.Dataset] | None, delay: float = DEBOUNCE_SECONDS) -> None:
        self._current_task = task
        if task is not None:
            pn.state.onload(partial(pn.state.execute, partial(self._run, task, delay)))

    async def _run(self, task: Callable[..., xr.Dataset], delay: float) -> None:
        def raise_if_superseded() -> None:
            if self._current_task is not task:
                raise Cancelled

        def on_update(_: Update) -> None:
            while self._should_wait() and self._current_task is task:
                time.sleep(_POLL_SECONDS)
            raise_if_superseded()

        await asyncio.sleep(delay)
        try:
            raise_if_superseded()
            callback = partial(self._on_result, await asyncio.to_thread(task, progress=Progress(on_update)))
        except WorkbenchError as error:
            callback = partial(self._on_error, str(error))
        except Cancelled:
            return
        pn.state.execute(lambda: self._current_task is task and callback(), schedule=True)
