import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import read_plot_data
from tests.plotting.pages import assert_plots_fit


def test_sliders_update_the_plots_and_every_tab_renders(app, tab):
    tab.goto(f"{app}/spikes")
    expect(tab.get_by_text("Showing spiking-population. Simulated")).to_be_visible()
    before = read_plot_data(tab, "spikes")
    np.testing.assert_allclose(before["surprise"], -np.log2(before["probability"]), rtol=1e-4)
    raster, total = assert_plots_fit(tab, 2)
    assert raster["frame"] == pytest.approx(total["frame"], abs=1)  # they share a time axis

    tab.get_by_label("Learning rate", exact=True).fill("0.2")
    tab.keyboard.press("Enter")
    tab.wait_for_url("**learning_rate=0.2*")
    first_probability = "Bokeh.documents[0].get_model_by_name('spikes').data.probability[0]"
    tab.wait_for_function(f"{first_probability} != {before['probability'][0]}")
    assert read_plot_data(tab, "spikes")["x"] == before["x"]

    tab.get_by_role("tab", name="Weights").click()
    assert "unit 1 → unit 2" in read_plot_data(tab, "pairs")["line"]
    tab.get_by_role("slider").first.press("ArrowRight")
    tab.wait_for_function("Bokeh.documents[0].get_model_by_name('pairs').data.xs[0].length == 9")

    for name, content in {"Learning": "always predicting silence", "Sizes": "All 30,000 bins"}.items():
        tab.get_by_role("tab", name=name).click()
        expect(tab.get_by_text(content)).to_be_visible()


def test_another_recording_gets_its_own_axes_and_keeps_the_edits(app, tab, tmp_path):
    path = wb.save(wb.load("grasshopper"), tmp_path / "uploaded.nc")
    tab.goto(f"{app}/spikes?history=5")
    tab.wait_for_function("window.Bokeh?.documents[0]?.is_idle")
    tab.locator("input[type=file]").set_input_files(path)
    expect(tab.get_by_text("Showing uploaded.nc")).to_be_visible()
    expect(tab.get_by_role("slider").first).to_have_value("5")
    axis = "Bokeh.index.query_one(view => view.model.name == 'raster')?.model.x_range"
    tab.wait_for_function(f"(axis => axis?.start < axis?.end && axis.end < 10.01)({axis})")
