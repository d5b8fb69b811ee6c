"""Cyclic reduction of a positive definite block-tridiagonal matrix (Heller 1976).

Each level eliminates the odd steps and recurses on the even ones, so a chain of T steps takes log₂ T levels
of batched operations on small matrices. Arrays are (..., time, row, column), with any leading batch axes.
"""

from workbench.core.backend import Array, get_namespace
from workbench.inference.dense import invert_positive_definite


def _take_steps(blocks: Array, start: int, count: int, stride: int = 1) -> Array:
    """Return `count` steps from `start`, with zero blocks for those past the end."""
    xp, steps = get_namespace(blocks), blocks[..., start : start + count * stride : stride, :, :]
    if steps.shape[-3] == count:
        return steps
    shape = (*steps.shape[:-3], count - steps.shape[-3], *steps.shape[-2:])
    return xp.concat([steps, xp.zeros(shape, dtype=steps.dtype, device=steps.device)], axis=-3)


def _add_to_neighbours(even: Array, from_next: Array, from_previous: Array) -> Array:
    """Return the even steps plus a term from the odd step on either side."""
    total = even + _take_steps(from_next, 0, even.shape[-3])
    total[..., 1:, :, :] += from_previous[..., : even.shape[-3] - 1, :, :]
    return total


def interleave_steps(even: Array, odd: Array) -> Array:
    """Return the (..., time, row, column) array with the given even and odd steps."""
    shape = (*even.shape[:-3], even.shape[-3] + odd.shape[-3], *even.shape[-2:])
    steps = get_namespace(even).empty(shape, dtype=even.dtype, device=even.device)
    steps[..., ::2, :, :], steps[..., 1::2, :, :] = even, odd
    return steps


class TridiagonalFactor:
    """A factorised precision, with `diagonal` blocks (t, t) and `lower` blocks (t + 1, t).

    Given its neighbours, an odd step is Gaussian with covariance `_cov`, and a mean that is linear in them
    through `_left_gain` and `_right_gain`.
    """

    def __init__(self, diagonal: Array, lower: Array) -> None:
        odd_count = diagonal.shape[-3] // 2
        self._cov, log_determinants = invert_positive_definite(diagonal[..., min(odd_count, 1) :: 2, :, :])
        self.log_determinant = get_namespace(diagonal).sum(log_determinants, axis=-1)
        self._even: TridiagonalFactor | None = None
        if not odd_count:
            return
        left, right = _take_steps(lower, 0, odd_count, 2), _take_steps(lower, 1, odd_count, 2)
        self._left_gain, self._right_gain = -(self._cov @ left), -(self._cov @ right.mT)
        even_diagonal = _add_to_neighbours(
            diagonal[..., ::2, :, :], left.mT @ self._left_gain, right @ self._right_gain
        )
        even_lower = _take_steps(right @ self._left_gain, 0, even_diagonal.shape[-3] - 1)
        self._even = TridiagonalFactor(even_diagonal, even_lower)
        self.log_determinant = self.log_determinant + self._even.log_determinant

    def solve(self, shifts: Array) -> Array:
        """Return precision⁻¹ × `shifts`, for each column of `shifts`."""
        if self._even is None:
            return self._cov @ shifts
        odd_shifts, odd_count = shifts[..., 1::2, :, :], self._cov.shape[-3]
        even_shifts = _add_to_neighbours(
            shifts[..., ::2, :, :], self._left_gain.mT @ odd_shifts, self._right_gain.mT @ odd_shifts
        )
        even = self._even.solve(even_shifts)
        odd = self._cov @ odd_shifts + self._left_gain @ _take_steps(even, 0, odd_count)
        odd += self._right_gain @ _take_steps(even, 1, odd_count)
        return interleave_steps(even, odd)

    def compute_covariances(self) -> tuple[Array, Array]:
        """Return the blocks (t, t) and (t + 1, t) of the inverse."""
        if self._even is None:
            return self._cov, self._cov[..., :0, :, :]
        (even_cov, even_cross), odd_count = self._even.compute_covariances(), self._cov.shape[-3]
        cross = _take_steps(even_cross, 0, odd_count)
        left_cov = self._left_gain @ _take_steps(even_cov, 0, odd_count) + self._right_gain @ cross
        right_cov = self._left_gain @ cross.mT + self._right_gain @ _take_steps(even_cov, 1, odd_count)
        odd_cov = self._cov + left_cov @ self._left_gain.mT + right_cov @ self._right_gain.mT
        right_cross = _take_steps(right_cov.mT, 0, even_cross.shape[-3])
        return interleave_steps(even_cov, odd_cov), interleave_steps(left_cov, right_cross)
