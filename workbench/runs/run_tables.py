"""Stored runs as rows of text, for the command line and the page."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from workbench.core.settings import format_value
from workbench.runs.run_store import Run, RunStatus
from workbench.runs.tracker import format_progress

RUN_COLUMNS = ("Run", "Started", "Data", "State", "Where", "Details")


def _format_metric(value: float | None, digits: int = 6) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"


def _format_details(status: RunStatus) -> str:
    if status.state == "done" and status.headline:
        leading_metrics = list(status.headline.items())[:3]
        return ", ".join(
            f"{name.replace('_', ' ')} {_format_metric(value, 3)}" for name, value in leading_metrics
        )
    return status.error or (format_progress(status.progress) if status.progress else "")


def build_run_row(run: Run) -> list[str]:
    if run.request_error:
        return [run.id, "", "", "unreadable", "", run.request_error]
    status, start_time = run.get_status(), datetime.fromisoformat(run.request.created).astimezone()
    location = ", ".join(filter(None, [status.kernel, status.device]))
    data = Path(run.source).name if run.source else "simulation"
    return [run.id, f"{start_time:%Y-%m-%d %H:%M}", data, status.state, location, _format_details(status)]


def build_differing_setting_rows(runs: Sequence[Run]) -> list[list[str]]:
    """Return a row for each request value that differs between `runs`: its name, then each value."""
    requests = [
        {"study": run.request.study, "data": run.source or "", **run.request.read_options}
        | run.request.settings
        for run in runs
    ]
    names = dict.fromkeys(name for values in requests for name in values)
    rows = [[name, *(format_value(values.get(name, "")) for values in requests)] for name in names]
    return [cells for cells in rows if len(set(cells[1:])) > 1]


def build_metric_rows(runs: Sequence[Run]) -> list[list[str]]:
    """Return a row for each metric: its name, then its value in each run."""
    run_metrics = [run.get_status().headline for run in runs]
    names = dict.fromkeys(name for metrics in run_metrics for name in metrics)
    return [
        [name.replace("_", " "), *(_format_metric(metrics.get(name)) for metrics in run_metrics)]
        for name in names
    ]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
