"""Summarise a stream of updates as the current stage, the time left and the objective's curve."""

import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from workbench.core.progress import Update

_MAX_CURVE_POINTS, _MAX_CURVES = 200, 16


@dataclass
class _LoopHistory:
    first_update: Update
    start_time: float
    last_update: Update
    last_update_time: float
    points: list[tuple[int, float]] = field(default_factory=list)
    stride: int = 1

    def add_update(self, update: Update, now: float) -> None:
        self.last_update, self.last_update_time = update, now
        if update.objective is None or not math.isfinite(update.objective):
            return
        if len(self.points) > 1 and self.points[-1][0] - self.points[-2][0] < self.stride:
            self.points.pop()  # the newest point is always shown
        self.points.append((update.done, update.objective))
        if len(self.points) > _MAX_CURVE_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride

    def estimate_seconds_left(self) -> float | None:
        step_count = self.last_update.done - self.first_update.done
        seconds_per_step = (self.last_update_time - self.start_time) / step_count if step_count > 0 else None
        return (
            None
            if seconds_per_step is None
            else seconds_per_step * max(self.last_update.total - self.last_update.done, 0)
        )


class ProgressTracker:
    """A progress callback, for any number of threads. Its memory does not grow with the run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loops: dict[tuple[str, int], _LoopHistory] = {}  # the most recently updated is last

    def __call__(self, update: Update) -> None:
        objective = None if update.objective is None else float(update.objective)
        update = Update(update.stage, int(update.done), int(update.total), objective)
        key, now = (update.stage, threading.get_ident()), time.monotonic()
        with self._lock:
            loop = self._loops.pop(key, None)
            if loop is None or update.done < loop.last_update.done:
                loop = _LoopHistory(update, now, update, now)
            loop.add_update(update, now)
            self._loops[key] = loop
            if len(self._loops) > _MAX_CURVES:
                del self._loops[next(iter(self._loops))]

    def get_snapshot(self) -> dict[str, Any]:
        """Return the latest update and the curve of each concurrent loop, or {} before any update."""
        with self._lock:
            if not self._loops:
                return {}
            latest = next(reversed(self._loops.values()))
            concurrent_loops = [
                loop for _, loop in sorted(self._loops.items()) if loop.last_update_time >= latest.start_time
            ]
            return {
                "stage": latest.last_update.stage,
                "done": latest.last_update.done,
                "total": latest.last_update.total,
                "objective": latest.points[-1][1] if latest.points else None,
                "seconds_left": latest.estimate_seconds_left(),
                "curves": [list(loop.points) for loop in concurrent_loops if loop.points],
            }


def format_progress(progress: dict[str, Any]) -> str:
    """Return a snapshot as text. A loop may converge early, so the time left is an upper bound."""
    if not progress["total"]:
        return progress["stage"]
    text = f"{progress['stage']}: {progress['done']:,} of {progress['total']:,}"
    if not (seconds_left := progress["seconds_left"]):
        return text
    unit_seconds, unit = (
        (1, "s") if seconds_left < 90 else (60, "min") if seconds_left < 5400 else (3600, "h")
    )
    return f"{text}, up to {math.ceil(seconds_left / unit_seconds)} {unit} left"
