"""Whole fits through the public API, on a GPU and on all cores. It needs no browser or Panel."""

import functools
import importlib.util
import sys
import time

import numpy as np

import workbench as wb
from benchmarks._timing import format_duration, measure_seconds, print_table, run_in_fresh_process
from workbench.core.devices import count_gpus, describe_devices, select_device
from workbench.core.registry import get_studies
from workbench.core.results import get_metrics
from workbench.dmbd.systems import cradle, fuse
from workbench.kalman import StateSpace
from workbench.pairs.examples import planted
from workbench.runs.compute import build_settings
from workbench.runs.device_check import compare_metrics

SEED = 7
LENIA = {"roles": (0, 1, 0), "latents": (12, 4, 0), "objects": 11}
SMOOTHER_SHAPES = [(2000, 140, 32), (1, 100_000, 16)]  # trials, steps, states


def list_fits(recordings):
    """Yield the title, study, recording and settings of each fit."""
    if recordings:
        yield (
            "DMBD, `lenia.nc`, 11 objects",
            "dmbd",
            wb.load(recordings / "lenia.nc"),
            LENIA | {"iterations": 25},
        )
        maze = wb.load(recordings / "maze.nc")
        training = maze.isel(trial=maze["split"].values == "train")
        yield "The Poisson study, `maze.nc`", "kalman", training, {}
    sizes = {"roles": (1, 1, 1), "latents": (2, 2, 2), "noise_floor": 0.15, "iterations": 20}
    yield "DMBD, 10,000 parts", "dmbd", fuse(parts=10_000, trials=1, seed=SEED), sizes | {"restarts": 4}
    yield (
        "DMBD, 64 restarts of the cradle",
        "dmbd",
        cradle(seed=SEED),
        sizes | {"restarts": 64},
    )
    yield "Pairs, 1,000 parcels", "pairs", planted(SEED, subjects=6, steps=160, parcels=1000, segments=5), {}
    yield "Predictive coding, width 2,560", "predictive", "digits", {"hidden": [2560, 2560], "epochs": 5}


def describe_agreement(cpu_result, gpu_result):
    differences = "; ".join(compare_metrics(get_metrics(cpu_result), get_metrics(gpu_result)))
    if cpu_result.attrs["study"] == "dmbd":
        return f"{(cpu_result['label'] == gpu_result['label']).mean().item():.1%} of labels. {differences}"
    return differences or "The same metrics"


def time_fit(title, study, recording, settings):
    """Time one fit on each device, after a small one that compiles the study and starts CUDA."""
    seconds, results = [], []
    for device in ("cpu", "cuda"):
        wb.run(study, device=device, progress=False, **get_studies()[study].settings.device_check[0])
        start_time = time.perf_counter()
        results.append(wb.run(study, recording, device=device, progress=False, **settings))
        seconds.append(time.perf_counter() - start_time)
    return (
        title,
        *map(format_duration, seconds),
        f"{seconds[0] / seconds[1]:.1f}×",
        describe_agreement(*results),
    )


def time_smoother(trial_count, step_count, state_count):
    model = StateSpace.random(state_count, state_count, seed=SEED)
    y = model.sample(step_count, trials=trial_count, seed=SEED)["signal"].values
    calls = [functools.partial(model.smooth, y, device=device) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(call()["state_mean"] for call in calls), atol=1e-6)
    seconds = [measure_seconds(call) for call in calls]
    peer_cell = "not installed"
    if importlib.util.find_spec("dynamax"):
        from benchmarks._gpu_peers import time_dynamax_smoothers

        peer_seconds = min(time_dynamax_smoothers(model, y))
        peer_cell = f"{format_duration(peer_seconds)}, {peer_seconds / seconds[1]:.1f}×"
    return (
        f"{trial_count:,} × {step_count:,} steps, {state_count} states",
        *map(format_duration, seconds),
        peer_cell,
    )


def time_auto(study, example):
    """Time an example in fresh processes, so that starting CUDA counts, unless `auto` chooses the CPU."""
    recording = wb.load(example)
    device = select_device(build_settings(study, recording, {}), recording)
    row = f"`{study.name}`, `{example}`", device
    if device == "cpu":
        return *row, "", "The same code"
    code = f"import sys, workbench as wb; wb.run({study.name!r}, {example!r}, device=sys.argv[1])"
    seconds = (run_in_fresh_process([sys.executable, "-c", code, choice])[0] for choice in ("cpu", "auto"))
    return *row, *map(format_duration, seconds)


def run(options):
    if not count_gpus():
        print("This benchmark needs a GPU.")
        return
    print(describe_devices())
    fits = (time_fit(*fit) for fit in list_fits(options.recordings))
    print_table(["Fit", "CPU", "GPU", "Speed-up", "Agreement"], fits)
    studies = (study for study in get_studies().values() if study.settings.uses_gpu)
    examples = (
        time_auto(study, example)
        for study in studies
        for example in dict.fromkeys([study.default_example, *study.examples])
    )
    print_table(["Example", "The choice of `auto`", "`cpu`", "`auto`"], examples)
    smoothers = (time_smoother(*shape) for shape in SMOOTHER_SHAPES)
    print_table(["Smoothing", "CPU", "GPU", "dynamax's faster smoother"], smoothers)
