"""Batches of runs: grids of settings, and bands over seeds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from workbench.bci.draws import DrawGenerator, Draws
from workbench.bci.model import Diverged, Learner
from workbench.bci.settings import DEFAULT_SEED_COUNT, POPULATIONS, Settings
from workbench.bci.summary import DailySummary
from workbench.core.errors import WorkbenchError
from workbench.core.grid import expand_grid, validate_grid
from workbench.core.progress import SILENT, Progress
from workbench.core.threads import get_thread_count, map_in_threads

_MAX_BATCH_SIZE = 32  # learners that share a day's draws, and so are in memory together


def _group_into_batches(runs: Sequence[Settings]) -> list[list[int]]:
    """Return batches of indices into `runs`. The runs of a batch have identical draws."""
    indices_by_generator = defaultdict(list)
    for index, settings in enumerate(runs):
        indices_by_generator[DrawGenerator.from_settings(settings)].append(index)
    size = min(_MAX_BATCH_SIZE, math.ceil(len(runs) / get_thread_count()))
    groups = [(indices, math.ceil(len(indices) / size)) for indices in indices_by_generator.values()]
    return [indices[start::count] for indices, count in groups for start in range(count)]


def _train_runs(
    runs: Sequence[Settings], draws: Draws | None, progress: Progress
) -> tuple[list[DailySummary], dict[int, Diverged]]:
    """Return the runs' summaries, and the errors of those that diverged."""
    draws_by_run = [draws.get_days(settings) for settings in runs] if draws else None
    summaries, failures = [DailySummary(settings) for settings in runs], {}
    day_count, completed_days = runs[0].days, itertools.count(1)
    batches = _group_into_batches(runs)

    def train_batch(batch: list[int]) -> None:
        learners, generator = (
            {index: Learner(runs[index]) for index in batch},
            DrawGenerator.from_settings(runs[batch[0]]),
        )
        for day, day_draws in enumerate(
            draws_by_run[batch[0]] if draws_by_run else generator.iterate_days(0, day_count)
        ):
            for index, learner in list(learners.items()):
                try:
                    learner.run_day(day_draws)
                    summaries[index].record_day(day, learner)
                except Diverged as error:
                    failures[index], summaries[index] = error.with_traceback(None), DailySummary(runs[index])
                    del learners[index]
            progress("Training", next(completed_days), day_count * len(batches))

    map_in_threads(train_batch, batches)
    return summaries, failures


def _stack_summaries(summaries: Sequence[DailySummary]) -> dict[str, tuple]:
    """Return the summaries' variables, stacked on a new first axis."""
    variables_by_run = [summary.to_variables() for summary in summaries]
    return {
        name: (dims, np.stack([variables[name][1] for variables in variables_by_run]), *attrs)
        for name, (dims, _, *attrs) in variables_by_run[0].items()
    }


def _build_coords(settings: Settings) -> dict[str, Any]:
    return {"day": np.arange(1, settings.days + 1), "population": list(POPULATIONS)}


def get_default_grid_values(name: str, count: int = 8) -> list[float]:
    """Return up to `count` round values that span the slider range of the setting `name`."""
    parameter = Settings.get_parameters()[name]
    (low, high), step = parameter.softbounds, parameter.step or 0.05
    values = np.linspace(low, high, count)
    if name.endswith("_eta"):  # learning rates are spaced logarithmically
        values = np.array([0, *(float(f"{rate:.1g}") for rate in np.geomspace(high / 32, high, count - 1))])
    return (np.unique(np.round(values / step)) * step).round(10).astype(type(parameter.default)).tolist()


def sweep(
    grid: Mapping[str, Any],
    settings: Settings | None = None,
    /,
    *,
    draws: Draws | None = None,
    progress: Progress = SILENT,
    **changes: Any,
) -> xr.Dataset:
    """Simulate every combination of the values in `grid`, on paired draws.

    Parameters
    ----------
    grid : mapping
        Setting names mapped to sequences of values, for up to 100,000 combinations.
    settings : Settings, optional
        The base settings. By default, the study's defaults.
    draws : Draws, optional
        Replaces the draws that the seed gives, in every run.
    progress : Progress, optional
        Receives an update after each day.
    **changes
        Settings by name, which override `settings`.

    Returns
    -------
    xarray.Dataset
        The daily metrics and error contrasts, with a dimension for each setting in `grid`. A run that
        diverges is NaN throughout, and ``diverged`` holds its error message.
    """
    base = Settings.from_source(settings, **changes)
    lists = {name: np.asarray(axis).tolist() for name, axis in grid.items() if hasattr(axis, "__array__")}
    axes = validate_grid(Settings, {**grid, **lists})
    shape = tuple(map(len, axes.values()))
    if "days" in axes:
        raise WorkbenchError(
            "days cannot be swept: a shorter run is the start of a longer one, so select a day"
        )
    # `changes` is applied again, so that a preset on the grid does not reset it.
    runs = [Settings.from_source(base, **changes | point) for point in expand_grid(axes)]
    summaries, failures = _train_runs(runs, draws, progress)
    variables = {
        name: ((*axes, *dims), values.reshape(shape + values.shape[1:]), *attrs)
        for name, (dims, values, *attrs) in _stack_summaries(summaries).items()
    }
    reasons = [str(failures.get(index, "")) for index in range(len(runs))]
    variables["diverged"] = tuple(axes), np.reshape(reasons, shape)
    return xr.Dataset(variables, axes | _build_coords(base))


def bands(
    settings: Settings | None = None,
    /,
    *,
    seeds: int = DEFAULT_SEED_COUNT,
    progress: Progress = SILENT,
    **changes: Any,
) -> xr.Dataset:
    """Compute the minimum, mean and maximum of each daily metric over seeds.

    Parameters
    ----------
    settings : Settings, optional
        The base settings. By default, the study's defaults.
    seeds : int, default 10
        The number of consecutive seeds, at least 2.
    progress : Progress, optional
        Receives an update after each day.
    **changes
        Settings by name, which override `settings`.

    Returns
    -------
    xarray.Dataset
        ``NAME_band`` for each metric, whose ``edge`` is ``lowest``, ``mean`` or ``highest``.
    """
    runs = Settings.from_source(settings, **changes).make_replicates(seeds)
    summaries, failures = _train_runs(runs, None, progress)
    if failures:
        raise failures[min(failures)]._add_context(f"with seed {runs[min(failures)].seed}")
    return build_bands(runs[0], summaries)


def build_bands(settings: Settings, summaries: Sequence[DailySummary]) -> xr.Dataset:
    """Return the variables of `bands`, given each seed's summary."""
    attrs = {"seeds": len(summaries)}
    variables = {
        f"{name}_band": (("edge", *dims), [values.min(0), values.mean(0), values.max(0)], attrs)
        for name, (dims, values, *_) in _stack_summaries(summaries).items()
    }
    return xr.Dataset(variables, {"edge": ["lowest", "mean", "highest"], **_build_coords(settings)})
