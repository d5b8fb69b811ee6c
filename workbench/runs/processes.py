"""Identify a process, so that another can later check that it is running, or kill it."""

import contextlib
import os
import socket
import time
from typing import Any

import psutil

ProcessIdentity = dict[str, Any]


def get_identity(pid: int | None = None) -> ProcessIdentity:
    """Return the host, pid and start time. Pids are reused, and a clock change shifts only one start time."""
    start_time = psutil.Process(pid).create_time()
    return {
        "host": socket.gethostname(),
        "pid": pid or os.getpid(),
        "born": start_time,
        "after_boot": start_time - psutil.boot_time(),
    }


def is_local(identity: ProcessIdentity) -> bool:
    return identity["host"] == socket.gethostname()


def find_process(identity: ProcessIdentity | None) -> psutil.Process | None:
    """Return the process if it is still running on this machine."""
    if identity is None or not is_local(identity):
        return None
    try:
        process, current = psutil.Process(identity["pid"]), get_identity(identity["pid"])
        is_same_process = any(abs(current[key] - identity[key]) < 0.05 for key in ("born", "after_boot"))
        return process if is_same_process and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


def wait_for_exit(identity: ProcessIdentity | None, timeout_seconds: float = 3.0) -> None:
    deadline = time.monotonic() + timeout_seconds
    while find_process(identity) and time.monotonic() < deadline:
        time.sleep(0.01)


def kill_process_tree(identity: ProcessIdentity | None) -> None:
    """Kill the process and its children, because compiled code ignores an interrupt."""
    if (process := find_process(identity)) is None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    wait_for_exit(identity)


def is_secondary_rank() -> bool:
    """Return whether torchrun started this process with a rank above 0. Only rank 0 writes and queues."""
    return "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0"
