"""The signal and the behaviour with their trials end to end, and errors in the behaviour's geometry."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from workbench.core.recording import get_valid_step_mask
from workbench.kalman.sequences import Sequences


@dataclass(frozen=True)
class Steps:
    """The valid steps of every trial, concatenated."""

    signal: np.ndarray  # (step, channel); NaN is missing
    trial_start: np.ndarray  # (step,): the index of the first step of each step's trial
    latents: np.ndarray | None = None  # (step, state)

    @classmethod
    def from_sequences(cls, data: Sequences, latents: np.ndarray | None = None) -> Self:
        lengths = data.trial_lengths
        is_valid = get_valid_step_mask(lengths, data.y.shape[1])
        trial_start = np.repeat(np.cumsum(lengths) - lengths, lengths)
        return cls(data.y[is_valid], trial_start, None if latents is None else latents[is_valid])

    @cached_property
    def has_counts(self) -> bool:
        """Whether every observed value is a non-negative integer."""
        is_integer = self.signal.dtype.kind != "f" or not np.nanmax(self.signal % 1, initial=0)
        return bool(is_integer and np.nanmin(self.signal, initial=0) >= 0)

    def find_segment_starts(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of the increasing `rows` begins a trial or follows an omitted step."""
        return (np.diff(rows, prepend=-2) > 1) | (self.trial_start[rows] == rows)


@dataclass(frozen=True)
class Behaviour:
    """The variables to decode."""

    values: np.ndarray  # (step, variable); a step is NaN in all variables or in none
    periods: np.ndarray  # (variable,): a full turn for an angle, and 0 otherwise
    names: list[Any] | None = None

    def assign_grids(self) -> np.ndarray:
        """Return each variable's grid. Two names that differ only in a final x and y share one."""
        names, grids = [str(name).lower() for name in self.names or ()], np.arange(len(self.periods))
        for index, name in enumerate(names):
            if name.endswith("y") and (partner := f"{name[:-1]}x") in names and names.index(name) == index:
                pair = [names.index(partner), index]
                grids[pair] = grids[pair] if self.periods[pair].any() else min(pair)
        return np.unique(grids, return_inverse=True)[1]

    @cached_property
    def is_known(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0])

    @cached_property
    def embedding(self) -> np.ndarray:
        return embed_angles(self.values, self.periods)

    def compute_errors(self, decoded: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the absolute errors of (..., row, variable) `decoded`, wrapped for an angle."""
        errors = decoded - self.values[rows]
        return np.abs(
            errors - self.periods * np.round(errors / np.where(self.periods > 0, self.periods, np.inf))
        )

    def compute_baseline(self) -> np.ndarray:
        """Return each variable's mean, which is circular for an angle."""
        return invert_embedding(self.embedding[self.is_known].mean(axis=0), self.periods)


class FittedMethod(Protocol):
    def decode(self, steps: Steps, rows: np.ndarray) -> np.ndarray:
        """Return the (row, variable) behaviour at the increasing `rows`, from the signal up to each."""


def embed_angles(values: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return regression targets: each variable or, for an angle, its cosine; and then the angles' sines."""
    is_angle, targets = periods > 0, values.copy()
    phases = values[..., is_angle] * (2 * np.pi / periods[is_angle])
    targets[..., is_angle] = np.cos(phases)
    return np.concatenate([targets, np.sin(phases)], axis=-1)


def combine_estimates(estimates: np.ndarray, weights: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the mean of (method, step, variable) `estimates` under (method, variable) `weights`."""
    weights = np.hstack([weights, weights[:, periods > 0]])
    return invert_embedding(np.einsum("msv,mv->sv", embed_angles(estimates, periods), weights), periods)


def invert_embedding(targets: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the variables, with angles from 0 to their period, from the output of `embed_angles`."""
    is_angle, values = periods > 0, targets[..., : len(periods)].astype(float)
    phases = np.arctan2(targets[..., len(periods) :], values[..., is_angle]) % (2 * np.pi)
    values[..., is_angle] = phases * periods[is_angle] / (2 * np.pi)
    return values


def compute_decoding_r2(behaviour: Behaviour, decoded: np.ndarray) -> np.ndarray:
    """Return each variable's R² over the known steps, with wrapped errors for angles. A constant's is NaN."""
    estimates = decoded, behaviour.compute_baseline()
    residual, total = (np.nanmean(behaviour.compute_errors(e) ** 2, axis=0) for e in estimates)
    varies = np.ptp(behaviour.values[behaviour.is_known], axis=0) > 0
    return 1 - residual / np.where(varies, total, np.nan)


def estimate_correlation_steps(values: np.ndarray) -> int:
    """Return the first lag at which the pooled autocorrelation of (step, column) `values` is below 1/e."""
    spectrum = np.abs(np.fft.rfft(values - values.mean(axis=0), 2 * len(values), axis=0)) ** 2
    autocovariance = np.fft.irfft(spectrum.sum(axis=1))[: len(values)]
    return int(np.argmax(autocovariance < autocovariance[0] / np.e)) or len(values)
