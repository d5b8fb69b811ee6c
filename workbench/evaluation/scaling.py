"""Standardisation of columns with missing values."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

_CONSTANT_TOLERANCE = 1e-13  # a column's range, relative to its largest magnitude


class Standardizer(NamedTuple):
    """z = (value − mean) / scale, along the last axis.

    A constant column has scale 0, and `transform` drops it. A column with no values also has mean NaN.
    """

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, mask: np.ndarray | None = None, *, center: bool = True) -> Self:
        """Estimate from the entries of `values` that are not NaN, where `mask` (over leading axes) is true.

        Without `center`, the mean is 0 and the scale is the root mean square.
        """
        if not values.shape[-1]:
            return cls(np.zeros(0), np.zeros(0))
        rows = (values if mask is None else values[mask]).reshape(-1, values.shape[-1])
        if rows.shape[1] < 8:  # NumPy reduces a few long columns faster when each is contiguous
            rows = np.asfortranarray(rows)
        rows = rows.astype(float, copy=False)
        low, high = (extreme.reduce(rows, axis=0, initial=np.nan) for extreme in (np.fmin, np.fmax))
        magnitude = np.maximum(np.abs(low), np.abs(high))
        varies = high - low > _CONSTANT_TOLERANCE * magnitude if center else magnitude > 0
        # Normalising first prevents overflow, and gives a constant column exactly its value as the mean.
        origin, divisor = high if center else 0 * high, np.where(magnitude > 0, magnitude, 1)
        deviations = rows - origin
        deviations /= divisor
        is_missing = np.isnan(deviations)
        count = np.maximum(len(rows) - np.count_nonzero(is_missing, axis=0), 1)
        deviations[is_missing] = 0
        offset = deviations.sum(axis=0) / count * center
        deviations -= offset
        deviations[is_missing] = 0
        sd = np.sqrt(np.einsum("ti,ti->i", deviations, deviations) / count)
        return cls(origin + divisor * offset, np.where(varies, divisor * sd, 0))

    @property
    def varies(self) -> np.ndarray:
        """The mask of the columns that `transform` keeps."""
        return self.scale > 0

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return the z-scores of the columns that vary."""
        return (values[..., self.varies] - self.mean[self.varies]) / self.scale[self.varies]

    def inverse_transform(self, z_scores: np.ndarray) -> np.ndarray:
        """Return every column in the data's units. A dropped column is its mean."""
        values = np.tile(self.mean, (*z_scores.shape[:-1], 1))
        values[..., self.varies] += z_scores * self.scale[self.varies]
        return values


class BlockMoments(NamedTuple):
    """Moments of data that are read one block at a time. Each field is (block, column)."""

    counts: np.ndarray
    means: np.ndarray
    sums_of_squares: np.ndarray  # about each block's mean

    @classmethod
    def from_blocks(cls, blocks: Iterable[np.ndarray]) -> Self:
        """Each block is (time, column), with NaN for missing values."""
        rows = []
        for block in blocks:
            count, (mean, scale) = np.isfinite(block).sum(axis=0), Standardizer.fit(block)
            rows.append((count, np.nan_to_num(mean), count * scale**2))
        return cls(*np.swapaxes(rows, 0, 1))

    def select(self, index: Any) -> Self:
        return type(self)(self.counts[index], self.means[index], self.sums_of_squares[index])

    def compute_pooled_moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's mean, its variance within blocks, and its variance between blocks."""
        count = np.maximum(self.counts.sum(axis=0), 1)
        mean = (self.counts * self.means).sum(axis=0) / count
        between = (self.counts * (self.means - mean) ** 2).sum(axis=0)
        return mean, self.sums_of_squares.sum(axis=0) / count, between / count
