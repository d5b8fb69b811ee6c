"""Each SIMD intrinsic against NumPy."""

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from workbench.inference import simd

ELEMENTS = np.arange(simd.VECTOR_WIDTH)


@njit
def apply_intrinsics(out, inputs, index):
    x, y = simd.load_vector(inputs, 0, 0), simd.load_vector(inputs, 1, 0)
    results = (
        simd.add(x, y),
        simd.subtract(2, y),
        simd.multiply(x, 3.0),
        simd.divide(x, y),
        simd.axpy(x, y, 1.0),
        simd.axpy(simd.load_scalar(inputs, 1, 2), x, y),
        simd.clip(x, -0.5, 0.5),
        simd.nan_to_zero(x),
        simd.unit_vector(index),
        simd.zero_leading_elements(x, index),
        simd.load_masked(inputs, 0, 0, index),
        simd.add(simd.zero_vector(), simd.sum_vector(y)),
        simd.add(simd.zero_vector(), simd.extract_element(y, 5)),
    )
    for row, result in enumerate(results):
        simd.store_vector(out, row, 0, result)
    simd.store_masked(out, len(results), 0, index, x)
    simd.accumulate_vector(out, len(results) + 1, 0, y)


def apply_reference(initial_value, inputs, index):
    x, y = inputs
    return np.broadcast_arrays(
        x + y,
        2 - y,
        x * 3,
        x / y,
        x * y + 1,
        y[2] * x + y,
        np.clip(x, -0.5, 0.5),
        np.nan_to_num(x),
        index == ELEMENTS,
        np.where(index > ELEMENTS, 0, x),
        np.where(index > ELEMENTS, x, 0),
        y.sum(),
        y[5],
        np.where(index > ELEMENTS, x, initial_value),
        initial_value + y,
    )


@pytest.mark.parametrize("index", [-1, 0, 3, 7, 8, 20])
def test_intrinsics_match_numpy(index):
    inputs = np.random.default_rng(0).normal(size=(2, simd.VECTOR_WIDTH))
    inputs[0, 4] = np.nan
    expected = np.array(apply_reference(7.0, inputs, index))
    actual = np.full(expected.shape, 7.0)
    apply_intrinsics(actual, inputs, index)
    assert_allclose(actual, expected, rtol=0, atol=1e-14)


def test_tanh_matches_numpy_to_rounding_error():
    @njit
    def apply_tanh(values):
        for column in range(0, values.shape[1], simd.VECTOR_WIDTH):
            simd.store_vector(values, 0, column, simd.tanh(simd.load_vector(values, 0, column)))
        return values[0]

    x = np.r_[np.linspace(-25, 25, 80_000), 0, 1e-300, -1e-9, 1e300, -1e300, np.inf, -np.inf, np.nan]
    assert_allclose(apply_tanh(x[None].copy()), np.tanh(x), rtol=0, atol=5e-16)


@pytest.mark.parametrize(("width", "padded_width"), [(1, 8), (8, 8), (9, 16)])
def test_padded_arrays_are_aligned_zeros(width, padded_width):
    array = simd.allocate_padded(2, 3, width)
    assert_array_equal(array, np.zeros((2, 3, padded_width)), strict=True)
    assert array.ctypes.data % 64 == 0
