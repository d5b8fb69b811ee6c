"""Open a result on its study's page, and measure what the page draws."""

from itertools import combinations

from playwright.sync_api import expect

import workbench as wb
from workbench.runs.library import save_entry

_LAYOUT_JS = """() => {
  const findViews = (type) => [...Bokeh.index.all_views()].filter(view => view.model.type == type)
  const figures = findViews("Figure").filter(view => view.el.isConnected)
  if (!Bokeh.documents[0].is_idle || figures.some(view => !view.frame.bbox.width)) return null
  return figures.map(view => {
    const {left, right, top, bottom} = view.el.getBoundingClientRect(), {x0, x1} = view.frame.bbox
    const entries = findViews("Legend").filter(l => l.parent == view).flatMap(legend => legend.entries)
    const legend_right = Math.max(left, ...entries.map(entry => entry.el.getBoundingClientRect().right))
    return {left, right, top, bottom, frame: [left + x0, left + x1], legend_right}
  })
}"""


def open_result(app, tab, result, directory, query=""):
    """Show `result` on its study's page, without a fit."""
    entry = save_entry(str(wb.save(result, directory / "shown.nc")))
    tab.goto(f"{app}/{result.attrs['study']}?data={entry.id}{query}")
    expect(tab.get_by_text("This is the saved result shown.nc")).to_be_visible()


def read_drawn_sources(tab, name, column):
    """Return `column` of each layer called `name` that is on the page, from the top down."""
    return tab.evaluate(
        """([name, column]) => [...Bokeh.index.all_views()]
        .filter(view => view.model.data_source?.name == name)
        .map(view => Array.from(view.model.data_source.data[column]))""",
        [name, column],
    )


def assert_plots_fit(tab, count, min_frame_width=150):
    """Assert that `count` plots and their legends are on the page without overlap, and return their boxes."""
    expect(tab.locator(".bk-Figure")).to_have_count(count)
    boxes = tab.wait_for_function(_LAYOUT_JS).json_value()
    assert len(boxes) == count
    for box in boxes:
        assert box["legend_right"] <= box["right"] <= tab.viewport_size["width"]
        assert box["frame"][1] - box["frame"][0] >= min_frame_width
    for a, b in combinations(boxes, 2):
        width = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert min(width, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 1
    return boxes
