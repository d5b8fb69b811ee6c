import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import workbench as wb
from workbench import bci
from workbench.bci.scorecards import _describe_verdict
from workbench.bci.signatures import _RIDGE_PENALTY, _cross_validate_ridge
from workbench.core.errors import WorkbenchError

POPULATION = ["P+", "P+", "P-", "P-", "P0", "P0"]


def make_planted_traces(strength, seed=0, trials=60):
    """Dendrites that follow their somas, and that P+ raises and P- lowers after a fall in error."""
    rng = np.random.default_rng(seed)
    soma, error = rng.normal(size=(trials, 20, 6)), rng.normal(size=(trials, 20))
    fell = np.diff(abs(error), prepend=0) < 0
    dendrite = 3 + 2 * soma + rng.normal(size=soma.shape) + strength * fell[..., None] * [1, 1, -1, -1, 0, 0]
    return soma, dendrite, error


def test_the_contrast_is_a_regression_for_each_cell_and_day():
    run = bci.simulate(preset="improvement", kappa=0.3, days=4, n_background=2, target=0.4, record=True)
    change = np.diff(abs(run.step_error.values), prepend=np.nan)
    expected = np.zeros(run.sizes["cell"])
    for day, cell in np.ndindex(3, len(expected)):
        used = np.isfinite(change[day + 1])
        soma, dendrite = (run[name].values[day + 1, ..., cell][used] for name in ("soma", "dendrite"))
        z = stats.zscore(dendrite - np.polyval(np.polyfit(soma, dendrite, 1), soma))
        expected[cell] += (z[change[day + 1][used] < 0].mean() - z[change[day + 1][used] > 0].mean()) / 3
    for result in (run, wb.run("bci", bci.to_recording(run))):
        assert_allclose(result.cell_contrast, expected, atol=1e-8)
        assert result.error_contrast.sel(population="P-") == pytest.approx(expected[5:10].mean())


def test_the_scorecard_says_where_the_control_does_as_well():
    scorecard = bci.scorecard()
    verdict, intact = scorecard.verdict.to_series(), scorecard.sel(condition="intact")
    assert verdict["surround"] == verdict["error"] == "The control does as well: vectorizer off."
    assert all(verdict[name].startswith("Beats") for name in ("outcome", "contrast_plus", "learning"))
    assert intact.effect.sel(signature="surround") == pytest.approx(0.94, abs=0.02)
    shuffled = scorecard.effect.sel(condition="shuffled").values[:6]
    assert shuffled == pytest.approx([0.5, 0, 0.5, 0, 0, 0], abs=0.05)
    contrasts = bci.sweep({"seed": range(10)}).error_contrast.sel(population="P+")
    plus = intact.sel(signature="contrast_plus")
    assert_allclose(
        [plus.effect_low, plus.effect_high], stats.ttest_1samp(contrasts, 0).confidence_interval()
    )


@pytest.mark.parametrize(
    ("intact", "control", "expected_verdict"),
    [
        ([-1.0, -1.1, -0.9], [0.0, 0.1, -0.1], "Beats its control"),
        ([-1.0, -1.1, -0.9], [-0.95, -1.05, -0.85], "The control does as well"),
        ([-1.0, -1.1, -0.9], [1.0, -1.5, 0.0], "The control may do as well"),
        ([-1.0, 1.1, -0.9], [0.0, 0.1, -0.1], "No effect"),
    ],
)
def test_verdicts(intact, control, expected_verdict):
    assert _describe_verdict(
        "contrast_plus", ["intact", "shuffled"], np.array([intact, control]), None
    ).startswith(expected_verdict)


def test_single_matching_replicate_makes_verdict_unclear():
    values = np.array([[0.86, 0.87, 0.88], [0.49, 0.5, 0.51], [np.nan, 0.95, np.nan]])
    expected_verdict = _describe_verdict("outcome", ["intact", "shuffled", "vectorizer off"], values, None)
    assert expected_verdict == "The control may do as well: vectorizer off."


def test_a_planted_contrast_is_found_through_gaps():
    soma, dendrite, error = make_planted_traces(1.0)
    soma[20:40, :, 0] = dendrite[::3, 5:9, 2] = error[::2, 15:] = np.nan
    scorecard = bci.score_traces(soma, dendrite, error, population=POPULATION, day=np.arange(60) // 20)
    size = 1 / np.sqrt(1.25)
    assert scorecard.error_contrast.values == pytest.approx([size, -size, 0], abs=0.12)
    verdict = scorecard.verdict.to_series()
    assert verdict["contrast_plus"] == verdict["contrast_minus"] == "Beats its control."
    assert verdict["surround"] == "No effect shown."
    assert verdict["outcome"] == "Cannot be measured here."


def test_intervals_cover_chance_when_there_is_nothing_to_find():
    success = np.arange(60) % 2
    scorecards = [
        bci.score_traces(*make_planted_traces(0, seed), population=POPULATION, success=success)
        for seed in range(20)
    ]
    chance = [0.5, 0, 0.5, 0, 0]
    covered = [(c.effect_low[:5, 0] <= chance) & (chance <= c.effect_high[:5, 0]) for c in scorecards]
    assert np.mean(covered) >= 0.9


def test_ridge_matches_least_squares():
    rng = np.random.default_rng(0)
    x, y, is_second_half = rng.normal(size=(50, 4)), rng.normal(size=(50, 4)), np.arange(50) >= 30
    others = np.delete(x, 2, axis=1) - np.delete(x, 2, axis=1)[is_second_half].mean(axis=0)
    padded = np.vstack([others[is_second_half], np.sqrt(_RIDGE_PENALTY * 20) * np.eye(3)])
    weights = np.linalg.lstsq(padded, np.r_[y[is_second_half, 2], 0, 0, 0])[0]
    assert_allclose(
        _cross_validate_ridge(x, y, is_second_half, exclude_own_column=True)[~is_second_half, 2],
        others[~is_second_half] @ weights,
    )


def test_table_matches_arrays(tmp_path):
    soma, dendrite, error = make_planted_traces(1.0, trials=12)
    day, success = np.arange(12) // 6, np.arange(12) % 2
    table = {"trial": np.arange(12).repeat(20), "time": np.tile(np.arange(20), 12), "Error": error.ravel()}
    table |= {"day": day.repeat(20), "success": success.repeat(20)}
    for cell, name in enumerate(["P+ 1 {}", "{} P+2", "P-_{}", "P− 2 {}", "roi5_{}", "{}_6"]):
        table[name.format("dendrite")] = dendrite[..., cell].ravel()
        table[name.format("Soma")] = soma[..., cell].ravel()
    pd.DataFrame(table).to_csv(tmp_path / "cells.csv", index=False)
    expected = bci.score_traces(soma, dendrite, error, population=POPULATION, day=day, success=success)
    assert_allclose(wb.run("bci", tmp_path / "cells.csv").effect, expected.effect, atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, d, e: {"error": e[:, 1:]}, "shape"),
        (lambda s, d, e: {"dendrite": 2 * s}, "copies of the somas"),
        (lambda s, d, e: {"error": 0 * e}, "error changes"),
        (lambda s, d, e: {"soma": np.nan * s}, "soma has no values"),
        (lambda s, d, e: {"dendrite": np.inf * d}, "dendrite is infinite"),
        (lambda s, d, e: {"population": ["plus"] * 6}, "no population 'plus'"),
        (lambda s, d, e: {"day": [1, 2]}, "each of the 60 trials"),
        (lambda s, d, e: {"day": ["Monday"] * 59 + [None]}, "day of trial 59 is missing"),
        (lambda s, d, e: {"success": np.arange(60)}, "success must be"),
    ],
)
def test_bad_traces_are_refused(change, message):
    soma, dendrite, error = make_planted_traces(1.0)
    with pytest.raises(WorkbenchError, match=message):
        bci.score_traces(
            **{"soma": soma, "dendrite": dendrite, "error": error} | change(soma, dendrite, error)
        )


def test_wrong_layout_error_describes_expected_layout():
    with pytest.raises(WorkbenchError, match="feature axis of soma and dendrite"):
        wb.run("bci", "nile")


def test_the_population_is_found_anywhere_in_a_name():
    names = ["{}-P+1", "{} (P+ 2)", "P– 1 {}", "roi 4 P- {}", "GCaMP-5 {}", "roi6-{}"]
    soma, dendrite, error = make_planted_traces(1.0, trials=1)
    columns = [name.format(part) for part in ("soma", "dendrite") for name in names]
    table = pd.DataFrame(np.c_[soma[0], dendrite[0], error[0]], columns=[*columns, "error"])
    assert wb.run("bci", table).cell_population.values.tolist() == POPULATION


def test_ambiguous_population_name_is_rejected():
    table = pd.DataFrame(np.eye(3), columns=["P..1.soma", "P..1.dendrite", "error"])
    with pytest.raises(WorkbenchError, match="could be in"):
        wb.run("bci", table)
