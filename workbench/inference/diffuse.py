"""Exact diffuse initialisation of the Kalman filter (de Jong 1991).

The chain runs from x[0] ~ N(m0, P0), and also from each unit vector with zero observations and drift.
Means and innovations are linear in a shift δ of x[0], so δ under a flat prior is a least-squares fit to
the innovations. The result depends on m0 and P0 only through rounding: see `build_working_prior`.
"""

from collections.abc import Iterable

import numpy as np

from workbench.core.compilation import jit
from workbench.inference.linalg import cholesky, copy_matrix, multiply_matrices
from workbench.inference.simd import VECTOR_WIDTH, load_scalar
from workbench.inference.smoother import (
    Evidence,
    GaussianChain,
    Posterior,
    group_trials_by_pattern,
    infer_states,
)

_RANK_TOLERANCE = 1e-12
_DECAY_TOLERANCE = 1e-20  # relative to its peak, below which a sensitivity to δ is truncated
_MIN_RESPONSE_STEPS = 256
_PRIOR_VARIANCE_SCALE = 1e4  # the working prior's variance, in variances of one observation
_MAX_EXPLAINED_NATS = 1e6  # beyond this, the log evidence is recomputed to avoid cancellation


def build_working_prior(A: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return a broad diagonal P0, scaled by the observability Gramian of A and one step's `precision`."""
    A, gramian = A / max(1, np.abs(np.linalg.eigvals(A)).max()), np.diag(precision)
    for _ in range((len(A) - 1).bit_length()):
        gramian, A = gramian + A.T @ gramian @ A, A @ A
    return np.diag(
        _PRIOR_VARIANCE_SCALE / np.where(gramian.diagonal() > 0, gramian.diagonal(), _PRIOR_VARIANCE_SCALE)
    )


def _compute_responses(chain: GaussianChain, evidence: Evidence, trial: int, smooth: bool) -> tuple:
    """Return the derivatives of the means and innovations by each entry of δ, until they have decayed."""
    length = int(evidence.length[trial])
    step_count = min(length, _MIN_RESPONSE_STEPS)
    while True:
        steps = np.s_[trial, None, :step_count]
        head = Evidence(evidence.W, evidence.pattern_index[steps], evidence.z[steps], np.array([step_count]))
        response = infer_states(chain, head, smooth=smooth, innovations=True, responses=True)
        magnitude = np.abs(response.mean[1:])
        if step_count == length or (magnitude[:, -1] <= _DECAY_TOLERANCE * magnitude.max(axis=1)).all():
            return response.mean[1:], response.innovation[1:]
        step_count = min(length, 4 * step_count)


def _infer_with_responses(
    chain: GaussianChain, evidence: Evidence, groups: list[list[int]], smooth: bool, cross: bool
) -> tuple[Posterior, Iterable[tuple]]:
    """Return the posterior for δ = 0, and `_compute_responses` for each of `groups`."""
    count, step_count, _ = evidence.z.shape
    if len(groups) != 1 or step_count > _MIN_RESPONSE_STEPS or evidence.length[0] < step_count:
        posterior = infer_states(chain, evidence, smooth=smooth, cross=cross, innovations=True)
        return posterior, (_compute_responses(chain, evidence, group[0], smooth) for group in groups)
    # Short trials share one covariance recursion with their responses.
    mean, cov, cross_cov, cov_index, innovation, log_evidence = infer_states(
        chain, evidence, smooth=smooth, cross=cross, innovations=True, responses=True
    )
    posterior = Posterior(
        mean[:count], cov, cross_cov, cov_index[:count], innovation[:count], log_evidence[:count]
    )
    return posterior, [(mean[count:], innovation[count:])]


@jit()
def _factor_information(
    information: np.ndarray, P0: np.ndarray, whitener: np.ndarray, null_basis: np.ndarray, scale: np.ndarray
) -> tuple[int, float]:
    """Write G, where GᵀG is a generalised inverse of `information`, and its null space in units of `scale`.

    Return the dimension of that space, whose basis is the first rows of `null_basis`, and the sum of the logs
    of the other eigenvalues and of the squared scales.
    """
    n, log_det, null_count = len(scale), 0.0, 0
    correlation = np.empty((n, n))
    for i in range(n):
        scale[i] = np.sqrt(information[i, i] if information[i, i] > 0 else 1 / P0[i, i])
        log_det += 2 * np.log(scale[i])
        for j in range(i + 1):
            correlation[i, j] = correlation[j, i] = information[i, j] / (scale[i] * scale[j])
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    for i in range(n):
        is_null = eigenvalues[i] <= _RANK_TOLERANCE
        null_count += is_null
        log_det += 0.0 if is_null else np.log(eigenvalues[i])
        for j in range(n):
            null_basis[i, j] = eigenvectors[j, i]
            whitener[i, j] = 0.0 if is_null else eigenvectors[j, i] / (scale[j] * np.sqrt(eigenvalues[i]))
    return null_count, log_det


@jit()
def _mark_undetermined(
    cov: np.ndarray, response: np.ndarray, null_basis: np.ndarray, scale: np.ndarray
) -> None:
    """Set the entries of `cov` that depend on an undetermined direction of δ to ±∞."""
    n = len(cov)
    projected, norms = np.zeros((n, len(null_basis))), np.zeros(n)
    for i in range(n):
        for j in range(n):
            norms[i] += (response[j, i] / scale[j]) ** 2
            for k in range(len(null_basis)):
                projected[i, k] += response[j, i] / scale[j] * null_basis[k, j]
    for i in range(n):
        for j in range(n):
            product = 0.0
            for k in range(len(null_basis)):
                product += projected[i, k] * projected[j, k]
            if abs(product) > _RANK_TOLERANCE * np.sqrt(norms[i]) * np.sqrt(norms[j]):
                cov[i, j] = np.copysign(np.inf, product)


@jit()
def _correct_group(
    responses: tuple, P0: np.ndarray, trials: np.ndarray, smooth: bool, innovation: np.ndarray, moments: tuple
) -> tuple[np.ndarray, float, np.ndarray, float]:
    """Add the effect of δ to the `moments` of `trials`, whose covariances have one entry for each step.

    Return each trial's δ, the most deviance that one explains, δ's undetermined directions, and `log_det`.
    """
    (X, E), (mean, cov, cross, log_evidence) = responses, moments
    n, step_count, k = E.shape
    # Column blocks, each padded to whole vectors: the information, ∂mean/∂δ, and each trial's score.
    width, score_width = -(-n // VECTOR_WIDTH) * VECTOR_WIDTH, -(-len(trials) // VECTOR_WIDTH) * VECTOR_WIDTH
    sums, whitened = np.zeros((n, 2 * width + score_width)), np.zeros((n, 2 * width + score_width))
    products, previous = np.zeros((width + len(trials), width)), np.zeros((n, width))
    whitener, null_basis, scale = np.empty((n, n)), np.empty((n, n)), np.empty(n)
    null_count, log_det, summed_count = n, 0.0, 0
    for t in range(step_count):
        for s in range(summed_count, step_count if smooth else t + 1):
            for i in range(n):
                for c in range(k):
                    for j in range(n):
                        sums[i, j] += E[i, s, c] * E[j, s, c]
                    for j in range(len(trials)):
                        sums[i, 2 * width + j] -= E[i, s, c] * innovation[trials[j], s, c]
            summed_count += 1
        for i in range(n):
            for j in range(n):
                sums[i, width + j] = X[i, t, j]
        is_factored = (t == 0) if smooth else (null_count > 0 or t == step_count - 1)
        if is_factored:
            null_count, log_det = _factor_information(sums, P0, whitener, null_basis, scale)
        if is_factored or smooth:
            multiply_matrices(whitened, whitener, sums)
        else:  # information only accumulates, so it keeps its full rank
            copy_matrix(whitened, sums)
            cholesky(whitened)
        response = whitened[:, width : 2 * width]
        multiply_matrices(products, whitened[:, width : 2 * width + len(trials)].T, response)
        for j in range(n):
            for i in range(n):
                cov[t, i, j] += load_scalar(products, i, j)
            for i in range(len(trials)):
                mean[trials[i], t, j] += load_scalar(products, width + i, j)
        if len(cross):
            multiply_matrices(products[:n], response.T, previous)
            for i in range(n):
                for j in range(n):
                    cross[t, i, j] += products[i, j]
                    previous[i, j] = response[i, j]
        if null_count:
            _mark_undetermined(cov[t], X[:, t], null_basis[:null_count], scale)
    shift, max_explained = np.zeros((len(trials), n)), 0.0
    for trial in range(len(trials)):
        explained = 0.0
        for i in range(n):
            explained += whitened[i, 2 * width + trial] ** 2
            for j in range(n):
                shift[trial, j] += whitened[i, 2 * width + trial] * whitener[i, j]
        log_evidence[trials[trial]] += (explained - log_det) / 2
        max_explained = max(max_explained, explained)
    for i in range(null_count):
        for j in range(n):
            null_basis[i, j] /= scale[j]
    return shift, max_explained, null_basis[:null_count], log_det


def _infer_without_gaps(chain: GaussianChain, evidence: Evidence, smooth: bool, cross: bool) -> Posterior:
    groups, next_index = group_trials_by_pattern(evidence), 1
    posterior, responses = _infer_with_responses(chain, evidence, groups, smooth, cross)
    for group, response in zip(map(np.array, groups), responses, strict=True):
        step_count, length = response[0].shape[1], int(evidence.length[group[0]])
        # Each corrected step needs an entry of its own; the later steps' entries are copied after them.
        source, cov_index = posterior.cov_index[group[0], :length], np.arange(next_index, next_index + length)
        if step_count < length:
            later_entries, later_index = np.unique(source[step_count:], return_inverse=True)
            source = np.concatenate([source[:step_count], later_entries])
            cov_index[step_count:] = next_index + step_count + later_index
        entries = slice(next_index, next_index + len(source))
        for table in (posterior.cov, posterior.cross)[: 1 + cross]:
            table[entries] = table.take(source, axis=0)
        # A slice is much faster than an index array.
        members = slice(None) if len(group) == len(evidence.length) else group
        posterior.cov_index[members, :length], next_index = cov_index, next_index + length
        shift, max_explained, null_directions, log_det = _correct_group(
            response, chain.P0.copy(), group, smooth, posterior.innovation,
            (posterior.mean, posterior.cov[entries], posterior.cross[entries], posterior.log_evidence),
        )  # fmt: skip
        if len(null_directions):  # the pseudo-determinant, in the units of δ
            half_log_det = np.log(np.abs(np.linalg.qr(null_directions.T).R.diagonal())).sum()
            posterior.log_evidence[group] -= half_log_det
            log_det += 2 * half_log_det
        if max_explained > _MAX_EXPLAINED_NATS:
            shifted = _select_trials(chain, group)
            shifted_evidence = Evidence(evidence.W, *(array[group] for array in evidence[1:]))
            refitted = infer_states(shifted._replace(m0=shifted.m0 + shift), shifted_evidence, smooth=False)
            posterior.log_evidence[group] = refitted.log_evidence - log_det / 2
    return posterior


def _select_trials(chain: GaussianChain, trials: np.ndarray) -> GaussianChain:
    return chain._replace(drift=chain.drift[trials % len(chain.drift)], m0=chain.m0[trials % len(chain.m0)])


def _count_leading_gaps(chain: GaussianChain, evidence: Evidence) -> np.ndarray:
    """Return each trial's count of leading steps that are unobserved and have an invertible A."""
    is_observed = np.take(evidence.W.any(axis=(1, 2)), evidence.pattern_index)
    is_observed[np.arange(is_observed.shape[1]) >= evidence.length[:, None] - 1] = True
    gaps, sd = is_observed.argmax(axis=1), np.sqrt(chain.P0.diagonal())
    if gaps.any():
        singular = np.linalg.matrix_rank(chain.A[: gaps.max()] * sd / sd[:, None]) < len(sd)
        if singular.any():
            return np.minimum(gaps, singular.argmax())
    return gaps


def _slice_from_step(values: np.ndarray, step: int) -> np.ndarray:
    """Return values[step:]. A time axis of length 1 is broadcast."""
    return values[min(step, len(values) - 1) :]


@np.errstate(over="ignore", invalid="ignore")
def _extrapolate_backward(chain: GaussianChain, mean: np.ndarray, cov: np.ndarray, cross: np.ndarray) -> None:
    """Fill a leading gap from its last step, by x[t] = A⁻¹ (x[t+1] − drift − noise). Time is axis 1."""
    inverses = np.linalg.inv(chain.A[: mean.shape[1] - 1])
    for t in range(mean.shape[1] - 2, -1, -1):
        A_inverse, drift = _slice_from_step(inverses, t)[0], chain.drift[:, min(t, chain.drift.shape[1] - 1)]
        mean[:, t] = (mean[:, t + 1] - drift) @ A_inverse.T
        cross[:, t + 1] = cov[:, t + 1] @ A_inverse.T
        cov[:, t] = A_inverse @ (cov[:, t + 1] + _slice_from_step(chain.Q, t)[0]) @ A_inverse.T
    cov[np.isnan(cov)] = np.inf


def infer_diffuse(
    chain: GaussianChain, evidence: Evidence, *, smooth: bool, cross: bool = False
) -> Posterior:
    """Return `infer_states` under a flat prior on x[0]. Undetermined states have infinite variance.

    `chain.P0` comes from `build_working_prior`. Each trial is initialised after its leading gap, across
    which the scales of A's modes would diverge until the information matrix lost rank.
    """
    starts_observed = all(np.count_nonzero(evidence.W[i]) for i in set(evidence.pattern_index[:, 0].tolist()))
    if starts_observed or not (gaps := _count_leading_gaps(chain, evidence)).any():
        return _infer_without_gaps(chain, evidence, smooth, cross)
    n = len(chain.P0)
    mean, cov_index = np.zeros((*evidence.pattern_index.shape, n)), np.zeros_like(evidence.pattern_index)
    covs, cross_covs, log_evidence = [np.zeros((1, n, n))], [np.zeros((1, n, n))], np.zeros(len(gaps))
    for gap in np.unique(gaps[evidence.length > 0]):
        trials = np.flatnonzero((gaps == gap) & (evidence.length > 0))
        group_chain = _select_trials(chain, trials)
        drift = _slice_from_step(group_chain.drift.swapaxes(0, 1), gap).swapaxes(0, 1)
        trimmed_chain = group_chain._replace(
            A=_slice_from_step(chain.A, gap), Q=_slice_from_step(chain.Q, gap), drift=drift
        )
        length = evidence.length[trials] - gap
        trimmed_evidence = Evidence(
            evidence.W, evidence.pattern_index[trials, gap:], evidence.z[trials, gap:], length
        )
        posterior = _infer_without_gaps(trimmed_chain, trimmed_evidence, smooth, cross)

        first_entries, first_entry_index = np.unique(posterior.cov_index[:, 0], return_inverse=True)
        cov, cross_cov = np.zeros((2, len(first_entries), gap + 1, n, n))
        mean[trials, :gap], mean[trials, gap:] = group_chain.m0[:, None], posterior.mean
        cov[:, :gap], cov[:, gap] = np.diag(np.full(n, np.inf)), posterior.cov[first_entries]
        if smooth:
            head = mean[trials, : gap + 1]
            _extrapolate_backward(group_chain, head, cov, cross_cov)
            mean[trials, : gap + 1] = head
        next_index, entry_count = sum(map(len, covs)), posterior.cov_index.max() + 1
        cov_index[trials, gap:] = np.where(posterior.cov_index > 0, next_index + posterior.cov_index, 0)
        cov_index[trials, : gap + 1] = (
            next_index + entry_count + (gap + 1) * first_entry_index[:, None] + np.arange(gap + 1)
        )
        covs += [posterior.cov[:entry_count], cov.reshape(-1, n, n)]
        cross_covs += [posterior.cross[:entry_count], cross_cov.reshape(-1, n, n)]

        # Change of variables: each step divides the flat density by |det A|.
        log_jacobian = np.linalg.slogdet(chain.A[:gap])[1].sum() * (gap if len(chain.A) == 1 else 1)
        is_determined = np.isfinite(
            posterior.cov[posterior.cov_index[np.arange(len(trials)), length - 1]]
        ).all(axis=(1, 2))
        log_evidence[trials] = posterior.log_evidence - log_jacobian * is_determined
    cross_cov = np.concatenate(cross_covs) if cross else cross_covs[0][:0]
    return Posterior(mean, np.concatenate(covs), cross_cov, cov_index, evidence.z[:0], log_evidence)
