"""Parse stored JSON into dataclasses, and validate it against their annotations."""

from collections.abc import Mapping
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

RECORD_ERRORS = (OSError, ValueError, KeyError, TypeError)  # what reading a missing or damaged record raises


def _has_type(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is UnionType:
        return any(_has_type(value, member) for member in get_args(annotation))
    if get_origin(annotation) is dict:
        value_type = get_args(annotation)[1]
        return isinstance(value, dict) and all(_has_type(item, value_type) for item in value.values())
    return annotation is Any or isinstance(value, int | float if annotation is float else annotation)


def parse_record(record_class: Any, stored: Mapping[str, Any]) -> Any:
    """Return the dataclass `record_class` with the fields in `stored`. Unknown keys are ignored."""
    stored_fields = [item for item in fields(record_class) if item.name in stored]
    for item in stored_fields:
        if not _has_type(stored[item.name], item.type):
            raise TypeError(f"{item.name}={stored[item.name]!r} is not of type {item.type}")
    return record_class(**{item.name: stored[item.name] for item in stored_fields})
