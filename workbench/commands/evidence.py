from pathlib import Path
from typing import Any

import click

from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.runs.run_store import find_result_path


def _load_result(run: str) -> tuple[Path, Any]:
    from workbench.io.loading import load

    result = load(path := find_result_path(run))
    if result.attrs.get("study") != "pairs":
        raise WorkbenchError(f"{run} is not a result of the pairs study, so it has no evidence gate")
    return path, result


def _print_gate(result: Any) -> None:
    from workbench.pairs import gate, reports

    gate_record = gate.get_gate(result)
    print_text("\n".join([*reports.format_checklist(gate_record), "", *reports.format_verdict(gate_record)]))


@click.group()
def command() -> None:
    pass


@command.command()
@click.argument("run")
def show(run: str) -> None:
    """Print the gate of RUN, a run's id or directory. No file changes."""
    _print_gate(_load_result(run)[1])


@command.command()
@click.argument("run")
def card(run: str) -> None:
    """Print the model card of RUN. No file changes."""
    from workbench.pairs.reports import format_model_card

    print_text(format_model_card(_load_result(run)[1]))


@command.command()
@click.argument("run")
def finalize(run: str) -> None:
    """Hash the sources again, and write the gate's files.

    They are evidence_gate.json and model_card.md. It also sets claim_eligible in the result.
    """
    from workbench.runs.evidence import finalize_gate

    path, result = _load_result(run)
    _print_gate(finalize_gate(result, path))
    print_text(f"Wrote {path.with_name('evidence_gate.json')}")
