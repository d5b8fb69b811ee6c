import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import FIND_MODEL_JS, click_button, download_file, read_plot_data, wait_until_drawn
from workbench import bci


def get_model_js(name):
    return f"({FIND_MODEL_JS})('{name}')"


def wait_for_run(tab, **settings):
    """Wait until the curve and its band match these settings."""
    curve, band = bci.simulate(**settings).innovation_cosine, bci.bands(**settings).innovation_cosine_band
    for suffix, value in (("", curve[-1]), ("_band", band.sel(edge="highest")[-1])):
        shown = f"{get_model_js(f'current_innovation_cosine{suffix}')}?.data.y[{len(curve) - 1}]"
        tab.wait_for_function(f"Math.abs({shown} - {value.item()}) < 1e-9")


def test_sliders_switches_and_the_pin(app, tab):
    tab.goto(f"{app}/bci")
    wait_for_run(tab)
    tab.get_by_role("button", name="Pin", exact=True).click()
    expect(tab.get_by_text("Pinned. Change a setting")).to_be_visible()
    for _ in range(5):
        tab.locator("input[type=range]").first.press("ArrowRight")
    wait_for_run(tab, forward_eta=0.035)
    expect(tab.get_by_text("above: forward_eta 0.03.")).to_be_visible()
    assert read_plot_data(tab, "pinned_success_rate")["y"] == bci.simulate().success_rate.values.tolist()
    assert len(read_plot_data(tab, "pinned_success_rate_band")["x"]) == 2 * 14

    tab.locator(".noUi-handle").press("Home")
    first_day = bci.simulate(forward_eta=0.035).cursor.values[0, 0]
    tab.wait_for_function(f"Math.abs({get_model_js('current_paths')}.data.y[1] - {first_day[0]}) < 1e-6")
    assert read_plot_data(tab, "current_paths")["y"][1:29] == pytest.approx(first_day, abs=1e-6)

    tab.get_by_text("Plasticity", exact=True).click()
    wait_for_run(tab, forward_eta=0.035, plasticity_gain=0)
    tab.wait_for_url("**plasticity_gain=0*")
    expect(tab.get_by_text("dashed, on the same draws")).to_be_visible()


def test_a_heat_map_cell_loads_and_the_other_tabs_follow(app, tab, tmp_path):
    tab.goto(f"{app}/bci?predictor_eta=3")
    expect(tab.get_by_text("diverged on day 1")).to_be_visible()
    tab.goto(f"{app}/bci?days=6")
    wait_for_run(tab, days=6)
    tab.get_by_role("tab", name="Sweep").click()
    expect(tab.get_by_text("Click a cell to load it")).to_be_visible()
    centre = f"""() => {{
      const view = Bokeh.index.find_one({get_model_js("success_rate_map")})
      const box = view.el.getBoundingClientRect()
      return [box.x + view.frame.x_scale.compute(7), box.y + view.frame.y_scale.compute(7)]
    }}"""
    expect(tab.locator(".bk-Figure")).to_have_count(3)
    wait_until_drawn(tab)
    tab.mouse.click(*tab.evaluate(centre))
    tab.wait_for_url("**forward_eta=0.1&vectorizer_eta=0.3*")
    loaded = {"days": 6, "forward_eta": 0.1, "vectorizer_eta": 0.3}
    run = bci.simulate(**loaded)
    click_button(tab, "Export")
    cells = pd.read_csv(download_file(tab, "CSV", tmp_path)).query("series == 'innovation_cosine'")
    assert cells[["across", "up", "value"]].iloc[-1].tolist() == pytest.approx(
        [0.1, 0.3, run.innovation_cosine[-1].item()]
    )

    selected_count = (
        "Bokeh.index.query_one(v => v.model.data_source?.name == 'selected').model.data_source.get_length()"
    )
    tab.wait_for_function(f"{selected_count} == 1")
    tab.locator("input[type=range]").first.press("ArrowLeft")
    tab.wait_for_function(f"{selected_count} == 0")
    tab.wait_for_url("**forward_eta=0.099&*")
    tab.locator("input[type=range]").first.press("ArrowRight")
    tab.wait_for_url("**forward_eta=0.1&vectorizer_eta=0.3*")
    tab.get_by_label("Up", exact=True).select_option(label="Forward learning rate")
    expect(tab.get_by_text("Choose two different settings")).to_be_visible()
    expect(tab.locator(".bk-Figure")).to_have_count(0)

    tab.get_by_role("tab", name="Cells").click()
    tab.get_by_role("combobox").filter(has_text="P+ 1").select_option(label="P- 2")
    rising = run.sample_dendrite.sel(cell="P- 2").values[run.sample_error_change > 0]
    assert read_plot_data(tab, "dendrite_rose")["y"] == pytest.approx(rising)

    tab.get_by_role("tab", name="Scorecard").click()
    expect(tab.get_by_text("The control does as well: vectorizer off.").first).to_be_visible()
    click_button(tab, "Export")
    assert "The control does as well: vectorizer off." in set(
        pd.read_csv(download_file(tab, "CSV", tmp_path))["verdict"]
    )
    tab.get_by_role("tab", name="Learning").click()
    wait_for_run(tab, **loaded)


def test_uploaded_traces_are_scored(app, tab, tmp_path):
    run = bci.simulate(days=3, n_background=2, record=True)
    path = wb.save(bci.to_recording(run), tmp_path / "mouse.nc")
    tab.goto(f"{app}/bci")
    tab.locator("input[type=file]").set_input_files(path)
    expect(tab.get_by_text("Showing mouse.nc")).to_be_visible()
    expect(tab.get_by_text("tenths of each day")).to_be_visible()
    expect(tab.get_by_text("Learn vectorizer")).to_be_hidden()
    tab.get_by_role("tab", name="Cells").click()
    bars = read_plot_data(tab, "contrast_0")
    assert np.allclose(np.add(bars["top"], bars["bottom"]), run.cell_contrast[run.cell_population == "P+"])
