"""Time a study on the CPU and on a GPU, compare the results, and store the crossover for `auto`."""

import math
import time
from typing import Any

import numpy as np
import xarray as xr

from workbench.core import devices
from workbench.core.registry import get_study
from workbench.core.results import get_metrics
from workbench.core.settings import StudySettings
from workbench.core.study import Study
from workbench.runs.compute import build_settings, compute_result, load_recording

# Networks train in float32, where rounding differs between devices and grows over iterations.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.02, 0.005


def _time_study(
    study: Study, recording: xr.Dataset | None, settings: StudySettings, device: str
) -> tuple[float, dict[str, float]]:
    start_time = time.perf_counter()
    result = compute_result(study, recording, settings.replace(device=device))
    return time.perf_counter() - start_time, get_metrics(result)


def compare_metrics(cpu_metrics: dict[str, float], gpu_metrics: dict[str, float]) -> list[str]:
    """Describe each metric that differs between the devices by more than rounding explains."""
    pairs = {name: (value, gpu_metrics.get(name, math.nan)) for name, value in cpu_metrics.items()}
    return [
        f"{name} is {gpu_value:.4g} on the GPU and {cpu_value:.4g} on the CPU"
        for name, (cpu_value, gpu_value) in pairs.items()
        if not np.isclose(gpu_value, cpu_value, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
    ]


def find_crossover(cpu_seconds: list[float], gpu_seconds: list[float], start_seconds: float) -> float:
    """Return the CPU time above which the GPU is faster, extrapolating from a small and a large fit."""
    slope = max(gpu_seconds[-1] - gpu_seconds[0], 0) / (cpu_seconds[-1] - cpu_seconds[0])
    if slope >= 1:
        return math.inf
    fixed_seconds = max(gpu_seconds[0] - slope * cpu_seconds[0], 0) + start_seconds
    return fixed_seconds / (1 - slope)


def check_study(study: str | Study) -> dict[str, Any]:
    """Return the timings of the study's `device_check`, and its crossover if there is a GPU.

    Call it in a fresh process, so that the first GPU fit includes importing torch and starting CUDA.
    """
    study = get_study(study)
    recording = load_recording(study, None)
    cases = [build_settings(study, recording, values) for values in study.settings.device_check]
    _time_study(study, recording, cases[0], "cpu")  # compiles
    cpu_runs = [_time_study(study, recording, settings, "cpu") for settings in cases]
    timings: list[dict[str, Any]] = [
        {"settings": values, "cpu_seconds": seconds}
        for values, (seconds, _) in zip(study.settings.device_check, cpu_runs, strict=True)
    ]
    start_time = time.perf_counter()
    if not devices.count_gpus():
        return {"timings": timings}
    _time_study(study, recording, cases[0], "cuda")
    first_seconds = time.perf_counter() - start_time
    for timing, settings, (_, cpu_metrics) in zip(timings, cases, cpu_runs, strict=True):
        timing["gpu_seconds"], gpu_metrics = _time_study(study, recording, settings, "cuda")
        timing["differences"] = compare_metrics(cpu_metrics, gpu_metrics)

    cpu_seconds, gpu_seconds = ([timing[key] for timing in timings] for key in ("cpu_seconds", "gpu_seconds"))
    estimated_seconds = devices.estimate_wall_seconds(cases[-1], recording)
    if any(timing["differences"] for timing in timings):
        crossover = stored_crossover = math.inf
    elif cpu_seconds[-1] > cpu_seconds[0] and estimated_seconds < math.inf:
        crossover = find_crossover(cpu_seconds, gpu_seconds, max(first_seconds - gpu_seconds[0], 0))
        # `auto` compares an estimate with it, so it is stored in the estimate's scale.
        stored_crossover = crossover * estimated_seconds / cpu_seconds[-1]
    else:
        return {"timings": timings}
    devices.write_crossover(cases[0], stored_crossover)
    return {"timings": timings, "crossover_seconds": crossover}
