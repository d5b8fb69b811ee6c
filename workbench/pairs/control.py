"""The surrogate control: the same analysis, repeated on data whose parcels are no longer paired.

A temporal filter makes noise predictable, and unequally so for different models. An advantage over a
reference model supports a claim only if it exceeds the advantage on the surrogates.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from workbench.core.progress import Progress
from workbench.evaluation.intervals import Interval, compute_t_interval
from workbench.pairs import gate, surrogates
from workbench.pairs.fitting import TaskFit, compute_reference_errors
from workbench.pairs.settings import MODEL, Settings
from workbench.pairs.split import Span
from workbench.pairs.tasks import Task

SURROGATE_COUNT = 3


def compute_excess_interval(advantage: np.ndarray, surrogate_advantages: np.ndarray) -> Interval:
    """Return the mean of `advantage`, (unit,), minus that of `surrogate_advantages`, (surrogate, unit).

    The margin is the root sum of squares of two 95% t margins. One is over the test units. The other is the
    prediction margin for one more fit, because the fit to the data has the same training variance as the
    fit to a surrogate. It is omitted with a single surrogate. A NaN advantage gives a NaN interval.
    """
    estimate, low, _ = compute_t_interval(advantage - surrogate_advantages.mean(axis=0))
    margin = estimate - low
    if (count := len(surrogate_advantages)) > 1:
        by_fit = compute_t_interval(surrogate_advantages.mean(axis=1))
        margin = np.hypot(margin, (by_fit.high - by_fit.estimate) * np.sqrt(count + 1))
    return Interval(estimate, estimate - margin, estimate + margin)


def _make_surrogate_task(task: Task, seed: int) -> Task:
    """Only a forecast exploits filter transients. The other tasks use the fully independent surrogate."""
    dataset = surrogates.make_permuted_surrogate(task.dataset, seed) if task.name == "forecast" else None
    return replace(task, dataset=dataset or surrogates.make_spectral_surrogate(task.dataset, seed))


def build_control_dataset(
    scores: xr.Dataset,
    task_fits: Sequence[TaskFit],
    settings: Settings,
    units: dict[str, list[Span]],
    progress: Progress,
) -> xr.Dataset:
    """Return the control's variables, (task, model). They are NaN where there is no advantage to test."""
    names = ("surrogate_mse", *gate.EXCESS_VARIABLES)
    control = xr.Dataset({name: xr.full_like(scores["mse"], np.nan) for name in names})
    for task_fit in task_fits:
        task = task_fit.task
        if gate.get_status(scores, task.name) != "trained":
            continue
        rows = gate.select_references(gate.rank_models(scores, task.name)).values()
        references = [row["model"] for row in rows if gate.is_outperformed(row)]
        errors = scores["mse_by_subject"].sel(task=task.name).to_pandas().T
        fits: list[dict[str, np.ndarray]] = []
        while references and len(fits) < SURROGATE_COUNT:
            # Every fit keeps `settings.seed`, so that under the null the data are one more surrogate.
            number = len(fits) + 1
            surrogate, suffix = _make_surrogate_task(task, settings.seed + number), f"-surrogate-{number}"
            fits.append(
                compute_reference_errors(surrogate, task_fit, settings, references, units, progress, suffix)
            )
            for model in (MODEL, *references):
                advantage = (errors[model] - errors[MODEL]).to_numpy()
                excess = compute_excess_interval(advantage, np.array([f[model] - f[MODEL] for f in fits]))
                for name, value in zip(names, (np.mean([f[model] for f in fits]), *excess), strict=True):
                    control[name].loc[task.name, model] = value
            # Stopping for futility saves fits, and cannot create a finding.
            variable = "excess_difference_low" if number == 1 else "excess_difference"
            references = [model for model in references if control[variable].loc[task.name, model] > 0]
    return control
