import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, download_file, read_plot_data, visit_tabs
from tests.plotting.pages import open_result

CURSOR = "[...Bokeh.index.all_views()].filter(view => view.model.name == 'cursor')"


def test_the_page_opens_on_states_with_a_linked_cursor(app, tab):
    tab.goto(f"{app}/switching")
    expect(tab.get_by_text("There is evidence of switching: 3 states")).to_be_visible()
    expect(tab.locator(".bk-Figure")).to_have_count(4)
    tab.locator(".bk-Figure").nth(2).hover()
    tab.wait_for_function(f"{CURSOR}.filter(view => view.model.location > 0).length == 4")
    contents = {"Each state": "Transition matrix", "Behaviour": "the quartiles"}
    visit_tabs(tab, contents | {"Evidence": "Held-out gain over", "Forecast": "over every state sequence"})


def test_many_units_are_a_heat_map_and_their_raster_is_a_small_table(app, tab, tmp_path):
    rng, states = np.random.default_rng(0), np.arange(1000) // 50 % 2
    is_preferred = states[:, None] == np.arange(100) % 2
    counts = rng.poisson(np.where(is_preferred, 0.6, 0.05)).astype(np.uint8)
    result = wb.run("switching", counts, model="hmm", states=2, progress=False)
    open_result(app, tab, result, tmp_path, "&theme=dark")
    click_button(tab, "Export")
    path = download_file(tab, "CSV", tmp_path)
    assert path.read_text().count("relative_rate") == np.count_nonzero(counts)
    assert path.stat().st_size < 80 * np.count_nonzero(counts)

    visit_tabs(tab, {"Each state": "Mean signal"})
    cells = read_plot_data(tab, "state_means")
    colours, units = np.reshape(cells["color"], (2, 2, 50)), np.reshape(cells["channel"], (2, 2, 50))
    assert (np.sign(colours) == np.array([[1, -1], [-1, 1]])[..., None]).all()
    assert (units[0, 0].astype(int) % 2).mean() == pytest.approx(
        states[result["state"].values[0] == 0].mean(), abs=0.05
    )
    backgrounds = "[...Bokeh.index.all_views()].map(view => view.model.border_fill_color).filter(Boolean)"
    assert set(tab.evaluate(backgrounds)) == {"#121212"}  # the theme reaches a tab that is built later
