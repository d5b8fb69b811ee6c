"""How fast the map answers in a browser, at 1,000 parcels."""

import re
import statistics
import tempfile
from pathlib import Path

import numpy as np
import panel as pn
from bokeh.resources import INLINE

import workbench as wb
from benchmarks._timing import print_table
from tests.browser import find_chromium, launch_chromium
from workbench.pairs import planted
from workbench.pairs.views.pair_map import PairMap

# Each change is timed until the frame after the one that shows it.
_TIMED = """async ([change, count]) => {
    const get = (name) => Bokeh.documents[0].get_model_by_name(name), times = []
    const frame = () => new Promise(requestAnimationFrame), apply = new Function("get", "n", change)
    for (let n = 0; n < count; n++) {
        const start = performance.now()
        apply(get, n)
        await frame()
        await frame()
        times.push(performance.now() - start)
    }
    return times
}"""
_CHANGES = {
    "threshold": "get('confidence_control').value = 90 - 4 * n",
    "zoom": "const p = get('matrix'); p.x_range.setv({start: 20 * n, end: 999 - 20 * n});"
    "p.y_range.setv({start: 999 - 20 * n, end: 20 * n})",
}


def make_large_result():
    """A small fit, repeated to 1,000 parcels and given random factors of rank 128."""
    small = wb.run("pairs", planted(subjects=5, steps=160, parcels=20), epochs=0, progress=False)
    rng, index = np.random.default_rng(0), np.arange(1000) % 20
    result = small.drop_dims("rank").isel(parcel=index, target=index, source=index)
    factors = rng.standard_normal((2, 1000, 128), np.float32)
    result["coupling_factors"] = ("factor", "parcel", "rank"), factors, {"task": "forecast"}
    result["confidence"].values = rng.integers(0, 100, (1000, 1000), np.uint8)
    result["significant"] = result["confidence"] >= 95
    return result.assign_coords(parcel=np.arange(1000))


def benchmark_interactions():
    if not find_chromium():
        return
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        pn.panel(PairMap(make_large_result())).save(page := Path(directory, "map.html"), resources=INLINE)
        tab = browser.new_page(viewport={"width": 1366, "height": 900})
        tab.route(re.compile("^https?://"), lambda route: route.abort())
        tab.goto(page.as_uri())
        tab.wait_for_function("window.Bokeh?.documents[0]?.get_model_by_name('map').colours")
        times = {name: tab.evaluate(_TIMED, [change, 20]) for name, change in _CHANGES.items()}
    print_table(
        ["The map at 1,000 parcels, two frames", "Median", "Slowest"],
        ((name, f"{statistics.median(ms):.0f} ms", f"{max(ms):.0f} ms") for name, ms in times.items()),
    )
