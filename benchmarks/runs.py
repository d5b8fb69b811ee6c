"""The latency of a page's buttons, and how a sweep scales with its workers."""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import workbench as wb
from benchmarks._timing import format_duration, print_table, run_in_fresh_process
from benchmarks.interfaces import STANDBY_SECONDS
from tests.browser import launch_chromium, open_monitored_tab, start_app
from workbench.kalman import StateSpace
from workbench.runs.run_store import list_runs

SWEEP_SECONDS = 45  # of fitting, on one core
_LONG_FIT_QUERIES = {"kalman": "?tolerance=0&iterations=1000000&states=8", "dmbd": "?iterations=100000"}


def _time_until_visible(tab, pattern):
    """Return the seconds until the page shows `pattern`. Playwright's own waits poll every half second."""
    start, locator = time.perf_counter(), tab.get_by_text(re.compile(pattern))
    while not locator.count():
        assert time.perf_counter() < start + 60, pattern
        time.sleep(0.03)
    return time.perf_counter() - start


def _time_click(tab, button, pattern):
    tab.get_by_role("button", name=button, exact=True).click()
    return _time_until_visible(tab, pattern)


def _measure_page_rows(app, tab):
    progress = r"Run \S+ on .*: [\d,]+ of [\d,]+"
    for study, query in _LONG_FIT_QUERIES.items():
        tab.goto(f"{app}/{study}{query}")
        _time_until_visible(tab, r": [\d,]+ of [\d,]+")
        tab.get_by_role("button", name="Cancel", exact=True).click()
        tab.get_by_label("Kernel", exact=True).select_option("workbench")
        start_seconds, cancel_seconds = [], []
        for _ in range(2):
            time.sleep(STANDBY_SECONDS)
            start_seconds.append(_time_click(tab, "Fit", progress))
            cancel_seconds.append(_time_click(tab, "Cancel", "was cancelled"))
        start_seconds.append(_time_click(tab, "Fit", progress))
        psutil.Process(list_runs()[0].get_status().process["pid"]).kill()
        kill_seconds = _time_until_visible(tab, "died")
        yield (
            study,
            format_duration(statistics.median(start_seconds)),
            format_duration(max(cancel_seconds)),
            format_duration(kill_seconds),
        )


def _measure_sweep_rows(directory):
    data = wb.save(StateSpace.random(6, 40, seed=0).sample(4000), directory / "walk.nc")
    settings = {"states": 6, "tolerance": 0, "iterations": 300}
    wb.run("kalman", data, progress=False, **(settings | {"iterations": 2}))
    start = time.perf_counter()
    wb.run("kalman", data, progress=False, **settings)
    point_count = 2 * max(2, round(SWEEP_SECONDS / (time.perf_counter() - start) / 2))
    command = [sys.executable, "-m", "workbench", "sweep", "kalman", data, "--out", directory / "sweep.nc"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    command += ["--grid", "seed=" + ",".join(map(str, range(point_count)))]
    single_worker_seconds = None
    for workers in (1, 2):
        elapsed, peak, _ = run_in_fresh_process([*command, "--workers", workers])
        single_worker_seconds, fit_seconds = (
            single_worker_seconds or elapsed,
            wb.load(directory / "sweep.nc")["fit_seconds"].sum().item() / workers,
        )
        times = format_duration(elapsed), format_duration(elapsed - fit_seconds)
        yield workers, point_count, *times, f"{single_worker_seconds / elapsed:.2f}×", f"{peak:.0f} MB"


def print_page_timings():
    with start_app(warm_up=True) as app, launch_chromium() as browser, open_monitored_tab(browser) as tab:
        header = ["page", "click to first progress", "Cancel to cancelled", "kill to failed"]
        print_table(header, _measure_page_rows(app, tab))


def print_sweep_timings(directory):
    header = ["workers", "fits", "`workbench sweep`", "outside the fits", "speed-up", "peak memory"]
    print_table(header, _measure_sweep_rows(directory))


def run(options):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WORKBENCH_HOME"] = directory
        run_in_fresh_process([sys.executable, "-m", "workbench", "prepare"])
        try:
            print_page_timings()
        finally:
            for stored_run in list_runs():  # the long fits outlive the app
                stored_run.cancel()
        print_sweep_timings(Path(directory))
