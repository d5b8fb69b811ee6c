"""The evidence gate and the audit, as checklists with a reason for each item."""

from collections.abc import Iterable

import pandas as pd
import xarray as xr

from workbench.pairs import gate, reports
from workbench.plotting import theme
from workbench.plotting.theme import escape_html
from workbench.plotting.view import Card, Note, Rows


def build_warnings(result: xr.Dataset, tasks: Iterable[str]) -> list[Note]:
    """Return a banner for each of these tasks whose score is invalid or quarantined."""
    banners, audit = [], gate.get_evidence(result)["audit"]
    for task in tasks:
        reasons = [c["reason"] for c in audit if not c["passed"] and c["voids"] in ("all", task)]
        if reasons:
            banners.append(f"The {task} scores are invalid. {' '.join(reasons)}")
        if gate.get_status(result, task) == "quarantined":
            banners.append(f"The {task} task is quarantined: training produced values that were not finite.")
    return [Note(banner, theme.BANNER) for banner in banners]


def _make_checklist(title: str, caption: str, items: Iterable[tuple[bool, str, list[str]]]) -> Card:
    rows, cells = [], []
    for passed, name, reasons in items:
        mark, word, colour = ("✓", "passed", theme.GREEN) if passed else ("✗", "failed", theme.WARNING)
        cells.append((name, word, " ".join(reasons)))
        details = "".join(f'<div style="opacity:.8">{escape_html(reason)}</div>' for reason in reasons)
        rows.append(
            '<div style="display:flex;gap:10px;padding:5px 0;border-top:1px solid #8883;font-size:13px">'
            f'<b role="img" aria-label="{word}" style="color:{colour};font-size:16px">'
            f'{mark}</b><div style="overflow-wrap:anywhere"><b>{escape_html(name)}</b>{details}</div></div>'
        )
    return Card(
        title, caption, html="".join(rows), table=pd.DataFrame(cells, columns=["Check", "Outcome", "Reason"])
    )


def draw_gate(result: xr.Dataset) -> Rows:
    gate_record, evidence_record = gate.get_gate(result), gate.get_evidence(result)
    verdict, *details = reports.format_verdict(gate_record)
    left_out = (
        ", ".join(f"{name} ({reason})" for name, reason in evidence_record["left_out"].items()) or "none"
    )
    notes = [f"Identity risk: {evidence_record['identity_risk']['text']}", f"Parcels left out: {left_out}."]
    items = ((item["passed"], item["name"], item["reasons"]) for item in gate_record["items"])
    checks = ((c["passed"], c["name"].capitalize(), [c["reason"]]) for c in evidence_record["audit"])
    audit = _make_checklist("Leakage audit", " ".join(evidence_record["split"]), checks)
    return [[_make_checklist(verdict, " ".join(details), items), audit], *map(Note, notes)]
