import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xarray as xr

import workbench as wb


def _simulate_walk(index, settings, progress):
    name = f"Walk {index}/2"
    path = list((progress.restore(name) or {"file": [0.0]})["file"])
    first_step = len(path)
    for step in range(first_step, settings.steps + 1):
        time.sleep(settings.pause)
        path.append(path[-1] + settings.scales[index] * np.random.default_rng([settings.seed, step]).random())
        progress.checkpoint(name, lambda: {"file": path, "note": name}, final=step == settings.steps)
        progress(name, step, settings.steps, path[-1], lambda: xr.Dataset({"path": ("step", path)}))
    return path, first_step


def run_study(recording, settings, progress):
    if settings.call_log:
        # A copy of the recording shares its strings, so their id changes only if it is sent again.
        with open(settings.call_log, "a") as log:  # noqa: PTH123
            print(settings.seed, os.getpid(), id(recording.attrs["credit"]), file=log)
    if settings.fault == "refuse":
        raise wb.WorkbenchError(f"steps={settings.steps} is refused")
    if settings.fault == "bug":
        raise ZeroDivisionError("a planted bug")
    if settings.fault == "memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if settings.fault == "crash":
        os._exit(9)
    with ThreadPoolExecutor(2) as pool:
        paths, first_steps = zip(
            *pool.map(lambda index: _simulate_walk(index, settings, progress), (0, 1)), strict=True
        )
    variables = {
        "path": (("walk", "step"), np.array(paths) + float(recording["signal"].mean())),
        "first_step": ("walk", list(first_steps), {"varies": 1}),
        "padding": (
            "byte",
            np.random.default_rng(0).integers(256, size=settings.padding_bytes + 1, dtype="u1"),
        ),
    }
    return xr.Dataset(variables)


def compute_metrics(result):
    return {"end <b>a/b</b>": result["path"][0, -1], "steps": result.sizes["step"] - 1}


def describe_methods(result):
    return "Two walks."


def export_endpoints(result, directory):
    (directory / "ends.txt").write_text(str(result["path"].values[:, -1]))


def describe_dry_run(recording, settings):
    return f"{settings.steps} steps from the mean of {recording['signal'].size} values"


def compute_scores(result):
    model, baseline = result["path"].values[:, -1]
    return [
        wb.Score("first <i>walk</i>", "model", "endpoint", model, model - 10, model + 10),
        wb.Score("second walk", "baseline", "endpoint", baseline),
    ]


def describe_conclusion(result):
    return f"Both <i>walks</i> took {result.sizes['step'] - 1} steps."
