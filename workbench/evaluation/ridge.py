"""Ridge regression from second moments, with every penalty scored from one decomposition.

Arrays are NumPy's or torch's, on any device. A basis is any matrix that they can be multiplied by.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace, to_numpy
from workbench.inference.dense import make_identity, solve_linear

PENALTIES = np.geomspace(1e-4, 1e4, 33)  # multiplied by the row count


def _cast(array: Array, dtype: str) -> Array:
    xp = get_namespace(array)
    return xp.astype(array, getattr(xp, dtype), copy=False)


@dataclass(frozen=True)
class Moments:
    """Sums over rows of xxᵀ, xyᵀ and y²."""

    xx: Array
    xy: Array
    yy: Array
    row_count: int

    @classmethod
    def from_blocks(cls, blocks: Iterable[tuple[Array, Array]]) -> "Moments":
        """Accumulate the moments of (x, y) blocks. The blocks may be float32; the sums are float64."""
        zero: Any = 0.0
        xx, xy, yy, row_count = zero, zero, zero, 0
        for x, y in blocks:
            xx += _cast(x.T @ x, "float64")
            xy += _cast(x.T @ y, "float64")
            yy += _cast((y * y).sum(axis=0), "float64")
            row_count += len(x)
        return cls(xx, xy, yy, row_count)

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(
            self.xx - other.xx, self.xy - other.xy, self.yy - other.yy, self.row_count - other.row_count
        )

    def astype(self, dtype: str) -> "Moments":
        """Return the moments with xx and xy in `dtype`, which sets the precision of the fits to them."""
        return Moments(_cast(self.xx, dtype), _cast(self.xy, dtype), self.yy, self.row_count)

    def select_outputs(self, columns: Any) -> "Moments":
        return Moments(self.xx, self.xy[:, columns], self.yy[columns], self.row_count)

    def residualize(self, weights: Any) -> "Moments":
        """Return the moments of x and the residual y − x·weights."""
        fitted = self.xx @ weights
        yy = self.yy + (weights * (fitted - 2 * self.xy)).sum(axis=0)
        return Moments(self.xx, self.xy - fitted, yy, self.row_count)

    def project(self, basis: Any) -> "Moments":
        """Return the moments of x·basis and y."""
        return Moments(basis.T @ self.xx @ basis, basis.T @ self.xy, self.yy, self.row_count)

    def compute_mse(self, weights: Any) -> float:
        return float(self.residualize(weights).yy.mean() / self.row_count)


class RidgeFit(NamedTuple):
    """A tuned ridge regression. Its weights are basis·w, and the penalty is on ‖w‖²."""

    error: float  # on the validation set
    penalty: float
    basis: Any

    def solve(self, moments: Moments) -> Array:
        projected = moments.project(self.basis)
        gram = projected.xx + self.penalty * moments.row_count * make_identity(projected.xx)
        return self.basis @ solve_linear(gram, projected.xy)


class RidgePath:
    """The ridge regularisation path.

    With xxᵀ = Q diag(e) Qᵀ, the weights are Q diag(f) Qᵀ xy, where f = 1 / (e + penalty). The validation
    error is a quadratic form in f, so each additional penalty needs no solve.
    """

    def __init__(self, train: Moments, validation: Moments, basis: Any) -> None:
        xp, self._basis = get_namespace(train.xx), basis
        eigenvalues, eigenvectors = xp.linalg.eigh(basis.T @ train.xx @ basis)
        self._eigenvectors = basis @ eigenvectors
        penalties = xp.asarray(train.row_count * PENALTIES[:, None], device=eigenvalues.device)
        self._filters = 1 / (eigenvalues * (eigenvalues > 0) + penalties)
        self._validation_xx = self._eigenvectors.T @ validation.xx @ self._eigenvectors

    def compute_errors(self, train: Moments, validation: Moments) -> Array:
        """Return the validation error at each of `PENALTIES`. The regressors must be the constructor's."""
        training_xy, validation_xy = (self._eigenvectors.T @ moments.xy for moments in (train, validation))
        quadratic = _cast(self._validation_xx * (training_xy @ training_xy.T), "float64")
        linear = (training_xy * validation_xy).sum(axis=1)
        squares = ((self._filters @ quadratic - 2 * linear) * self._filters).sum(axis=1)
        return (squares + validation.yy.sum()) / (validation.row_count * len(validation.yy))

    def select_penalty(self, train: Moments, validation: Moments) -> RidgeFit:
        """Return the fit with the least validation error."""
        errors = to_numpy(self.compute_errors(train, validation))
        return RidgeFit(float(errors.min()), float(PENALTIES[errors.argmin()]), self._basis)


def select_best_fit(fits: Iterable[RidgeFit]) -> RidgeFit:
    return min(fits, key=lambda fit: fit.error)
