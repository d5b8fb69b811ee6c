"""Estimates of a run's parameter count and memory, from array shapes alone."""

import json
import shlex
from typing import NamedTuple

import xarray as xr

from workbench.core.settings import format_value
from workbench.pairs.dataset import CACHE_BYTES, MAX_FEATURES
from workbench.pairs.initialization import RANKS
from workbench.pairs.network import PairNetwork
from workbench.pairs.settings import ABLATION_LEVELS, TASKS, Settings, limit_lag_count
from workbench.pairs.split import MAX_STEPS
from workbench.pairs.tasks import STIMULUS_WINDOW

_LIBRARY_BYTES = 450e6  # Python, torch and SciPy, resident
# Floats kept for the backward pass, for each parcel, step and unit of width.
_ACTIVATIONS = {"ssm": 20, "gru": 36, "transformer": 36}


class ResourceEstimate(NamedTuple):
    parameters: dict[str, int]  # by task
    device_bytes: float  # for training
    host_bytes: float  # for everything else


def estimate_resources(recording: xr.Dataset, settings: Settings) -> ResourceEstimate:
    signal = recording["signal"]
    parcels, steps = signal[0, 0].size, min(signal.sizes["time"], MAX_STEPS)
    inputs, lags = min(recording.sizes.get("input", 0), MAX_FEATURES), limit_lag_count(settings.lags, parcels)
    parameters, linear_algebra_bytes = {}, 0
    for task in (name for name in TASKS if name in settings.tasks):
        features = {"forecast": inputs * settings.use_stimulus, "masked": 0, "stimulus": max(inputs, 1)}[task]
        model = PairNetwork(
            parcels,
            task=task,
            horizons=settings.horizons,
            features=features,
            lags=lags,
            pair_rank=settings.pair_rank or (parcels if task == "masked" else min(parcels, RANKS[-1])),
            groups=[0] * parcels if task == "masked" else None,
            rls_prior=([], []) if task == "forecast" and settings.use_pair_state else None,
            **settings.get_architecture(),
        )
        parameters[task] = sum(parameter.numel() for parameter in model.parameters())
        columns = (task != "stimulus") * lags * parcels + STIMULUS_WINDOW * features
        linear_algebra_bytes = max(
            linear_algebra_bytes, 60 * columns * (columns + len(model.log_variance) * parcels)
        )
    floats = settings.width * _ACTIVATIONS[settings.temporal] + 30 * len(settings.horizons)
    activations = 4 * floats * parcels * (settings.batch_size or 1) * min(settings.window, steps)
    resident_bytes = sum(v.nbytes for v in recording.data_vars.values() if not v.chunks)
    host = _LIBRARY_BYTES + resident_bytes + min(CACHE_BYTES, signal.nbytes) + linear_algebra_bytes
    return ResourceEstimate(parameters, activations + 16 * max(parameters.values()), host)


def describe_dry_run(recording: xr.Dataset, settings: Settings) -> str:
    estimate = estimate_resources(recording, settings)
    source = str(recording.attrs.get("source", "DATA"))

    def format_command(verb: str, *excluded: str) -> str:
        changed = {k: v for k, v in settings.get_overrides().items() if k not in ("device", *excluded)}
        flags = []
        for name, value in (json.loads(recording.attrs.get("read_options", "{}")) | changed).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                flags += [f"--{flag}", format_value(value)]
        return shlex.join(["workbench", verb, "pairs", source, *flags])

    levels = ",".join(["no-pair", *(name.replace("_", "-") for name in ABLATION_LEVELS), "full"])
    counts = ", ".join(f"{count:,} for {task}" for task, count in estimate.parameters.items())
    total_bytes = estimate.device_bytes + estimate.host_bytes
    sweep_command = format_command("sweep", "preset", "ablation", *ABLATION_LEVELS["pair"])
    lines = [
        f"Parameters: {'' if settings.pair_rank else 'at most '}{counts}",
        f"Memory on a CPU: about {total_bytes / 1e9:.2f} GB for each process",
        f"Memory on a GPU: about {estimate.device_bytes / 1e9:.2g} GB for each device, beside CUDA's own",
        f"One GPU:      {format_command('run')} --device cuda",
        f"Several GPUs: torchrun --standalone --nproc-per-node gpu -m {format_command('run')} --device cuda",
        f"The ablation: {sweep_command} --grid preset={levels}",
    ]
    return "\n".join(lines)
