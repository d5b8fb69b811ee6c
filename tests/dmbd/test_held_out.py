"""The test of coupling, the comparison with the unconstrained model, and the selection of sizes."""

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.dmbd.calibration import (
    CASES,
    make_blanket,
    make_random_walks,
    make_white_noise,
    run_held_out_tests,
)
from tests.dmbd.planted import LEVELS
from workbench.core.errors import WorkbenchError
from workbench.dmbd import select_sizes, views
from workbench.dmbd.data import RawData, to_part_recording
from workbench.dmbd.evidence import describe_warning, find_contradiction
from workbench.dmbd.held_out import TrainingFit, compare_with_surrogates
from workbench.dmbd.segments import build_strata, split_data
from workbench.dmbd.settings import Settings
from workbench.dmbd.symmetry import align_labels
from workbench.evaluation.surrogates import draw_trial_permutations

FAST_SETTINGS = {"roles": (1, 1, 1), "restarts": 1, "iterations": 8, "surrogates": 19}


def run_dmbd(y, **settings):
    return wb.run("dmbd", y, progress=False, **FAST_SETTINGS | settings)


def to_raw(y):
    return RawData.from_recording(to_part_recording(y), None, None)


def test_random_walks_are_reported_as_uncoupled_in_the_scores_conclusion_and_animation(tmp_path):
    result = wb.load(wb.save(run_dmbd(make_random_walks(0, (8, 20, 12, 2))), tmp_path / "fit.nc"))
    scores = wb.get_scores(result).set_index("metric")
    assert scores.loc["coupling_p_value", "value"] == result["coupling_p_value"] > 0.05
    assert set(scores["kind"]) == {"model", "baseline", "control"}
    assert result.attrs["conclusion"].startswith("There is no evidence that the parts are coupled")
    assert "No evidence of coupling" in views.animation(result)[0].object.text
    with (
        Image.open(views.save_movie(result, tmp_path / "result.gif")) as with_warning,
        Image.open(views.save_movie(result.drop_vars("restart_elbo"), tmp_path / "labels.gif")) as plain,
    ):
        row_minima = [np.array(image.convert("L"))[12:24].min() for image in (with_warning, plain)]
    assert row_minima[0] < 160 < row_minima[1]


def test_a_result_without_relaxed_models_is_compared_with_the_unconstrained_one():
    result = run_dmbd(make_random_walks(0, (8, 20, 12, 2))).drop_dims("relaxed")
    del result.attrs["scores"]
    assert wb.get_scores(result).query("kind == 'baseline'")["name"].tolist() == ["unconstrained"]


@pytest.mark.parametrize("case", ["random_walks", "random_walks_in_one_trial", "shared_gaps"])
def test_at_most_3_of_20_nulls_are_significant(case):
    p_values = []
    for seed in range(20):
        training, held_out = split_data(to_raw(CASES[case](seed)))
        fit = TrainingFit.from_raw(training, Settings(**FAST_SETTINGS | {"iterations": 3, "seed": seed}))
        p_values.append(compare_with_surrogates(fit, held_out)["coupling_p_value"])
    assert np.isfinite(p_values).all()
    assert np.sum(np.array(p_values) <= 0.05) <= 3


@pytest.mark.parametrize("level", LEVELS)
def test_planted_blankets_are_coupled_and_their_zeros_hold(level):
    scores = run_held_out_tests(make_blanket(0, level), restarts=4, iterations=40)
    assert scores["coupling_p_value"] == 1 / 40
    assert not find_contradiction(scores)


def test_a_local_optimum_of_the_first_restarts_does_not_contradict_the_zeros():
    assert not find_contradiction(run_held_out_tests(make_blanket(9), seed=9, surrogates=19))


def test_coupling_is_detected_in_one_trial():
    y = np.concatenate(make_blanket(0))[None]
    assert run_held_out_tests(y, **FAST_SETTINGS)["coupling_p_value"] == 0.05


@pytest.mark.parametrize("case", ["direct_dynamics", "direct_transitions"])
def test_direct_coupling_of_interior_and_environment_contradicts_the_zeros(case):
    result = run_dmbd(CASES[case](0), restarts=5, iterations=40)
    assert "the data contradict the blanket" in result.attrs["conclusion"]
    assert "contradict the blanket" in views.animation(result)[0].object.text


def test_direct_transitions_are_found_where_the_unconstrained_model_is_no_better():
    scores = run_held_out_tests(CASES["direct_transitions"](3), seed=3, restarts=5, surrogates=19)
    assert find_contradiction(scores) == "unconstrained P"


def test_few_short_held_out_trials_are_scored_as_fewer_folds():
    scores = run_held_out_tests(make_white_noise(0, (5, 9, 12, 2)), **FAST_SETTINGS)
    assert scores.sizes["fold"] == 4 and np.isfinite(scores["coupling_p_value"])


def test_a_planted_blanket_has_no_warning():
    result = run_dmbd(make_blanket(0), restarts=5, iterations=40)
    assert "the blanket's zeros predict better" in result.attrs["conclusion"]
    assert not describe_warning(result)


@pytest.mark.parametrize(
    ("trial_count", "index"), [(8, np.s_[5:]), (2, np.s_[:, 30:])], ids=["trials", "steps"]
)
def test_held_out_data_do_not_affect_the_training_fit(trial_count, index):
    y = make_blanket(0)[:trial_count]
    changed = y.copy()
    changed[index] += 3
    (training, held_out), (changed_training, changed_held_out) = (split_data(to_raw(x)) for x in (y, changed))
    np.testing.assert_array_equal(changed_held_out.y, held_out.y + 3)
    fits = [TrainingFit.from_raw(x, Settings(**FAST_SETTINGS)) for x in (training, changed_training)]
    np.testing.assert_equal(*((each.fit, each.standardizers.y.mean) for each in fits))


def test_permutations_keep_each_part_within_its_stratum_with_equal_lengths_and_gaps():
    y = make_white_noise(0, (6, 20, 5, 2))
    y[np.random.default_rng(0).random(y.shape) < 0.1] = np.nan
    raw, strata = build_strata(
        to_raw([trial[:n] for trial, n in zip(y, (9, 20, 10, 19, 11, 18), strict=True)])
    )
    np.testing.assert_array_equal(raw.trial_lengths, [9, 18] * 3)
    source = draw_trial_permutations(strata, 5, np.random.default_rng(0))
    assert len(np.unique(source, axis=1).T) > 1
    for trials in strata:
        assert (np.sort(trials) == np.sort(source[trials], axis=0).T).all()
        assert (np.isnan(raw.y[trials]) == np.isnan(raw.y[trials[0]])).all()


@pytest.mark.parametrize(
    ("shape", "settings", "reason"),
    [
        ((4, 20, 1, 2), {}, "only 1 part"),
        ((2, 5, 6, 2), {}, "too short"),
        ((4, 20, 6, 2), {"surrogates": 0}, "surrogates=0"),
    ],
)
def test_an_untested_result_gives_the_reason(shape, settings, reason):
    result = run_dmbd(make_white_noise(0, shape), **settings)
    assert np.isnan(result["coupling_p_value"])
    assert "was not tested" in result.attrs["conclusion"] and reason in result.attrs["conclusion"]
    assert "was not tested" in views.animation(result)[0].object.text


def test_too_few_surrogates_are_rejected():
    with pytest.raises(WorkbenchError, match=r"surrogates=18 cannot give a p-value of 0\.05"):
        Settings(surrogates=18)


def test_agreement_ignores_the_names_of_classes():
    reference = np.array([0, 0, 1, 1, 2, 2, -1], np.int8)
    renamed = np.array([1, 1, 0, 0, 2, 2, -1], np.int8)  # not a symmetry of the model
    np.testing.assert_array_equal(align_labels(renamed, reference, 3), reference)


def test_select_sizes_finds_the_planted_sizes_without_the_held_out_trials():
    y = make_blanket(0, n_trials=16)
    candidates = [{"latents": (1, 1, 1)}, {"latents": (2, 2, 2)}, {"roles": (1, 1, 0)}]
    settings = {"roles": (1, 1, 1), "restarts": 2, "iterations": 20}
    sizes, scores = select_sizes(y, candidates, **settings)
    assert sizes == {"roles": (1, 1, 1), "latents": (2, 2, 2), "objects": 1}
    assert (scores["high"][1:] < 0).all()
    y[10:] += 3
    assert (
        select_sizes(y, candidates[1:2], **settings).scores["held_out_elbo"][0] == scores["held_out_elbo"][0]
    )


@pytest.mark.parametrize("candidates", [[], [(1, 1, 1)], [{"tempering": 0.5}], {"roles": [(1, 1, 1)]}])
def test_invalid_candidates_are_rejected(candidates):
    with pytest.raises(WorkbenchError, match="must be a non-empty list of dicts"):
        select_sizes(make_white_noise(0), candidates)
