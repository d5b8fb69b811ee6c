from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from tests.pairs.recordings import make_noise
from workbench.core.errors import WorkbenchError
from workbench.pairs import compute_contrast, compute_subject_maps


def make_two_conditions(subjects, coupling):
    """In the last 8 of 16 runs, parcel 1 drives parcel 0."""
    recording = make_noise(16, 200, 5, subject=subjects, condition="a" * 8 + "b" * 8)
    recording.signal.values[8:, 1:, 0] += coupling * recording.signal.values[8:, :-1, 1]
    return recording


def test_each_subject_has_a_map():
    maps = compute_subject_maps(make_two_conditions("x" * 8 + "y" * 8, 0.6))
    assert np.argwhere(abs(maps.values) > 0.2).tolist() == [[1, 0, 1]]
    assert maps.subject.values.tolist() == ["x", "y"]


@pytest.mark.parametrize("subjects", ["abcdefghijklmnop", "abcdefgh" * 2])
@pytest.mark.parametrize(("coupling", "expected"), [(0, []), (0.6, [[0, 1]])])
def test_a_contrast_finds_the_planted_pair_alone(subjects, coupling, expected):
    contrast = compute_contrast(make_two_conditions(subjects, coupling), "condition")
    assert np.argwhere(contrast.p_value.values < 0.05).tolist() == expected
    assert contrast.attrs == {"contrast": "b minus a", "paired": subjects[8] == "a"}
    assert not coupling or contrast.difference[0, 1] > 0.2


def test_p_values_match_an_exact_max_t_test():
    recording = make_two_conditions("abcdefghijklmnop", 0.1).isel(trial=slice(3, 13))
    is_pair = ~np.eye(5, dtype=bool)
    values = compute_subject_maps(recording).values[:, is_pair]

    def compute_t(indices):
        return abs(stats.ttest_ind(values[indices], np.delete(values, indices, axis=0)).statistic)

    maxima = np.array([compute_t(list(indices)).max() for indices in combinations(range(10), 5)])
    expected = (maxima[:, None] >= compute_t(list(range(5))) - 1e-4).mean(axis=0)
    actual = compute_contrast(recording, "condition").p_value.values[is_pair]
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize(
    ("subjects", "label", "message"),
    [
        ("abcdefgh" * 2, "group", "needs a coordinate 'group'"),
        ("abcdefgh" * 2, "subject", "needs 2 levels"),
        ("abcdefghaijklmno", "condition", "only some subjects"),
        ("a" * 16, "condition", "2 or more subjects"),
    ],
)
def test_an_invalid_design_is_rejected(subjects, label, message):
    with pytest.raises(WorkbenchError, match=message):
        compute_contrast(make_two_conditions(subjects, 0), label)
