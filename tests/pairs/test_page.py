import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, download_file, read_plot_data, upload_file, visit_tabs
from tests.plotting.pages import assert_plots_fit, open_result, read_drawn_sources
from workbench.core.registry import get_study
from workbench.runs.example_cache import get_example_result

MODEL = "Bokeh.documents[0].get_model_by_name"
DRAWN = f"{MODEL}('map').data.image[0].filter(Boolean).length"
POSITION = f"""([source, target]) => {{
    const view = Bokeh.index.find_one({MODEL}('matrix')), box = view.el.getBoundingClientRect()
    return [box.x + view.frame.x_scale.compute(source), box.y + view.frame.y_scale.compute(target)]
}}"""


def test_the_map_follows_the_threshold_and_a_click(app, tab, tmp_path):
    result = get_example_result(get_study("pairs"))
    tab.goto(f"{app}/pairs")
    expect(tab.get_by_text("will this replicate?")).to_be_visible()
    read_plot_data(tab, "choice")  # the map moves until the page around it is laid out
    tab.wait_for_function(f"{DRAWN} == {int(result.significant.sum())}")
    tab.locator(".noUi-handle").first.press("Home")
    tab.wait_for_function(f"{DRAWN} == {result.significant.size}")

    position = tab.evaluate(POSITION, [30, 7])
    tab.mouse.move(*position)
    expect(tab.get_by_text(f"{float(result.coupling[7, 30]):.4f}").first).to_be_visible()
    tab.mouse.click(*position)
    tab.wait_for_function(f"{MODEL}('choice').data.y[0] == 7")
    np.testing.assert_allclose(read_plot_data(tab, "predicted")["y"], result.predicted[0, :, 7])
    np.testing.assert_allclose(read_plot_data(tab, "source")["y"], result.observed[:, 30])
    strongest = result.coupling[7, abs(result.coupling[7]).argmax("source")]
    assert read_plot_data(tab, "partners")["right"][0] == pytest.approx(abs(float(strongest)), rel=1e-4)
    click_button(tab, "Export")
    table = pd.read_csv(download_file(tab, "CSV", tmp_path), low_memory=False)
    np.testing.assert_allclose(table.query("series == 'source'")["y"], result.observed[:, 30], atol=1e-6)

    contents = {
        "Partial correlation": "Undirected and at zero lag",
        "Baselines": "Rollout",
        "Ablation": "later levels",
        "Calibration": "The 90% one covers",
        "Evidence gate": "simulated data never qualify",
        "Softmax view": "times uniform",
    }
    visit_tabs(tab, contents)

    visit_tabs(tab, {"Subjects": "The mean of"})
    tab.get_by_label("Training subject").select_option(index=2)
    tab.wait_for_function(
        f"""value => Math.abs({MODEL}("subject").data.image[0][1] - value) < 1e-7""",
        arg=float(result.subject_coupling[2, 0, 1]),
    )

    visit_tabs(tab, {"Pair map": "will this replicate?"})
    tab.wait_for_function(f"{MODEL}('map') && {DRAWN} == {result.significant.size}")
    np.testing.assert_allclose(read_plot_data(tab, "predicted")["y"], result.predicted[0, :, 7])


def test_schaefer_names_fit_a_narrow_page_and_a_pinned_map_follows_the_selection(app, tab, tmp_path):
    result = get_example_result(get_study("pairs")).drop_vars("network")
    networks = ["SalVentAttn_TempOccPar", "Default_pCunPCC"]
    names = [f"7Networks_LH_{networks[index % 2]}_{index}" for index in range(result.sizes["parcel"])]
    result = result.assign_coords(parcel=names, target=names, source=names)
    tab.set_viewport_size({"width": 1024, "height": 900})
    open_result(app, tab, result, tmp_path)
    assert_plots_fit(tab, 3, 300)
    ticks = tab.evaluate(f"[...{MODEL}('matrix').left[0].major_label_overrides.values()]")
    assert ticks == ["SalVentAttn", "Default"]

    click_button(tab, "Pin")
    subset = result.isel(dict.fromkeys(["parcel", "target", "source"], slice(3, 20)))
    upload_file(tab, wb.save(subset.assign(predicted=-subset.predicted), tmp_path / "subset.nc"))
    assert_plots_fit(tab, 6, 300)
    tab.get_by_label("Target parcel").select_option(label=names[7])
    tab.get_by_label("Source parcel").select_option(label=names[10])
    tab.locator(".noUi-handle").press("Home")
    expect(titles := tab.get_by_text(f"{names[10]} → {names[7]}:")).to_have_count(2)
    assert titles.first.evaluate("title => title.scrollWidth <= title.clientWidth")
    expected = np.outer([-1, 1], result.predicted[0, :, 7])
    np.testing.assert_allclose(read_drawn_sources(tab, "predicted", "y"), expected)
    pixel_counts = (
        "[...Bokeh.index.all_views()].map(view => view.model.data_source).filter(s => s?.name == 'map')"
    )
    pixel_counts += ".map(source => source.data.image[0].filter(Boolean).length)"
    assert tab.evaluate(pixel_counts) == [17**2, len(names) ** 2]
    click_button(tab, "Export")
    table = pd.read_csv(download_file(tab, "CSV", tmp_path), low_memory=False)
    exported = table.query("series == 'predicted, 90% band'")["y"]
    np.testing.assert_allclose(exported, expected.ravel(), atol=1e-6)

    visit_tabs(tab, {"Subjects": "Pinned: The mean of"})
    assert_plots_fit(tab, 4)
