"""Runs side by side: the settings that differ, their metrics and their plots."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import panel as pn
import xarray as xr

from workbench.plotting.sections import Sections, get_sections
from workbench.plotting.theme import make_column, make_text
from workbench.runs import run_tables
from workbench.runs.run_store import Run


def build_paired_sections(results: dict[str, xr.Dataset]) -> Sections:
    """`results` maps the id of each finished run to its result."""
    sections_by_run = {run: get_sections(result) for run, result in results.items()}

    def build_section(name: str) -> Any:
        columns = (
            make_column(
                make_text(run, "font-weight:600"),
                sections[name](results[run]) if name in sections else make_text(f"It has no {name}."),
                styles={"flex": "1 1 0", "min-width": "0", "overflow-x": "auto"},
            )
            for run, sections in sections_by_run.items()
        )
        return pn.Row(*columns, sizing_mode="stretch_width")

    names = dict.fromkeys(name for sections in sections_by_run.values() for name in sections)
    if not names:
        return {"Plots": lambda _: make_text("None of these runs has finished.")}
    return {name: lambda _, name=name: build_section(name) for name in names}  # type: ignore[misc]


class Comparison(NamedTuple):
    ids: list[str]
    setting_rows: list[list[str]]
    metric_rows: list[list[str]]

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> Self:
        rows = run_tables.build_differing_setting_rows(runs), run_tables.build_metric_rows(runs)
        return cls([run.id for run in runs], *rows)
