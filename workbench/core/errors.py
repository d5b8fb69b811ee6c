"""Errors that every interface shows as one sentence, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from workbench.core.formatting import format_name_list


class WorkbenchError(ValueError):
    """An error that the user can correct. Its message names the parameter, its value and the remedy."""


class Diverged(WorkbenchError):
    """An iteration produced unbounded values, because a step size or learning rate was too large."""


def make_choice_error(kind: str, name: object, choices: Iterable[object]) -> WorkbenchError:
    """Return the error for a `name` that is not among `choices`, with the closest match if there is one."""
    names = [str(choice) for choice in choices]
    if matches := get_close_matches(str(name), names, n=1):
        return WorkbenchError(f"there is no {kind} {name!r}; did you mean {matches[0]!r}?")
    return WorkbenchError(f"there is no {kind} {name!r}; choose from {format_name_list(names, limit=20)}")
