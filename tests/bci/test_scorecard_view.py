import pytest

import workbench as wb
from dashboards.bci import _LearningTab
from workbench import bci
from workbench.bci.views import format_scorecard_html


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "intact"),
        ({"plasticity_gain": 0}, "lesioned (plasticity_gain=0.0)"),
        ({"learn_predictor": False}, "lesioned (learn_predictor=False)"),
        ({"vectorizer_eta": 0}, "lesioned (vectorizer_eta=0.0)"),
    ],
)
def test_only_a_network_without_lesions_is_labelled_intact(settings, expected):
    result = wb.run("bci", days=2, seeds=2, **settings)
    for scorecard in (result, bci.scorecard(days=2, seeds=2, **settings)):
        assert f">{expected}</th>".lower() in format_scorecard_html(scorecard).lower()
    assert set(wb.get_scores(result).query("kind == 'model'")["name"]) == {"last day", expected}


@pytest.mark.parametrize(("preset", "expected"), [("default", "opposite"), ("improvement", "same")])
def test_contrasts_are_compared_with_the_reported_signs(preset, expected):
    table = format_scorecard_html(bci.scorecard(preset=preset))
    assert table.count(f"{expected} sign here") == 2
    assert "second-hand" in table


@pytest.mark.parametrize(
    ("change", "is_paired"),
    [({"kappa": 0.5}, True), ({"task_seed": 0}, True), ({"seed": 1}, False), ({"model_seed": 1}, False)],
)
def test_a_pinned_run_is_called_paired_only_with_the_same_seeds(change, is_paired, monkeypatch):
    monkeypatch.setattr("dashboards.bci.DebouncedTask.request", lambda *_: None)
    tab = _LearningTab(lambda: False, pinned := bci.simulate(days=2))
    tab.pin(pinned)
    tab.update(bci.simulate(days=2, **change))
    assert ("on the same draws" in tab.get_rows()[0].text) == is_paired
