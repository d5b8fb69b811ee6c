"""The sufficient statistics, and the M-step: the posterior over the parameters that they determine.

Statistics and posteriors are NumPy arrays or torch tensors, and may have a leading model axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.dmbd.conjugate import (
    DirichletPosterior,
    RegressionDesign,
    RegressionPosterior,
    RegressionPrior,
    fit_dirichlet,
    fit_regression,
)
from workbench.dmbd.settings import Settings
from workbench.dmbd.structure import Structure
from workbench.inference.array_trees import map_arrays

# These apply to standardised data. Changing one changes the meaning of stored statistics.
EMISSION_PRIOR = RegressionPrior(ridge_penalty=0.1, variance=0.1)
DYNAMICS_PRIOR = RegressionPrior(ridge_penalty=0.1, variance=0.1)
INITIAL_STATE_PRIOR = RegressionPrior(ridge_penalty=1.0, variance=1.0)
SWITCH_PRIOR, STAY_PRIOR, INITIAL_ROLE_PRIOR = 0.5, 2.0, 1.0
_STICKY_PROBABILITY, _STICKY_COUNT = 0.95, 1e4

# The names of the fields of SufficientStatistics in results and checkpoints.
STORED_STATISTIC_NAMES = ("emission", "dynamics", "start", "moves", "first_roles")


class SufficientStatistics(NamedTuple):
    """Expected sums over the data. The first three are Gram matrices."""

    emission: Array  # (role, ·, ·) of (x, r, 1, y), weighted by the role's probability
    dynamics: Array  # of (x[t], u[t], 1, x[t+1])
    initial_state: Array  # of (1, x[0])
    transitions: Array  # (part or 1, role, role)
    initial_roles: Array  # (role,)

    def add_weighted(
        self, weight: float, other: "SufficientStatistics", other_weight: float
    ) -> "SufficientStatistics":
        """Return `weight` times these statistics plus `other_weight` times `other`."""
        return map_arrays(lambda a, b: weight * a + other_weight * b, self, other)

    def reparameterize(self, role_order: np.ndarray, latent_map: np.ndarray) -> "SufficientStatistics":
        """Return one model's statistics with roles in `role_order`, and x replaced by `latent_map @ x`."""
        n = len(latent_map)

        def transform_gram(gram: np.ndarray, *offsets: int) -> np.ndarray:
            matrix = np.eye(gram.shape[-1])
            for offset in offsets:
                matrix[offset : offset + n, offset : offset + n] = latent_map
            return matrix @ gram @ matrix.T

        return SufficientStatistics(
            transform_gram(self.emission[role_order], 0),
            transform_gram(self.dynamics, 0, len(self.dynamics) - n),
            transform_gram(self.initial_state, 1),
            self.transitions[:, role_order][:, :, role_order],
            self.initial_roles[role_order],
        )


class ParameterPosterior(NamedTuple):
    emission: RegressionPosterior
    dynamics: RegressionPosterior
    initial_state: RegressionPosterior
    transitions: DirichletPosterior
    initial_roles: DirichletPosterior

    @property
    def kl_divergence(self) -> Array:
        emission, dynamics, initial_state, transitions, initial_roles = (f.kl_divergence for f in self)
        return (
            emission.sum(axis=-1) + dynamics + initial_state + transitions.sum(axis=(-2, -1)) + initial_roles
        )


class ModelConstants(NamedTuple):
    """The arrays that follow from a structure."""

    latent_pairs: Array  # (2, pair)
    emission: RegressionDesign
    marginal_emission: RegressionDesign  # without the latents
    dynamics: RegressionDesign
    initial_state: RegressionDesign
    transition_prior: Array
    initial_role_prior: Array
    sticky_counts: Array  # transition counts that favour self-transitions, and are otherwise uniform


class ModelSpec:
    """A structure, its dimensions and its priors, which map statistics to a parameter posterior."""

    def __init__(
        self,
        structure: Structure,
        settings: Settings,
        feature_count: int,
        control_count: int,
        regressor_count: int,
    ) -> None:
        self.structure, self.settings, self.latent_pairs = structure, settings, structure.get_latent_pairs()
        self.column_counts = feature_count, control_count, regressor_count
        self.feature_count, self.control_count, self.regressor_count = self.column_counts
        self.role_count, self.latent_count = structure.emission_mask.shape
        self.bias_index = self.latent_count + regressor_count  # in the emission's Gram matrix
        self._constants: dict[Any, ModelConstants] = {}

    @classmethod
    def from_settings(cls, settings: Settings, column_counts: Sequence[int]) -> "ModelSpec":
        structure = Structure.from_counts(settings.roles, settings.latents, settings.objects)
        return cls(structure, settings, *column_counts)

    def build_constants(self) -> ModelConstants:
        structure, settings, n = self.structure, self.settings, self.latent_count

        def append_inputs(latent_mask: np.ndarray, input_count: int, has_bias: bool) -> np.ndarray:
            return np.hstack([latent_mask, np.tile([True] * input_count + [has_bias], (len(latent_mask), 1))])

        def build_single_group(allowed_inputs: np.ndarray, output_count: int) -> RegressionDesign:
            return RegressionDesign.from_masks(allowed_inputs[..., None, :], *np.zeros((2, output_count)))

        emission_inputs = append_inputs(structure.emission_mask, self.regressor_count, settings.emission_bias)
        dynamics_masks, dynamics_group = np.unique(structure.dynamics_mask, axis=0, return_inverse=True)
        switch_probability = (1 - _STICKY_PROBABILITY) / self.role_count
        return ModelConstants(
            np.stack(self.latent_pairs),
            build_single_group(emission_inputs, self.feature_count),
            build_single_group(np.arange(self.bias_index + 1) >= n, self.feature_count),
            RegressionDesign.from_masks(
                append_inputs(dynamics_masks, self.control_count, settings.dynamics_bias),
                dynamics_group,
                structure.latent_class if settings.latent_noise == "shared" else np.arange(n),
            ),
            build_single_group(np.ones(1), n),
            np.where(np.eye(self.role_count), STAY_PRIOR, SWITCH_PRIOR * structure.transition_mask),
            np.full(self.role_count, INITIAL_ROLE_PRIOR),
            _STICKY_COUNT * (_STICKY_PROBABILITY * np.eye(self.role_count) + switch_probability),
        )

    def get_constants(self, reference: Array) -> ModelConstants:
        """Return the constants in the library and on the device of `reference`, to which they move once."""
        if (device := reference.device) not in self._constants:
            xp = get_namespace(reference)
            self._constants[device] = map_arrays(
                lambda array: xp.asarray(array, device=device), self.build_constants()
            )
        return self._constants[device]

    def remove_constraints(self, matrices: str = "ACP") -> "ModelSpec":
        return ModelSpec(self.structure.remove_constraints(matrices), self.settings, *self.column_counts)

    # `padding.PaddedSpec` overrides these four. `pad` and `crop` take one model's statistics, on the host.
    @property
    def unpadded(self) -> "ModelSpec":
        return self

    def pad(self, statistics: SufficientStatistics) -> SufficientStatistics:
        return statistics

    def crop(self, statistics: SufficientStatistics) -> SufficientStatistics:
        return statistics

    def join(self, specs: Sequence["ModelSpec"]) -> "ModelSpec":
        """Return the specification of a batch of models, the first of which has this one."""
        return self

    def make_sticky_counts(self, transitions: Array) -> Array:
        """Return `sticky_counts` in the shape of `transitions`."""
        return (
            get_namespace(transitions).zeros_like(transitions) + self.get_constants(transitions).sticky_counts
        )

    def compute_emission_posterior(
        self, statistics: SufficientStatistics, *, use_latents: bool = True
    ) -> RegressionPosterior:
        """Return the emission posterior. Without `use_latents`, y is regressed on r and 1 alone."""
        gram, constants = statistics.emission, self.get_constants(statistics.emission)
        design = constants.emission if use_latents else constants.marginal_emission
        counts, added_variance = gram[..., self.bias_index, self.bias_index], self.settings.noise_floor**2
        return fit_regression(gram, counts, design, EMISSION_PRIOR, added_variance)

    def compute_posterior(self, statistics: SufficientStatistics) -> ParameterPosterior:
        _, dynamics, initial_state, transitions, initial_roles = statistics
        constants, bias_index = self.get_constants(dynamics), self.latent_count + self.control_count
        return ParameterPosterior(
            self.compute_emission_posterior(statistics),
            fit_regression(
                dynamics, dynamics[..., bias_index, bias_index], constants.dynamics, DYNAMICS_PRIOR
            ),
            fit_regression(
                initial_state, initial_state[..., 0, 0], constants.initial_state, INITIAL_STATE_PRIOR
            ),
            fit_dirichlet(transitions, constants.transition_prior),
            fit_dirichlet(initial_roles, constants.initial_role_prior),
        )
