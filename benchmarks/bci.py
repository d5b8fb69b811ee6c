"""The BCI simulator beside an eager torch loop, its memory, its answers over fresh seeds, and its page."""

import itertools
import sys
import tracemalloc

import numpy as np
import torch

import workbench as wb
from benchmarks import _bci_torch as eager
from benchmarks._bci_page import measure_latencies
from benchmarks._timing import format_duration, measure_seconds, print_table
from tests.browser import find_chromium
from workbench import bci

GRID = {"forward_eta": np.linspace(0.005, 0.04, 8), "vectorizer_eta": np.linspace(0.01, 0.08, 8)}
FRESH_SEEDS = range(1000, 1100)


def _time_eager(call):
    """With one thread or all, whichever suits torch better."""
    threads, times = torch.get_num_threads(), []
    for count in {1, threads}:
        torch.set_num_threads(count)
        times.append(measure_seconds(call, budget=1.0))
    torch.set_num_threads(threads)
    return min(times)


def _format_row(name, our_seconds, torch_seconds):
    return (
        name,
        format_duration(our_seconds),
        format_duration(torch_seconds),
        f"{torch_seconds / our_seconds:.1f}×",
    )


def _time_single_run(name, **changes):
    s = bci.Settings(**changes)
    draws, initial = bci.Draws.from_seed(s), bci.Initial.from_seed(s)
    tensors = eager.to_tensors(draws)
    np.testing.assert_allclose(
        bci.simulate(s, draws=draws).W, eager.train(s, initial, *tensors)[1], atol=1e-8
    )
    torch_seconds = _time_eager(lambda: eager.train(s, initial, *tensors))
    drawing = measure_seconds(lambda: eager.draw_normals(s), 3)
    yield _format_row(
        f"{name}, draws in hand", measure_seconds(lambda: bci.simulate(s, draws=draws), 21), torch_seconds
    )
    seeds = itertools.count()  # a repeated seed would reuse its draws
    yield _format_row(
        f"{name}, `wb.run`, both drawing",
        measure_seconds(lambda: wb.run("bci", **changes | {"task_seed": next(seeds)})),
        torch_seconds + drawing,
    )


def _time_sweep():
    s, draws, initial = bci.Settings(), bci.Draws.from_seed(), bci.Initial.from_seed()
    tensors, rates = (
        eager.to_tensors(draws),
        np.stack(np.meshgrid(*GRID.values(), indexing="ij")).reshape(2, -1),
    )
    grid_settings = [bci.Settings(**dict(zip(GRID, pair, strict=True))) for pair in rates.T]
    our_seconds = measure_seconds(lambda: bci.sweep(GRID, draws=draws))
    looped = measure_seconds(lambda: [eager.train(one, initial, *tensors) for one in grid_settings], 1)
    yield _format_row("64 settings, torch in turn", our_seconds, looped)
    batch = torch.from_numpy(rates)[..., None, None]
    yield _format_row(
        "64 settings, torch batched",
        our_seconds,
        _time_eager(lambda: eager.train(s, initial, *tensors, *batch)),
    )


def _measure_speed():
    yield from _time_single_run("Default")
    yield from _time_sweep()
    yield from _time_single_run(
        "Improvement, 77 cells", preset="improvement", n_background=67, kappa=0.5, seed=5
    )
    yield from _time_single_run("1,000 cells", n_background=990)
    yield from _time_single_run("100 days", days=100)


def _measure_scaling():
    for cells, days in ((40, 14), (40, 100), (40, 1000), (1000, 14), (1000, 100)):
        elapsed = measure_seconds(lambda: bci.simulate(n_background=cells - 10, days=days), 3)  # noqa: B023
        tracemalloc.start()
        bci.simulate(n_background=cells - 10, days=days)
        yield cells, days, format_duration(elapsed), f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        tracemalloc.stop()


def _summarise_conditions():
    conditions = [{"preset": name} for name in bci.Settings.presets]
    lesions = [
        {"learn_vectorizer": False},
        {"plasticity_gain": 0},
        {"preset": "original", "learn_predictor": False},
    ]
    for changes in conditions + lesions:
        runs = bci.sweep({"seed": FRESH_SEEDS}, **changes)
        success, contrast = runs.success_rate.values.mean(axis=0), runs.error_contrast.values[:, :2]
        yield (
            ", ".join(f"{name}={value}" for name, value in changes.items()),
            f"{success[0]:.0%} → {success[-1]:.0%}",
            f"{runs.innovation_cosine.values[:, -1].mean():.2f}",
            "{:+.2f}, {:+.2f}".format(*contrast.mean(axis=0)),
            *((np.sign(contrast) == signs).all(axis=1).sum() for signs in ((-1, 1), (1, -1))),
        )


def run(options):
    print_table(["Run", "Ours", "Eager torch", "Speed-up"], _measure_speed())
    print_table(["Cells", "Days", "Time, with the draws", "Peak memory allocated"], _measure_scaling())
    print_table(
        ["Over 100 seeds", "Success", "Cosine", "Contrast of P+, P−", "Seeds −,+", "Seeds +,−"],
        _summarise_conditions(),
    )
    slow = {"Bands": bci.bands, "Scorecard": bci.scorecard}
    print_table(
        ["Over 10 seeds", "Time"],
        ((name, format_duration(measure_seconds(call, 3))) for name, call in slow.items()),
    )
    if not find_chromium():
        print("The page was not timed: there is no Chromium on PATH.", file=sys.stderr)
        return
    *latencies, repaints = measure_latencies()
    header = ["Slider to curve, median", "Longest of 21", "After a drag of 40 moves", "Repaints in that drag"]
    print_table(header, [(*map(format_duration, latencies), repaints)])
