"""StateSpace beside the faster of statsmodels and dynamax, each with every core and in float64."""

from functools import partial

import numpy as np

from benchmarks import _kalman_peers as peers
from benchmarks import _kalman_populations as populations
from benchmarks._timing import format_duration, measure_seconds, print_table
from tests.browser import launch_chromium, open_monitored_tab, read_plot_data, start_app
from workbench.kalman import StateSpace

ITERATIONS = 5


def make_case(states, channels, steps, trials=1, missing=0.0, full_R=False, varying=False, diffuse=False):
    rng = np.random.default_rng(states + channels)
    model = StateSpace.random(states, channels, seed=steps)
    if full_R:
        model = model.replace(R=model.R + 0.05)
    if varying:
        model = model.replace(C=model.C + 0.1 * rng.standard_normal((steps, channels, states)))
    y = model.sample(steps, trials=trials).signal.values
    y[rng.random(y.shape) < missing] = np.nan
    return model.replace(P0="diffuse") if diffuse else model, y


MAIN_CASES = {
    "4 × 2, 100,000 steps": lambda: make_case(4, 2, 100_000),
    "16 × 100, 10,000 steps": lambda: make_case(16, 100, 10_000),
    "The same, 10% missing": lambda: make_case(16, 100, 10_000, missing=0.1),
    "8 × 30, 200 trials of 100": lambda: make_case(8, 30, 100, trials=200),
}
OTHER_CASES = {
    "1 × 1, 100 steps": lambda: make_case(1, 1, 100),
    "2 × 1, 100 steps, diffuse": lambda: make_case(2, 1, 100, diffuse=True),
    "1 × 1, 100,000 steps, diffuse": lambda: make_case(1, 1, 100_000, diffuse=True),
    "2 × 1, 20,000 steps, 20% missing": lambda: make_case(2, 1, 20_000, missing=0.2),
    "6 × 12, 5,000 steps, C varies": lambda: make_case(6, 12, 5000, varying=True),
    "10 × 40, 5,000 steps, full R": lambda: make_case(10, 40, 5000, full_R=True),
    "The same, 10% missing": lambda: make_case(10, 40, 5000, full_R=True, missing=0.1),
    "24 × 5, 3,000 steps, 10% missing": lambda: make_case(24, 5, 3000, missing=0.1),
    "64 × 8, 1,000 steps, 10% missing": lambda: make_case(64, 8, 1000, missing=0.1),
}


def format_comparison(ours, candidates):
    """Each candidate is a call and the iterations that it makes."""
    times = {name: measure_seconds(call, 3, 0.5) / count for name, (call, count) in candidates.items()}
    best = min(times, key=times.get)
    return f"{format_duration(ours)}, **{times[best] / ours:.1f}×** {best}"


def measure_rows(cases, include_all_peers):
    for name, build_case in cases.items():
        model, y = build_case()
        cells = []
        for task in ("filter", "smooth"):
            candidates = peers.build_statsmodels_inference(model, y, task)
            if include_all_peers:
                candidates |= peers.build_dynamax_inference(model, y, task)
            cells.append(
                format_comparison(measure_seconds(partial(getattr(model, task), y), 15, 1), candidates)
            )
        if include_all_peers:
            ours = (
                measure_seconds(partial(model.fit, y, iterations=ITERATIONS, tolerance=0), 5, 1) / ITERATIONS
            )
            cells.append(
                format_comparison(
                    ours, peers.build_statsmodels_em(model, y) | peers.build_dynamax_em(model, y)
                )
            )
        yield name, *cells


def measure_origin_repaint(press_count=21):
    """Seconds from a key press on the origin's slider to the frame after the new fan arrives."""
    measure_next_repaint = """() => { window.repaintLatency = new Promise(resolve => {
      let start
      addEventListener("keydown", event => start = event.timeStamp, {capture: true, once: true})
      const fan = Bokeh.documents[0].get_model_by_name("forecast")
      const onPaint = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)))
      fan.properties.data.change.connect(onPaint)
    }) }"""
    with start_app() as app, launch_chromium() as browser, open_monitored_tab(browser) as tab:
        tab.goto(f"{app}/kalman")
        read_plot_data(tab, "forecast")
        latencies = []
        for _ in range(press_count):
            tab.wait_for_timeout(150)
            tab.evaluate(measure_next_repaint)
            tab.locator(".noUi-handle").first.press("ArrowLeft")
            latencies.append(tab.evaluate("repaintLatency") / 1000)
    return format_duration(np.median(latencies)), format_duration(max(latencies))


def run(options):
    if options.recordings:
        populations.run(options.recordings)
    print_table(["Moving the origin, median", "Longest"], [measure_origin_repaint()])
    print_table(["States × channels", "Filter", "Smoother", "EM iteration"], measure_rows(MAIN_CASES, True))
    print_table(["States × channels", "Filter", "Smoother"], measure_rows(OTHER_CASES, False))
