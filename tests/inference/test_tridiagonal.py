import numpy as np
import pytest
from scipy.linalg import block_diag

from workbench.inference.tridiagonal import solve_tridiagonal


@pytest.mark.parametrize(("step_count", "n"), [(1, 2), (2, 1), (7, 4), (40, 11)])
def test_moments_match_a_dense_inverse(step_count, n):
    rng, steps = np.random.default_rng(0), np.arange(step_count)
    roots, lower = rng.standard_normal((2, step_count, n, n)), rng.standard_normal((2, step_count - 1, n, n))
    diagonal, shift = roots @ roots.mT + 5 * n * np.eye(n), rng.standard_normal((2, step_count, n))
    solution = solve_tridiagonal(diagonal, lower, shift)
    for model in range(2):
        blocks = block_diag(*diagonal[model]).reshape(step_count, n, step_count, n)
        blocks[steps[1:], :, steps[:-1]], blocks[steps[:-1], :, steps[1:]] = lower[model], lower[model].mT
        precision = blocks.reshape(step_count * n, -1)
        cov = np.linalg.inv(precision).reshape(blocks.shape)
        mean, log_determinant = np.tensordot(cov, shift[model]), np.linalg.slogdet(precision)[1]
        expected = mean, cov[steps, :, steps], cov[steps[1:], :, steps[:-1]], log_determinant
        for actual, value in zip(solution, expected, strict=True):
            np.testing.assert_allclose(actual[model], value, atol=1e-12)
