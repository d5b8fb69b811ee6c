"""Permutations of classes: the canonical order under the model's symmetries, and the alignment of labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from workbench.dmbd.parameters import ModelSpec, SufficientStatistics

_MIN_SIZE_RATIO = 1.5


def _expand_object_order(object_order: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], (2 * object_order[:, None] + [1, 2]).ravel()])


def compute_canonical_order(spec: ModelSpec, statistics: SufficientStatistics) -> np.ndarray:
    """Return the class indices in canonical order.

    Several objects are sorted by decreasing occupancy. With one, the environment is whichever of classes
    0 and 2 has `_MIN_SIZE_RATIO` times the other's occupancy, or else the class with the
    lower mean in the first feature
    that separates them.
    """
    structure, settings, bias_index = spec.structure, spec.settings, spec.bias_index
    totals = structure.membership.T @ statistics.emission[:, bias_index, bias_index:]
    occupancy = totals[:, 0]
    if structure.object_count > 1:
        return _expand_object_order(np.argsort(-(occupancy[1::2] + occupancy[2::2]).round(3), kind="stable"))
    should_swap = occupancy[2] > occupancy[0]
    if max(occupancy[0], occupancy[2]) < _MIN_SIZE_RATIO * min(occupancy[0], occupancy[2]):
        mean_difference = totals[2, 1:] / occupancy[2] - totals[0, 1:] / occupancy[0]
        should_swap = (
            mean_difference[np.argmax(np.abs(mean_difference) >= np.abs(mean_difference).max() / 2)] < 0
        )
    symmetric = settings.roles[0] == settings.roles[2] and settings.latents[0] == settings.latents[2]
    return np.array([2, 1, 0] if should_swap and symmetric else [0, 1, 2])


def sort_members(member_class: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the indices of the roles or latents of each of `classes` in turn."""
    return np.concatenate([np.flatnonzero(member_class == class_index) for class_index in classes])


def align_labels(labels: np.ndarray, reference: np.ndarray, class_count: int) -> np.ndarray:
    """Return `labels` under the permutation of classes that best matches `reference`. −1 is padding."""
    is_valid = reference >= 0
    confusion = np.bincount(
        labels[is_valid].astype(int) * class_count + reference[is_valid], minlength=class_count**2
    )
    mapping = linear_sum_assignment(confusion.reshape(class_count, class_count), maximize=True)[1]
    return np.append(mapping, -1).astype(labels.dtype)[labels]
