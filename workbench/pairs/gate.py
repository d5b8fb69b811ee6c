"""The evidence gate, which decides whether a result supports a claim and lists every failed check."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count
from workbench.core.validation import validate_format_version
from workbench.evaluation.intervals import Interval
from workbench.pairs.provenance import verify_feature_sets, verify_manifest
from workbench.pairs.settings import ABLATIONS, ADAPTIVE_VAR, LONG_AR, MODEL, NO_PAIR

SourceVerifier = Callable[[xr.Dataset], list[str]]  # rereads a result's source and lists the differences

GATE_FORMAT_VERSION = 1
COVERAGE_RANGE = (0.88, 0.92)  # of 90% intervals that count as calibrated
EXCESS_VARIABLES = ("excess_difference", "excess_difference_low", "excess_difference_high")
_REQUIRED_BASELINES = {
    "forecast": ("train_mean", "persistence", "ar_ridge", "var_ridge", "ar_var", LONG_AR, ADAPTIVE_VAR),
    "masked": ("train_mean", "gaussian_conditional"),
    "stimulus": ("train_mean", "lagged_ridge"),
}


def get_evidence(result: xr.Dataset) -> dict[str, Any]:
    """Return the split, audit, manifest and stimulus provenance that a run recorded."""
    if "evidence" not in result.attrs:
        raise WorkbenchError("this is not a result of the pairs study, so it has no evidence gate")
    return json.loads(result.attrs["evidence"])


def get_tasks(result: xr.Dataset) -> list[str]:
    return [str(task) for task in result["task"].values]


def get_status(result: xr.Dataset, task: str) -> str:
    if result["quarantined"].sel(task=task):
        return "quarantined"
    return "trained" if result["valid"].sel(task=task) else "trained, but invalid"


def rank_models(result: xr.Dataset, task: str) -> list[dict[str, Any]]:
    """Return the models with a finite `mse`, best first. `difference` is `mse` minus the operator's."""
    columns = ("mse", "correlation", "difference", "difference_low", "difference_high")
    index = get_tasks(result).index(task)
    values = np.array([result.variables[name].isel(task=index).values for name in columns], float).T
    rows: list[dict[str, Any]] = [
        {"model": str(model)}
        | {name: x if math.isfinite(x) else None for name, x in zip(columns, row, strict=True)}
        for model, row in zip(result["model"].values, values.round(10).tolist(), strict=True)
    ]
    return sorted((row for row in rows if row["mse"] is not None), key=lambda row: row["mse"])


def select_baselines(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in rows if row["model"] not in (MODEL, *ABLATIONS)]


def is_outperformed(row: dict[str, Any]) -> bool:
    """Return whether the 95% interval of the row's `difference` lies above zero."""
    return (row["difference_low"] or 0) > 0


def select_references(rows: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the ranking rows that the two findings rest on, under the keys `baseline` and `pairs`."""
    candidates = {"baseline": select_baselines(rows), "pairs": [r for r in rows if r["model"] == NO_PAIR]}
    return {finding: matches[0] for finding, matches in candidates.items() if matches}


def get_excess_difference(result: xr.Dataset, task: str, model: str) -> Interval:
    """Return the operator's advantage over `model` minus that on the surrogate, or NaN if not measured."""
    if EXCESS_VARIABLES[0] not in result:
        return Interval(np.nan)
    return Interval(*(float(result[name].sel(task=task, model=model)) for name in EXCESS_VARIABLES))


def _build_item(name: str, problems: list[str], pass_reason: str) -> dict[str, Any]:
    return {"name": name, "passed": not problems, "reasons": problems or [pass_reason]}


def _verify_data(
    result: xr.Dataset, evidence_record: dict[str, Any], verify_source: SourceVerifier | None
) -> list[str]:
    if evidence_record["simulated"] or result.attrs.get("simulated"):
        return ["The data are simulated, and simulated data never qualify."]
    if not evidence_record["manifest"]:
        return ["There is no manifest of hashed sources: the run was not given a file or directory."]
    problems = (
        (verify_manifest(evidence_record["manifest"]) or verify_source(result)) if verify_source else []
    )
    return [f"The source {problem}." for problem in problems]


def _evaluate_finding(result: xr.Dataset, tasks: list[str], finding: str) -> tuple[dict[str, str], list[str]]:
    """Return the statement of each task that supports `finding`, and the reasons why the others do not."""
    statements, problems = {}, [] if tasks else ["No task is valid."]
    for task in tasks:
        if not (row := select_references(rank_models(result, task)).get(finding)):
            problems.append(f"On {task}, the reference model has no finite score.")
            continue
        name = "the no-pair ablation" if finding == "pairs" else f"the best baseline ({row['model']})"
        excess = get_excess_difference(result, task, row["model"])
        if not is_outperformed(row):
            problems.append(f"On {task}, the pair operator does not clearly beat {name}.")
        elif np.isnan(excess.low):
            problems.append(
                f"On {task}, the advantage over {name} has no surrogate control; rerun the study."
            )
        elif excess.low <= 0:
            problems.append(
                f"On {task}, the advantage over {name}, {row['difference']:.3g}, is not clearly more than on "
                f"surrogates with unpaired parcels, {row['difference'] - excess.estimate:.3g}."
            )
        else:
            statements[task] = (
                f"On {task}, the pair operator beats {name} by {row['difference']:.3g} in squared error "
                f"(95% interval {row['difference_low']:.3g} to {row['difference_high']:.3g}), which is "
                f"{excess.estimate:.3g} more than on surrogates ({excess.low:.3g} to {excess.high:.3g})."
            )
    return statements, problems


def _describe_cautions(
    result: xr.Dataset, rankings: dict[str, list[dict[str, Any]]], tasks: list[str]
) -> list[str]:
    notes = []
    ablated = [row for task in tasks for row in rankings[task] if row["model"] == NO_PAIR]
    if ablated and not any(map(is_outperformed, ablated)):
        notes.append("The no-pair ablation matches the model throughout.")
    for task in tasks:
        if (references := select_baselines(rankings[task])) and not is_outperformed(references[0]):
            notes.append(f"On {task}, the model does not clearly beat the baseline {references[0]['model']}.")
        covered = float(result["coverage"].sel(task=task, model=MODEL, level=0.9))
        if not COVERAGE_RANGE[0] <= covered <= COVERAGE_RANGE[1]:
            notes.append(f"On {task}, uncertainty is miscalibrated: 90% intervals cover {covered:.1%}.")
    if "forecast" in tasks:
        errors = result["rollout_mse"].mean("rollout_step").to_series().dropna()
        baseline_errors = errors.drop([MODEL, *ABLATIONS], errors="ignore")
        if baseline_errors.min() < errors.get(MODEL, np.nan):
            notes.append(
                f"The baseline {baseline_errors.idxmin()} wins on rollout "
                f"({baseline_errors.min():.3f} against {errors[MODEL]:.3f})."
            )
    return notes


def evaluate_gate(result: xr.Dataset, *, verify_source: SourceVerifier | None = None) -> dict[str, Any]:
    """Evaluate the gate. Without `verify_source`, it is provisional and allows no claim."""
    final = verify_source is not None
    evidence_record, tasks = get_evidence(result), get_tasks(result)
    rankings = {task: rank_models(result, task) for task in tasks}
    failed_checks = [check for check in evidence_record["audit"] if not check["passed"]]
    leaks = [check["reason"] for check in failed_checks if check["voids"] in ("all", "claim", *tasks)]
    unverified = []
    if "stimulus" in tasks:
        unverified = verify_feature_sets(evidence_record["stimulus"])
        if evidence_record["stimulus_shift"]:
            unverified.append("the stimulus was shifted in time, as a control")
    unranked = [
        f"{task} has no finite score for {', '.join(missing)}."
        for task, rows in rankings.items()
        if (missing := sorted({MODEL, NO_PAIR, *_REQUIRED_BASELINES[task]} - {row["model"] for row in rows}))
    ]
    valid_tasks = [task for task in tasks if get_status(result, task) == "trained"]
    claimable_tasks = [task for task in valid_tasks if not (task == "stimulus" and unverified)]
    wins, win_problems = _evaluate_finding(result, claimable_tasks, "baseline")
    # A claim needs both findings on the same task.
    pair_gains, pair_problems = _evaluate_finding(result, list(wins) or claimable_tasks, "pairs")
    claims = [
        statement for task in pair_gains if task in wins for statement in (wins[task], pair_gains[task])
    ]
    unfinished = "Not finalised: `workbench evidence finalize RUN` writes the card and the verdict."
    hashed = f"{format_count(len(evidence_record['manifest']), 'source file')}, hashed."
    items = [
        _build_item("Real data", _verify_data(result, evidence_record, verify_source), hashed),
        _build_item("Leakage audit", leaks, "No check found a leak in these tasks."),
        _build_item(
            "Stimulus evidence",
            [f"The stimulus task supports no claim: {problem}." for problem in unverified],
            "Every feature set matches its file." if "stimulus" in tasks else "No stimulus claim is made.",
        ),
        _build_item(
            "No quarantine",
            [
                f"{q['task']} is quarantined: for {q['model']}, {q['reason']}."
                for q in evidence_record["quarantine"]
            ],
            "Every task trained with finite values.",
        ),
        _build_item("Baseline ranking", unranked, "Every task ranks the model against its tuned baselines."),
        _build_item("Beats the best baseline", [] if wins else win_problems, " ".join(wins.values())),
        _build_item("Pairs help", [] if pair_gains else pair_problems, " ".join(pair_gains.values())),
        _build_item("Model card", [] if final else [unfinished], "Written beside the gate."),
    ]
    failed_items = [item for item in items if not item["passed"]]
    eligible = not failed_items
    return {
        "format_version": GATE_FORMAT_VERSION,
        "final": final,
        "claim_eligible": eligible,
        "verdict": "claim allowed" if eligible else "claim not allowed",
        "claims": claims if eligible else [],
        "cautions": _describe_cautions(result, rankings, valid_tasks),
        "reasons": [reason for item in failed_items for reason in item["reasons"]],
        "tasks": {task: get_status(result, task) for task in tasks},
        "items": items,
        "ranking": rankings,
    }


def attach_gate(result: xr.Dataset, gate: dict[str, Any]) -> xr.Dataset:
    """Return `result` with `gate` stored in it."""
    eligible = xr.Variable((), gate["claim_eligible"], {"varies": 1})  # a rerun is provisional again
    return result.assign(claim_eligible=eligible).assign_attrs(gate=json.dumps(gate))


def get_gate(result: xr.Dataset) -> dict[str, Any]:
    get_evidence(result)
    gate = json.loads(result.attrs["gate"])
    validate_format_version("evidence gate", gate["format_version"], GATE_FORMAT_VERSION)
    return gate
