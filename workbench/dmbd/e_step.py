"""The variational E-step of a batch of models: update q(roles) given the latents, then q(x) given the roles.

With s = (x, v) and v = (r, 1, y), a role's expected log-likelihood is −½ sᵀ G s. So likelihoods are
quadratic forms of v, and q(x) depends on the parts only through Σ v for each step and role. Every array has
a leading model axis. Trials are processed in batches, and the parts of each batch in tiles.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, Backend, get_namespace
from workbench.dmbd.batching import CPU_BATCH_VALUES, map_batches
from workbench.dmbd.chain_lanes import is_faster_in_lanes
from workbench.dmbd.conjugate import RegressionPosterior
from workbench.dmbd.data import DataBatch
from workbench.dmbd.latent_chain import ChainPosterior, solve_chains
from workbench.dmbd.missing_data import CompiledMarginalizer, Marginalizer
from workbench.dmbd.parameters import ModelSpec, ParameterPosterior, SufficientStatistics
from workbench.dmbd.quadratic_forms import evaluate_quadratic_forms, sum_weighted_moments
from workbench.inference.array_trees import Tree, map_arrays
from workbench.inference.batched_hmm import count_device_values, smooth_hidden_states
from workbench.inference.simd import VECTOR_WIDTH

MIN_TILE_WIDTH = 16

# Receives an index of (trials, steps, parts), and the (model, trial, time, part, role) probabilities there.
RoleCallback = Callable[[tuple[slice, slice, slice], Array], object]


def raise_mmap_threshold() -> None:
    """Allocate and free one large array, after which glibc's malloc reuses smaller ones without unmapping.

    Otherwise each E-step's temporaries are paged in again, and a fit takes 25% to 40% more CPU time. See
    M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(7 * CPU_BATCH_VALUES)


def count_working_values(spec: ModelSpec, data: DataBatch) -> tuple[int, int]:
    """Return the floats that one model's E-step needs for each step, and for each part at each step."""
    n, role_count, value_count = spec.latent_count, spec.role_count, data.values.shape[4]
    step_values = 2 * (value_count * role_count + len(spec.latent_pairs[0])) + 6 * n
    part_values = 3 * role_count + value_count
    if isinstance(data.values, np.ndarray):
        return step_values, part_values
    part_values += math.ceil(count_device_values(data.values.shape[2], role_count)) + 2 * value_count**2
    if data.missing is not None:
        part_values += 6 * role_count * (spec.feature_count + 1) ** 2
    return step_values + 14 * n**2 + value_count**2 * role_count, part_values


class LatentMoments(NamedTuple):
    """The moments of q(x) that the next E-step needs."""

    mean: Array  # (..., trial, time, latent)
    products: Array  # (..., trial, time, pair): E x[i] x[j], for `ModelSpec.latent_pairs`

    @classmethod
    def from_mean(cls, mean: Array, spec: ModelSpec) -> "LatentMoments":
        i, j = spec.get_constants(mean).latent_pairs
        return cls(mean, mean[..., i] * mean[..., j])


class _EmissionTerms:
    """An emission's quadratic form G, partitioned into the factors of the matrix products."""

    def __init__(self, emission: RegressionPosterior, spec: ModelSpec) -> None:
        G, n = emission.to_quadratic_form(), spec.latent_count
        xp, (i, j) = get_namespace(G), spec.get_constants(G).latent_pairs
        G[..., spec.bias_index, spec.bias_index] -= 2 * emission.log_normaliser
        self.xx = xp.take(G.reshape(*G.shape[:2], -1), i * G.shape[3] + j, axis=2)  # (model, role, pair)
        self.product_weights = (self.xx * ((i == j) / 2 - 1)).mT
        self.xv = -xp.moveaxis(G[..., :n, n:], 1, 3).reshape(len(G), n, -1)  # (model, latent, value × role)
        self.vv = xp.moveaxis(G[..., n:, n:], 1, 3)  # (model, value, value, role)


class _RoleStatistics(NamedTuple):
    sums: Array  # (model, step, value, role)
    gram: Array  # (model, value, value, role)
    transitions: Array
    initial_roles: Array
    bound: Array  # E log p(roles), and the entropy of the roles and the missing features


def _sum_products(left: Array, right: Array) -> Array:
    """Return each model's sum of `left` × `right`."""
    return get_namespace(left).linalg.vecdot(left.reshape(len(left), -1), right.reshape(len(left), -1))


def _flatten_steps(array: Array) -> Array:
    """Return (model, trial, time, ...) as (model, step, ...)."""
    return array.reshape(len(array), array.shape[1] * array.shape[2], *array.shape[3:])


def _join_blocks(*rows: list[Array]) -> Array:
    xp = get_namespace(rows[0][0])
    return xp.concat([xp.concat(row, axis=2) for row in rows], axis=1)


def _add_all(trees: Sequence[Tree]) -> Tree:
    return reduce(partial(map_arrays, lambda total, term: total + term), trees)


class EStep:
    """One E-step. `role_emission`, if given, replaces the emission posterior when roles are inferred.

    `role_callback` receives each tile's role probabilities. `variance` is filled with the latents' variances.
    """

    def __init__(
        self,
        spec: ModelSpec,
        data: DataBatch,
        parameters: ParameterPosterior,
        backend: Backend,
        role_emission: RegressionPosterior | None = None,
        role_callback: RoleCallback | None = None,
        variance: Array | None = None,
    ) -> None:
        self.spec, self.data, self.parameters, self.backend = spec, data, parameters, backend
        self.role_callback, self.variance = role_callback, variance
        self.xp, self.latent_pairs = backend.xp, spec.get_constants(data.values).latent_pairs
        self.step_values, self.part_values = count_working_values(spec, data)
        self.emission_terms = _EmissionTerms(parameters.emission, spec)
        self.role_terms = (
            self.emission_terms if role_emission is None else _EmissionTerms(role_emission, spec)
        )
        n, G = spec.latent_count, parameters.dynamics.to_quadratic_form()  # of (x[t], u[t], 1, x[t+1])
        G0 = parameters.initial_state.to_quadratic_form()  # of (1, x[0])
        self.chain_blocks = self.xp.stack(
            [G0[:, 1:, 1:], G[:, -n:, -n:], G[:, :n, :n], G[:, -n:, :n]], axis=1
        )
        self.input_weights = self.xp.concat([G[:, n:-n, :n], G[:, n:-n, -n:], G0[:, :1, 1:]], axis=1)
        self.control_form, self.initial_constant = G[:, n:-n, n:-n], G0[:, 0, 0]

    def run(self, latents: LatentMoments) -> tuple[SufficientStatistics, LatentMoments, Array]:
        """Return the statistics, the new latents, and each model's ELBO terms of the data."""
        model_count, trial_count, step_count, n = latents.mean.shape
        updated = map_arrays(lambda array: self.backend.zeros(*array.shape), latents)
        step_values, multiple = self.step_values, 1
        if self.backend.library == "torch":  # tiles are a last resort, since each launches its own kernels
            step_values += self.data.values.shape[3] * self.part_values
        elif is_faster_in_lanes(VECTOR_WIDTH, step_count, n):
            multiple = VECTOR_WIDTH
        outputs = map_batches(
            self.backend,
            partial(self._process_trials, latents, updated),
            range(trial_count),
            item_values=model_count * step_count * step_values,
            multiple=multiple,
        )
        statistics, bounds = zip(*outputs, strict=True)
        return _add_all(statistics), updated, _add_all(bounds)

    def _process_trials(
        self, latents: LatentMoments, updated: LatentMoments, trial_range: range
    ) -> tuple[SufficientStatistics, Array]:
        spec, terms, n, (i, j) = self.spec, self.emission_terms, self.spec.latent_count, self.latent_pairs
        trials = slice(trial_range.start, trial_range.stop)
        time = slice(max(1, int(self.data.trial_lengths[:, trials].max())))
        roles = self._infer_roles(map_arrays(lambda array: array[:, trials, time], latents), trials, time)

        shape = len(roles.sums), len(trial_range), time.stop
        counts, sums = roles.sums[:, :, spec.regressor_count], roles.sums.reshape(*roles.sums.shape[:2], -1)
        J, h = (counts @ terms.xx).reshape(*shape, len(i)), (sums @ terms.xv.mT).reshape(*shape, n)
        chain, dynamics, initial_state, bound = self._infer_latents(J, h, trials, time)
        updated.mean[:, trials, time], updated.products[:, trials, time] = chain.mean, chain.products
        if self.variance is not None:
            self.variance[:, trials, time] = chain.variance

        size = n + roles.gram.shape[1]
        emission = self.backend.zeros(shape[0], spec.role_count, size, size)
        emission[..., i, j] = emission[..., j, i] = counts.mT @ _flatten_steps(chain.products)
        cross = (_flatten_steps(chain.mean).mT @ sums).reshape(shape[0], n, -1, spec.role_count)
        emission[..., :n, n:] = cross = self.xp.moveaxis(cross, 3, 1)
        emission[..., n:, :n] = cross.mT
        emission[..., n:, n:] = roles.gram.swapaxes(1, 3)
        statistics = SufficientStatistics(
            emission, dynamics, initial_state, roles.transitions, roles.initial_roles
        )
        return statistics, bound + roles.bound - _sum_products(roles.gram, terms.vv) / 2

    def _infer_roles(self, latents: LatentMoments, trials: slice, time: slice) -> _RoleStatistics:
        terms, (mean, products) = self.role_terms, map(_flatten_steps, latents)
        linear_term = (mean @ terms.xv).reshape(*mean.shape[:2], -1, self.spec.role_count)
        linear_term[:, :, self.spec.regressor_count] += products @ terms.product_weights
        tiles = map_batches(
            self.backend,
            lambda parts: self._process_tile(linear_term, (trials, time, slice(parts.start, parts.stop))),
            range(self.data.values.shape[3]),
            item_values=math.prod(mean.shape[:2]) * self.part_values,
            multiple=MIN_TILE_WIDTH,
        )
        if self.spec.settings.transitions == "shared":
            return _add_all(tiles)
        totals = _add_all([tile._replace(transitions=None) for tile in tiles])
        return totals._replace(transitions=self.xp.concat([tile.transitions for tile in tiles], axis=1))

    def _process_tile(self, linear_term: Array, index: tuple[slice, slice, slice]) -> _RoleStatistics:
        (trials, time, parts), G, settings = index, self.role_terms.vv, self.spec.settings
        log_initial = self.parameters.initial_roles.expected_log
        log_transition = self.parameters.transitions.expected_log
        if settings.transitions == "per_part":
            log_transition = log_transition[:, parts]
        values, is_valid = _flatten_steps(self.data.values[:, *index]), self.data.is_valid[:, trials, time]

        log_likelihood, marginalizer = evaluate_quadratic_forms(values, linear_term, G), None
        if self.data.missing is not None:
            missing = _flatten_steps(self.data.missing[:, *index])
            marginalizer_class = CompiledMarginalizer if self.xp is np else Marginalizer
            marginalizer = marginalizer_class(values, missing, G, linear_term)
            marginalizer.correct_log_likelihood(log_likelihood)
        if (tempering := settings.tempering) != 1:
            log_likelihood *= tempering

        probability, transitions, log_normaliser = smooth_hidden_states(
            log_likelihood.reshape(len(G), *is_valid.shape[1:], *log_likelihood.shape[2:]),
            is_valid,
            tempering * log_initial,
            tempering * log_transition,
        )
        if self.role_callback:
            self.role_callback(index, probability)
        initial_roles, probability = probability[:, :, 0].sum(axis=(1, 2)), _flatten_steps(probability)
        bound = log_normaliser - _sum_products(probability, log_likelihood)
        if tempering != 1:
            for counts, log_weights in ((transitions, log_transition), (initial_roles, log_initial)):
                bound += (1 - tempering) * _sum_products(counts, self.xp.nan_to_num(log_weights, neginf=0.0))

        sums, gram = sum_weighted_moments(values, probability)
        if marginalizer:
            bound += marginalizer.correct_moments(probability, sums, gram)
        return _RoleStatistics(sums, gram, transitions, initial_roles, bound)

    def _infer_latents(
        self, J: Array, shift: Array, trials: slice, time: slice
    ) -> tuple[ChainPosterior, Array, Array, Array]:
        """Return q(x), the Gram matrices of the dynamics and the initial state, and their ELBO terms.

        The parts' evidence is exp(shiftᵀx − ½ xᵀJx), with J given at `latent_pairs`. `shift` is overwritten.
        """
        xp, n, is_valid = self.xp, self.spec.latent_count, self.data.is_valid[:, trials, time]
        inputs = _flatten_steps(self.data.chain_inputs[:, trials, time])
        shift -= (inputs @ self.input_weights).reshape(shift.shape)
        chain = solve_chains(self.chain_blocks, J, self.latent_pairs, shift, is_valid)

        first, total, last, cross = chain.moment_sums.swapaxes(0, 1)
        input_cross, count = inputs.mT @ _flatten_steps(chain.mean), self.spec.control_count + 1
        ux, u_next, first_mean = input_cross[:, :count], input_cross[:, count:-1], input_cross[:, -1:]
        input_gram = xp.broadcast_to(inputs.mT @ inputs, (len(shift), 2 * count + 1, 2 * count + 1))
        control_gram = input_gram[:, :count, :count]
        dynamics_gram = _join_blocks(
            [total - last, ux.mT, cross.mT], [ux, control_gram, u_next], [cross, u_next.mT, total - first]
        )
        initial_gram = _join_blocks([input_gram[:, -1:, -1:], first_mean], [first_mean.mT, first])

        transition_count, trial_count = control_gram[:, -1, -1], initial_gram[:, 0, 0]
        bound = (
            _sum_products(shift, chain.mean)
            - chain.log_determinant
            + n * math.log(2 * math.pi) * (transition_count + trial_count)
            - _sum_products(control_gram, self.control_form)
            - trial_count * self.initial_constant
        ) / 2
        bound += transition_count * self.parameters.dynamics.log_normaliser
        bound += trial_count * self.parameters.initial_state.log_normaliser
        return chain, dynamics_gram, initial_gram, bound
