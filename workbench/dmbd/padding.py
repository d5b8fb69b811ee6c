"""Models of different sizes, padded to the largest, so that a device can fit them as one batch.

A padding role is never entered. A padding latent is white noise that nothing reads. Neither adds to the ELBO.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.dmbd.conjugate import RegressionDesign
from workbench.dmbd.parameters import STAY_PRIOR, ModelConstants, ModelSpec, SufficientStatistics
from workbench.dmbd.structure import Structure
from workbench.inference.array_trees import map_arrays


def pad_array(array: np.ndarray, shape: Sequence[int], value: float = 0) -> np.ndarray:
    """Return `array` with `value` appended along each axis, up to `shape`."""
    return np.pad(array, [(0, extra) for extra in np.subtract(shape, array.shape)], constant_values=value)


class PaddedSpec(ModelSpec):
    """A batch of `members` in the sizes of `envelope`. Its constants have a model axis."""

    def __init__(self, members: tuple[ModelSpec, ...], envelope: Structure) -> None:
        first, self.members = members[0], members
        super().__init__(envelope, first.settings, *first.column_counts)

    @property
    def unpadded(self) -> ModelSpec:
        (member,) = self.members
        return member

    def remove_constraints(self, matrices: str = "ACP") -> "PaddedSpec":
        members = tuple(member.remove_constraints(matrices) for member in self.members)
        return PaddedSpec(members, self.structure.remove_constraints(matrices))

    def join(self, specs: Sequence[ModelSpec]) -> ModelSpec:
        return _join_specs(*specs)

    def _insert_latents(self, array: np.ndarray, latent_count: int) -> np.ndarray:
        """Return square matrices with the padding inserted after their first `latent_count` indices."""
        for axis in (-2, -1):
            array = np.insert(array, [latent_count] * (self.latent_count - latent_count), 0, axis)
        return array

    def pad(self, statistics: SufficientStatistics) -> SufficientStatistics:
        (emission, dynamics, initial_state, transitions, initial_roles), n = (
            statistics,
            self.unpadded.latent_count,
        )
        emission, role_count = self._insert_latents(emission, n), self.role_count
        return SufficientStatistics(
            pad_array(emission, (role_count, *emission.shape[1:])),
            pad_array(
                self._insert_latents(dynamics, n), [2 * self.latent_count + self.control_count + 1] * 2
            ),
            pad_array(initial_state, [self.latent_count + 1] * 2),
            pad_array(transitions, (len(transitions), role_count, role_count)),
            pad_array(initial_roles, [role_count]),
        )

    def crop(self, statistics: SufficientStatistics) -> SufficientStatistics:
        emission, dynamics, initial_state, transitions, initial_roles = statistics
        n, roles = self.unpadded.latent_count, slice(self.unpadded.role_count)

        def remove_latents(gram: np.ndarray, stop: int) -> np.ndarray:
            index = np.r_[:n, self.latent_count : stop]
            return gram[..., index[:, None], index]

        return SufficientStatistics(
            remove_latents(emission[roles], emission.shape[2]),
            remove_latents(dynamics, len(dynamics) - self.latent_count + n),
            initial_state[: n + 1, : n + 1],
            transitions[:, roles, roles],
            initial_roles[roles],
        )

    def _pad_outputs(self, design: RegressionDesign, input_mask: np.ndarray) -> RegressionDesign:
        """Pad a regression of the latents. It has at most one group of outputs for each latent."""
        n = self.latent_count
        return RegressionDesign(
            pad_array(input_mask, (n, *input_mask.shape[1:])),
            pad_array(design.membership, (n, n)),
            pad_array(design.noise_mask, (n, n)),
            pad_array(design.prior_dof, [n], 2),
            pad_array(design.index_in_block, [n]),
        )

    def _pad_constants(self, member: ModelSpec) -> tuple[Any, ...]:
        constants, n, role_count = member.build_constants(), member.latent_count, self.role_count
        emission_mask = self._insert_latents(constants.emission.input_mask, n)
        transition_prior = pad_array(constants.transition_prior, [role_count] * 2)
        np.fill_diagonal(transition_prior, STAY_PRIOR)  # a row of zeros would have no mean
        return (
            pad_array(emission_mask, (role_count, *emission_mask.shape[1:])),
            self._pad_outputs(constants.dynamics, self._insert_latents(constants.dynamics.input_mask, n)),
            self._pad_outputs(constants.initial_state, constants.initial_state.input_mask),
            transition_prior[None],
            pad_array(constants.initial_role_prior, [role_count]),
            pad_array(constants.sticky_counts, [role_count] * 2)[None],
        )

    def build_constants(self) -> ModelConstants:
        shared, fields = super().build_constants(), zip(*map(self._pad_constants, self.members), strict=True)
        emission_mask, dynamics, *others = (map_arrays(lambda *x: np.stack(x), *trees) for trees in fields)
        group_count = dynamics.membership.any(axis=(0, 2)).sum()
        dynamics = dynamics._replace(
            input_mask=dynamics.input_mask[:, :group_count], membership=dynamics.membership[:, :group_count]
        )
        emission = shared.emission._replace(input_mask=emission_mask)
        return ModelConstants(shared.latent_pairs, emission, shared.marginal_emission, dynamics, *others)


@lru_cache(maxsize=8)  # the batch changes only when a restart converges
def _join_specs(*specs: PaddedSpec) -> PaddedSpec:
    return PaddedSpec(tuple(spec.unpadded for spec in specs), specs[0].structure)


def pad_specs(specs: Sequence[ModelSpec]) -> list[PaddedSpec]:
    """Return each of `specs`, which differ only in their sizes, padded to the largest."""
    role_count, n = shape = np.max([spec.structure.emission_mask.shape for spec in specs], axis=0)
    # Only the shapes matter, and the pairs of latents that some role loads on.
    envelope = Structure.from_counts((role_count, 0, 0), (n, 0, 0), 0)._replace(
        emission_mask=np.any([pad_array(spec.structure.emission_mask, shape) for spec in specs], axis=0)
    )
    return [PaddedSpec((spec,), envelope) for spec in specs]
