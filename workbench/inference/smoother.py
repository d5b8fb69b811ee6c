"""The Kalman filter and smoother of a linear-Gaussian chain, given evidence in square-root form.

    x[0] ~ N(m0, P0),   x[t+1] = A x[t] + drift[t] + N(0, Q),   z[t] = W[pattern_index[t]] x[t] + N(0, I)

A model reduces its observations to `Evidence`, so z has no more dimensions than x.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.core.threads import map_in_threads, split_work
from workbench.inference import recursions
from workbench.inference.linalg import cholesky_batch
from workbench.inference.simd import allocate_padded, as_writeable_contiguous

Value = TypeVar("Value")

EXACT_TOLERANCE = 1e-13  # rounding error
_MAX_SERIAL_OPERATIONS = 1_000_000


class GaussianChain(NamedTuple):
    """The prior over states. A leading axis of length 1 is broadcast."""

    A: np.ndarray  # (time or 1, state, state)
    Q: np.ndarray  # (time or 1, state, state)
    drift: np.ndarray  # (trial or 1, time or 1, state)
    m0: np.ndarray  # (trial or 1, state)
    P0: np.ndarray  # (state, state)


class Evidence(NamedTuple):
    """Whitened observations. Trials with the same sequence of patterns share one covariance recursion."""

    W: np.ndarray  # (observation pattern, observed, state)
    pattern_index: np.ndarray  # (trial, time): each step's index into W
    z: np.ndarray  # (trial, time, observed)
    length: np.ndarray  # (trial,)

    @classmethod
    def from_information(cls, J: np.ndarray, h: np.ndarray, length: np.ndarray) -> "Evidence":
        """Return the evidence of the factors exp(hᵀx − ½ xᵀJx), each scaled by exp(−½ |z|²).

        J is (trial, time, state, state), and h is (trial, time, state).
        """
        trial_count, step_count, n = h.shape
        augmented = allocate_padded(trial_count * step_count, n, n + 1)
        augmented[:, :, :n], augmented[:, :, n] = J.reshape(-1, n, n), h.reshape(-1, n)
        cholesky_batch(augmented)
        pattern_index = np.arange(trial_count * step_count).reshape(trial_count, step_count)
        return cls(augmented, pattern_index, augmented[:, :, n].reshape(h.shape).copy(), length)


class Posterior(NamedTuple):
    """The state posterior: cov[cov_index[trial, t]] is Cov(x[t]), and cross likewise Cov(x[t], x[t-1]).

    Steps past a trial's end have mean 0 and cov_index 0. Entry 0 and unused entries hold zeros.
    """

    mean: np.ndarray  # (trial, time, state)
    cov: np.ndarray  # (entry, state, state)
    cross: np.ndarray  # (entry, state, state), if requested
    cov_index: np.ndarray  # (trial, time)
    innovation: np.ndarray  # (trial, time, observed), whitened, if requested
    log_evidence: np.ndarray  # (trial,): log ∫ p(x) Π exp(−½ |z − W x|²) dx


def map_slices(function: Callable[[slice], Value], item_count: int, operation_count: float) -> list[Value]:
    """Return `function` of slices of range(item_count), in threads. Small work skips counting the cores."""
    if operation_count < _MAX_SERIAL_OPERATIONS:
        return [function(slice(item_count))]
    return map_in_threads(function, split_work(item_count, operation_count))


def group_trials_by_pattern(evidence: Evidence) -> list[list[int]]:
    """Return the indices of the non-empty trials, grouped by their sequence of observation patterns."""
    lengths = {trial: length for trial, length in enumerate(evidence.length.tolist()) if length}
    is_uniform = len(evidence.W) == 1
    if len(lengths) == 1 or (
        not is_uniform and len(set(evidence.pattern_index[:, 0].tolist())) == len(evidence.length)
    ):
        return [[trial] for trial in lengths]
    groups = defaultdict(list)
    for trial, length in lengths.items():
        groups[length if is_uniform else evidence.pattern_index[trial, :length].tobytes()].append(trial)
    return list(groups.values())


def infer_states(
    chain: GaussianChain, evidence: Evidence, *, smooth: bool, cross: bool = False, innovations: bool = False,
    responses: bool = False, tolerance: float = EXACT_TOLERANCE,
) -> Posterior:  # fmt: skip
    """Return the filtered posterior of every trial, or the smoothed one if `smooth`.

    `cross` and `innovations` also compute the lag-one covariances and the whitened innovations. The
    covariance recursion pauses, until the next gap, once a step changes it by less than `tolerance`.

    `responses` appends a trial for each state, whose means and innovations are the first trial's derivatives
    by that entry of m0. The first trial must not be empty.
    """
    trial_count, step_count, k = evidence.z.shape
    n = chain.A.shape[-1]
    groups = group_trials_by_pattern(evidence)
    if responses:
        groups[0].extend(range(trial_count, trial_count := trial_count + n))
    # A row is a group's offset in `cov`, followed by its trials.
    rows, entry_count, lengths = [], 1, evidence.length.tolist()
    for group in groups:
        rows.append([entry_count, *group])
        entry_count += lengths[group[0]]
    # Entries that a converged recursion never writes are never paged in.
    posterior = (
        np.zeros((trial_count, step_count, n)),
        np.zeros((entry_count, n, n)),
        np.zeros((entry_count if cross else 0, n, n)),
        np.zeros((trial_count, step_count), np.int64),
        np.zeros((trial_count if innovations else 0, step_count, k)),
        np.zeros(trial_count),
    )
    inputs = tuple(map(as_writeable_contiguous, chain)), tuple(map(as_writeable_contiguous, evidence))

    def infer_groups(part: slice) -> None:
        for row_length, batch in groupby(sorted(rows[part], key=len), len):
            workspace = recursions.allocate_workspace(step_count, row_length - 1, n, k, smooth)
            recursions.run_passes(*inputs, np.array(list(batch)), smooth, tolerance, workspace, posterior)

    map_slices(infer_groups, len(rows), entry_count * (n + 8) ** 3)
    return Posterior._make(posterior)


def gather_covariances(table: np.ndarray, cov_index: np.ndarray) -> np.ndarray:
    """Return table[cov_index], for `cov` or `cross`; a view if the indices are consecutive from 1."""
    shape, index = (*cov_index.shape, *table.shape[1:]), cov_index.ravel()
    if index[-1] == len(index) and not np.count_nonzero(index - np.arange(1, len(index) + 1)):
        return table[1 : len(index) + 1].reshape(shape)
    if (size := math.prod(shape)) < _MAX_SERIAL_OPERATIONS:
        return table.take(cov_index, axis=0)
    # The page faults on `out` take as long as filtering, so the copy is threaded.
    out = np.empty((len(index), *table.shape[1:]))
    map_slices(lambda part: table.take(index[part], 0, out[part], "clip"), len(out), 4 * size)
    return out.reshape(shape)
