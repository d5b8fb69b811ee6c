from pathlib import Path

import holoviews as hv
import numpy as np
import pandas as pd
import pytest
from bokeh.document import Document

import workbench as wb
from workbench.kalman import StateSpace
from workbench.plotting import theme
from workbench.plotting.elements import make_plot, make_points
from workbench.plotting.live_plot import LivePlot
from workbench.plotting.sections import get_sections
from workbench.runs.figures import export_section

STORED = Path(__file__).parents[1] / "stored" / "format1"


def fit(states=2):
    recording = StateSpace.random(2, 3, seed=0).sample(200)[["signal"]].assign_coords(channel=list("abc"))
    return wb.run("kalman", recording, states=states, structure="shared", iterations=2, progress=False)


@pytest.fixture(scope="module")
def result():
    return fit()


def extend_with_gaps(result, step_count, gaps):
    """Return `result` repeated to `step_count` steps, in which `gaps` of channel b are imputed."""
    extended = result.isel(time=np.arange(step_count) % 200).assign_coords(time=np.arange(step_count))
    extended["signal"][0, gaps, 1], extended["filled_sd"][0, gaps, 1] = np.nan, 1
    return extended.drop_vars("length", errors="ignore")


@pytest.mark.parametrize(("step_count", "gap_count"), [(6000, 36), (30_000, 17), (1_000_000, 500)])
def test_every_filled_value_is_drawn_and_the_line_breaks_at_it(result, step_count, gap_count):
    gaps = np.sort(np.random.default_rng(0).choice(step_count, gap_count, replace=False))
    extended = extend_with_gaps(result, step_count, gaps)
    plot = wb.plot(extended, "States and gaps").values()[1]
    np.testing.assert_array_equal(plot.Scatter.Imputed["x"], gaps)
    x, y = (plot.Curve.Observed[axis] for axis in "xy")
    is_drawn = ~np.isnan(y[:-1] + y[1:])
    assert len(x) < 3000
    np.testing.assert_array_equal(
        np.searchsorted(gaps, x[:-1][is_drawn]), np.searchsorted(gaps, x[1:][is_drawn])
    )

    start = gaps[3] - 100
    line = wb.plot(extended, "States and gaps", time_range=(start, start + 1500)).values()[1].Curve.Observed
    np.testing.assert_array_equal(line["y"], extended["signal"][0, start - 1 : start + 1501, 1])


def test_a_new_fit_keeps_the_selection_and_a_pinned_fit_follows_it(result, tmp_path):
    pane = get_sections(result)["Forecast"](result)
    pane.select(channel="c", origin=50)
    pane.pin(result)
    pane.update(fit(states=1))
    for plot in pane.plots:
        assert plot.figure.yaxis.axis_label == "c" and list(plot.sources["origin"].data["x"]) == [50]
    current, pinned = (plot.sources["forecast"].data["y"] for plot in pane.plots)
    assert not np.allclose(current, pinned)
    export_section(pane, tmp_path / "view.csv")
    table = pd.read_csv(tmp_path / "view.csv").query("series == 'forecast'")
    np.testing.assert_allclose(table["y"], [*current, *pinned])


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"channel": "d"}, "no channel 'd'"),
        ({"origin": 200}, "from 0 to 199"),
        ({"lag": 1}, "takes trial, channel"),
    ],
)
def test_an_invalid_selection_is_named(result, selection, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plot(result, "Forecast", **selection)


def test_figures_of_one_structure_share_no_model_and_have_their_own_colours():
    colours = [theme.RED, theme.RED], [theme.BLUE, theme.GREEN]
    first, second = (
        LivePlot(make_plot([make_points([0, 1], 0, c, name="dots")], "$$x$$", "y")) for c in colours
    )
    assert not {model.id for model in first.figure.references()} & {m.id for m in second.figure.references()}
    assert second.figure.renderers[0].glyph.fill_color.field == "color"
    assert [list(plot.sources["dots"].data["color"]) for plot in (first, second)] == list(colours)
    assert "$$" not in second.figure.xaxis.axis_label

    (document := Document()).add_root(second.figure)
    document.on_change((events := []).append)
    second.figure.renderers.pop()
    assert events[0].model is second.figure and first.figure.renderers


@pytest.mark.parametrize("study", ["kalman", "planning", "dmbd", "bci", "pairs", "spikes", "predictive"])
def test_every_view_of_a_stored_result_is_plotted_and_exported(study, tmp_path):
    result = wb.load(STORED / f"{study}.nc")
    assert isinstance(wb.plot(result), hv.Overlay | hv.Layout)
    paths = wb.export(result, tmp_path, "svg")
    assert len(paths) == 2 * len(get_sections(result))
    for figure, table in zip(paths[::2], paths[1::2], strict=True):
        assert len(rows := pd.read_csv(table, low_memory=False))
        words = figure.read_text()
        assert all(label.split()[0] in words for label in rows.get("y_label", pd.Series()).dropna().unique())
