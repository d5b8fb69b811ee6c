import json
import math
from pathlib import Path

import pytest
import xarray as xr

import workbench as wb
from workbench.plotting.headline import format_headline, list_figures

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format1"


def make_result(*scores):
    rows = [[*score, math.nan, math.nan] for score in scores]
    return xr.Dataset(attrs={"study": "toy", "format_version": 1, "scores": json.dumps(rows)})


@pytest.mark.parametrize(
    ("metric", "label", "units", "expected"),
    [
        ("one-step error", "one-step error", "z-scored", "low"),
        ("co-smoothing in bits per spike", "co-smoothing", "bits per spike", "high"),
        ("held-out ELBO (nats per value)", "held-out ELBO", "nats per value", "high"),
        ("R² of vx", "R² of vx", "share of variance", "high"),
    ],
)
def test_a_figure_stands_beside_its_strongest_baseline(metric, label, units, expected):
    rows = [("ours", "model", 2), ("middle", "baseline", 3), ("low", "baseline", 1), ("high", "baseline", 4)]
    rows += [("shuffled", "control", 9), ("failed", "baseline", math.nan), ("variant", "model", 7)]
    (figure,) = list_figures(make_result(*((name, kind, metric, value) for name, kind, value in rows)))
    assert (figure.label, figure.units, figure.score.value, figure.reference.name) == (
        label,
        units,
        2,
        expected,
    )


def test_there_are_at_most_five_tiles_and_names_stay_text():
    html = format_headline(make_result(*(("m", "model", f'<i>"{index}', index) for index in range(10))))
    assert (html.count('class="figure"'), html.count("<i>")) == (5, 0)


@pytest.mark.parametrize("name", ["bci", "dmbd", "kalman", "pairs", "planning", "predictive", "spikes"])
def test_every_compared_figure_of_a_stored_result_has_units(name):
    figures = list_figures(wb.load(STORED_DIRECTORY / f"{name}.nc"))
    assert figures and all(figure.units for figure in figures if figure.reference)
