"""Spike trains in memory: lists and dictionaries of times, and the objects of pynapple and Neo."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import to_numeric_array
from workbench.io.alignment.session_times import get_session_times
from workbench.io.binning import (
    Spikes,
    bin_spikes,
    convert_spike_times,
    find_unobserved_bins,
    mask_counts,
    require_bin_width,
)
from workbench.io.noise_units import exclude_noise_units, is_noise_label, is_quality_name
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_notes

_SOURCE = "the list of spike trains"


class _Train(NamedTuple):
    time: np.ndarray
    support: np.ndarray | None  # the (start, stop) rows in which it was observed; then times are seconds
    is_noise: bool


def _is_train_object(data: Any) -> bool:
    """Return whether `data` is a Neo SpikeTrain or a pynapple Ts."""
    return any(base.__name__ in ("SpikeTrain", "Ts") for base in type(data).__mro__)


def _is_plain_train(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        is_vector = data.ndim == 1 or (data.ndim == 2 and 1 in data.shape)
        return is_vector and data.dtype.kind in "iuf" and not hasattr(data, "sampling_rate")
    return isinstance(data, list | tuple) and all(isinstance(item, Real) for item in data)


def _list_units(data: Any) -> dict[str, Any] | None:
    """Return the items of a collection by name, or None if `data` is not a collection."""
    data = getattr(data, "spiketrains", data)  # a Neo Segment
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        return {str(name): item for name, item in data.items()}
    is_object_array = isinstance(data, np.ndarray) and data.dtype == object and data.ndim > 0
    if not (isinstance(data, list | tuple) or is_object_array or type(data).__name__ == "SpikeTrainList"):
        return None
    names = [getattr(item, "name", None) for item in data]
    has_names = all(names) and len(set(names)) == len(names)
    return dict(zip(map(str, names if has_names else range(len(names))), data, strict=True))


def _resembles_spike_times(trains: list[Any]) -> bool:
    """Return whether plain vectors differ in length, and increase at irregular intervals."""
    if len({len(train) for train in trains}) < 2 or any(
        (np.diff(np.ravel(train)) < 0).any() for train in trains
    ):
        return False
    intervals = np.diff(np.ravel(max(trains, key=len)))
    return len(intervals) >= 10 and bool(intervals.std() > 0.2 * intervals.mean())


def find_spike_trains(data: Any, options: ReadOptions) -> list[dict[str, Any]] | None:
    """Return each trial's spike trains by name, or None if `data` does not hold spike times."""
    if _is_train_object(data):
        return [{"0": data}]
    if _is_plain_train(data):
        return [{"0": data}] if options.bin_width else None
    if not (units := _list_units(list(data.segments) if hasattr(data, "segments") else data)):  # a Neo Block
        return None
    items = list(units.values())
    if hasattr(data, "time_support") or all(map(_is_train_object, items)):
        return [units]
    if all(map(_is_plain_train, items)):
        is_spikes = options.bin_width or isinstance(data, Mapping)
        return [units] if is_spikes or (not options.dims and _resembles_spike_times(items)) else None
    trials = [trains for trains in map(_list_units, items) if trains]

    def is_train(item: Any) -> bool:
        return _is_train_object(item) or bool(options.bin_width and _is_plain_train(item))

    is_nested = len(trials) == len(items) and all(
        is_train(item) for trial in trials for item in trial.values()
    )
    return trials if is_nested else None


def _convert_train(train: Any, group_support: Any) -> _Train:
    if hasattr(train, "time_support"):
        support = train.time_support if group_support is None else group_support
        return _Train(np.asarray(train.t), np.asarray(support.values), False)
    if not hasattr(train, "t_stop"):
        values = train.rescale("s").magnitude if hasattr(train, "rescale") else train
        time = to_numeric_array(values, _SOURCE).ravel()
        return _Train(time[~np.isnan(time)], None, False)  # NaN pads the shorter trains of a matrix
    support = np.array([[float(edge.rescale("s")) for edge in (train.t_start, train.t_stop)]])
    labels = [label for name, label in train.annotations.items() if is_quality_name(name)]
    return _Train(train.times.rescale("s").magnitude, support, any(map(is_noise_label, labels)))


def _find_noise_units(data: Any, names: list[str], trains: list[_Train]) -> set[str]:
    noise_units = {name for name, train in zip(names, trains, strict=True) if train.is_noise}
    for column in filter(is_quality_name, getattr(data, "metadata_columns", ())):  # of a TsGroup
        noise_units.update(
            name for name, label in zip(names, data.get_info(column), strict=True) if is_noise_label(label)
        )
    return noise_units


def bin_spike_trains(data: Any, trials: list[dict[str, Any]], options: ReadOptions) -> xr.Dataset:
    """Return the counts of `find_spike_trains`. Bins outside a train's observed intervals are NaN."""
    width, names = require_bin_width(options, _SOURCE), list(trials[0])
    if any(trial.keys() != trials[0].keys() for trial in trials):
        raise WorkbenchError("the trials have different units; give each trial a spike train for every unit")
    group_support = getattr(data, "time_support", None)
    trains = [_convert_train(trial[name], group_support) for trial in trials for name in names]
    spikes = Spikes.from_trains([train.time for train in trains], names)
    trial, unit = np.divmod(spikes.unit, len(names))
    options, notes = exclude_noise_units(
        names, _find_noise_units(data, names, trains[: len(names)]), options, _SOURCE
    )
    supports = [train.support for train in trains if train.support is not None]
    onsets, time = np.zeros(len(trials)), spikes.time
    if len(supports) < len(trains):
        is_quantity = hasattr(trials[0][names[0]], "rescale")
        supports, time = [], convert_spike_times(time, options, _SOURCE, "s" if is_quantity else None)
    elif edges := [
        (index // len(names), edge) for index, rows in enumerate(supports) for edge in rows.ravel()
    ]:
        edge_trials, edge_times = map(np.array, zip(*edges, strict=True))
        spans = np.array([np.quantile(edge_times[edge_trials == i], [0, 1]) for i in np.unique(edge_trials)])
        if len(spans) == len(trials) > 1 and spans[:, 0].max() >= spans[:, 1].min():  # on the session's clock
            onsets, spans = spans[:, 0], spans - spans[:, :1]
        time = time - onsets[trial]
        bins = math.floor(spans.min() / width + 1e-6), math.ceil(spans.max() / width - 1e-6)
        options = options.replace(
            time_range=options.time_range or (bins[0] * width, max(bins[1], bins[0] + 1) * width)
        )
    recording = bin_spikes(Spikes(time, unit, names, trial), options, _SOURCE)
    if recording.sizes["trial"] < len(trials):  # the last trials have no spikes
        recording = recording.pad(
            trial=(0, len(trials) - recording.sizes["trial"]), constant_values=0, keep_attrs=True
        )
    if onsets.any():
        recording.coords["onset"] = ("trial", onsets)
    if supports:
        bin_starts = np.broadcast_to(get_session_times(recording), recording["signal"].shape[:2])
        is_missing = np.zeros(recording["signal"].shape, bool)
        for column, name in enumerate(recording["channel"].values):
            for row, support in enumerate(supports[names.index(name) :: len(names)]):
                rows = slice(None) if len(trials) == 1 else row
                is_missing[rows, :, column] = find_unobserved_bins(support, bin_starts[rows], width)
        recording = mask_counts(recording, is_missing)
    return add_notes(recording, *notes)
