import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import (
    click_button,
    download_file,
    enter_value,
    read_plot_data,
    upload_file,
    visit_tabs,
    wait_until_drawn,
)
from tests.plotting.pages import assert_plots_fit, open_result
from workbench.kalman import StateSpace

FIRST_X_JS = "Bokeh.documents[0].get_model_by_name('{}').data.x[0]".format


@pytest.fixture(scope="module")
def reaching():
    """A fit in which unit 0 is nearly silent, and its few spikes happen to be the best forecast."""
    recording = wb.load("reaching").isel(trial=slice(32), channel=slice(12))
    recording["signal"].values[:, 1:, 0] = 0
    result = wb.run("kalman", recording, states=3, iterations=5, progress=False)
    result["backtest_rmse"].loc[{"model": "kalman", "channel": result["channel"][0]}] = 0
    return result


def test_fan_chart_follows_the_origin_and_every_tab_renders(app, tab, reaching, tmp_path):
    tab.set_viewport_size({"width": 1024, "height": 900})
    open_result(app, tab, reaching, tmp_path)
    assert np.count_nonzero(read_plot_data(tab, "observed")["y"]) > 5
    before = read_plot_data(tab, "forecast")
    assert len(before["y"]) == 10
    high, low = np.reshape(read_plot_data(tab, "interval_90")["y"], (2, -1))
    assert (low[::-1] < before["y"]).all() and (high > before["y"]).all()
    assert min(read_plot_data(tab, "interval_99")["y"]) >= 0

    tab.locator(".noUi-handle").first.press("ArrowLeft")
    tab.wait_for_function(f"{FIRST_X_JS('forecast')} < {before['x'][0]}")
    assert read_plot_data(tab, "forecast")["x"][0] == pytest.approx(before["x"][0] - 0.05)

    visit_tabs(tab, {"Rasters": "Dots are mean counts"})
    raster, rates = assert_plots_fit(tab, 2)
    assert raster["frame"] == pytest.approx(rates["frame"], abs=1)  # they share a time axis
    contents = {
        "States and gaps": "Hidden state",
        "Population scores": "Co-smoothing by unit",
        "Backtest": "Whiteness",
        "Fit": "Eigenvalues",
        "Decoding": "vx: R²",
    }
    visit_tabs(tab, contents)


def test_upload_is_fitted_and_invalid_settings_keep_the_result(app, tab, tmp_path):
    path = wb.save(StateSpace.random(2, 5, seed=1).sample(300), tmp_path / "mine.nc")
    tab.goto(f"{app}/kalman")
    expect(tab.get_by_text("Showing resting-fmri")).to_be_visible()
    tab.locator("input[type=file]").set_input_files(path)
    expect(tab.get_by_text("Showing mine.nc")).to_be_visible()

    tab.get_by_label("States", exact=True).fill("40")
    tab.get_by_role("button", name="Fit", exact=True).click()
    expect(tab.get_by_text("states=40 is more than the 5 channels in mine.nc")).to_be_visible()
    expect(tab.get_by_text("Showing mine.nc")).to_be_visible()

    tab.get_by_label("States", exact=True).fill("3")
    tab.get_by_role("button", name="Fit", exact=True).click()
    tab.wait_for_url(re.compile("states=3"))
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Result").click()
    download.value.save_as(tmp_path / "result.nc")
    assert wb.load(tmp_path / "result.nc").sizes["state"] == 3


def test_the_rotation_sliders_act_in_the_browser_and_the_export_follows(app, tab, reaching, tmp_path):
    tab.set_viewport_size({"width": 1024, "height": 900})
    open_result(app, tab, reaching, tmp_path)
    visit_tabs(tab, {"Trajectories": "Three latents"})
    assert_plots_fit(tab, 3)  # the legend has eight conditions
    before = read_plot_data(tab, "labels")
    tab.locator(".noUi-handle").first.press("End")  # an azimuth of 180° puts latent 2 on the vertical
    tab.wait_for_function("Math.abs(Bokeh.documents[0].get_model_by_name('labels').data.x[1]) < 1e-3")
    assert read_plot_data(tab, "labels")["x"][0] < 0 < before["x"][0]
    click_button(tab, "Export")
    axes = pd.read_csv(download_file(tab, "CSV", tmp_path)).query("series == 'axes'")
    assert axes["x"].iloc[1] == pytest.approx(read_plot_data(tab, "labels")["x"][0] / 1.1, rel=1e-4)


def test_zooming_reaches_every_sample_and_a_fit_keeps_the_selection(app, tab, tmp_path):
    recording = StateSpace.random(2, 3, seed=1).sample(6000)[["signal"]]
    recording["signal"][0, 100::166, 1] = np.nan
    tab.goto(f"{app}/kalman?data=long.nc&states=2&structure=shared&iterations=3")
    wait_until_drawn(tab)
    upload_file(tab, wb.save(recording, tmp_path / "long.nc"))
    expect(tab.get_by_text("Showing long.nc")).to_be_visible()
    visit_tabs(tab, {"States and gaps": "Missing values are estimated"})
    assert read_plot_data(tab, "imputed")["x"] == list(range(100, 6000, 166))

    box = tab.locator(".bk-Figure").first.bounding_box()
    tab.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 110, steps=4)
    tab.mouse.up()
    first_time = FIRST_X_JS("smoothed")
    tab.wait_for_function(f"{first_time} > 2000")
    assert set(np.diff(read_plot_data(tab, "smoothed")["x"])) == {1}
    tab.get_by_title("Reset").first.click()
    tab.wait_for_function(f"{first_time} == 0")

    enter_value(tab, "Zoom to times", "4000")
    expect(tab.get_by_text("must be a start and a later end")).to_be_visible()
    enter_value(tab, "Zoom to times", "4000,4100")
    tab.wait_for_function(f"{first_time} == 3999")
    assert read_plot_data(tab, "imputed")["x"] == [4084]

    tab.get_by_label("Channel", exact=True).select_option(index=2)
    tab.wait_for_function("Bokeh.documents[0].get_model_by_name('imputed').data.x.length == 0")
    tab.get_by_label("States", exact=True).fill("3")
    click_button(tab, "Fit")
    expect(tab.get_by_label("State", exact=True).locator("option")).to_have_count(3)
    expect(tab.get_by_label("Channel", exact=True)).to_have_value("2")


def test_reach_recording_uploads(app, tab, recordings):
    tab.goto(f"{app}/kalman?data=reach.nc&states=8")
    upload_file(tab, recordings / "reach.nc")
    expect(tab.get_by_text("Showing reach.nc")).to_be_visible()
    assert np.mean(read_plot_data(tab, "observed")["y"]) > 0.5
    tab.get_by_role("tab", name="Decoding").click()
    expect(tab.get_by_text("vy: R² = 0.7")).to_be_visible()
