import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from scipy.stats import chi2

import workbench as wb
from tests.browser import enter_value, read_plot_data
from workbench.runs.run_store import find_run


def test_dragging_the_goal_replans(app, tab):
    tab.goto(f"{app}/planning")
    expect(tab.get_by_text("The optimal plan reaches the goal.")).to_be_visible()
    assert abs(read_plot_data(tab, "optimal_path")["x"][-1] - 3) < 0.1

    box = tab.locator(".bk-events").first.bounding_box()
    tab.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 0.4 * box["height"])
    tab.mouse.down()
    tab.mouse.move(box["x"] + 0.14 * box["width"], box["y"] + 0.4 * box["height"], steps=8)
    tab.mouse.up()
    tab.wait_for_url(re.compile("goal=-"))
    tab.wait_for_function("Bokeh.documents[0].get_model_by_name('optimal_path').data.x.at(-1) < 0")

    x_range = "Bokeh.documents[0].get_model_by_name('paths').x_range"
    tab.evaluate(f"{x_range}.setv({{start: 50, end: 60}})")
    tab.locator(".bk-events").first.hover()
    tab.get_by_title("Reset").first.click()
    tab.wait_for_function(f"{x_range}.start < 0 && {x_range}.end > 0 && {x_range}.end < 20")

    tab.get_by_label("Goal", exact=True).fill("40,0")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("the best plan ends 27.5 m from it")).to_be_visible()
    tab.get_by_label("Bounds", exact=True).fill("1,-1")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("are reversed")).to_be_visible()


def test_missing_inputs_reveal_their_option_and_every_input_is_drawn(app, tab, tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, (150, 3)) * [1, 2, 5]
    signal = np.roll(inputs, 1, axis=0) @ rng.normal(size=(3, 2)) + rng.normal(0, 0.1, (150, 2))
    table = pd.DataFrame(np.hstack([signal, inputs]), columns=["p", "q", "red", "green", "blue"])
    table.to_csv(path := tmp_path / "light.csv", index=False)
    tab.goto(f"{app}/planning?states=2")
    read_plot_data(tab, "optimal_path")
    tab.locator("input[type=file]").first.set_input_files(path)
    expect(tab.get_by_role("alert")).to_contain_text("see “Input column” in the sidebar")
    tab.get_by_label("Input column", exact=True).fill("red,green,blue")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("Showing light.csv")).to_be_visible()
    expect(tab.locator(".bk-Figure")).to_have_count(4)
    assert read_plot_data(tab, "bounds_2")["y"][1] == pytest.approx(inputs[:, 2].max())
    expect(tab.locator(".stale")).to_have_count(0)
    tab.wait_for_url(re.compile("input_column=red"))


def test_a_kernels_result_is_exported_from_the_keyboard_and_listed_on_the_home_page(app, tab):
    tab.goto(f"{app}/planning")
    read_plot_data(tab, "optimal_path")
    tab.get_by_label("Kernel", exact=True).select_option("workbench")
    enter_value(tab, "Goal", "-1,2")
    tab.wait_for_url(re.compile("run="))
    expect(tab.get_by_text("Stored as run")).to_be_visible()
    run = find_run(tab.url.partition("run=")[2].partition("&")[0])
    tab.get_by_role("button", name="Pin").focus()
    with tab.expect_download() as download:
        for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "Tab", "Enter"):  # Export, and its fourth format
            tab.keyboard.press(key)
    path = pd.read_csv(download.value.path()).query("series == 'optimal'")[["x", "y"]]
    np.testing.assert_allclose(path[1:], wb.load(run.result_path)["path"][0])

    tab.goto(app)
    expect(tab.get_by_role("link", name=run.id)).to_be_visible()
    assert tab.locator(".card img").evaluate_all("all => all.map(image => image.naturalWidth)") == [560] * 8


def test_ellipse_contains_ninety_percent_of_the_probability():
    result = wb.run("planning")
    cov = np.array([[0.5, -0.4], [-0.4, 2.0]])
    result["path_cov"].values[:] = cov
    outlines = wb.plot(result).values()[0].Optimal_spread.I
    offsets = outlines.array()[:41] - result["path"].values[0, -1]
    distances = np.einsum("ki,ij,kj->k", offsets, np.linalg.inv(cov), offsets)
    assert chi2(2).cdf(distances) == pytest.approx(0.9)


def test_many_inputs_are_the_rows_of_a_heat_map():
    result = wb.run("planning").isel(input=np.arange(20) % 2)
    image = wb.plot(result).values()[1].Optimal_actions.I
    np.testing.assert_allclose(image.dimension_values("value", flat=False), result["action"][0].T, atol=1e-6)
