"""The tree of classes, and the masks that it imposes on the dynamics, emissions and transitions.

Class 0 is the environment; 2n − 1 is the boundary and 2n the interior of object n.
"""

from typing import Any, NamedTuple

import numpy as np

CLASS_KINDS = ("environment", "boundary", "interior")


class Structure(NamedTuple):
    role_class: np.ndarray  # (role,)
    latent_class: np.ndarray  # (latent,)
    dynamics_mask: np.ndarray  # (latent, latent): the non-zeros of A
    emission_mask: np.ndarray  # (role, latent): the non-zero columns of C
    transition_mask: np.ndarray  # (role, role): the non-zeros of P
    object_count: int

    @classmethod
    def from_counts(
        cls, role_counts: tuple[int, ...], latent_counts: tuple[int, ...], object_count: int
    ) -> "Structure":
        classes = np.arange(1 + 2 * object_count)
        role_class, latent_class = (
            np.repeat(classes, [n[0], *n[1:] * object_count]) for n in (role_counts, latent_counts)
        )
        boundaries = classes[1::2]
        adjacency = np.eye(len(classes), dtype=bool)
        adjacency[0, boundaries] = adjacency[boundaries, boundaries + 1] = True
        adjacency |= adjacency.T
        allowed_transitions = adjacency.copy()
        if role_counts[0] == 0:  # otherwise no part could change object
            allowed_transitions[np.ix_(boundaries, boundaries)] = True
        dynamics_mask = adjacency[np.ix_(latent_class, latent_class)]
        transition_mask = allowed_transitions[np.ix_(role_class, role_class)]
        return cls(
            role_class,
            latent_class,
            dynamics_mask,
            role_class[:, None] == latent_class,
            transition_mask,
            object_count,
        )

    def remove_constraints(self, matrices: str = "ACP") -> "Structure":
        """Return the structure without the zeros in `matrices`."""
        fields = {"A": "dynamics_mask", "C": "emission_mask", "P": "transition_mask"}
        masks: dict[str, Any] = {fields[name]: np.ones_like(getattr(self, fields[name])) for name in matrices}
        return self._replace(**masks)

    @property
    def class_count(self) -> int:
        return 1 + 2 * self.object_count

    @property
    def membership(self) -> np.ndarray:
        """The one-hot (role, class) matrix."""
        return np.eye(self.class_count)[self.role_class]

    def get_latent_pairs(self) -> tuple[np.ndarray, ...]:
        """Return the pairs i ≤ j of latents that some role loads on: the entries of Cov(x) that roles use."""
        return np.nonzero(np.triu(self.emission_mask.T @ self.emission_mask))


def get_class_names(object_count: int) -> list[str]:
    if object_count == 1:
        return list(CLASS_KINDS)
    return [CLASS_KINDS[0], *(f"{kind} {n}" for n in range(1, object_count + 1) for kind in CLASS_KINDS[1:])]
