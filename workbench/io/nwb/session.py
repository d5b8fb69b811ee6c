"""The containers and the time intervals of an NWB session."""

from typing import Any

import numpy as np
from pynwb import NWBFile, TimeSeries
from pynwb.ecephys import ElectricalSeries


def get_container_path(container: Any) -> list[str]:
    return [] if isinstance(container, NWBFile) else [*get_container_path(container.parent), container.name]


def index_by_name(containers: list[Any]) -> dict[str, Any]:
    """Return `containers` by name, or by path if the name is not unique."""
    names = [item.name for item in containers]
    containers_by_name = {
        item.name if names.count(item.name) == 1 else "/".join(get_container_path(item)): item
        for item in containers
    }
    return dict(sorted(containers_by_name.items()))


def read_invalid_times(container: Any) -> np.ndarray:
    """Return the (start, stop) rows of the session's `invalid_times` that apply to a series or to units.

    A row that references series applies only to them, and to units if one is an ElectricalSeries.
    """

    def is_affected(series: TimeSeries) -> bool:
        return (
            series is container if isinstance(container, TimeSeries) else isinstance(series, ElectricalSeries)
        )

    if not (table := container.get_ancestor("NWBFile").invalid_times):
        return np.empty((0, 2))
    intervals = np.column_stack([table["start_time"][:], table["stop_time"][:]])
    if "timeseries" not in table.colnames:
        return intervals
    return intervals[
        [not len(row) or any(is_affected(item[2]) for item in row) for row in table["timeseries"][:]]
    ]
