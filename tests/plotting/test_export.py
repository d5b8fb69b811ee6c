import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import holoviews as hv
import numpy as np
import pandas as pd
import panel as pn
import pytest
from click.testing import CliRunner
from PIL import Image

import workbench as wb
from workbench.commands.main import main
from workbench.plotting.elements import make_plot, make_points
from workbench.plotting.holoviews_plots import convert_rows
from workbench.plotting.paper_figure import build_figure, use_paper_style
from workbench.plotting.sections import get_sections
from workbench.plotting.theme import make_text
from workbench.plotting.view import Card
from workbench.runs.figures import export_section, list_export_formats

STORED = Path(__file__).parents[1] / "stored" / "format1"
NAMES = ["=1+1", r"$\frac$ {x}", "_hidden", "$$y$$"]


@pytest.fixture(scope="module")
def result():
    """The result of a plugin without views."""
    study = wb.Study("plain", "Plain", wb.StudySettings, lambda recording, *_: recording[["signal"]])
    values = np.random.default_rng(0).normal(size=(50, 4))
    result = wb.run(study, values, progress=False).assign_coords(channel=NAMES)
    result["signal"].attrs["units"] = "$ per $"
    return result


def read_svg_texts(path):
    return [node.text for node in ElementTree.parse(path).findall(".//{*}text")]


def test_names_stay_text_in_the_figure_and_the_table(result, tmp_path):
    figure, table = wb.export(result, tmp_path / "new", "svg")
    assert {"signal ($ per $)", *(f"channel {name}" for name in NAMES)} <= set(read_svg_texts(figure))
    rows = pd.read_csv(table)
    np.testing.assert_allclose(rows["y"].to_numpy().reshape(4, -1).T, result["signal"][0])
    assert set(rows["y_label"]) == {"signal ($ per $)"}
    _, table = wb.export(result.rename(signal="=cmd"), tmp_path)
    assert set(pd.read_csv(table)["panel"]) == {"'=cmd"}


def test_figures_have_the_journal_width_and_embedded_fonts(result, tmp_path):
    with Image.open(wb.export(result, tmp_path, "png", width="single")[0]) as image:
        assert image.width / 600 * 25.4 == pytest.approx(89, abs=0.1)
    pdf = wb.export(result, tmp_path)[0].read_bytes()
    assert b"/MediaBox [ 0 0 518.74" in pdf and b"/FontFile2" in pdf and b"/Type3" not in pdf


@use_paper_style()
def test_colour_bars_leave_room_for_the_next_panel_and_equal_scales_are_equal():
    result = wb.load(STORED / "predictive.nc")
    rows = get_sections(result)["Inference"].draw_selection(result, {})
    layers, energy = build_figure(convert_rows(rows), 519).axes
    assert len(layers.child_axes) == 2
    first, second = (bar.get_tightbbox() for bar in layers.child_axes)
    assert first.x1 < second.x0 and second.x1 + 20 < energy.get_tightbbox().x0

    plot = make_plot([make_points([0, 1], [0, 9], "red")], "x", "y", is_equal_aspect=True)
    (axes,) = build_figure(convert_rows([[Card("", "", [plot])]]), 519).axes
    assert np.ptp(axes.get_xlim()) / axes.bbox.width == pytest.approx(
        np.ptp(axes.get_ylim()) / axes.bbox.height
    )


def test_existing_files_are_replaced_only_on_request(result, tmp_path):
    (table := tmp_path / "plain-signal.csv").write_text("mine")
    assert [path.name for path in wb.export(result, tmp_path)] == ["plain-signal-2.pdf", "plain-signal-2.csv"]
    with pytest.raises(wb.WorkbenchError, match="is the input"):
        wb.export(result.assign_attrs(source=str(table)), tmp_path, overwrite=True)
    assert table.read_text() == "mine"
    assert wb.export(result, tmp_path, overwrite=True)[1] == table
    assert table.read_text().startswith("panel,")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "eps"}, "no format 'eps'"),
        ({"view": "signals"}, "did you mean 'signal'"),
        ({"width": "wide"}, "width='wide' must be"),
        ({"chanel": 1}, "chanel= does not apply; these views take time_range"),
        ({"time_range": (3, 1)}, "a start and a later end"),
    ],
)
def test_invalid_arguments_write_nothing(result, tmp_path, arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.export(result, tmp_path / "figures", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_restyled_plot_is_exported_as_restyled(result, tmp_path):
    plot = wb.plot(result, "signal").opts(ylabel="mine").opts(hv.opts.Curve(color="#123456"))
    figure, _ = wb.export(plot, tmp_path, "svg")
    assert "mine" in read_svg_texts(figure) and "#123456" in figure.read_text()
    assert "#123456" not in wb.export(result, tmp_path, "svg")[0].read_text()


def test_the_command_exports_a_selection_and_a_sweep(result, tmp_path):
    path = wb.save(result, tmp_path / "result.nc")
    for arguments in ([path, "--select", "time_range=10,20"], [STORED / "sweep.nc"]):
        outcome = CliRunner().invoke(main, list(map(str, ["export", *arguments, "--out", tmp_path])))
        assert outcome.exit_code == 0, outcome.output
    assert set(pd.read_csv(tmp_path / "plain-signal.csv")["x"]) == set(range(9, 21))
    points = pd.read_csv(tmp_path / "kalman-sweep.csv").query("panel == 'forecast error' and series.isna()")
    np.testing.assert_allclose(points["y"], wb.load(STORED / "sweep.nc")["forecast_error"])


def test_a_page_exports_its_zoom_and_its_pinned_result(result, tmp_path):
    pane = get_sections(result)["signal"](result)
    pane.select(time_range=(10, 20))
    pane.pin(result.assign(signal=2 * result["signal"]))
    export_section(pane, tmp_path / "view.csv")
    current, pinned = (rows for _, rows in pd.read_csv(tmp_path / "view.csv").groupby("panel", sort=False))
    assert pinned["panel"].iloc[0] == "Pinned: signal" and set(pinned["x"]) == set(range(9, 21))
    np.testing.assert_allclose(pinned["y"], 2 * current["y"])


def test_a_plugins_own_holoviews_plots_are_exported(tmp_path):
    bars = hv.Bars([("a", 1), ("b", 2)], "kind", "count").opts(color="red", width=300)
    section = pn.Column(make_text("A caption"), bars + hv.Histogram(np.histogram([1, 2, 2])))
    assert list_export_formats(make_text("A caption")) == () and "svg" in list_export_formats(section)
    export_section(section, tmp_path / "view.svg")
    assert {"kind", "count", "Frequency"} <= set(read_svg_texts(tmp_path / "view.svg"))


def test_running_a_study_does_not_import_holoviews():
    code = "import sys, workbench as wb; wb.run('planning'); assert 'holoviews' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
