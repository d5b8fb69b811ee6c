"""The M step of expectation-maximisation (Shumway and Stoffer 1982), for one model or a batch on a device.

The dynamics and the emission are both regressions on z = (x, u, 1). Each update regresses the current
residual on the free regressors, which preserves fixed and time-varying blocks and avoids cancellation.
Time-varying parameters, a singular Q and gaps under a full R occur only with NumPy arrays.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import starmap
from operator import iadd
from typing import Any

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.compilation import jit
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.inference.dense import make_identity, solve_linear
from workbench.inference.smoother import Posterior
from workbench.inference.trials import compute_outer_rows, merge_axes, sum_entries, take_entries
from workbench.kalman.batches import Arrays, Batch
from workbench.kalman.observations import group_indices_by_label
from workbench.kalman.parameters import PARAMETER_AXES, Parameters, apply_matrices
from workbench.kalman.sequences import Sequences

_DYNAMICS, _EMISSION = ("A", "B", "b"), ("C", "D", "d")
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 2**15, 256
_MIN_RESIDUAL_FRACTION = 1e-4  # of the fitted sum of squares, above which a difference keeps ten digits
_NOISE_FLOOR = 1e-6  # relative to a channel's variance; it keeps the likelihood bounded


def get_free_parameters(model: Parameters, fixed: Iterable[str]) -> frozenset[str]:
    """Return the parameters that EM updates: those not absent, fixed, diffuse or time-varying."""
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    for name in fixed:
        if name not in PARAMETER_AXES:
            raise make_choice_error("parameter", name, PARAMETER_AXES)
    free = set(model.get_arrays()) - {*fixed, *model.varying} - ({"m0"} if model.diffuse else set())
    for noise, names in (("Q", _DYNAMICS), ("R", _EMISSION)):
        if noise in model.varying and (unsupported := [name for name in names if name in free]):
            raise WorkbenchError(
                f"EM cannot learn {unsupported} while {noise} varies in time; add them to fixed="
            )
    return frozenset(free)


def compute_noise_floor(model: Parameters, data: Sequences, min_noise: Any) -> np.ndarray:
    """Return each channel's minimum noise variance. It is at most the initial one, which constants keep."""
    count, scatter = _compute_channel_scatter(data.y, data.trial_lengths)
    current = np.diagonal(model.get_with_time_axis("R")[0])
    floor = np.maximum(_NOISE_FLOOR * scatter / np.maximum(count, 1), min_noise)
    floor = np.where(scatter > 0, np.minimum(floor, current), current)
    if not model.has_diagonal_noise:
        min_eigenvalue = np.linalg.eigvalsh(
            model.get_with_time_axis("R")[0] / np.sqrt(np.outer(floor, floor))
        )[0]
        floor = floor * min(1, min_eigenvalue)
    return floor


@jit()
def _compute_channel_scatter(y: np.ndarray, trial_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's count and sum of squares about its mean, which is exactly 0 for a constant."""
    count, total, squares = np.zeros(y.shape[2]), np.zeros(y.shape[2]), np.zeros(y.shape[2])
    origin = np.zeros(y.shape[2])
    for trial in range(len(y)):
        for t in range(trial_lengths[trial]):
            for i in range(y.shape[2]):
                is_observed = not np.isnan(y[trial, t, i])
                origin[i] = y[trial, t, i] if count[i] == 0 else origin[i]
                centred = y[trial, t, i] - origin[i] if is_observed else 0.0
                count[i] += is_observed
                total[i] += centred
                squares[i] += centred * centred
    return count, squares - total * total / np.maximum(count, 1)


@jit(fastmath={"contract", "reassoc"})
def _accumulate_missing_statistics(
    residual: np.ndarray, z: np.ndarray, cov: np.ndarray, cov_index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Zero the missing residuals. Return each channel's sums of z zᵀ and Cov(x) over its missing steps."""
    channel_count, size, n = residual.shape[1], z.shape[1], cov.shape[1]
    totals, moments = np.zeros((channel_count, size * size + n * n)), np.empty(size * size + n * n)
    for row in range(len(z)):
        is_computed = False
        for channel in range(channel_count):
            if not np.isnan(residual[row, channel]):
                continue
            if not is_computed:
                is_computed = True
                for i in range(size):
                    for j in range(size):
                        moments[i * size + j] = z[row, i] * z[row, j]
                for i in range(n):
                    for j in range(n):
                        moments[size * size + i * n + j] = cov[cov_index[row], i, j]
            residual[row, channel] = 0.0
            for i in range(len(moments)):
                totals[channel, i] += moments[i]
    return totals[:, : size * size], totals[:, size * size :]


def _sum_missing_statistics(residual: Array, z: Array, cov: Array, cov_index: Array) -> tuple[Array, Array]:
    """Return `_accumulate_missing_statistics`, which a device computes by dense products."""
    if isinstance(residual, np.ndarray):
        return _accumulate_missing_statistics(residual, z, cov, cov_index)
    weights = residual.isnan().to(z.dtype).mT
    residual.nan_to_num_()
    return weights @ compute_outer_rows(z), weights @ take_entries(merge_axes(cov, -2), cov_index)


def _sum_terms(terms: Iterable[tuple[Array, ...]]) -> tuple[Array, ...]:
    return reduce(lambda totals, term: tuple(map(iadd, totals, term)), terms)


def _clip_spectrum(matrix: Array, scale: Array, min_eigenvalue: float) -> Array:
    """Return the most likely covariance with eigenvalues ≥ `min_eigenvalue`, in units of `scale`."""
    xp = get_namespace(matrix)
    outer = xp.sqrt(scale[..., :, None] * scale[..., None, :])
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matrix / xp.where(outer > 0, outer, np.inf)))
    factor = vectors * xp.sqrt(values.clip(min_eigenvalue, None))[..., None, :]
    is_feasible = (values[..., 0] >= min_eigenvalue) & xp.all(scale > 0, axis=-1)
    return xp.where(is_feasible[..., None, None], matrix, factor @ factor.mT * outer)


class MStep:
    """The updates of the `free` parameters of a batch, given the `posterior` under its current `arrays`."""

    def __init__(self, batch: Batch, free: frozenset[str], arrays: Arrays, posterior: Posterior) -> None:
        self._batch, self._free, self._arrays, self._posterior = batch, free, arrays, posterior
        self._xp, self._varying = batch.xp, batch.models[0].varying
        self._cov_index = merge_axes(posterior.cov_index, -2)
        self._n = n = posterior.mean.shape[-1]
        self._blocks = slice(n), slice(n, -1), -1  # of z, for each parameter of an equation
        self.z = merge_axes(
            self._xp.concat([posterior.mean, batch.trials.u, batch.is_valid[..., None]], axis=-1), -3
        )

    def sum_covariances(self, steps: Array, *, lagged: bool = False) -> Array:
        """Return the sum over `steps` of Cov(x[t]), or of Cov(x[t], x[t-1]) if `lagged`."""
        table = self._posterior.cross if lagged else self._posterior.cov
        return sum_entries(table, take_entries(self._cov_index, steps))

    def _sum_covariances_by_time(self, steps: np.ndarray, table: np.ndarray) -> np.ndarray:
        is_included = np.zeros(self._posterior.cov_index.shape, bool)
        is_included.flat[steps] = True
        return sum(table[index] for index in self._posterior.cov_index * is_included)  # type: ignore[return-value]

    def _stack_weights(self, names: tuple[str, str, str]) -> Array:
        matrix, input_matrix, bias = (self._arrays[name] for name in names)
        return self._xp.concat([matrix.mT, input_matrix.mT, bias[..., None, :]], axis=-2)

    def _iterate_residuals(
        self, names: tuple[str, str, str], steps: Array, targets: Array, *, in_blocks: bool = True
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield blocks of `steps`, with their regressors and the residuals of an equation's `targets`.

        On the CPU a block fits in the cache, and on a device it holds every step.
        """
        weights = self._stack_weights(names)
        for name, block in zip(names, self._blocks, strict=True):
            if name in self._varying:
                regressors = self.z[:, block].reshape(*self._posterior.cov_index.shape, -1)
                matrices = np.atleast_3d(getattr(self._batch.models[0], name))
                targets = targets - merge_axes(apply_matrices(matrices, regressors), -3)[steps]
        block_length = row_count = targets.shape[-2]
        if in_blocks and self._xp is np:
            block_length = max(_BLOCK_VALUES // sum(weights.shape), _MIN_BLOCK_ROWS)
        for start in range(0, row_count, block_length):
            rows = slice(start, start + block_length)
            block_steps = rows if isinstance(steps, slice) else steps[..., rows]
            residual = (z := take_entries(self.z, block_steps)) @ weights
            yield block_steps, z, self._xp.subtract(targets[..., rows, :], residual, out=residual)

    def _solve_regression(
        self, names: tuple[str, str, str], gram: Array, moment: Array
    ) -> tuple[Arrays, Array]:
        """Return the blocks and their increment, from Σ E[z zᵀ], shared or by row, and Σ E[residual zᵀ]."""
        xp, variances = self._xp, self._xp.linalg.diagonal(gram)
        scale = xp.where(variances > 0, variances, np.inf) ** -0.5
        for name, block in zip(names, self._blocks, strict=True):
            if name not in self._free:
                scale[..., block] = 0
        # The ridge only damps the step, so it does not bias the fixed point.
        normalized_gram = gram * scale[..., :, None] * scale[..., None, :] + 1e-13 * make_identity(gram)
        if gram.ndim == moment.ndim:
            scale = scale[..., None, :]
            increment = solve_linear(normalized_gram, (moment * scale).mT).mT * scale
        else:
            increment = solve_linear(normalized_gram, (moment * scale)[..., None])[..., 0] * scale
        blocks = zip(names, self._blocks, strict=True)
        return {n: self._arrays[n] + increment[..., b] for n, b in blocks if n in self._free}, increment

    def update_initial_state(self) -> Arrays:
        z = take_entries(self.z, steps := self._batch.initial_steps)
        states, count = z[..., : self._n], z[..., -1:].sum(-2)
        m0 = states.sum(-2) / count if "m0" in self._free else self._arrays["m0"]
        if "P0" not in self._free:
            return {"m0": m0}
        deviations = (states - m0[..., None, :]) * z[..., -1:]
        return {"m0": m0, "P0": (self.sum_covariances(steps) + deviations.mT @ deviations) / count[..., None]}

    @cached_property
    def _gram(self) -> Array:
        """Σ z zᵀ over the valid steps."""
        z = take_entries(self.z, self._batch.valid_steps)
        return z.mT @ z

    def _sum_transition_statistics(self) -> tuple[Array, ...]:
        """Return Σ z zᵀ, Σ residual zᵀ and Σ residual residualᵀ of the dynamics."""
        sources = self._batch.source_steps
        states = take_entries(merge_axes(self._posterior.mean, -3), sources + 1)
        return _sum_terms(
            (z.mT @ z, residual.mT @ z, residual.mT @ residual)
            for _, z, residual in self._iterate_residuals(_DYNAMICS, sources, states)
        )

    def expand_transition_statistics(self) -> tuple[Array, ...] | None:
        """Return the same sums from moments of z, in a quarter of the time, or None if that is imprecise."""
        if self._xp is not np or self._varying:
            return None
        n, z, weights = self._n, self.z, self._stack_weights(_DYNAMICS)
        states, lengths = merge_axes(self._posterior.mean, -3), self._batch.trials.length
        starts = self._batch.initial_steps
        first, last = states[starts], z[starts + lengths[lengths > 0] - 1]
        # Sum over consecutive rows, less those that join two trials. The states of padding are 0.
        moment = z[:-1].T @ states[1:] - z[starts[starts > 0] - 1].T @ first[starts > 0]
        gram = self._gram - last.T @ last
        residual_moment = moment - gram @ weights
        scatter = self._gram[:n, :n] - first.T @ first - moment.T @ weights - weights.T @ residual_moment
        norms = np.sqrt(self._gram.diagonal())
        is_precise = scatter.diagonal() > _MIN_RESIDUAL_FRACTION * (norms[:n] + norms @ abs(weights)) ** 2
        is_precise = is_precise.all() and (gram.diagonal() >= _MIN_RESIDUAL_FRACTION * norms**2).all()
        return (gram, residual_moment.T, scatter) if is_precise else None

    def update_dynamics(self, sums: tuple[Array, ...] | None = None) -> Arrays:
        """`sums`, if given, are those of `expand_transition_statistics`."""
        xp, n, sources = self._xp, self._n, self._batch.source_steps
        if not (self._free & {*_DYNAMICS, "Q"} and sources.shape[-1]):
            return {}
        targets = sources + 1
        gram, moment, scatter = sums or self._sum_transition_statistics()
        A, source_cov = self._arrays["A"], self.sum_covariances(sources)
        if "A" in self._varying:
            A = self._batch.models[0].A
            lagged_cov = np.roll(self._sum_covariances_by_time(targets, self._posterior.cross), -1, axis=0)
            residual_state_cov = lagged_cov - A @ self._sum_covariances_by_time(sources, self._posterior.cov)
        else:
            lagged_cov = self.sum_covariances(targets, lagged=True)
            residual_state_cov = lagged_cov - A @ source_cov  # Cov(residual, x[t])
        explained_cov = A @ lagged_cov.mT + residual_state_cov @ A.mT
        if "A" in self._varying:
            residual_state_cov, explained_cov = residual_state_cov.sum(0), explained_cov.sum(0)
        gram[..., :n, :n] += source_cov
        moment[..., :n] += residual_state_cov
        updates, increment = self._solve_regression(_DYNAMICS, gram, moment)
        if "Q" in self._free:
            scatter += self.sum_covariances(targets) - explained_cov - increment @ moment.mT
            updates["Q"] = Q = (scatter + scatter.mT) / (2 * gram[..., -1:, -1:])
            if xp is np:  # a singular Q must stay a covariance, with the same zeros, despite rounding
                updates["Q"] = _clip_spectrum(Q, (self._arrays["Q"].diagonal() > 0) * Q.diagonal().clip(0), 0)
        return updates

    def update_emission(self, floor: Array) -> Arrays:
        """Return the Gaussian emission, with each channel's noise variance at least its `floor`."""
        if not self._free & {*_EMISSION, "R"}:
            return {}
        steps, is_diagonal = self._batch.valid_steps, self._batch.models[0].has_diagonal_noise
        in_blocks = is_diagonal and not self._batch.has_gaps  # with gaps, the sums are larger than a block
        blocks = self._iterate_residuals(_EMISSION, steps, self._batch.valid_y, in_blocks=in_blocks)
        if is_diagonal:
            sums = self._expand_channel_statistics() or _sum_terms(
                starmap(self._sum_channel_statistics, blocks)
            )
            return self._update_independent_channels(sums, self.sum_covariances(steps), floor)
        return self._update_correlated_channels(*next(blocks)[1:], self.sum_covariances(steps), floor)

    def _expand_channel_statistics(self) -> tuple[Array, ...] | None:
        """Return the sums of `_sum_channel_statistics` from moments of y, in a third of the CPU's time.

        Return None if that needs the residuals, or would lose precision.
        """
        if self._xp is not np or self._batch.has_gaps or self._varying:
            return None
        z, weights = take_entries(self.z, self._batch.valid_steps), self._stack_weights(_EMISSION)
        gram, moment = self._gram.copy(), z.T @ self._batch.valid_y
        residual_moment = moment - gram @ weights
        squares = self._batch.channel_squares - (weights * (moment + residual_moment)).sum(0)
        is_precise = squares > _MIN_RESIDUAL_FRACTION * (np.sqrt(gram.diagonal()) @ abs(weights)) ** 2
        return (gram, residual_moment.T, squares) if is_precise.all() else None

    def _sum_channel_statistics(self, steps: Array, z: Array, residual: Array) -> tuple[Array, ...]:
        missing_sums: tuple[Array, ...] = ()
        if self._batch.has_gaps:
            cov_index = take_entries(self._cov_index, steps)
            missing_sums = _sum_missing_statistics(residual, z, self._posterior.cov, cov_index)
        squares = self._xp.einsum("...ti,...ti->...i", residual, residual)
        return z.mT @ z, residual.mT @ z, squares, *missing_sums

    def _update_independent_channels(self, sums: tuple[Array, ...], cov: Array, floor: Array) -> Arrays:
        """Update the emission for a diagonal R, regressing each channel on its observed steps only."""
        xp, n, batch, posterior = self._xp, self._n, self._batch, self._posterior
        (gram, moment, squares, *missing_sums), C = sums, self._arrays["C"]
        if missing_sums:
            gram, cov = (
                total[..., None, :, :] - missing.reshape(*C.shape[:-1], *total.shape[-2:])
                for total, missing in zip((gram, cov), missing_sums, strict=True)
            )
            counts = gram[..., -1, -1]
            gram, cov = (total * (counts[..., None, None] > 0) for total in (gram, cov))
            residual_state_cov = (C[..., None, :] @ cov)[..., 0, :]
        else:
            counts, residual_state_cov = gram[..., -1:, -1], C @ cov
        gram[..., :n, :n] += cov
        signal_variance = (residual_state_cov * C).sum(-1)
        moment[..., :n] -= residual_state_cov
        if "C" in self._varying:
            C = batch.models[0].C
            signal_variance = sum(
                np.einsum("tij,tij,ti->i", C @ posterior.cov[cov_index], C, ~np.isnan(y))
                for cov_index, y in zip(posterior.cov_index, batch.trials.y, strict=True)
            )
        updates, increment = self._solve_regression(_EMISSION, gram, moment)
        if "R" in self._free:
            scatter = squares + signal_variance - (increment * moment).sum(-1)
            updates["R"] = xp.maximum(scatter / counts.clip(1, None), floor)
        return updates

    def _update_correlated_channels(self, z: Array, residual: Array, cov: Array, floor: Array) -> Arrays:
        if self._batch.has_gaps or "C" in self._varying:
            residual_state_cov, scatter = self._complete_residuals(residual)
        else:
            residual_state_cov = self._arrays["C"] @ cov
            scatter = residual_state_cov @ self._arrays["C"].mT
        gram, moment = z.mT @ z, residual.mT @ z
        gram[..., : self._n, : self._n] += cov
        moment[..., : self._n] -= residual_state_cov
        updates, increment = self._solve_regression(_EMISSION, gram, moment)
        if "R" in self._free:
            scatter += residual.mT @ residual - increment @ moment.mT
            updates["R"] = _clip_spectrum((scatter + scatter.mT) / (2 * gram[..., -1:, -1:]), floor, 1)
        return updates

    def _complete_residuals(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predict each missing residual from the observed ones. Return Σ Cov(C x, x) and Σ Cov(residual)."""
        trials, steps, (p, n) = self._batch.trials, self._batch.valid_steps, self._arrays["C"].shape
        cov_index, pattern_index = self._cov_index[steps], trials.pattern_index.ravel()[steps]
        loadings = self._batch.models[0].C if "C" in self._varying else self._arrays["C"][None]
        time = np.arange(len(self.z))[steps] % len(loadings)
        precision, residual_state_cov, scatter = (
            np.linalg.inv(self._arrays["R"]),
            np.zeros((p, n)),
            np.zeros((p, p)),
        )
        for rows in group_indices_by_label(pattern_index * len(loadings) + time):
            is_observed, C = trials.patterns[pattern_index[rows[0]]], loadings[time[rows[0]]]
            if not is_observed.all():
                missing = np.flatnonzero(~is_observed)
                conditional_cov = np.linalg.inv(precision[missing][:, missing])
                weights = -conditional_cov @ (precision[missing] * is_observed)
                C = C.copy()
                C[missing] = weights @ C
                residual[np.ix_(rows, missing)] = np.where(is_observed, residual[rows], 0) @ weights.T
                scatter[np.ix_(missing, missing)] += len(rows) * conditional_cov
            signal_state_cov = C @ self._posterior.cov[cov_index[rows]].sum(axis=0)
            residual_state_cov += signal_state_cov
            scatter += signal_state_cov @ C.T
        return residual_state_cov, scatter
