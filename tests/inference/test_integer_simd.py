"""The integer SIMD kernels against plain NumPy."""

import numpy as np
import pytest
from numba import njit

from workbench.inference.integer_simd import compute_weighted_sum, update_weights

RECORD_DTYPE = np.dtype([("values", np.int64, 17)])


@njit
def sum_and_update(records, step, features):
    total = compute_weighted_sum(records[0], records[1], features)
    update_weights(records[0], step, features)
    return total


@pytest.mark.parametrize("feature_count", [8, 16])
@pytest.mark.parametrize("limit", [2**10, 2**62], ids=["small", "wraparound"])
def test_kernels_match_numpy(feature_count, limit):
    rng, records = np.random.default_rng(0), np.zeros(2, RECORD_DTYPE)
    for step in rng.integers(-limit, limit, 20):
        records["values"] = expected = rng.integers(-limit, limit, (2, 17))
        features = rng.integers(-limit, limit, feature_count)
        total = sum_and_update(records, step, tuple(features))
        assert total == expected[:, :feature_count].sum(axis=0) @ features
        expected[0, :feature_count] += step * features >> 8
        np.testing.assert_array_equal(records["values"], expected)
