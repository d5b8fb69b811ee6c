"""Coupling maps of single subjects, and a permutation test between two groups or conditions."""

from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.backend import to_numpy
from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import get_trial_lengths
from workbench.evaluation.ridge import RidgeFit
from workbench.pairs import linear
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.initialization import sum_lags
from workbench.pairs.priors import build_prior_factor
from workbench.pairs.settings import Settings
from workbench.pairs.split import MIN_STEPS, Span, Split
from workbench.pairs.tasks import Task

_DEFAULT_PENALTY = 0.5
_MAX_STORED_MAPS = 16
_PERMUTATION_COUNT = 999
_BATCH_VALUES = 4_000_000  # permutations × pairs that are held at once


def _get_trial_labels(recording: xr.Dataset, name: str) -> np.ndarray:
    if name not in recording.variables or recording[name].dims != ("trial",):
        raise WorkbenchError(f"the recording needs a coordinate {name!r} with a value for each trial")
    return recording[name].values.astype(str)


def _fit_maps(recording: xr.Dataset, masks: dict[str, np.ndarray], penalty: float) -> xr.DataArray:
    """Return a one-step ridge VAR's weights between parcels, summed over lags, for each mask of trials."""
    if not 0 < penalty < np.inf:
        raise WorkbenchError(f"penalty={penalty} must be positive and finite")
    lengths = get_trial_lengths(recording)
    is_long_enough = lengths >= MIN_STEPS
    for name, mask in masks.items():
        if not (mask & is_long_enough).any():
            raise WorkbenchError(f"{name} has no trial of {MIN_STEPS} steps or more")
    spans = [Span(int(trial), 0, int(lengths[trial])) for trial in np.flatnonzero(is_long_enough)]
    split = Split({"train": spans, "validation": [], "test": []}, {}, (), "No trial is held out.")
    dataset = StandardizedDataset(recording, split, use_inputs=False)
    task = Task.from_settings("forecast", dataset, Settings(horizons=[1], device="cpu"))
    groups = {name: [span for span in spans if mask[span.trial]] for name, mask in masks.items()}
    return _fit_span_maps(task, groups, penalty)


def _fit_span_maps(task: Task, groups: dict[str, list[Span]], penalty: float) -> xr.DataArray:
    dataset, maps = task.dataset, []
    ridge = RidgeFit(np.nan, penalty, build_prior_factor(task, np.ones(task.lags)))
    for name, spans in groups.items():
        moments = linear.compute_moments(task, spans)
        if not moments.row_count:
            raise WorkbenchError(f"{name} has too many missing steps for a map")
        weights = linear.solve_with_unpenalized_self_lags(task, moments, ridge)
        maps.append(to_numpy(sum_lags(task, weights)))
        np.fill_diagonal(maps[-1], 0)
    coords = {"subject": list(groups), "target": dataset.names, "source": dataset.names}
    return xr.DataArray(np.array(maps), coords, tuple(coords), "coupling")


def build_subject_map_dataset(dataset: StandardizedDataset, settings: Settings) -> xr.Dataset:
    """Return ``subject_coupling`` for the first training subjects, if there are two and the map is dense."""
    split = dataset.split
    has_subjects = "subject" in split.labels and len(split.get_levels("subject", "train")) > 1
    if not has_subjects or dataset.parcels > settings.pair_confidence_max_parcels:
        return xr.Dataset()
    task = Task.from_settings("forecast", dataset, settings.replace(horizons=[1], use_stimulus=False))
    groups = dict(islice(task.group_spans("train", "subject", min_level_count=2).items(), _MAX_STORED_MAPS))
    if not groups:
        return xr.Dataset()
    maps = _fit_span_maps(task, groups, _DEFAULT_PENALTY)
    return maps.rename(subject="training_subject").to_dataset(name="subject_coupling")


def compute_subject_maps(recording: xr.Dataset, *, penalty: float = _DEFAULT_PENALTY) -> xr.DataArray:
    """Compute each subject's coupling map, from a full-rank ridge VAR on all of that subject's runs.

    Parameters
    ----------
    recording : xarray.Dataset
        A recording with a ``subject`` for each trial.
    penalty : float, default 0.5
        The ridge penalty for each step. All subjects share it, so that their maps are comparable.

    Returns
    -------
    xarray.DataArray
        Shape (subject, target, source), in SDs of the target per SD of the source.
    """
    subjects = _get_trial_labels(recording, "subject")
    return _fit_maps(recording, {name: subjects == name for name in np.unique(subjects).tolist()}, penalty)


def _test_contrast(values: np.ndarray, designs: np.ndarray) -> np.ndarray:
    """Return family-wise p-values for the columns of `values`. Row 0 of `designs` is the observed design.

    The statistic is the cosine between a column and a design, which is monotonic in Student's t.
    """
    values = values / np.maximum(np.linalg.norm(values, axis=0), 1e-30)
    batches = np.array_split(designs, min(len(designs), 1 + len(designs) * values.shape[1] // _BATCH_VALUES))
    maxima = np.sort(np.concatenate([abs(batch @ values).max(axis=1) for batch in batches]))
    return 1 - maxima.searchsorted(abs(designs[0] @ values) * (1 - 1e-9)) / len(maxima)


def compute_contrast(
    recording: xr.Dataset, label: str, *, penalty: float = _DEFAULT_PENALTY, seed: int = 0
) -> xr.Dataset:
    """Compare the subjects' coupling maps between two groups or conditions, by a max-t permutation test.

    If every subject has both levels of `label`, the test is paired. If each has one, subjects are permuted.

    Parameters
    ----------
    recording : xarray.Dataset
        A recording with a ``subject`` and a `label` for each trial.
    label : str
        The name of a trial coordinate with two levels, such as ``"condition"``.
    penalty : float, default 0.5
        As for `compute_subject_maps`.
    seed : int, default 0
        The seed of the 999 permutations.

    Returns
    -------
    xarray.Dataset
        ``difference(target, source)``, the second level in sorted order minus the first, and its
        ``p_value``, which controls the family-wise error rate over all pairs.
    """
    subjects, labels = (_get_trial_labels(recording, name) for name in ("subject", label))
    if guessed := recording["subject"].attrs.get("guessed"):
        raise WorkbenchError(f"the subjects of {guessed} were guessed; assign the subject coordinate")
    if len(levels := np.unique(labels).tolist()) != 2:
        raise WorkbenchError(f"label={label!r} needs 2 levels, but has {format_name_list(levels, 5)}")
    members = [np.unique(subjects[labels == level]).tolist() for level in levels]
    is_paired = members[0] == members[1]
    if not is_paired and (shared := sorted({*members[0]} & {*members[1]})):
        raise WorkbenchError(
            f"only some subjects ({format_name_list(shared, 3)}) have both levels of {label!r}; "
            "select the subjects with both, or those with one"
        )
    if min(map(len, members)) < 2:
        raise WorkbenchError(f"label={label!r} needs 2 or more subjects at each level")
    masks = {
        f"{subject} ({level})": (subjects == subject) & (labels == level)
        for level, names in zip(levels, members, strict=True)
        for subject in names
    }
    maps, first_count = _fit_maps(recording, masks, penalty), len(members[0])
    values, rng = maps.values.reshape(len(maps), -1).astype(float), np.random.default_rng(seed)
    first, second = values[:first_count], values[first_count:]
    if is_paired:
        signs = np.vstack([np.ones(first_count), rng.choice([-1, 1], (_PERMUTATION_COUNT, first_count))])
        p_values = _test_contrast(second - first, signs)
    else:
        design = (np.arange(len(values)) < first_count).astype(float)
        designs = np.vstack([design, rng.permuted(np.tile(design, (_PERMUTATION_COUNT, 1)), axis=1)])
        p_values = _test_contrast(values - values.mean(axis=0), designs)
    columns = {"difference": second.mean(axis=0) - first.mean(axis=0), "p_value": p_values}
    variables: dict[str, Any] = {
        name: (maps.dims[1:], column.reshape(maps.shape[1:])) for name, column in columns.items()
    }
    attrs = {"contrast": f"{levels[1]} minus {levels[0]}", "paired": int(is_paired)}
    return xr.Dataset(variables, maps.drop_vars("subject").coords, attrs)
