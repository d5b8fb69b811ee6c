"""Each study through Python, the command line, a report and its page, at a usual size and ten times that."""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import psutil
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

import workbench as wb
from benchmarks._timing import format_duration, measure_seconds, print_table, run_in_fresh_process
from tests.browser import download_file, launch_chromium, open_monitored_tab, open_profile, start_app
from workbench.core.paths import get_workspace_directory
from workbench.core.registry import get_studies
from workbench.core.settings import format_value
from workbench.dmbd.systems import fuse
from workbench.kalman import StateSpace
from workbench.pairs.examples import planted
from workbench.predictive.examples import simulate_oddballs
from workbench.runs.kernels import CURRENT_ENVIRONMENT_KERNEL, make_kernel_manager, make_socket_directory
from workbench.spikes.examples import simulate_population
from workbench.switching.examples import simulate_foraging

WORKBENCH = [sys.executable, "-m", "workbench"]
STANDBY_SECONDS = 6  # in which the app replaces its standby kernel, which would disturb the next timing
SEED = 7  # no example has it
# For a study: what grows, its usual number, and the recording and the settings for a given number.
INPUTS = {
    "kalman": ("steps", 250, lambda n: (StateSpace.random(12, 31, seed=SEED).sample(n, seed=SEED), {})),
    "planning": ("steps", 20, lambda n: (None, {"horizon": n, "goal": [n / 5, -n / 8]})),
    "dmbd": ("parts", 30, lambda n: (fuse(parts=n, seed=SEED), {})),
    "bci": ("days", 14, lambda n: (None, {"days": n, "seed": SEED})),
    "pairs": ("parcels", 40, lambda n: (planted(SEED, subjects=15, steps=160, parcels=n, segments=5), {})),
    "spikes": ("bins", 30_000, lambda n: (simulate_population(n, seed=SEED), {})),
    "switching": ("steps", 3000, lambda n: (simulate_foraging(n, seed=SEED), {})),
    "predictive": ("steps", 2000, lambda n: (simulate_oddballs(n, seed=SEED), {})),
}
_SLOW_STUDIES = "dmbd", "pairs", "switching", "predictive"  # their larger input goes only through Python
_IS_DRAWN_JS = "window.Bokeh?.documents[0]?.is_idle"
_IN_PYTHON = """
import json, sys, time, workbench as wb
study, data, settings = json.loads(sys.argv[1])
data = data and wb.load(data)
for _ in range(2):
    start = time.perf_counter()
    wb.run(study, data, progress=False, **settings)
    if (elapsed := time.perf_counter() - start) > 8:
        break
print(elapsed)
"""


def time_until_drawn(tab, navigate):
    """Seconds from calling `navigate` until every plot and widget on the page is drawn."""
    start = time.perf_counter()
    navigate()
    tab.wait_for_function(_IS_DRAWN_JS, polling=20)
    elapsed = time.perf_counter() - start
    tab.locator("canvas").first.wait_for()
    return elapsed


def time_page_load(tab, address):
    return time_until_drawn(tab, lambda: tab.goto(address, wait_until="commit"))


def time_link(tab, study):
    """Seconds from a click on the home page's link until the study's page is drawn."""
    tab.locator("nav a[href='/']").dispatch_event("click")
    link = tab.locator(f".card[href='/{study}']").element_handle()
    tab.wait_for_function(_IS_DRAWN_JS)
    return time_until_drawn(tab, lambda: link.dispatch_event("click"))


def time_page_openings(app, browser):
    for study in get_studies():
        times = []
        for _ in range(3):
            # Not a monitored tab, because monitoring requests turns the browser's cache off.
            with open_profile(browser) as profile:
                tab = profile.new_page()
                times.append(
                    [*(time_page_load(tab, f"{app}/{study}") for _ in range(2)), time_link(tab, study)]
                )
        yield f"`/{study}`", *(format_duration(statistics.median(t)) for t in zip(*times, strict=True))


def time_page(browser, address, data, settings, conclusion, directory):
    """Seconds from an upload, or a URL with settings, until `conclusion` is shown; and of Report after it."""
    with open_monitored_tab(browser) as tab:
        time_page_load(tab, address)
        start = time.perf_counter()
        if data:
            tab.get_by_label("Upload a file").set_input_files(data)
        else:
            query = urlencode({name: format_value(value) for name, value in settings.items()})
            tab.goto(f"{address}?{query}", wait_until="commit")
        is_shown_js = "text => document.querySelector('.conclusion')?.textContent == text"
        tab.wait_for_function(is_shown_js, arg=conclusion, polling=50)
        shown_time = time.perf_counter()
        download_file(tab, "Report", directory)
        return shown_time - start, time.perf_counter() - shown_time


def save_input(study, size, directory):
    """Return the recording's path or None, the settings, and both as a command's arguments."""
    recording, settings = INPUTS[study][2](size)
    data = recording and str(wb.save(recording, directory / f"{study}-{size}.nc"))
    options = [f"--{name}={format_value(value)}" for name, value in settings.items()]
    return data, settings, [study, *filter(None, [data]), *options]


def time_in_python(study, data, settings, python=sys.executable):
    """Seconds of `wb.run`, in a warm process if it is short, and that process's peak megabytes."""
    _, memory, output = run_in_fresh_process([python, "-c", _IN_PYTHON, json.dumps([study, data, settings])])
    return float(output), memory


def time_notebook_view(result_path):
    """Seconds of the first `wb.view` in a notebook, with its imports, until its output is sent."""
    sources = [
        f"import time, workbench as wb; result = wb.load({str(result_path)!r})",
        "start = time.perf_counter(); display(wb.view(result))",
        "print(time.perf_counter() - start)",
    ]
    notebook = new_notebook(cells=list(map(new_code_cell, sources)))
    with make_socket_directory() as directory:
        manager = make_kernel_manager(CURRENT_ENVIRONMENT_KERNEL, Path(directory), AsyncKernelManager)
        NotebookClient(notebook, manager).execute(cleanup_kc=True)
    return float(notebook.cells[-1].outputs[0].text)


def _format_cost(seconds, memory):
    return f"{format_duration(seconds)}, {memory:,.0f} MB"


def time_interfaces(app, browser, directory):
    for study, (unit, default_size, _) in INPUTS.items():
        for size in (default_size, 10 * default_size):
            data, settings, arguments = save_input(study, size, directory)
            label, in_python = f"`{study}`, {size:,} {unit}", time_in_python(study, data, settings)
            if size > default_size and study in _SLOW_STUDIES:
                yield label, _format_cost(*in_python), *[""] * 6
                continue
            out = directory / f"{study}-{size}-result.nc"
            command = run_in_fresh_process([*WORKBENCH, "run", *arguments, "--out", out])[:2]
            report = run_in_fresh_process([*WORKBENCH, "report", *arguments], cwd=directory)[:2]
            shutil.rmtree(get_workspace_directory("runs"))  # or the page would reuse the command's result
            conclusion = wb.load(out).attrs["conclusion"]
            page_seconds = time_page(browser, f"{app}/{study}", data, settings, conclusion, directory)
            time.sleep(STANDBY_SECONDS)
            with ThreadPoolExecutor(1) as pool:  # Playwright occupies this thread's event loop
                view_seconds = pool.submit(time_notebook_view, out).result()
            costs = [_format_cost(*cost) for cost in (in_python, command, report)]
            yield (
                label,
                *costs,
                *map(format_duration, (report[0] - in_python[0], *page_seconds, view_seconds)),
            )


def run(options):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WORKBENCH_HOME"] = directory
        run_in_fresh_process([*WORKBENCH, "prepare"])
        help_seconds = measure_seconds(lambda: run_in_fresh_process([*WORKBENCH, "--help"]))
        print(f"\n`workbench --help`: {format_duration(help_seconds)}")
        start = time.perf_counter()
        with start_app(warm_up=True) as app:
            (server,) = psutil.Process().children()
            memory = server.memory_info().rss / 1e6
            print(
                f"`workbench app` is up after {format_duration(time.perf_counter() - start)}, "
                f"with {memory:.0f} MB"
            )
            with launch_chromium() as browser:
                header = ["Page", "A new browser profile", "A later visit", "A link in the app"]
                print_table(header, time_page_openings(app, browser))
                header = ["Input", "`wb.run`", "`workbench run`", "`workbench report`", "Beyond its fit"]
                header += ["A fit on the page", "The page's Report", "`wb.view` in a notebook"]
                print_table(header, time_interfaces(app, browser, Path(directory)))
