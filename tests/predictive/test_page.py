import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import read_plot_data, visit_tabs
from tests.plotting.pages import assert_plots_fit, open_result
from workbench.core.registry import get_studies
from workbench.predictive.replay import REPLAY_STEPS
from workbench.runs.report import make_report

SOURCE = "Bokeh.documents.map(d => d.get_model_by_name('{}')).find(Boolean)".format


@pytest.fixture(scope="module")
def digits():
    return wb.run("predictive", epochs=3, progress=False)


def wait_for_last_frame(tab):
    """Wait until the animation has played, and return each layer's activity and error."""
    tab.get_by_label("Speed").select_option("4")
    expect(tab.locator(".clock")).to_have_text(f"Step {REPLAY_STEPS}")
    expect(tab.get_by_role("button", name="Play")).to_be_visible()
    return [np.array(read_plot_data(tab, name)["color"]) for name in ("activity", "error")]


def test_the_animation_plays_and_follows_the_controls(app, tab, digits, tmp_path):
    open_result(app, tab, digits, tmp_path)
    expect(tab.get_by_text("Showing digits")).to_be_visible()
    (activity, error), energy = wait_for_last_frame(tab), read_plot_data(tab, "total")["y"]
    assert_plots_fit(tab, 2)
    tab.get_by_label("Step", exact=True).fill("0")
    tab.wait_for_function(f"{SOURCE('error')}.data.color.slice(64).every(value => value == 0)")
    assert (np.diff(energy) < 0).all()
    assert error[-10:].any()
    assert np.abs(activity - read_plot_data(tab, "activity")["color"])[32:64].max() > 0.2  # the hidden half
    hidden = f"{SOURCE('input')}.data.color.filter(Number.isNaN).length"
    assert tab.evaluate(hidden) == 32

    tab.get_by_label("Hide").select_option("nothing")
    tab.wait_for_function(f"{hidden} == 0")
    tab.locator(".bk-Figure").first.click(position={"x": 120, "y": 90})
    tab.wait_for_function(f"{hidden} == 1")

    final = f"{SOURCE('total')}.data.y.at(-1)"
    for slider, key in enumerate(["ArrowLeft", "PageUp", "PageUp", "ArrowLeft"]):
        before = tab.evaluate(final)
        tab.locator(".noUi-handle").nth(slider).press(key)
        tab.wait_for_function(f"before => {final} != before", arg=before)
    for slider, key in ((2, "Home"), (3, "End")):
        tab.locator(".noUi-handle").nth(slider).press(key)
    expect(tab.get_by_text("lower the step size")).to_be_visible()
    assert np.isfinite(read_plot_data(tab, "total")["y"]).all()

    tab.set_viewport_size({"width": 1024, "height": 900})
    for name, content, plot_count in (
        ("Training", "Angle between", 3),
        ("Denoise and complete", "completion and generation", 1),
        ("Inference", "errors by layer", 2),
    ):
        visit_tabs(tab, {name: content})
        assert_plots_fit(tab, plot_count)


def test_a_recording_shows_its_surprise(app, tab):
    tab.goto(f"{app}/predictive?data=oddballs&epochs=2")
    expect(tab.get_by_text("Surprise by time and level")).to_be_visible()
    contents = {
        "Prediction": "Planted oddballs",
        "Inference": "errors by layer",
        "Training": "Validation error",
    }
    visit_tabs(tab, contents)


def test_the_animation_plays_in_an_offline_report(tab, digits, tmp_path):
    report = make_report(get_studies()["predictive"], None, {}, {"epochs": 3}, result=digits)
    (tmp_path / "report.html").write_bytes(report)
    tab.goto((tmp_path / "report.html").as_uri())
    tab.locator("animation-player").scroll_into_view_if_needed()
    _, last_error = wait_for_last_frame(tab)
    tab.get_by_label("Speed").select_option("0.25")
    tab.get_by_role("button", name="Play").click()
    tab.get_by_role("button", name="Pause").click()
    assert read_plot_data(tab, "error")["color"] != last_error.tolist()
