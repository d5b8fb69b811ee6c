"""Choosing between the CPU and a GPU."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.core.errors import WorkbenchError
from workbench.core.paths import get_workspace_directory, get_workspace_path, write_atomically
from workbench.core.settings import StudySettings
from workbench.core.threads import get_thread_count

if TYPE_CHECKING:
    import xarray as xr

DEFAULT_CROSSOVER_SECONDS = 60.0


def count_gpus() -> int:
    """Return the number of CUDA devices. Without a driver, torch is not imported, because that is slow."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(device: str) -> str:
    """Return `cpu` or `cuda:N`, given `auto`, `cpu`, `cuda` or `cuda:N`."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise WorkbenchError(f"device={device!r} is not valid; choose auto, cpu, cuda or cuda:N")
    if device == "cpu":
        return device
    index, count = int(match[1] or 0), count_gpus()
    if index < count:
        return f"cuda:{index}"
    if device == "auto":
        return "cpu"
    raise WorkbenchError(
        f"device={device!r} was requested, but torch finds {count or 'no'} GPUs here; use auto"
    )


def estimate_wall_seconds(settings: StudySettings, recording: xr.Dataset | None) -> float:
    """Return the estimated time of a study on this process's cores."""
    return settings.estimate_cpu_seconds(recording) / get_thread_count()


def _get_crossover_path(settings: StudySettings) -> Path:
    """Return the file for this study, machine, environment and set of visible GPUs."""
    study = type(settings).__module__, type(settings).__qualname__
    key = repr((study, socket.gethostname(), sys.prefix, os.environ.get("CUDA_VISIBLE_DEVICES")))
    return get_workspace_path() / "crossovers" / hashlib.sha256(key.encode()).hexdigest()[:16]


def read_crossover(settings: StudySettings) -> float:
    """Return the value of `estimate_wall_seconds` above which the GPU is faster."""
    try:
        return float(_get_crossover_path(settings).read_text())
    except (OSError, ValueError):
        return DEFAULT_CROSSOVER_SECONDS


def write_crossover(settings: StudySettings, seconds: float) -> None:
    get_workspace_directory("crossovers")
    with write_atomically(_get_crossover_path(settings)) as path:
        path.write_text(str(seconds))


def select_device(settings: StudySettings, recording: xr.Dataset | None) -> str:
    """Return the device for a study. A nonexistent GPU is an error even if the study uses only the CPU."""
    if settings.device == "auto" and not (
        settings.uses_gpu and estimate_wall_seconds(settings, recording) > read_crossover(settings)
    ):
        return "cpu"
    device = resolve_device(settings.device)
    return device if settings.uses_gpu else "cpu"


def get_physical_gpu_id(device: str) -> str:
    """Return the machine-wide id of `cuda:N`, which CUDA_VISIBLE_DEVICES renumbers in each process."""
    index, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


def describe_devices() -> str:
    """Return the name and memory of each GPU that this process can use, or `cpu`."""
    if not (count := count_gpus()):
        return "cpu"
    import torch

    properties = map(torch.cuda.get_device_properties, range(count))
    return ", ".join(
        f"cuda:{i} ({c.name}, {c.total_memory / 2**30:.0f} GiB)" for i, c in enumerate(properties)
    )
