"""What every study's page has in common."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import (
    enter_value,
    open_monitored_tab,
    open_profile,
    read_plot_data,
    start_app,
    upload_file,
)
from workbench.app.saved_results import read_saved_settings
from workbench.core.formatting import format_number
from workbench.core.registry import get_study

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format1"
# Through the views, because a document keeps the models of a replaced plot for a while.
DRAWN_PATH_JS = (
    "Bokeh.index.query_one(view => view.model.data_source?.name == 'optimal_path')?.model.data_source.data.x"
)
OUTLINE_JS = "input => getComputedStyle(input.closest('.field')).outlineStyle"


def wait_for_horizon(tab, horizon):
    """Wait until the planning page has loaded and draws a path of `horizon` steps."""
    tab.wait_for_function(f"window.Bokeh?.documents[0]?.is_idle && {DRAWN_PATH_JS}?.length == {horizon + 1}")


def test_a_stale_result_is_marked_under_its_reason(app, tab, tmp_path):
    notice, alert, result = tab.locator(".stale"), tab.get_by_role("alert"), tab.locator(".result")
    tab.set_viewport_size({"width": 1366, "height": 600})
    tab.goto(f"{app}/planning")
    read_plot_data(tab, "optimal_path")
    enter_value(tab, "Goal", "-2,1")
    tab.wait_for_function("Bokeh.documents[0].get_model_by_name('optimal_path').data.x.at(-1) < 0")
    expect(notice).to_have_count(0)

    tab.get_by_text("More settings").click()
    enter_value(tab, "Seed", "abc")
    tab.get_by_text("Dashed lines are the bounds").evaluate("element => element.scrollIntoView()")
    expect(alert).to_contain_text("seed='abc' must be a whole number (see “Seed” in the sidebar)")
    expect(notice).to_contain_text("the last valid values")
    expect(result).to_have_css("opacity", "0.45")
    for message in (alert, notice):
        expect(message).to_be_in_viewport(ratio=1)
    assert tab.get_by_label("Seed", exact=True).evaluate(OUTLINE_JS) == "solid"
    enter_value(tab, "Seed", "1")
    expect(result).to_have_css("opacity", "1")
    expect(alert).to_have_count(0)
    assert tab.get_by_label("Seed", exact=True).evaluate(OUTLINE_JS) == "none"

    (tmp_path / "broken.nc").write_bytes(b"not netCDF")
    upload_file(tab, tmp_path / "broken.nc")
    expect(alert).to_contain_text("broken.nc")
    expect(alert).to_be_in_viewport(ratio=1)
    expect(notice).to_contain_text("is for the simulation (now broken.nc)")
    expect(tab.get_by_label("Goal", exact=True)).to_have_value("auto")  # it was in the puck's metres
    expect(tab.get_by_label("Seed", exact=True)).to_have_value("1")


def test_the_url_names_an_upload_and_history_restores_each_fit(app, tab, tmp_path):
    path = wb.save(wb.load("tethered-puck").isel(time=slice(200)), tmp_path / "puck.nc")
    tab.goto(f"{app}/planning?horizon=7&states=2&data=no-such-data")
    expect(tab.get_by_role("alert")).to_contain_text("'no-such-data' is not in this workspace")
    expect(tab.locator(".bk-Figure")).to_have_count(0)

    upload_file(tab, shutil.copy(path, tmp_path / "puck.unknown"))
    expect(tab.get_by_role("alert")).to_contain_text("puck.unknown")
    upload_file(tab, path)  # the same bytes
    wait_for_horizon(tab, 7)
    tab.wait_for_url(re.compile(r"data=[0-9a-f]{16}-puck.nc"))
    first_path = read_plot_data(tab, "optimal_path")
    tab.wait_for_timeout(1100)  # closer edits share a history entry
    tab.locator("input[type=range]").first.press("ArrowRight")
    tab.wait_for_url(re.compile("horizon=8"))

    tab.evaluate("history.back()")
    wait_for_horizon(tab, 7)
    expect(tab.get_by_text("Showing puck.nc")).to_be_visible()
    assert read_plot_data(tab, "optimal_path")["x"] == pytest.approx(first_path["x"])
    tab.evaluate("history.forward()")
    wait_for_horizon(tab, 8)

    saved = wb.run("planning", horizon=5)
    saved["path"].values[0, -1, 0] = 1.25  # which no fit would give
    upload_file(tab, wb.save(saved, tmp_path / "saved.nc"))
    expect(tab.get_by_text("This is the saved result saved.nc")).to_be_visible()
    wait_for_horizon(tab, 5)
    assert tab.evaluate(f"{DRAWN_PATH_JS}.at(-1)") == 1.25
    expect(tab.locator(".stale")).to_have_count(0)
    expect(tab.get_by_role("button", name="Report")).to_be_disabled()
    tab.locator("input[type=range]").first.press("ArrowRight")
    expect(tab.get_by_role("alert")).to_contain_text("saved.nc is a saved result")
    expect(tab.locator(".stale")).to_contain_text("horizon=5 (now 6)")
    upload_file(tab, STORED_DIRECTORY / "kalman.nc")
    expect(tab.get_by_role("alert")).to_contain_text("is a result of the study kalman")


@pytest.mark.parametrize("name", ["bci", "dmbd", "kalman", "pairs", "planning", "predictive", "spikes"])
def test_a_form_takes_the_settings_of_a_stored_result(name):
    study, path = get_study(name), STORED_DIRECTORY / f"{name}.nc"
    assert read_saved_settings(study, wb.load(path), path).keys() == study.settings.get_parameters().keys()


def test_links_and_history_change_the_page_without_a_reload(app, tab):
    tab.goto(f"{app}/planning?horizon=7")
    wait_for_horizon(tab, 7)
    tab.evaluate("window.isSameDocument = true")
    tab.locator("nav a", has_text="Home").dispatch_event("click")
    tab.locator(".card[href='/spikes']").click()
    read_plot_data(tab, "spikes")
    assert (tab.url, tab.title()) == (f"{app}/spikes", get_study("spikes").title)
    assert tab.evaluate(f"{DRAWN_PATH_JS} ?? Bokeh.documents.length") == 1  # the planning page is gone
    tab.evaluate("history.go(-2)")
    wait_for_horizon(tab, 7)
    tab.locator("input[type=range]").first.press("ArrowRight")
    wait_for_horizon(tab, 8)
    expect(tab.locator(".bk-Figure")).to_have_count(3)
    assert tab.evaluate("window.isSameDocument")


def test_a_lost_connection_is_shown(browser):
    with open_profile(browser) as profile:
        tab = profile.new_page()
        with start_app() as address:
            tab.goto(address)
            tab.wait_for_function("window.Bokeh?.documents[0]?.is_idle")
            expect(tab.get_by_role("alert")).to_have_count(0)
        expect(tab.get_by_role("alert")).to_contain_text("The connection to the server is lost")
        expect(tab.get_by_role("button", name="Reload")).to_be_in_viewport()


def test_a_pinned_result_stays_beside_the_next(app, tab):
    costs = [format_number(wb.run("planning", horizon=steps)["cost"].values[0]) for steps in (20, 21)]
    tab.goto(f"{app}/planning")
    read_plot_data(tab, "optimal_path")
    tab.get_by_role("button", name="Pin").dblclick()  # acts once
    expect(tab.get_by_text("Pinned. Change a setting")).to_be_visible()
    tab.locator("input[type=range]").first.press("ArrowRight")
    expect(tab.get_by_text("underlined above: horizon 20.")).to_be_visible()
    expect(tab.locator(".figure").first).to_contain_text(costs[1] + costs[0])
    expect(tab.get_by_text("The pinned result")).to_be_visible()
    expect(tab.locator(".bk-Figure")).to_have_count(6)

    tab.get_by_role("button", name="Unpin").click()
    expect(tab.locator(".bk-Figure")).to_have_count(3)
    expect(tab.locator(".headline")).not_to_contain_text(costs[1] + costs[0])


def test_the_same_notebook_downloads_twice(app, tab):
    tab.goto(f"{app}/planning?horizon=12")
    wait_for_horizon(tab, 12)
    downloads = []
    tab.on("download", lambda download: downloads.append(download))
    for click_count in (2, 1):
        with tab.expect_download() as download:
            tab.get_by_role("button", name="Notebook").click(click_count=click_count)
        assert download.value.suggested_filename == "planning-analysis.ipynb"  # not the tutorial's name
        cells = nbformat.read(download.value.path(), as_version=4).cells
        assert any("'horizon': 12" in cell.source for cell in cells)
    assert len(downloads) == 2  # the double click acted once


def test_the_theme_follows_one_browser_from_page_to_page(app, browser, tab):
    def is_dark(shown):
        shown.goto(f"{app}/spikes")
        read_plot_data(shown, "spikes")
        return shown.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"

    tab.goto(app)
    tab.get_by_label("Toggle theme").click()
    tab.wait_for_function("document.cookie.includes('workbench-dark=1')")
    assert is_dark(tab)
    with open_monitored_tab(browser) as other:
        assert not is_dark(other)
