"""The groups of trials that population plots average over and colour."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from bokeh.palettes import viridis

from workbench.core.recording import get_trial_lengths
from workbench.evaluation.metrics import divide_or_nan
from workbench.plotting import theme
from workbench.plotting.elements import make_legend_entries
from workbench.plotting.view import Control

MAX_CONDITIONS = 36
MAX_STEPS = 500  # of each trial
MAX_LEGEND_ENTRIES = 8


class Condition(NamedTuple):
    label: str
    colour: str
    trials: np.ndarray

    def sample_trials(self, count: int) -> np.ndarray:
        """Return at most `count` evenly spaced trials."""
        return self.trials[np.linspace(0, len(self.trials) - 1, min(count, len(self.trials))).astype(int)]

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return the mean over the trials of `values` (trial, ...). It is NaN where most of them are."""
        values = values[self.trials].astype(float)
        counts = (~np.isnan(values)).sum(axis=0)
        return divide_or_nan(np.nansum(values, axis=0), counts * (2 * counts >= counts.max()))


def _list_condition_names(result: xr.Dataset) -> list[str]:
    """Return the trial coordinates that can group the trials, with `condition` first."""
    names = [
        str(name)
        for name, coord in result.coords.items()
        if coord.dims == ("trial",)
        and name not in ("trial", "length")
        and (
            name == "condition"
            or 1 < pd.Series(coord.values).nunique() <= min(MAX_CONDITIONS, coord.size / 2)
        )
    ]
    return sorted(names, key=lambda name: name != "condition")


def make_grouping_control(result: xr.Dataset) -> Control:
    names = _list_condition_names(result)
    default = "condition" if "condition" in names else None
    return Control("group_by", "Group by", [None, *names], default, ["nothing", *names])


def group_trials(result: xr.Dataset, name: str | None) -> list[Condition]:
    """Return the non-empty trials by the most frequent values of the coordinate `name`, or as one group."""
    trials = np.flatnonzero(get_trial_lengths(result))
    if name is None or (values := pd.Series(result[name].values[trials])).isna().all():
        return [Condition("all trials", theme.MODEL, trials)]
    labels = values.value_counts().index[:MAX_CONDITIONS].sort_values()
    palette = [*theme.PALETTE, theme.GREY]
    colours = palette if len(labels) <= len(palette) else viridis(len(labels))
    return [
        Condition(label if isinstance(label, str) else f"{name} {label}", colour, trials[values == label])
        for label, colour in zip(labels, colours, strict=False)
    ]


def make_legend(conditions: list[Condition]) -> list[Any]:
    """Return the legend's layers, unless there is no need or no room for one."""
    if not 1 < len(conditions) <= MAX_LEGEND_ENTRIES:
        return []
    return make_legend_entries({condition.label: condition.colour for condition in conditions})
