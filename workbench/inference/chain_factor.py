"""The posterior precision of a time-invariant chain, as a linear system that is solved repeatedly.

NumPy arrays go through the compiled square-root smoother, and tensors through cyclic reduction. A chain on a
device has a leading model axis on every array.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace, to_numpy
from workbench.core.compilation import jit
from workbench.inference.batched_smoother import ChainPrecision
from workbench.inference.cyclic_reduction import TridiagonalFactor
from workbench.inference.dense import invert_positive_definite
from workbench.inference.smoother import Evidence, GaussianChain, Posterior, infer_states
from workbench.inference.trials import Trials, dot_trials, merge_axes, multiply_rows, take_entries

_MAX_CONDITION = 1e9  # of cyclic reduction, whose relative error is about 1e-16 times this


class PriorEnergy:
    """Each trial's −log p(x) under `chain`, up to a constant. Q and P0 must be positive definite."""

    def __init__(self, chain: GaussianChain, is_valid: Array) -> None:
        self._chain, self._A = chain, chain.A[..., 0, :, :]
        self._noise_precision = invert_positive_definite(chain.Q[..., 0, :, :])[0]
        self._initial_precision = invert_positive_definite(chain.P0)[0]
        self._is_valid, xp = is_valid[..., None], get_namespace(is_valid)
        self._has_padding = xp is not np or not is_valid.all()

    def evaluate(self, x: Array, *, centred: bool = False) -> tuple[Array, Array]:
        """Return the energy of `x` and its gradient. If `centred`, the drift and m0 are 0."""
        # Step t holds the residual of the transition from t to t + 1.
        residual, initial_residual = multiply_rows(x, -self._A.mT), x[..., 0, :]
        if not centred:
            residual -= self._chain.drift
            initial_residual = initial_residual - self._chain.m0
        residual[..., :-1, :] += x[..., 1:, :]
        residual[..., -1, :] = 0
        if self._has_padding:
            residual[..., :-1, :] *= self._is_valid[..., 1:, :]
            initial_residual = initial_residual * self._is_valid[..., 0, :]
        weighted = multiply_rows(residual, self._noise_precision)
        initial_weighted = initial_residual @ self._initial_precision
        gradient = multiply_rows(weighted, -self._A)
        gradient[..., 1:, :] += weighted[..., :-1, :]
        gradient[..., 0, :] += initial_weighted
        return (dot_trials(residual, weighted) + (initial_residual * initial_weighted).sum(-1)) / 2, gradient


class ChainFactor(NamedTuple):
    """The prior's precision plus J[site_index[trial, t]] at each step."""

    posterior: Posterior  # with mean 0; its `log_evidence` is −½ log det(I + prior covariance × J)
    solve: Callable[[Array], Array]  # returns precision⁻¹ × its argument (..., trial, time, state)


def factor_chain(
    chain: GaussianChain, J: Array, site_index: Array, trials: Trials,
    *, smooth: bool = True, cross: bool = False,
) -> ChainFactor:  # fmt: skip
    """Return the covariances under `J` (..., site, state, state), and a solver for the means.

    For NumPy, `J` must be positive definite, and the covariances are the filter's unless `smooth`. On a
    device, each of `trials.groups` must have one sequence of sites, and a trial that cannot be solved
    accurately has a `log_evidence` of NaN.
    """
    xp = get_namespace(J)
    centred = chain._replace(drift=xp.zeros_like(chain.m0)[..., None, :], m0=xp.zeros_like(chain.m0))
    if xp is np:
        return _factor_sequentially(centred, J, site_index, trials.length, smooth, cross)
    return _factor_in_parallel(centred, J, site_index, trials)


@jit(fastmath={"contract", "reassoc"})
def _whiten_shifts(roots: np.ndarray, index: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return z with L z = shifts at each step, where L = roots[index] is lower triangular."""
    z = np.empty_like(shifts)
    for trial in range(len(z)):
        for t in range(z.shape[1]):
            L, row = roots[index[trial, t]], z[trial, t]
            for i in range(len(row)):
                total = shifts[trial, t, i]
                for j in range(np.uintp(i)):
                    total -= L[i, j] * row[j]
                row[i] = total / L[i, i]
    return z


def _compact_covariances(posterior: Posterior) -> Posterior:
    """Return `posterior` without the covariance entries that no step refers to. Entry 0 is kept."""
    is_used = np.bincount(posterior.cov_index.ravel(), minlength=len(posterior.cov)) > 0
    is_used[0] = True
    if is_used.all():
        return posterior
    return posterior._replace(
        cov=posterior.cov[is_used],
        cross=posterior.cross[is_used] if len(posterior.cross) else posterior.cross,
        cov_index=(is_used.cumsum() - 1)[posterior.cov_index],
    )


def _factor_sequentially(
    chain: GaussianChain, J: np.ndarray, site_index: np.ndarray, length: np.ndarray, smooth: bool, cross: bool
) -> ChainFactor:
    roots = np.linalg.cholesky(J)
    evidence = Evidence(roots.mT.copy(), site_index, np.zeros((*site_index.shape, J.shape[-1])), length)

    def solve(shifts: np.ndarray) -> np.ndarray:
        z = _whiten_shifts(roots, site_index, shifts)
        return infer_states(chain, evidence._replace(z=z), smooth=True).mean

    return ChainFactor(_compact_covariances(infer_states(chain, evidence, smooth=smooth, cross=cross)), solve)


def _factor_in_parallel(chain: GaussianChain, J: Array, site_index: Array, trials: Trials) -> ChainFactor:
    assert trials.groups is not None
    xp, (trial_index, column_index), is_valid = get_namespace(J), trials.groups, trials.find_valid_steps()
    group_is_valid = take_entries(is_valid, trial_index[..., 0])
    prior, block_mask = ChainPrecision.from_chain(chain, group_is_valid), group_is_valid[..., None, None]
    diagonal = prior.diagonal + block_mask * take_entries(J, take_entries(site_index, trial_index[..., 0]))
    factor = TridiagonalFactor(diagonal, prior.lower)
    cov, cross = factor.compute_covariances()
    condition = xp.max(xp.linalg.diagonal(cov) * xp.linalg.diagonal(diagonal), axis=(-2, -1))
    log_evidence = xp.where(condition < _MAX_CONDITION, prior.log_scale - factor.log_determinant / 2, xp.nan)

    def solve(shifts: Array) -> Array:
        columns = factor.solve(xp.moveaxis(take_entries(shifts, trial_index), 2, -1))
        return take_entries(merge_axes(xp.moveaxis(columns, -1, 2), -4), column_index) * is_valid[..., None]

    def tabulate(blocks: Array) -> Array:
        return xp.concat([xp.zeros_like(blocks[:, 0, :1]), merge_axes(blocks, -4)], axis=1)

    group, step_count = column_index // trial_index.shape[-1], is_valid.shape[-1]
    posterior = Posterior(
        mean=J.new_zeros(*is_valid.shape, J.shape[-1]),
        cov=tabulate(cov),
        cross=tabulate(xp.concat([xp.zeros_like(cross[:, :, :1]), cross], axis=2)),
        cov_index=(1 + step_count * group[..., None] + xp.arange(step_count, device=J.device)) * is_valid,
        innovation=np.empty(0),
        log_evidence=take_entries(log_evidence, group) * is_valid[..., 0],
    )
    return ChainFactor(posterior, solve)


def download_posterior(posterior: Posterior, model: int, shape: tuple[int, ...]) -> Posterior:
    """Return one model of a batch as NumPy arrays, with means of `shape` and without lag-one covariances."""
    steps, states = (model, slice(shape[0]), slice(shape[1])), slice(shape[2])
    return Posterior(
        mean=to_numpy(posterior.mean[*steps, states].contiguous()),  # type: ignore[attr-defined]
        cov=to_numpy(posterior.cov[model, :, states, states].contiguous()),  # type: ignore[attr-defined]
        cross=np.empty(0),
        cov_index=to_numpy(posterior.cov_index[steps].contiguous()),  # type: ignore[attr-defined]
        innovation=np.empty(0),
        log_evidence=to_numpy(posterior.log_evidence[steps[:2]]),
    )
