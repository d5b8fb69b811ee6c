"""Conversion of recordings and arrays to somatic and dendritic traces, and of simulations to recordings."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.bci.settings import POPULATIONS
from workbench.bci.signatures import Session
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.recording import as_recording, get_trial_lengths
from workbench.core.validation import reject_infinities, to_numeric_array

MAX_CELLS = 2000
_COMPARTMENTS = ("soma", "dendrite")
_STANDALONE_P = r"(?<![A-Z0-9])P"
# A hyphen beside the compartment is a separator, unless it is the minus of P-.
_COLUMN_PATTERN = re.compile(
    rf"(?P<before>.*?(?:{_STANDALONE_P}-)?)[ _.-]*(?P<part>soma|dendrite)[ _.-]*(?P<after>.*)", re.IGNORECASE
)
_LAYOUT_HELP = (
    "the BCI study needs a feature axis of soma and dendrite, or columns named like 'P+ 1 soma' and "
    "'P+ 1 dendrite', and a behaviour variable or column called error"
)


def _normalise_label(name: Any) -> str:
    return re.sub("[−–]", "-", str(name).strip().upper())


def _parse_population(name: str) -> str:
    if re.match(r"P[ _.]", _normalise_label(name)):  # column-name sanitisers turn both P+ and P- into this
        raise WorkbenchError(f"the cell {name!r} could be in P+ or P-; start its name with P+, P- or P0")
    return match[0] if (match := re.search(f"{_STANDALONE_P}[-+0]", _normalise_label(name))) else "P0"


def _validate_length(values: Any, name: str, count: int, item_name: str) -> np.ndarray:
    if (array := np.asarray(values)).shape != (count,):
        raise WorkbenchError(
            f"{name} has shape {array.shape}; give one value for each of the {count} {item_name}"
        )
    return array


class Traces(NamedTuple):
    soma: np.ndarray  # (trial, time, cell)
    dendrite: np.ndarray
    error: np.ndarray  # (trial, time): NaN outside trials
    population: np.ndarray  # (cell,): an index into POPULATIONS
    day: np.ndarray  # (trial,)
    success: np.ndarray  # (trial,): NaN if unknown
    names: list[str]

    @classmethod
    def from_arrays(
        cls,
        soma: Any,
        dendrite: Any,
        error: Any,
        population: Any = None,
        day: Any = None,
        success: Any = None,
    ) -> Self:
        soma, dendrite = to_numeric_array(soma, "soma"), to_numeric_array(dendrite, "dendrite")
        error = to_numeric_array(error, "error").astype(float)
        if soma.ndim not in (2, 3) or dendrite.shape != soma.shape or error.shape != soma.shape[:-1]:
            raise WorkbenchError(
                f"soma has shape {soma.shape}, dendrite {dendrite.shape} and error {error.shape}; "
                "they must be (trial, time, cell) twice and (trial, time), or all be without trials"
            )
        if soma.ndim == 2:
            soma, dendrite, error = soma[None], dendrite[None], error[None]
        for name, values in (("soma", soma), ("dendrite", dendrite), ("error", error)):
            reject_infinities(values, name, ("trial", "time", "cell"))
            if np.isnan(values).all():
                raise WorkbenchError(f"{name} has no values")
        trial_count, _, cell_count = soma.shape
        if cell_count > MAX_CELLS:
            raise WorkbenchError(
                f"there are {cell_count:,} cells, and the limit is {MAX_CELLS:,}; select fewer"
            )
        labels = (
            ["P0"] * cell_count
            if population is None
            else _validate_length(population, "population", cell_count, "cells")
        )
        for label in labels:
            if _normalise_label(label) not in POPULATIONS:
                raise make_choice_error("population", str(label), POPULATIONS)
        day = np.zeros(trial_count) if day is None else _validate_length(day, "day", trial_count, "trials")
        if (is_undated := xr.DataArray(day).isnull().values).any():
            raise WorkbenchError(f"the day of trial {is_undated.argmax()} is missing")
        success = (
            np.full(trial_count, np.nan)
            if success is None
            else to_numeric_array(success, "success").astype(float)
        )
        if not (
            np.isin(_validate_length(success, "success", trial_count, "trials"), (0, 1)) | np.isnan(success)
        ).all():
            raise WorkbenchError("success must be 1 or 0 for each trial, or NaN if it is unknown")
        index = np.array([POPULATIONS.index(_normalise_label(label)) for label in labels])
        return cls(soma, dendrite, error, index, day, success, [str(cell) for cell in range(cell_count)])

    @classmethod
    def from_recording(cls, recording: xr.Dataset) -> Self:
        if "subject" in recording.coords and len(subjects := np.unique(recording["subject"])) > 1:
            raise WorkbenchError(
                f"there are {len(subjects)} subjects, whose cells differ; analyse one at a time"
            )
        signal = recording["signal"]
        columns = _split_by_name(signal, "channel") if "feature" not in signal.dims else {}
        if "behaviour" in recording:
            columns |= _split_by_name(recording["behaviour"], "variable")
        soma, dendrite = _split_compartments(signal)
        if "error" not in columns:
            raise WorkbenchError(f"there is no error in this recording; {_LAYOUT_HELP}")
        is_in_trial = np.arange(recording.sizes["time"]) < get_trial_lengths(recording)[:, None]
        error = np.where(is_in_trial, columns["error"], np.nan)
        names = [str(name) for name in soma["channel"].values]
        is_labelled = "population" in soma.coords
        population = soma["population"].values if is_labelled else [_parse_population(name) for name in names]
        day, success = (
            _get_trial_values(recording, columns, name, is_in_trial) for name in ("day", "success")
        )
        return cls.from_arrays(soma.values, dendrite.values, error, population, day, success)._replace(
            names=names
        )

    def group_trials_by_day(self) -> list[np.ndarray]:
        """Return each day's trial indices. Numbers and dates are sorted; names keep their recorded order."""
        labels, first_indices = np.unique(self.day, return_index=True)
        ordered = labels if labels.dtype.kind in "biufmM" else labels[first_indices.argsort()]
        return [np.flatnonzero(self.day == label) for label in ordered]

    def get_active_samples(self, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the somas and dendrites of `trials`, at the steps whose error is not NaN."""
        trial, time = np.isfinite(self.error[trials]).nonzero()
        return self.soma[trials[trial], time], self.dendrite[trials[trial], time]

    def iterate_sessions(self) -> Iterator[Session]:
        for day in self.group_trials_by_day():
            soma, dendrite = self.get_active_samples(day)
            yield Session.from_traces(
                soma, dendrite, self.error[day], self.success[day], np.arange(len(soma))
            )


def _split_by_name(array: xr.DataArray, axis: str) -> dict[str, np.ndarray]:
    return {str(name).strip().lower(): array.values[..., i] for i, name in enumerate(array[axis].values)}


def _get_trial_values(
    recording: xr.Dataset, columns: dict[str, np.ndarray], name: str, is_in_trial: np.ndarray
) -> Any:
    if name in recording.variables:
        return recording[name].values
    if name not in columns:
        return None
    values = np.where(is_in_trial, columns[name], np.nan)
    maxima = np.fmax.reduce(values, axis=1)
    if name == "day" and (np.fmin.reduce(values, axis=1) < maxima).any():
        raise WorkbenchError(
            "the day changes within a trial; give each trial its own number in a trial column"
        )
    return maxima


def _split_compartments(signal: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    if "feature" in signal.dims:
        features = list(_split_by_name(signal, "feature"))
        if not set(_COMPARTMENTS) <= set(features):
            raise WorkbenchError(f"the features are named {', '.join(features)}; {_LAYOUT_HELP}")
        return signal.isel(feature=features.index("soma")), signal.isel(feature=features.index("dendrite"))
    cells: dict[str, dict[str, int]] = {}
    for index, name in enumerate(signal["channel"].values):
        if match := _COLUMN_PATTERN.fullmatch(str(name).strip()):
            column_indices = cells.setdefault(f"{match['before']} {match['after']}".strip() or "cell", {})
            if column_indices.setdefault(match["part"].lower(), index) != index:
                raise WorkbenchError(f"the column {str(name)!r} repeats another of the same cell")
    if not cells:
        raise WorkbenchError(f"there are no somas or dendrites in this recording; {_LAYOUT_HELP}")
    for cell, column_indices in cells.items():
        if missing := set(_COMPARTMENTS) - set(column_indices):
            raise WorkbenchError(f"the cell {cell!r} has no {missing.pop()} column")
    soma, dendrite = (
        signal.isel(channel=[column_indices[compartment] for column_indices in cells.values()])
        for compartment in _COMPARTMENTS
    )
    return soma.assign_coords(channel=list(cells)), dendrite


def to_recording(result: xr.Dataset) -> xr.Dataset:
    """Convert a simulation to the recording that an experimenter would have made.

    Parameters
    ----------
    result : xarray.Dataset
        A simulation with ``record=True``.

    Returns
    -------
    xarray.Dataset
        ``signal`` (trial, time, channel, feature) holds the soma and dendrite, and ``behaviour`` the error.
    """
    if "dendrite" not in result:
        raise WorkbenchError("this result lacks the cells' steps; simulate with record=True")
    trials, steps = result.sizes["day"] * result.sizes["episode"], result.sizes["step"]
    signal = np.stack([result[compartment].values for compartment in _COMPARTMENTS], axis=-1).reshape(
        trials, steps, -1, 2
    )
    active = result["active"].values.reshape(trials, steps)
    signal[~active] = np.nan
    variables = {
        "signal": (("trial", "time", "channel", "feature"), signal),
        "behaviour": (("trial", "time", "variable"), result["step_error"].values.reshape(trials, steps, 1)),
    }
    coords = {
        "channel": result["cell"].values,
        "population": ("channel", result["cell_population"].values),
        "feature": list(_COMPARTMENTS),
        "variable": ["error"],
        "length": ("trial", active.sum(axis=1)),
        "day": ("trial", result["day"].values.repeat(result.sizes["episode"])),
        "success": ("trial", (result["success_step"].values.ravel() >= 0).astype(np.int8)),
    }
    return as_recording(xr.Dataset(variables, coords, {"simulated": 1}))
