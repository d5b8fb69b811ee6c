"""The files of a run: the gate, the diagnostic report, the model card and the tables."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from workbench.core.paths import write_atomically
from workbench.pairs.gate import get_evidence, get_gate, get_status, get_tasks, rank_models
from workbench.pairs.settings import ABLATION_SEQUENCE


def build_ablation_table(result: xr.Dataset) -> pd.DataFrame:
    rows = [
        {"task": task, "status": get_status(result, task), **row}
        for task in get_tasks(result)
        for level in ABLATION_SEQUENCE
        for row in rank_models(result, task)
        if row["model"] == level
    ]
    return pd.DataFrame(rows)


def build_calibration_table(result: xr.Dataset) -> pd.DataFrame:
    columns = ["coverage", "mean_uncertainty", "uncertainty_error_correlation"]
    table = result[columns].to_dataframe(["task", "model", "level"]).dropna(subset="coverage").reset_index()
    table.insert(1, "status", [get_status(result, task) for task in table["task"]])
    return table


def _escape_markdown(text: object) -> str:
    """Escape `text`, which may hold users' names and paths, for Markdown."""
    return re.sub(r"([\\<>\[\]*|])", r"\\\1", " ".join(str(text).split()))


def _format_bullets(lines: Iterable[object]) -> str:
    return "\n".join(f"- {_escape_markdown(line)}" for line in lines)


def _format_cell(value: object) -> object:
    return f"{value:.4f}" if isinstance(value, float) else value


def _format_table(table: pd.DataFrame) -> str:
    if table.empty:
        return "There are no finite scores."
    rows = [list(table.columns), ["---"] * table.shape[1], *table.map(_format_cell).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def format_checklist(gate: dict[str, Any]) -> list[str]:
    return [
        f"{'Pass' if item['passed'] else 'FAIL'}: {item['name']}. {' '.join(item['reasons'])}"
        for item in gate["items"]
    ]


def format_verdict(gate: dict[str, Any]) -> list[str]:
    tasks = [f"Task {task}: {state}." for task, state in gate["tasks"].items()]
    stage = "Final" if gate["final"] else "Provisional"
    return [f"{stage} verdict: {gate['verdict']}.", *tasks, *gate["claims"], *gate["cautions"]]


def _format_document(title: str, sections: dict[str, str]) -> str:
    return f"# {title}\n" + "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())


def _build_sections(result: xr.Dataset) -> dict[str, str]:
    evidence_record, gate, calibration = (
        get_evidence(result),
        get_gate(result),
        build_calibration_table(result),
    )
    left_out = (
        ", ".join(f"{name} ({reason})" for name, reason in evidence_record["left_out"].items()) or "none"
    )
    stimulus = [
        ", ".join(f"{key}: {value}" for key, value in entry.items()) for entry in evidence_record["stimulus"]
    ]
    return {
        "Verdict": _format_bullets(format_verdict(gate)),
        "Gate": _format_bullets(format_checklist(gate)),
        "Split policy": _format_bullets([*evidence_record["split"], f"Parcels left out: {left_out}."]),
        "Leakage audit": _format_bullets(
            f"{'Pass' if c['passed'] else 'FAIL'}: {c['name']}. {c['reason']}"
            for c in evidence_record["audit"]
        ),
        "Stimulus evidence": _format_bullets(stimulus or ["None was declared."]),
        "Identity risk": evidence_record["identity_risk"]["text"],
        **{
            f"Ranking on {task} ({get_status(result, task)})": _format_table(
                pd.DataFrame(gate["ranking"][task])
            )
            for task in get_tasks(result)
        },
        "Calibration": _format_table(calibration[calibration["level"] == 0.9]),
    }


def format_model_card(result: xr.Dataset) -> str:
    limits = [
        "The map is predictive coupling, not causal connectivity. Its confidence says whether a pair will "
        "replicate; shared input that arrives with unequal delays replicates too.",
        "Models whose names end in _approx are small local approximations, not the published systems.",
        "A difference is a model's squared error less the pair operator's, with a 95% interval.",
    ]
    return _format_document(
        "Model card: pair operator", _build_sections(result) | {"Limits": _format_bullets(limits)}
    )


def format_diagnostic_report(result: xr.Dataset) -> str:
    evidence_record, average = get_evidence(result), result["mean_mse"]
    quarantine = [
        f"{q['task']}, {q['model']}: {q['reason']}. Rolled back to epoch {q['epoch']}, whose "
        "error is in rollback_mse, and is no final metric."
        for q in evidence_record["quarantine"]
    ]
    left_out = average.attrs["left_out"] or "none"
    extra_sections = {
        "Ablation": _format_table(build_ablation_table(result)),
        "Average over tasks": f"Left out as quarantined or invalid: {left_out}.\n\n"
        + _format_table(average.to_dataframe().dropna().reset_index()),
        "Quarantine": _format_bullets(
            [*quarantine, f"{int(result['skipped_steps'].sum())} non-finite steps were skipped."]
        ),
        "Chosen on the validation set": _format_bullets(
            f"{task}, {name}: {json.dumps(chosen)}"
            for task, tuning in evidence_record["tuning"].items()
            for name, chosen in tuning.items()
        ),
    }
    return _format_document("Diagnostic report (provisional)", _build_sections(result) | extra_sections)


def _write_files(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def write_provisional(result: xr.Dataset, directory: Path) -> None:
    """Write the provisional files. The CSV tables hold no user text, which a spreadsheet could evaluate."""
    files = {
        "evidence_gate_provisional.json": json.dumps(get_gate(result), indent=2),
        "diagnostic_report_provisional.md": format_diagnostic_report(result),
        "ablation.csv": build_ablation_table(result).to_csv(index=False, lineterminator="\n"),
        "calibration.csv": build_calibration_table(result).to_csv(index=False, lineterminator="\n"),
    }
    _write_files(directory, files)


def write_final(result: xr.Dataset, directory: Path) -> None:
    """Write the model card and then the gate, which asserts that the card exists."""
    gate = json.dumps(get_gate(result), indent=2)
    _write_files(directory, {"model_card.md": format_model_card(result), "evidence_gate.json": gate})
