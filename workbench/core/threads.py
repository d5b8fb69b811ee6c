"""Plain threads over compiled functions that release the GIL. Nothing here forks."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")

_MIN_OPERATIONS_PER_THREAD = 4_000_000
_local = threading.local()
_BLAS_LOCK = threading.Lock()
_blas_limit = contextlib.ExitStack()
_blas_user_count = 0


def list_usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def get_thread_count() -> int:
    """Return the usable core count, limited by OMP_NUM_THREADS, or 1 inside `map_in_threads`."""
    if getattr(_local, "is_worker", False):
        return 1
    cores, limit = len(list_usable_cores()), os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit))) if limit.isdigit() else cores


def split_work(item_count: int, operation_count: float) -> list[slice]:
    """Return slices of range(item_count), one for each thread that `operation_count` justifies."""
    slice_count = max(
        1, min(get_thread_count(), item_count, int(operation_count // _MIN_OPERATIONS_PER_THREAD))
    )
    return [
        slice(item_count * index // slice_count, item_count * (index + 1) // slice_count)
        for index in range(slice_count)
    ]


@lru_cache(maxsize=1)
def _find_thread_pools(_module_count: int) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only after an import, which may load another BLAS."""
    return ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread during the block.

    The limit is process-wide, so concurrent blocks share it, and the last to exit restores it.
    """
    global _blas_user_count
    with _BLAS_LOCK:
        if not _blas_user_count:
            _blas_limit.enter_context(_find_thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"))
        _blas_user_count += 1
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


def map_in_threads(function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """Return `function` of each item, in order, computed in threads."""
    workers = min(get_thread_count(), len(items))
    if workers <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(workers, initializer=setattr, initargs=(_local, "is_worker", True))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
