"""Time one iteration in this process, and print the seconds and the megabytes beyond imports as JSON.

python -m benchmarks._dmbd_iteration SIGNAL.npy ROLES LATENTS OBJECTS [PYDMBD_CHECKOUT]
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import psutil

from benchmarks._timing import measure_seconds


def build_iteration(y, roles, latents, objects):
    from threadpoolctl import threadpool_limits

    from workbench.core.backend import Backend
    from workbench.dmbd.data import RawData, Standardizers, to_part_recording
    from workbench.dmbd.problem import InferenceProblem
    from workbench.dmbd.restarts import Restart
    from workbench.dmbd.settings import Settings

    threadpool_limits(1, "blas")  # as DMBD.fit does
    raw = RawData.from_recording(to_part_recording(y), None, None)
    settings = Settings(roles=roles, latents=latents, objects=objects, starts="random")
    problem = InferenceProblem.from_raw(
        raw, Standardizers.fit(raw, True, True), settings, Backend("cpu", "float64")
    )
    fit = Restart(0, problem, problem).fit

    def run_iteration():
        nonlocal fit
        fit, _ = problem.run_iteration(fit)

    return run_iteration


def build_pydmbd_iteration(y, roles, latents, objects):
    import torch
    from models.DynamicMarkovBlanketDiscovery import DMBD

    torch.manual_seed(0)
    data = torch.tensor(y.swapaxes(0, 1).copy(), dtype=torch.float32)
    model = DMBD(data.shape[-2:], roles, latents, number_of_objects=objects)
    return lambda: model.update(data, None, None, iters=1, latent_iters=1, lr=1.0)


def main(path, roles, latents, objects, checkout=None):
    sizes = json.loads(f"[{roles}]"), json.loads(f"[{latents}]"), int(objects)
    if checkout:
        sys.path.insert(0, checkout)
    build, y = build_pydmbd_iteration if checkout else build_iteration, np.load(path)
    with contextlib.redirect_stdout(io.StringIO()):
        # Loading compiled code counts as an import.
        build(np.random.default_rng(0).standard_normal((2, 5, 2, 2)), (1, 1, 1), (1, 1, 1), 1)()
        before = psutil.Process().memory_info().rss
        time = measure_seconds(build(y, *map(tuple, sizes[:2]), sizes[2]), repeats=15, budget=1.0)
    # Linux's own high-water mark, because ru_maxrss starts from the parent process's.
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps([time, max(peak - before, 1e6) / 1e6]))


if __name__ == "__main__":
    main(*sys.argv[1:])
