"""Parse and sort the names of columns, arrays and files."""

import re
from typing import Any

TIME_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], "s"),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], "ms"),
    **dict.fromkeys(["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"], "µs"),
    **dict.fromkeys(["min", "minutes"], "min"),
    **dict.fromkeys(["h", "hours"], "h"),
    **dict.fromkeys(["frames", "samples", "steps"], "steps"),
    "ns": "ns",
}


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[Tt]ime)(?=[A-Z][a-z])", " ", name).casefold())


def parse_time_units(name: str) -> str | None:
    """Return the time units at the end of a name such as `Time (ms)` or `time_s`, or None."""
    words = split_words(name)
    return TIME_UNITS.get(words[-1]) if words else None


def parse_spike_time_units(name: str) -> str | None:
    """Like `parse_time_units`, for a name that may identify a cell: `rat1_MS` and `rest_10_min` give None."""
    units = parse_time_units(name)
    is_explicit = name.endswith((")", "]")) or "time" in name.lower()
    return units if is_explicit or (units not in ("min", "h") and name[-2:].islower()) else None


def make_natural_sort_key(text: str) -> list[Any]:
    """Return a sort key that orders `unit 2` before `unit 10`."""
    parts = re.split(r"(\d+)", text)
    return [[int(part) if index % 2 else part.casefold() for index, part in enumerate(parts)], text]
