"""A first-in, first-out queue for the cores or a GPU. Its file locks are released when the holder exits."""

import contextlib
import hashlib
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.core.devices import get_physical_gpu_id
from workbench.core.paths import get_workspace_directory
from workbench.core.threads import get_thread_count, list_usable_cores

_POLL_SECONDS = 0.1


def _try_lock(path: Path, locks: contextlib.ExitStack) -> bool:
    try:
        locks.enter_context(FileLock(path, timeout=0))
    except Timeout:
        return False
    return True


def _remove_if_stale(ticket_path: Path) -> bool:
    """Delete a ticket that no process has locked, and return whether it was deleted."""
    with contextlib.ExitStack() as locks:
        is_stale = _try_lock(ticket_path, locks)
    if is_stale:
        ticket_path.unlink(missing_ok=True)
    return is_stale


def _get_required_locks(device: str) -> tuple[Sequence[str], int]:
    """Return the candidate lock names for `device` and the required lock count."""
    if device != "cpu":
        return [f"gpu-{get_physical_gpu_id(device).replace('/', '-')}"], 1
    return [f"core-{core}" for core in list_usable_cores()], get_thread_count()


@contextlib.contextmanager
def acquire_device_lock(device: str, on_wait: Callable[[], object]) -> Iterator[None]:
    """Lock a GPU, or one core for each thread, during the block. `on_wait` is called while queued."""
    lock_names, required_count = _get_required_locks(device)
    directory = get_workspace_directory("queue", socket.gethostname())
    queue_id = hashlib.sha256(" ".join(lock_names).encode()).hexdigest()[:8]
    ticket_path = directory / f"{queue_id}-{time.time_ns()}-{os.getpid()}.ticket"
    with contextlib.ExitStack() as locks:
        with FileLock(ticket_path):
            while True:
                tickets = directory.glob(f"{queue_id}-*.ticket")
                if all(_remove_if_stale(path) for path in tickets if path.name < ticket_path.name):
                    acquired = (name for name in lock_names if _try_lock(directory / name, locks))
                    if len(list(itertools.islice(acquired, required_count))) == required_count:
                        break
                    locks.close()
                on_wait()
                time.sleep(_POLL_SECONDS)
        ticket_path.unlink(missing_ok=True)
        yield
