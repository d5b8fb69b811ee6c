"""`workbench.load`: convert a path, an example's name or in-memory data to a recording."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import as_recording
from workbench.core.results import is_result
from workbench.io.options import ReadOptions
from workbench.io.selection import load_values, select_subset
from workbench.io.sources import open_source


@contextmanager
def open_data(data: Any, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Yield a result, or the selected part of a recording. Its values may be lazy until the block ends."""
    if options.has_transforms():
        from workbench.io.alignment.pipeline import open_transformed

        with open_transformed(data, options) as dataset:
            yield dataset
        return
    with open_source(data, options) as dataset:
        yield dataset if is_result(dataset) else select_subset(dataset, options)


def load(data: Any, **options: Any) -> xr.Dataset:
    """Open a recording, or a saved result.

    Parameters
    ----------
    data : str, path, array_like, list, pandas.DataFrame, xarray.DataArray or xarray.Dataset
        A file, a directory, the name of an example or of a downloaded data set, or data in memory. An array
        has shape (time,), (time, channel), (trial, time, channel) or (trial, time, channel, feature). A
        list of arrays or DataFrames is a list of trials or, with ``bin_width``, of each unit's spike times.
        The signals and spike trains of pynapple and Neo, and MNE's ``Raw`` and ``Epochs``, keep their times.
    **options
        The read options under Other Parameters. Each one is inferred or unused by default.

    Returns
    -------
    xarray.Dataset
        A recording with ``signal(trial, time, channel[, feature])``, in which NaN marks missing data.
        ``attrs["notes"]`` lists what the reader assumed or ignored. A result is returned as it was saved.

    Other Parameters
    ----------------
    channels : list of str
        The names of the channels to keep, in this order.
    time_range : tuple of float
        The half-open interval (start, stop) to keep, in the units of ``time``.
    bin_width : float
        The bin width in seconds. Required for spike times.
    rate : float
        The sampling rate in Hz, if the file counts samples or has no times.
    variable : str
        The array, NWB series, cluster group, Suite2p trace, atlas, subject or task to read.
    dims : list of str
        The names of an array's axes, from ``trial``, ``time``, ``channel`` and ``feature``.
    behaviour : path, array_like, pandas.DataFrame or recording
        Behaviour to join: by time if it has times, and otherwise row by row.
    inputs : path, array_like, pandas.DataFrame or recording
        Inputs to join in the same way.
    behaviour_rate : float
        The sampling rate of ``behaviour`` in Hz, if it counts frames or has no times.
    input_rate : float
        The same for ``inputs``.
    events : path, array_like or pandas.DataFrame
        A table or a list of event times in seconds. The default is an NWB file's trials, or the
        annotations of an EEG recording.
    align_to : str
        The column of ``events`` that becomes time 0 of each trial.
    align_window : tuple of float
        The half-open interval around each event, in seconds. ``window`` is an alias.
    condition_column : str
        The column of the events or trials that becomes the ``condition`` coordinate.
    resample_rate : float
        Resample the signal to this rate in Hz, after an anti-aliasing filter.
    min_rate : float
        Leave out units with a lower mean firing rate, in spikes per second.
    layout : {"wide", "long", "spikes", "continuous"}
        The layout of a table. ``continuous`` does not split an NWB session into its trials.
    sheet : str
        The sheet of a workbook.
    header : bool
        Whether the first row of a table holds column names.
    time_column : str
        The column of times, or ``"none"``.
    channel_column : str
        The column or array that holds each row's channel, or ``"none"``.
    trial_column : str
        The column that holds each row's trial, or ``"none"``.
    value_column : list of str
        The columns that hold the signal.
    input_column : list of str
        The columns or NWB series that become ``inputs``.
    behaviour_column : list of str
        The columns or NWB series that become ``behaviour``.
    min_likelihood : float
        Pose points with a lower likelihood are missing values. The default is 0.6. Undetected points are
        missing even at 0.
    decimal : {".", ","}
        The decimal mark of a table.
    date_order : {"day-first", "month-first"}
        The order of an ambiguous date such as 01/02/2024.
    empty_rows : {"skip", "missing"}
        The meaning of an empty row in a table without a time column.
    encoding : str
        The encoding of a table that is not UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
    subject_pattern : str
        The path of each table in a directory, without its suffix, with ``{subject}`` for the subject and
        ``*`` for any text.
    stimulus_folder : str
        The directory of Algonauts stimulus features, if it is outside ``data``.

    Raises
    ------
    WorkbenchError
        If the data are unreadable, ambiguous or too large. The message names the cause.
    """
    read_options = ReadOptions(**options)
    with open_data(data, read_options) as dataset:
        dataset = load_values(dataset)
    if is_result(dataset):
        return dataset
    recording = as_recording(dataset)
    if read_options.condition_column and "condition" not in recording.coords:
        raise WorkbenchError(
            f"condition_column={read_options.condition_column!r} needs a table with one label for each trial"
        )
    if read_options.get_overrides():
        previous_options = json.loads(recording.attrs.get("read_options", "{}"))
        recording.attrs["read_options"] = json.dumps(previous_options | read_options.to_record())
    return recording
