"""From a slider of the BCI page to its repainted curve, in Chromium."""

import statistics
import time

from tests.browser import launch_chromium, open_monitored_tab, start_app

# Notes each input, each arrival of a curve, and the first frame after the plot has painted it.
_INSTRUMENT_JS = """() => {
  const named = name => Bokeh.documents[0].get_model_by_name(name)
  const log = window.log = {input: 0, painted: []}
  let arrived = false
  for (const kind of ["keydown", "pointermove"]) addEventListener(kind, e => log.input = e.timeStamp, true)
  named("current_predictor_error").properties.data.change.connect(() => arrived = true)
  Bokeh.index.find_one(named("predictor_error")).repainted.connect(() => {
    if (arrived) requestAnimationFrame(() => log.painted.push(performance.now()))
    arrived = false
  })
}"""
_HAS_BAND_JS = "window.Bokeh?.documents[0]?.get_model_by_name('current_success_rate_band')?.get_length() > 0"


def measure_latencies(press_count=21):
    """The median and longest seconds after a key press, and the wait and the repaints of a fast drag."""
    with start_app() as app, launch_chromium() as browser, open_monitored_tab(browser) as tab:
        tab.goto(f"{app}/bci")
        tab.wait_for_function(_HAS_BAND_JS)
        tab.evaluate(_INSTRUMENT_JS)
        slider, latencies = tab.locator("input[type=range]").first, []
        slider.focus()
        for press in range(press_count):
            time.sleep(0.15 + 0.1 * (press % 5))  # some presses land while the band is being made or drawn
            tab.keyboard.press("ArrowRight")
            tab.wait_for_function(f"log.painted.length > {press}", polling=100)
            latencies.append(tab.evaluate("log.painted.at(-1) - log.input") / 1000)

        box = slider.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        tab.mouse.move(x, y)
        tab.mouse.down()
        tab.mouse.move(x - 120, y, steps=40)
        tab.mouse.up()
        time.sleep(3)
        after_drag, repaints = tab.evaluate("[log.painted.at(-1) - log.input, log.painted.length]")
    return statistics.median(latencies), max(latencies), after_drag / 1000, repaints - press_count
