"""Removal of partial files and temporary directories when a command is terminated."""

import contextlib
import gc
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from workbench.core.paths import remove_partial_files

_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


def _remove_temporary_directory(directory: tempfile.TemporaryDirectory) -> None:
    """Kill the children that use `directory`, and remove it. A kernel would recreate its connection file."""
    for child in psutil.Process().children(recursive=True) if Path(directory.name).exists() else []:
        with contextlib.suppress(psutil.Error):
            if any(Path(directory.name).name in argument for argument in child.cmdline()):
                child.kill()
    directory.cleanup()


def _clean_up_and_terminate(signal_number: int, _frame: object) -> None:
    # Raising an exception here would run the same clean-up, but corrupts the heap if it lands in llvmlite.
    try:
        remove_partial_files()
        for instance in gc.get_objects():
            if type(instance) is tempfile.TemporaryDirectory:
                _remove_temporary_directory(instance)
    finally:
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)


@contextlib.contextmanager
def clean_up_on_termination() -> Iterator[None]:
    """Handle SIGTERM and SIGHUP during the block. An ignored signal, as under nohup, stays ignored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        number
        for number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled_signals:
        signal.signal(number, _clean_up_and_terminate)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
