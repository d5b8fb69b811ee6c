"""Descriptions of inferred states: occupancy, dwell times, and the signal and behaviour in each."""

import numpy as np
import xarray as xr

from workbench.evaluation.metrics import compute_r2, divide_or_nan
from workbench.evaluation.scaling import Standardizer


def find_visits(paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the state and the length of each run of equal states in `paths` (trial, time)."""
    states = np.pad(paths, ((0, 0), (0, 1)), constant_values=-1).ravel()
    starts = np.flatnonzero(np.diff(states, prepend=-2))
    is_visit = states[starts] >= 0
    return states[starts][is_visit], np.diff(starts, append=len(states))[is_visit]


def compute_state_moments(values: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and SD of the columns of `values`, as (state, column), weighted by `probability`.

    A state with no observed value of a column takes that column's overall mean and SD.
    """
    pooled = Standardizer.fit(values)
    deviations = values.reshape(-1, values.shape[2]) - pooled.mean
    weights, is_observed = probability.reshape(len(deviations), -1).T, ~np.isnan(deviations)
    deviations[~is_observed] = 0
    counts = weights @ is_observed
    shift, square = (divide_or_nan(weights @ deviations**power, counts) for power in (1, 2))
    sd = np.where(counts > 0, np.sqrt(np.maximum(square - shift**2, 0)), pooled.scale)
    return pooled.mean + np.nan_to_num(shift), sd


def summarize_states(inferred: xr.Dataset, signal: xr.DataArray, interval: float) -> xr.Dataset:
    """Return the statistics of each state and each visit, from the output of `SwitchingModel.infer`."""
    paths, probability = inferred["state"].values, np.nan_to_num(inferred["state_probability"].values)
    state_count, time_units = probability.shape[2], {"units": signal["time"].attrs.get("units", "")}
    states, lengths = find_visits(paths)
    visit_counts = np.bincount(states, minlength=state_count)
    mean_lengths = np.bincount(states, lengths, state_count) / np.maximum(visit_counts, 1)
    mean, sd = compute_state_moments(signal.values, probability)
    variables = {
        "occupancy": ("regime", probability.sum(axis=(0, 1)) / probability.sum()),
        "visit_state": ("visit", states),
        "dwell_time": ("visit", interval * lengths, time_units),
        "mean_dwell_time": ("regime", interval * mean_lengths, time_units),
        "state_mean": (("regime", "channel"), mean, signal.attrs),
        "state_sd": (("regime", "channel"), sd, signal.attrs),
    }
    return xr.Dataset(variables)


def summarize_behaviour(inferred: xr.Dataset, behaviour: xr.DataArray) -> xr.Dataset:
    """Return the behaviour's mean and SD in each state, and the fraction of variance explained."""
    probability = inferred["state_probability"].values
    mean, sd = compute_state_moments(behaviour.values, np.nan_to_num(probability))
    variables = {
        "behaviour": behaviour,
        "behaviour_mean": (("regime", "variable"), mean),
        "behaviour_sd": (("regime", "variable"), sd),
        "behaviour_r2": ("variable", compute_r2(behaviour.values.astype(float), probability @ mean)),
    }
    return xr.Dataset(variables, {"variable": behaviour["variable"].values})
