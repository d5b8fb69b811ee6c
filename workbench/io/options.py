"""Read options: the keywords of `workbench.load`, the commands' options and the data picker's fields."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import param

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.settings import Options

DEFAULT_MIN_LIKELIHOOD = 0.6  # DeepLabCut's default pcutoff
JOINED_OPTIONS = ("behaviour", "inputs", "events")  # each is a path, or data in memory
PATH_OPTIONS = (*JOINED_OPTIONS, "stimulus_folder")  # a page never takes these from its URL or a text field
OPTION_ALIASES = {"window": "align_window"}  # a study's own setting of that name takes precedence
IN_MEMORY = "<memory>"  # the recorded value of an option that was not a path


def _make_rate_parameter(doc: str) -> param.Number:
    return param.Number(None, bounds=(0, None), inclusive_bounds=(False, True), doc=doc)


def resolve_input_path(path: Path) -> Path:
    """Return `path` as results record it. A link keeps its own name, which identifies the format."""
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


def _resolve_path(name: str, value: Any) -> Any:
    """Return a path as absolute text, which any working directory resolves, and other values unchanged."""
    if not isinstance(value, str | os.PathLike) or value in ("", "auto"):
        return value
    if value == IN_MEMORY:
        raise WorkbenchError(f"{name}= was data in memory; save them to a file, and give its path as {name}=")
    return str(resolve_input_path(Path(value).expanduser()))


class ReadOptions(Options):
    channels = param.List(None, item_type=str, doc="Keep only the channels with these names.")
    time_range = param.NumericTuple(
        None, length=2, doc="Keep times from the first up to the second, such as 10,70."
    )
    bin_width = param.Number(
        None, bounds=(0, None), inclusive_bounds=(False, True), doc="Bin width for spike times, in seconds."
    )
    rate = _make_rate_parameter("Sampling rate in Hz, if the file counts samples or has no times.")
    variable = param.String(None, doc="Which array, series or atlas to read, where there are several.")
    dims = param.List(None, item_type=str, doc="The names of an array's axes, such as channel,time.")
    behaviour = param.Parameter(None, precedence=-1, doc="A file of behaviour to join, such as position.csv.")
    inputs = param.Parameter(None, precedence=-1, doc="A file of inputs to join.")
    behaviour_rate = _make_rate_parameter("The behaviour file's sampling rate in Hz, if it has no times.")
    input_rate = _make_rate_parameter("The input file's sampling rate in Hz, if it has no times.")
    events = param.Parameter(None, precedence=-1, doc="A table of events, with one row for each trial.")
    align_to = param.String(None, doc="The column of event times that becomes time 0 of each trial.")
    align_window = param.NumericTuple(
        None, length=2, doc="The seconds to keep around each event, such as -0.25,0.45."
    )
    condition_column = param.String(None, doc="The column that labels each trial's condition.")
    resample_rate = _make_rate_parameter("Resample to this rate in Hz, after an anti-aliasing filter.")
    min_rate = param.Number(None, bounds=(0, None), doc="Leave out units with fewer spikes per second.")
    layout = param.Selector(
        objects=[None, "wide", "long", "spikes", "continuous"],
        doc="How a table is laid out. continuous leaves an NWB session uncut by its trials.",
    )
    sheet = param.String(None, doc="Which sheet of a workbook to read.")
    header = param.Selector(objects=[None, True, False], doc="Whether a table's first row names its columns.")
    time_column = param.String(None, doc="The column of times, or none.")
    channel_column = param.String(None, doc="The column, or array, that names each row's channel, or none.")
    trial_column = param.String(None, doc="The column that names each row's trial, or none.")
    value_column = param.List(None, item_type=str, doc="The columns that hold the signal.")
    input_column = param.List(None, item_type=str, doc="The columns, or NWB series, that are inputs.")
    behaviour_column = param.List(None, item_type=str, doc="The columns, or NWB series, that are behaviour.")
    min_likelihood = param.Number(
        None,
        bounds=(0, 1),
        doc=f"Pose points with a lower likelihood are missing values. {DEFAULT_MIN_LIKELIHOOD} by default.",
    )
    decimal = param.Selector(objects=[None, ".", ","], doc="A table's decimal mark.")
    date_order = param.Selector(
        objects=[None, "day-first", "month-first"], doc="How to read a date such as 01/02/2024."
    )
    empty_rows = param.Selector(
        objects=[None, "skip", "missing"], doc="What an empty row means in a table without times."
    )
    encoding = param.String(None, doc="A table's encoding, if it is not Unicode or Windows Western.")
    subject_pattern = param.String(
        None, doc="Where the subject is in the names of a directory's tables, such as {subject}_run*."
    )
    stimulus_folder = param.String(
        None, precedence=-1, doc="The directory of Algonauts stimulus features, if separate."
    )

    def __init__(self, /, **values: Any) -> None:
        for alias in OPTION_ALIASES.keys() & values.keys():
            if values.get(name := OPTION_ALIASES[alias]) is not None:
                raise WorkbenchError(f"{alias}= is an alias of {name}=; give only one")
            values[name] = values.pop(alias)
        paths = {name: _resolve_path(name, values[name]) for name in PATH_OPTIONS if name in values}
        super().__init__(**(values | paths))

    def get_overrides(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {name: value for name, value in self.to_dict().items() if value is not None}

    def to_record(self) -> dict[str, Any]:
        """Return the options that are set as JSON values, with `IN_MEMORY` for joined data."""
        return {
            name: IN_MEMORY if name in JOINED_OPTIONS and not isinstance(value, str) else value
            for name, value in self.get_overrides().items()
        }

    def has_transforms(self) -> bool:
        """Return whether an option joins, aligns, resamples or screens what the reader returns."""
        names = (*JOINED_OPTIONS, "align_window", "resample_rate", "min_rate")
        return any(getattr(self, name) is not None for name in names)

    def validate(self) -> None:
        for name in ("time_range", "align_window"):
            if (interval := getattr(self, name)) and interval[0] >= interval[1]:
                raise WorkbenchError(f"{name}={interval} must end after it starts")
        if (self.align_to or self.events is not None) and not self.align_window:
            raise WorkbenchError(
                "give the seconds to keep around each event, such as align_window=-0.25,0.45"
            )
        for name, rate in {"behaviour": "behaviour_rate", "inputs": "input_rate"}.items():
            if getattr(self, rate) and getattr(self, name) is None:
                raise WorkbenchError(f"{rate}= is the sampling rate of {name}=, which is not given")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise WorkbenchError(f"encoding={self.encoding!r} is unknown; try one such as cp1251") from None


def make_option_error(option: str, value: object, kind: str, choices: Iterable[object]) -> WorkbenchError:
    """Return the error for an `option` whose `value` is not among `choices`. Pages show it at that field."""
    return WorkbenchError(f"{option}={value!r}: {make_choice_error(kind, value, choices)}")
