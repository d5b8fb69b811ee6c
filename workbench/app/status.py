"""Compare the displayed result with the controls, to tell whether it is out of date."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from workbench.app.fit_controller import FitOutcome
from workbench.core.settings import format_value

_MAX_LISTED_DIFFERENCES = 4


class FitRequest(NamedTuple):
    """The inputs of a fit, as the controls hold them or as a result records them."""

    source: str | None
    read_options: dict[str, Any]  # those that differ from their defaults
    settings: dict[str, Any]

    @classmethod
    def from_outcome(cls, outcome: FitOutcome) -> Self:
        attrs = outcome.result.attrs
        settings = json.loads(attrs["settings"])
        if outcome.upload_path:
            return cls(outcome.upload_path, {}, settings)
        if outcome.run:  # its input may have moved, or be a copy in its directory
            return cls(outcome.run.source, outcome.run.read_options, settings)
        return cls(attrs["source"] or None, json.loads(attrs["read_options"]), settings)

    def describe_differences(self, current: Self) -> list[str]:
        """Return a phrase for each input that has another value in `current`."""
        if Path(self.source or "").resolve() != Path(current.source or "").resolve():
            old, new = (Path(request.source or "the simulation").name for request in (self, current))
            return [f"another file called {old}" if old == new else f"{old} (now {new})"]
        old_values, new_values = (request.read_options | request.settings for request in (self, current))
        # A result of another release may lack a setting, or have one that no longer exists.
        names = {*self.read_options, *current.read_options} | (self.settings.keys() & current.settings.keys())
        return [
            f"{name}={old} (now {new})"
            for name in sorted(names)
            if (old := format_value(old_values.get(name))) != (new := format_value(new_values.get(name)))
        ]


def summarize_differences(differences: list[str]) -> str:
    listed, omitted_count = differences[:_MAX_LISTED_DIFFERENCES], len(differences) - _MAX_LISTED_DIFFERENCES
    omitted = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"the result below is for {', '.join(listed)}{omitted}."


class PageStatus(NamedTuple):
    error: str = ""
    stale_reason: str = ""  # empty if the result matches the controls
