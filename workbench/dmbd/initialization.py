"""Initialisation, split-merge proposals, and projection of an unconstrained fit on the blanket structure."""

import numpy as np

from workbench.dmbd.data import StandardizedData
from workbench.dmbd.parameters import ModelSpec, SufficientStatistics

_CANDIDATE_COUNT = 2000
_PSEUDO_SAMPLES = 100.0
_LATENT_AUTOCORRELATION = 0.9
_PERMUTATION_COUNT = 20


def _sample_kmeans_plus_plus(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` of `points`, sampled by k-means++."""
    centres, distance = [], np.full(len(points), np.inf)
    for _ in range(count):
        weight = np.minimum(distance, 4 * points.shape[1]) + 1e-9  # capped, to limit outliers
        centres.append(points[rng.choice(len(points), p=weight / weight.sum())])
        distance = np.minimum(distance, np.square(points - centres[-1]).sum(axis=1))
    return np.array(centres)


def initialize_statistics(
    spec: ModelSpec, data: StandardizedData, mean_scale: float, rng: np.random.Generator
) -> SufficientStatistics:
    """Return the statistics of pseudo-data. Role means are `mean_scale` times k-means++ centres."""
    n, role_count, bias_index = spec.latent_count, spec.role_count, spec.bias_index
    rows = data.values.reshape(-1, data.values.shape[3])
    candidates = rng.choice(data.present_rows, _CANDIDATE_COUNT)
    points = rows[candidates, spec.regressor_count + 1 :]
    emission_mask = spec.structure.emission_mask[:, None]
    mixing = np.tile(np.eye(bias_index + 1 + spec.feature_count), (role_count, 1, 1))
    mixing[:, bias_index + 1 :, :n] = rng.standard_normal((role_count, spec.feature_count, n)) * emission_mask
    mixing[:, bias_index + 1 :, :n] /= np.sqrt(4 * np.maximum(emission_mask.sum(axis=2, keepdims=True), 1))
    mixing[:, bias_index + 1 :, bias_index] = mean_scale * _sample_kmeans_plus_plus(points, role_count, rng)
    mixing[:, bias_index + 1 :, bias_index + 1 :] *= 0.7
    dynamics = np.eye(2 * n + spec.control_count + 1)
    dynamics[:n, -n:] = dynamics[-n:, :n] = _LATENT_AUTOCORRELATION * np.eye(n)
    matrix_count = data.values.shape[2] if spec.settings.transitions == "per_part" else 1
    emission, dynamics, initial_state = (
        _PSEUDO_SAMPLES * gram for gram in (mixing @ mixing.mT, dynamics, np.eye(n + 1))
    )
    return SufficientStatistics(
        emission,
        dynamics,
        initial_state,
        spec.make_sticky_counts(np.empty((matrix_count, role_count, role_count))),
        np.zeros(role_count),
    )


def merge_and_split(
    spec: ModelSpec, statistics: SufficientStatistics, rng: np.random.Generator
) -> SufficientStatistics:
    """Merge two similar roles, and use the freed index to split a large, high-variance role."""
    gram, bias_index, feature_count = statistics.emission.copy(), spec.bias_index, spec.feature_count

    def compute_gaussian_cost(sums: np.ndarray) -> np.ndarray:
        count, total = sums[..., :1, :1] + 1, sums[..., 1:, :1]
        cov = (sums[..., 1:, 1:] - total * total.mT / count + 0.1 * np.eye(feature_count)) / count
        return count[..., 0, 0] * np.linalg.slogdet(cov)[1]

    marginal_gram = gram[:, bias_index:, bias_index:]
    merge_cost = np.abs(
        compute_gaussian_cost(marginal_gram[:, None] + marginal_gram)
        - compute_gaussian_cost(marginal_gram)
        - compute_gaussian_cost(marginal_gram)[:, None]
    )
    merge_cost = merge_cost * rng.lognormal(0, 0.5, merge_cost.shape) + np.diag(
        np.full(len(marginal_gram), np.inf)
    )
    merged_role, freed_role = divmod(int(merge_cost.argmin()), len(marginal_gram))
    noise_log_det = -np.linalg.slogdet(spec.compute_emission_posterior(statistics).precision)[1]
    split_score = (
        gram[:, bias_index, bias_index]
        * (noise_log_det - noise_log_det.min() + 0.1)
        * rng.lognormal(0, 0.3, len(marginal_gram))
    )
    split_score[freed_role] = -1
    gram[merged_role] += gram[freed_role]
    split_role, perturbation = split_score.argmax(), np.zeros(gram.shape[1:])
    perturbation[bias_index + 1 :] = rng.normal(
        0, 0.3 / np.sqrt(len(perturbation)), (feature_count, len(perturbation))
    )
    split_maps = np.eye(len(perturbation)) + np.stack([perturbation, -perturbation])
    gram[[split_role, freed_role]] = split_maps @ gram[split_role] @ split_maps.mT / 2
    return statistics._replace(emission=gram, initial_roles=np.zeros(len(marginal_gram)))


def arrange_roles(affinity: np.ndarray, violations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the role order that minimises the violated affinity, by pairwise swaps from random orders.

    Both arrays are symmetric and (term, role, role). `violations` is 1 where an affinity counts as a cost.
    """
    role_count = affinity.shape[1]
    affinity = affinity * (1 - np.eye(role_count))
    orders = np.array([rng.permutation(role_count) for _ in range(_PERMUTATION_COUNT)])
    total_costs, active = np.empty(len(orders)), np.arange(len(orders))
    while len(active):
        permuted = affinity[:, orders[active, :, None], orders[active, None]]
        cost = (violations[:, None] @ permuted).sum(axis=0)  # [·, i, j]: of moving role j to index i
        diagonal = cost.diagonal(0, 1, 2)
        total_costs[active] = diagonal.sum(axis=1)
        cost_change = cost + cost.mT - diagonal[:, None] - diagonal[..., None]
        cost_change += 2 * (violations[:, None] * permuted).sum(axis=0)
        # Rounded, so that tie-breaking does not depend on the data's units.
        cost_change = cost_change.reshape(len(active), -1).round(4)
        is_improved = cost_change.min(axis=1) <= -1e-3
        active, (i, j) = active[is_improved], np.divmod(cost_change[is_improved].argmin(axis=1), role_count)
        orders[active, i], orders[active, j] = orders[active, j], orders[active, i]
    return orders[np.argmax(total_costs < total_costs.min() + 1e-3)]


def impose_blanket(
    unconstrained: ModelSpec, spec: ModelSpec, statistics: SufficientStatistics, rng: np.random.Generator
) -> tuple[SufficientStatistics, np.ndarray]:
    """Assign an unconstrained fit's roles to classes, with principal components as each class's latents.

    The assignment avoids forbidden transitions, and groups roles that load on the same latents.
    Return the transformed statistics, and the matrix that maps the old latents to the new.
    """
    structure, n, bias_index = spec.structure, spec.latent_count, spec.bias_index
    emission, total = unconstrained.compute_emission_posterior(statistics), statistics.emission.sum(axis=0)
    centre = total[:n, bias_index] / total[bias_index, bias_index] * spec.settings.emission_bias
    cholesky_factor = np.linalg.cholesky(
        total[:n, :n] / total[bias_index, bias_index] - np.outer(centre, centre) + 1e-9 * np.eye(n)
    )
    C, weight = emission.mean[..., :n] @ cholesky_factor, statistics.emission[:, bias_index, bias_index]
    information = weight[:, None, None] * C.mT @ emission.precision @ C

    normalized_information = information.reshape(spec.role_count, -1)
    normalized_information = normalized_information / (
        np.linalg.norm(normalized_information, axis=1, keepdims=True) + 1e-9
    )
    transition_counts = statistics.transitions.sum(axis=0)
    mean_count = (transition_counts.sum() - transition_counts.trace()) / spec.role_count**2 + 1
    similarity = 2 * mean_count * normalized_information @ normalized_information.T
    affinity = np.stack([transition_counts + transition_counts.T + similarity, similarity])
    different_class = structure.role_class[:, None] != structure.role_class
    order = arrange_roles(
        affinity, np.stack([~structure.transition_mask, different_class]).astype(float), rng
    )

    mapping = np.empty((n, n))
    for class_index in np.unique(structure.latent_class):
        rows = structure.latent_class == class_index
        class_information = information[order[structure.role_class == class_index]].sum(axis=0)
        # Directions in the null space of the class's information are chosen at random.
        random_matrix = rng.standard_normal((n, n))
        directions = np.linalg.eigh(
            class_information
            + 1e-6 * (class_information.trace() + 1) / n**2 * random_matrix @ random_matrix.T
        )[1]
        directions *= np.sign(random_matrix[0] @ directions)
        mapping[rows] = np.linalg.solve(cholesky_factor.T, directions[:, ::-1][:, : rows.sum()]).T
    return statistics.reparameterize(order, mapping), mapping
