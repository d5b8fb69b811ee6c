"""Labels, latents and predictions, as labelled arrays."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.backend import Array, to_numpy
from workbench.core.recording import get_valid_step_mask
from workbench.dmbd.batching import concatenate_models
from workbench.dmbd.data import RawData
from workbench.dmbd.e_step import LatentMoments
from workbench.dmbd.parameters import ModelSpec
from workbench.dmbd.problem import Fit, InferenceProblem, to_host
from workbench.dmbd.restarts import Restart
from workbench.dmbd.structure import get_class_names
from workbench.dmbd.symmetry import align_labels, compute_canonical_order, sort_members
from workbench.inference.array_trees import map_arrays

PART_DIMS = ("trial", "time", "channel")
_LATENT_DIMS = ("trial", "time", "latent")
_PREVIEW_STEPS, _PREVIEW_PARTS = 200, 250


def sort_classes(spec: ModelSpec, fit: Fit) -> Fit:
    """Return the same fit, on the host, with its classes in canonical order."""
    (statistics, latents), structure = fit, spec.structure
    classes = compute_canonical_order(spec, statistics)
    role_order, latent_order = (
        sort_members(member_classes, classes)
        for member_classes in (structure.role_class, structure.latent_class)
    )
    (i, j), pair_index = spec.latent_pairs, np.zeros((spec.latent_count, spec.latent_count), int)
    pair_index[i, j] = pair_index[j, i] = np.arange(len(i))
    latents = LatentMoments(
        latents.mean[..., latent_order], latents.products[..., pair_index[latent_order[i], latent_order[j]]]
    )
    return Fit(statistics.reparameterize(role_order, np.eye(spec.latent_count)[latent_order]), latents)


def _sum_roles(probability: Array, membership: Array) -> Array:
    """Return the probability of each class."""
    return (probability.reshape(-1, len(membership)) @ membership).reshape(*probability.shape[:-1], -1)


def _compute_hard_labels(problem: InferenceProblem, restarts: list[Restart]) -> tuple[np.ndarray, np.ndarray]:
    """Return each restart's most probable class of each part at each step, and its ELBO of all the data."""
    xp, membership = problem.backend.xp, problem.backend.array(problem.spec.structure.membership)
    label = np.zeros((len(restarts), *problem.data.values.shape[:3]), np.int8)

    def store_labels(index: Any, probability: Array) -> None:
        class_probability = xp.astype(_sum_roles(probability, membership), xp.float32)
        label[:, *index] = to_numpy(xp.astype(class_probability.argmax(axis=4), xp.int8))

    fit = concatenate_models([restart.fit for restart in restarts])
    elbo = problem.run_e_step(fit, role_callback=store_labels)[1]
    label[:, ~get_valid_step_mask(problem.data.trial_lengths, label.shape[2])] = -1
    return label, to_numpy(elbo)


def build_labels(problem: InferenceProblem, fit: Fit) -> xr.Dataset:
    """Return one model's posterior over labels and latents. On padding, labels are −1 and the rest is NaN."""
    structure, data, backend = problem.spec.structure, problem.data, problem.backend
    shape, membership = data.values.shape[:3], backend.array(structure.membership)
    role_probability, class_probability = (np.zeros((*shape, size), np.float32) for size in membership.shape)
    variance = backend.zeros(*fit.latents.mean.shape)

    def store_probability(index: Any, probability: Array) -> None:
        role_probability[index] = to_host(probability)
        class_probability[index] = to_host(_sum_roles(probability, membership))

    fit = problem.run_e_step(fit, role_callback=store_probability, variance=variance)[0]
    mean, variance = to_host(fit.latents.mean), to_host(variance)
    object_probability = np.concatenate(
        [class_probability[..., :1], class_probability[..., 1::2] + class_probability[..., 2::2]], axis=3
    )
    label, object_index = (
        probability.argmax(axis=3).astype(np.int8) for probability in (class_probability, object_probability)
    )
    is_padding = ~get_valid_step_mask(data.trial_lengths, shape[1])
    label[is_padding] = object_index[is_padding] = -1
    for values in (role_probability, class_probability, object_probability, mean, variance):
        values[is_padding] = np.nan
    return xr.Dataset(
        {
            "label": (PART_DIMS, label),
            "label_probability": ((*PART_DIMS, "class"), class_probability),
            "role_probability": ((*PART_DIMS, "role"), role_probability),
            "object": (PART_DIMS, object_index),
            "object_probability": ((*PART_DIMS, "owner"), object_probability),
            "latent_mean": (_LATENT_DIMS, mean),
            "latent_variance": (_LATENT_DIMS, variance),
        },
        {
            "class": get_class_names(structure.object_count),
            "role_class": ("role", structure.role_class),
            "latent_class": ("latent", structure.latent_class),
        },
    )


def predict_role_means(parameters: xr.Dataset, latent_mean: np.ndarray, raw: RawData) -> np.ndarray:
    """Return each role's mean, (trial, time, role, feature), with regressors averaged over parts."""
    C, D, d = (parameters[name].values for name in "CDd")
    observed_count = np.maximum((~np.isnan(raw.r)).sum(axis=2), 1)
    inputs = np.concatenate([latent_mean, np.nansum(raw.r, axis=2) / observed_count], axis=2)
    return np.tensordot(inputs, np.concatenate([C, D], axis=2), (2, 2)) + d


def build_elbo_traces(restarts: list[Restart]) -> xr.Dataset:
    traces = np.full((len(restarts), max(len(restart.elbo_history) for restart in restarts)), np.nan)
    for trace, restart in zip(traces, restarts, strict=True):
        trace[: len(restart.elbo_history)] = restart.elbo_history
    return xr.Dataset(
        {"restart_trace": (("restart", "restart_iteration"), traces, {"units": "nats"})},
        {"start": ("restart", [restart.schedule_name for restart in restarts])},
    )


def build_preview(problem: InferenceProblem, recording: xr.Dataset, restarts: list[Restart]) -> xr.Dataset:
    """Return the current best restart's labels for the longest trial, subsampled."""
    best = max(restarts, key=lambda restart: restart.elbo_history[-1] if restart.elbo_history else -np.inf)
    trial, part_count = int(problem.data.trial_lengths.argmax()), recording.sizes["channel"]
    trial_slice, step_count = slice(trial, trial + 1), problem.data.trial_lengths[trial]
    fit = best.project_fit(
        best.fit._replace(latents=map_arrays(lambda x: x[:, trial_slice], best.fit.latents))
    )
    problem = problem.replace_data(problem.data.select_trials(trial_slice))
    labels = build_labels(problem, problem.to_device(sort_classes(problem.spec, to_host(fit))))
    labels = labels.assign(signal=recording["signal"][trial_slice]).drop_vars("length", errors="ignore")
    time = slice(0, step_count, -(-step_count // _PREVIEW_STEPS))
    channel = slice(0, part_count, -(-part_count // _PREVIEW_PARTS))
    return labels.isel(time=time, channel=channel)


def predict_parts(parameters: xr.Dataset, labels: xr.Dataset, raw: RawData) -> np.ndarray:
    """Return each part's mean, (trial, time, part, feature), averaged over its role posterior."""
    C, D, d = (parameters[name].values for name in "CDd")
    probability = labels["role_probability"].values.astype(float)
    probability /= probability.sum(axis=3, keepdims=True)  # float32 rounding would scale a large offset
    means = probability @ (np.tensordot(labels["latent_mean"].values, C, (2, 2)) + d)
    for column in np.flatnonzero(D.any(axis=(0, 1))):
        means += probability @ D[..., column] * raw.r[..., column, None]
    return means


def compare_restarts(problem: InferenceProblem, restarts: list[Restart]) -> xr.Dataset:
    """Return the index of the best restart, and each restart's ELBO and label agreement with it."""
    outputs = problem.map_models(partial(_compute_hard_labels, problem), restarts)
    labels, elbo = map(np.concatenate, zip(*outputs, strict=True))
    # The first restart within rounding error of the maximum is selected.
    best = int(np.argmax(elbo > elbo.max() - 1e-9 * problem.data.observed_count))
    is_valid, match_counts, agreement = labels[best] >= 0, np.zeros(labels[best].shape, np.float32), []
    for label in labels:
        matches = align_labels(label, labels[best], problem.spec.structure.class_count) == labels[best]
        match_counts += matches
        agreement.append(matches[is_valid].mean())
    return build_elbo_traces(restarts).assign(
        restart_elbo=("restart", elbo, {"units": "nats"}),
        restart_agreement=("restart", agreement),
        label_agreement=(PART_DIMS, np.where(is_valid, match_counts / len(labels), np.nan)),
        best_restart=best,
    )
