"""The Gaussian priors of the ridge fits, over the lags of the signal and of the stimulus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from workbench.evaluation.ridge import RidgeFit
from workbench.pairs.tasks import STIMULUS_WINDOW, Task


@dataclass(frozen=True)
class PriorFactor:
    """A matrix B, (regressor, coefficient), such that the prior covariance of the weights is B·Bᵀ.

    It is block diagonal, with `scales` for the leading regressors and the dense `stimulus` for the trailing
    ones. Products take the dtype of the other operand.
    """

    regressor_count: int
    scales: Tensor
    stimulus: Tensor
    is_transposed: bool = False

    @property
    def T(self) -> "PriorFactor":
        return replace(self, is_transposed=not self.is_transposed)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        count, stimulus = len(self.scales), self.stimulus.to(matrix.dtype)
        scaled = self.scales.to(matrix.dtype)[:, None] * matrix[:count]
        if self.is_transposed:
            return torch.cat([scaled, stimulus.T @ matrix[self.regressor_count - len(stimulus) :]])
        unused = matrix.new_zeros(self.regressor_count - count - len(stimulus), matrix.shape[1])
        return torch.cat([scaled, unused, stimulus @ matrix[count:]])

    def __rmatmul__(self, matrix: Tensor) -> Tensor:
        return (self.T @ matrix.T).T


def build_prior_factor(
    task: Task,
    lag_scales: Sequence[float] | np.ndarray,
    kernel: np.ndarray | None = None,
    is_source: np.ndarray | None = None,
) -> PriorFactor:
    """Return a prior's factor, from `lag_scales` for the signal and `kernel` for the stimulus lags.

    The weights of parcels that are not in the mask `is_source` are zero.
    """
    scales = np.outer(lag_scales, np.ones(task.dataset.parcels) if is_source is None else is_source)
    stimulus = np.zeros((0, 0)) if kernel is None else np.kron(kernel, np.eye(task.features))
    regressor_count = task.signal_column_count + STIMULUS_WINDOW * task.features
    return PriorFactor(regressor_count, task.to_device(scales.ravel()), task.to_device(stimulus))


def combine_ridges(signal: RidgeFit, stimulus: RidgeFit) -> RidgeFit:
    """Return one ridge on the signal and the stimulus, each with its own penalty."""
    scaled = stimulus.basis.stimulus * (signal.penalty / stimulus.penalty) ** 0.5
    return RidgeFit(np.nan, signal.penalty, replace(signal.basis, stimulus=scaled))


def build_lag_priors(lags: int) -> list[np.ndarray]:
    """Return lag scales: the newest step alone, all lags equal, and two that shrink older lags more."""
    return [np.ones(1)] + [np.arange(1.0, lags + 1) ** -decay for decay in (0, 0.5, 1.5) if lags > 1]


def build_haemodynamic_priors(peak: int) -> list[np.ndarray]:
    """Return factors of smooth response priors whose variance decays on both sides of lag `peak`."""
    lag, factors = np.arange(STIMULUS_WINDOW), []
    for width, smoothness in ((2, 1), (4, 1), (4, 2), (8, 1.5)):
        envelope = np.exp(-0.5 * ((lag - peak) / width) ** 2)
        covariance = np.outer(envelope, envelope) * np.exp(-0.5 * ((lag[:, None] - lag) / smoothness) ** 2)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        is_retained = eigenvalues > 1e-3 * eigenvalues[-1]
        factors.append(eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained]))
    return factors
