"""Selection of the numbers of roles, latents and objects by held-out ELBO."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT
from workbench.core.threads import limit_blas_threads
from workbench.dmbd.data import RawData, to_part_recording
from workbench.dmbd.held_out import TrainingFit, make_training_problem
from workbench.dmbd.memory import validate_memory
from workbench.dmbd.model import DMBD
from workbench.dmbd.padding import pad_specs
from workbench.dmbd.parameters import ModelSpec
from workbench.dmbd.preprocessing import prepare_training_data
from workbench.dmbd.restarts import create_restarts, run_restarts
from workbench.dmbd.segments import split_data, split_into_folds
from workbench.dmbd.settings import Settings
from workbench.evaluation.intervals import compute_t_interval

_SIZE_NAMES = ("roles", "latents", "objects")


class SizeSelection(NamedTuple):
    sizes: dict[str, Any]
    scores: pd.DataFrame


def _fit_candidates(training: RawData, candidates: list[Settings]) -> Iterator[TrainingFit]:
    """Yield each candidate's fit. The CPU fits them in turn, and a GPU fits them as one padded batch."""
    gpu_settings = next((settings for settings in candidates if settings.device != "cpu"), None)
    if gpu_settings is None:
        yield from (TrainingFit.from_raw(training, settings) for settings in candidates)
        return
    problem, standardizers = make_training_problem(training, gpu_settings)
    specs = pad_specs([ModelSpec.from_settings(each, standardizers.column_counts) for each in candidates])
    groups = [create_restarts(problem._replace(spec=spec)) for spec in specs]
    run_restarts([restart for restarts in groups for restart in restarts], SILENT)
    yield from (TrainingFit.from_restarts(restarts, standardizers) for restarts in groups)


def select_sizes(
    y: Any, candidates: Sequence[Mapping[str, Any]], u: Any = None, r: Any = None, **settings: Any
) -> SizeSelection:
    """Fit each candidate's sizes, and select those with the highest held-out ELBO.

    The study's training split is split again for this, so its tests remain valid for the selected sizes.

    Parameters
    ----------
    y : xarray.Dataset, array or list of arrays
        The signal, as for `DMBD.fit`.
    candidates : list of dict
        Each gives any of ``roles``, ``latents`` and ``objects``.
    u, r : array, optional
        Controls and regressors, as for `DMBD.fit`.
    **settings
        The keywords of `DMBD` that all candidates share.

    Returns
    -------
    sizes : dict
        The selected ``roles``, ``latents`` and ``objects``.
    scores : pandas.DataFrame
        One row for each candidate, best first: its sizes, its ``held_out_elbo`` in nats per value, and its
        ``difference`` from the best, with the 95% interval ``low`` to ``high``.
    """
    if not candidates or not all(isinstance(c, Mapping) and set(c) <= set(_SIZE_NAMES) for c in candidates):
        raise WorkbenchError(
            f"candidates={candidates!r} must be a non-empty list of dicts with only the keys roles, latents "
            "and objects"
        )
    models = [DMBD(**{**settings, **candidate}) for candidate in candidates]
    recording = to_part_recording(y)
    raw = prepare_training_data(recording, models[0].settings, u, r)[1]
    for model in models:
        validate_memory(raw.y.shape, raw.r.shape[3], model.structure, model.settings)
    training, validation = split_data(split_data(raw)[0])
    resolved = [model.settings.replace(device=select_device(model.settings, recording)) for model in models]
    with limit_blas_threads():
        fits, folds = _fit_candidates(training, resolved), split_into_folds(validation)
        elbo = np.array([fit.score_folds(fit.make_problem(folds)) for fit in fits])
    order = np.argsort(-elbo.mean(axis=1), kind="stable")
    sizes = [{name: getattr(models[index].settings, name) for name in _SIZE_NAMES} for index in order]
    differences = [compute_t_interval(elbo[index] - elbo[order[0]]) for index in order]
    scores = pd.DataFrame(sizes).assign(held_out_elbo=elbo[order].mean(axis=1))
    return SizeSelection(
        sizes[0], scores.join(pd.DataFrame(differences, columns=["difference", "low", "high"]))
    )
