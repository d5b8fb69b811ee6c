"""DMBD: an iteration and a whole run beside pyDMBD, growth with size, and the animation's frame rate.

The accuracy figures in docs/dmbd.md take longer, and come from `python -m benchmarks._dmbd_accuracy`.
`python -m benchmarks.dmbd RECORDINGS [PYDMBD_CHECKOUT]` times only the whole runs.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._timing import format_duration, print_table, run_in_fresh_process
from tests.dmbd.planted import get_signal, make_planted
from workbench.dmbd import systems

RECORDED = {"cradle": ("8,8,8", "4,4,4", 1), "lorenz": ("4,4,4", "3,3,3", 1), "fuse": ("3,3,3", "4,4,4", 1)}
OTHER_SHAPES = [  # (trial, time, part, feature), roles, latents, objects
    ((1000, 40, 1, 6), "4,4,4", "3,3,3", 1),
    ((1, 1500, 40, 2), "3,3,3", "3,3,3", 1),
    ((4, 100, 100, 12), "3,3,3", "3,3,3", 1),
    ((4, 100, 100, 4), "1,2,2", "4,4,4", 2),
]
RUN_HEADER = ["A whole run", "Time", "Iterations", "For each", "pyDMBD", "Speed"]
LENIA = {"roles": (0, 1, 0), "latents": (12, 4, 0), "objects": 11}


def make_planted_signal(shape):
    trials, steps, parts, features = shape
    return get_signal(make_planted(0, "medium", 1, steps, trials, parts, features))


def measure_iteration(directory, y, *sizes):
    np.save(directory / "y.npy", y)
    command = [sys.executable, "-m", "benchmarks._dmbd_iteration", directory / "y.npy", *sizes]
    return json.loads(run_in_fresh_process(command)[2])


def compare_with_pydmbd(directory, options):
    cases = [
        (f"{name}.nc", wb.load(options.recordings / f"{name}.nc")["signal"].values, sizes)
        for name, sizes in RECORDED.items()
        if options.recordings
    ]
    for name, y, sizes in cases + [
        ("planted", make_planted_signal(shape), sizes) for shape, *sizes in OTHER_SHAPES
    ]:
        elapsed, memory = measure_iteration(directory, y, *sizes)
        row = [
            f"{name} {y.shape}",
            "; ".join(map(str, sizes)),
            f"{format_duration(elapsed)}, {memory:.0f} MB",
        ]
        if not options.pydmbd:
            yield *row, "not run", "", ""
            continue
        pydmbd_elapsed, pydmbd_memory = measure_iteration(directory, y, *sizes, options.pydmbd)
        yield (
            *row,
            f"{format_duration(pydmbd_elapsed)}, {pydmbd_memory:.0f} MB",
            f"{pydmbd_elapsed / elapsed:.0f}×",
            f"1/{pydmbd_memory / memory:.0f}",
        )


def time_whole_runs(directory, recordings, pydmbd=None):
    """Divide a default run's time, searches and held-out tests included, by its reported iterations."""
    wb.run("dmbd", make_planted_signal((8, 20, 4, 2)), restarts=1, iterations=2, progress=False)  # compiles
    for name, trial_count in [("cradle", 60), ("lorenz", 100)]:
        recording = wb.load(Path(recordings) / f"{name}.nc").isel(trial=slice(trial_count))
        (roles, latents, _), start_time = RECORDED[name], time.perf_counter()
        result = wb.run("dmbd", recording, roles=roles, latents=latents, device="cpu", progress=False)
        elapsed, count = time.perf_counter() - start_time, int(result["restart_trace"].count())
        row = (
            f"{name}.nc, {trial_count} trials",
            format_duration(elapsed),
            count,
            format_duration(elapsed / count),
        )
        if not pydmbd:
            yield *row, "not run", ""
            continue
        pydmbd_elapsed = measure_iteration(directory, recording["signal"].values, *RECORDED[name], pydmbd)[0]
        yield *row, format_duration(pydmbd_elapsed), f"{pydmbd_elapsed * count / elapsed:.0f}×"


def measure_scaling(directory):
    for steps, parts in [(200, 1000), (200, 10_000), (2000, 100), (20_000, 100)]:
        seconds, memory = measure_iteration(
            directory, make_planted_signal((1, steps, parts, 4)), "2,2,2", "2,2,2", 1
        )
        yield (
            steps,
            parts,
            format_duration(seconds),
            f"{1e9 * seconds / steps / parts:.0f} ns",
            f"{memory:.0f} MB",
        )


def measure_lenia_fit(path):
    """Memory does not grow with the iterations, so a few will do."""
    code = f"import workbench as wb; wb.run('dmbd', {str(path)!r}, device='cpu', iterations=5, **{LENIA})"
    seconds, memory, _ = run_in_fresh_process([sys.executable, "-c", code])
    yield format_duration(seconds), f"{memory:.0f} MB"


def measure_frame_rates(directory):
    from bokeh.resources import INLINE

    from tests.browser import find_chromium, launch_chromium
    from workbench.dmbd.views import animation

    if not find_chromium():
        return
    with launch_chromium() as browser:
        for parts in (100, 500):
            recording = systems.flock(trials=1, frames=40, parts=parts)
            result = wb.run("dmbd", recording, objects=2, restarts=1, iterations=10, progress=False)
            animation(result).save(directory / "player.html", resources=INLINE)
            tab = browser.new_page(viewport={"width": 1366, "height": 900})
            tab.route("https://**", lambda route: route.abort())
            tab.goto((directory / "player.html").as_uri())
            player = tab.locator("blanket-player")
            player.locator(".legend span").first.wait_for()
            initial_count, start = player.evaluate("player => player.renderCount"), time.perf_counter()
            time.sleep(3)
            frame_count = player.evaluate("player => player.renderCount") - initial_count
            yield parts, f"{frame_count / (time.perf_counter() - start):.0f}"
            tab.close()


def run(options):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        header = [
            "One iteration (memory is beyond imports)",
            "Roles; latents; objects",
            "Ours",
            "pyDMBD",
            "Speed",
            "Memory",
        ]
        print_table(header, compare_with_pydmbd(directory, options))
        print_table(
            ["Steps", "Parts", "One iteration", "For each part and step", "Memory"],
            measure_scaling(directory),
        )
        if options.recordings:
            print_table(RUN_HEADER, time_whole_runs(directory, options.recordings, options.pydmbd))
            header = ["lenia.nc, 11 objects, 8 short restarts", "Peak, imports too"]
            print_table(header, measure_lenia_fit((options.recordings / "lenia.nc").resolve()))
        print_table(["Parts in the animation", "Frames a second"], measure_frame_rates(directory))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        print_table(RUN_HEADER, time_whole_runs(Path(directory_name), *sys.argv[1:]))
