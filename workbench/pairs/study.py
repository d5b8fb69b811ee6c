"""The pairs study: split, audit, fit each task against its baselines, map the pairs and gate the claims."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_number
from workbench.core.progress import Progress
from workbench.core.study import Score
from workbench.pairs import gate, provenance, reports
from workbench.pairs.audit import audit_leakage
from workbench.pairs.control import build_control_dataset
from workbench.pairs.coupling import build_map_dataset, compute_partial_correlation
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.fitting import TaskFit, compute_effective_factors, fit_task, limit_threads
from workbench.pairs.settings import ABLATIONS, ADAPTIVE_VAR, MNI_COORDINATES, MODEL, NO_PAIR, TASKS, Settings
from workbench.pairs.split import ROLES, Split, make_split
from workbench.pairs.subject_maps import build_subject_map_dataset
from workbench.pairs.tables import build_score_dataset, build_trace_dataset
from workbench.pairs.tasks import Task, make_missing_data_error
from workbench.pairs.training import join_process_group

_METRIC_NAMES = {"forecast": "one-step error", "masked": "masked-parcel error", "stimulus": "encoding error"}
_STATUS_SUFFIXES = {"trained": "", "quarantined": " (quarantined)", "trained, but invalid": " (invalid)"}
_DIFFERENCE_VARIABLES = ("difference", "difference_low", "difference_high")


def _describe_split(split: Split, trial_count: int) -> list[str]:
    lines = [split.policy]
    for role in ROLES:
        counts = [format_count(len(split.get_levels(label, role)), label) for label in split.labels]
        steps = sum(span.steps for span in split.spans[role])
        lines.append(f"{role.capitalize()}: {', '.join([*counts, f'{steps:,} steps'])}.")
    unused_count = trial_count - len({span.trial for span in split.get_all_spans()})
    return [*lines, f"Unused: {unused_count} of {format_count(trial_count, 'run')}."]


def _build_coupling_map(task_fit: TaskFit, names: np.ndarray, settings: Settings) -> xr.Dataset:
    factors, resampled_sources = compute_effective_factors(task_fit)
    paired = task_fit.stage.paired
    time_reversed = paired.resample_time_reversed() if paired and paired.resample_time_reversed else None
    coupling = build_map_dataset(
        names,
        factors,
        resampled_sources if settings.use_pair_uncertainty else None,
        paired.resampled if paired else None,
        time_reversed,
        settings.false_discovery_rate,
        dense=len(names) <= settings.pair_confidence_max_parcels,
    )
    coupling["coupling_factors"].attrs["task"] = task_fit.task.name
    dataset = task_fit.task.dataset
    blocks = (dataset.read(span).signal for span in dataset.split.spans["train"])
    return coupling.assign(partial_correlation=(("target", "source"), compute_partial_correlation(blocks)))


def _list_quarantined(fits: list[TaskFit]) -> list[dict[str, Any]]:
    return [
        {"task": task_fit.task.name, "model": name, "reason": outcome.quarantine, "epoch": outcome.best_epoch}
        for task_fit in fits
        for name, outcome in task_fit.outcomes.items()
        if outcome.quarantine
    ]


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    use_inputs = settings.uses_inputs()
    feature_sets = provenance.load_feature_sets(recording, settings.stimulus_provenance)
    if (
        settings.require_real_stimulus
        and use_inputs
        and (problems := provenance.verify_feature_sets(feature_sets))
    ):
        raise WorkbenchError(f"require_real_stimulus=true, but {'; '.join(problems)}")
    progress("Splitting and auditing", 0, 1)
    manifest = provenance.build_source_manifest(recording)
    split = make_split(recording, settings.hold_out, settings.seed)
    dataset = StandardizedDataset(recording, split, use_inputs, settings.stimulus_shift)
    checks, identity_risk = audit_leakage(dataset)
    with join_process_group(settings.device) as device, limit_threads(dataset.parcels):
        settings = settings.replace(device=device)
        tasks = [Task.from_settings(name, dataset, settings) for name in TASKS if name in settings.tasks]
        # A forecast has the fewest usable steps and is the first task, so all tasks use its test units.
        if not (units := tasks[0].group_spans("test", "subject", min_level_count=2)):
            raise make_missing_data_error("test")
        valid = np.array(
            [all(c.passed or c.voids not in ("all", task.name) for c in checks) for task in tasks]
        )
        fits = [fit_task(task, settings, units, progress) for task in tasks]
        scores = build_score_dataset(fits, list(units), valid)
        control = build_control_dataset(scores, fits, settings, units, progress)
        parts = [
            scores,
            control,
            build_trace_dataset(fits, max(split.spans["test"], key=lambda span: span.steps)),
            _build_coupling_map(fits[0], dataset.names, settings),
            build_subject_map_dataset(dataset, settings),
        ]
    result = xr.merge(parts, compat="override", join="exact").assign(dataset.get_scaling_variables())
    for task_fit in fits:
        name = task_fit.task.name
        result = result.assign(task_fit.operator.to_variables())
        result[f"{name}_interval_scale"] = f"{name}_output", task_fit.interval_scale
    if dataset.networks is not None:
        result.coords["network"] = "parcel", dataset.networks
    for name in MNI_COORDINATES:
        if name in dataset.signal.coords and dataset.signal[name].dims == ("channel",):
            result.coords[name] = "parcel", dataset.signal[name].values[dataset.channel_indices]
    result["left_out"] = "left_out_parcel", np.array(list(dataset.left_out.values()), str)
    result.coords["left_out_parcel"] = np.array(list(dataset.left_out), str)
    evidence_record = {
        "simulated": bool(recording.attrs.get("simulated", 0)),
        "manifest": manifest,
        "split": _describe_split(split, recording.sizes["trial"]),
        "left_out": dataset.left_out,
        "audit": [check._asdict() for check in checks],
        "identity_risk": identity_risk,
        "stimulus": feature_sets,
        "stimulus_shift": settings.stimulus_shift,
        "quarantine": _list_quarantined(fits),
        "tuning": {task_fit.task.name: task_fit.stage.tuning for task_fit in fits},
    }
    result.attrs["evidence"] = json.dumps(evidence_record)
    return gate.attach_gate(result, gate.evaluate_gate(result))


def export_documents(result: xr.Dataset, directory: Path) -> None:
    reports.write_provisional(result, Path(directory))


def compute_metrics(result: xr.Dataset) -> dict[str, Any]:
    metrics, tasks = {}, gate.get_tasks(result)
    for task in tasks:
        task_result, state = result.sel(task=task), gate.get_status(result, task)
        suffix = {"trained": "", "quarantined": "_(quarantined)"}.get(state, "_(invalid)")
        metrics[f"{task}_error{suffix}"] = task_result["mse"].sel(model=MODEL)
        if task == tasks[0]:
            metrics[f"best_baseline_error{suffix}"] = gate.select_baselines(gate.rank_models(result, task))[
                0
            ]["mse"]
            metrics[f"no_pair_error{suffix}"] = task_result["mse"].sel(model=NO_PAIR)
            metrics[f"coverage_of_90%{suffix}"] = task_result["coverage"].sel(model=MODEL, level=0.9)
        if task == "stimulus":
            metrics[f"stimulus_correlation{suffix}"] = task_result["correlation"].sel(model=MODEL)
    return metrics | {"significant_pairs": result["significant"].sum()}


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return each model's test error, and its paired difference from the operator's with the interval.

    The operator's ablations and the errors on the surrogate are listed as controls.
    """
    scores = []
    for task in gate.get_tasks(result):
        metric = _METRIC_NAMES[task] + _STATUS_SUFFIXES[gate.get_status(result, task)]
        task_result = result[["mse", *_DIFFERENCE_VARIABLES]].sel(task=task)
        for name in dict.fromkeys([MODEL, *(row["model"] for row in gate.rank_models(result, task))]):
            row = task_result.sel(model=name)
            kind: Any = "model" if name == MODEL else "control" if name in ABLATIONS else "baseline"
            scores.append(Score(name, kind, metric, float(row["mse"])))
            if name != MODEL:
                difference = (float(row[variable]) for variable in _DIFFERENCE_VARIABLES)
                scores.append(Score(name, kind, f"{metric} minus the pair operator's", *difference))
        if "surrogate_mse" in result:
            for name, error in result["surrogate_mse"].sel(task=task).to_series().dropna().items():
                scores.append(Score(str(name), "control", f"{metric} on the surrogate", error))
                if name != MODEL:
                    excess = gate.get_excess_difference(result, task, str(name))
                    scores.append(
                        Score(str(name), "control", f"{metric}: advantage minus the surrogate's", *excess)
                    )
    return scores


def _describe_relation(row: dict[str, Any]) -> str:
    """Return how the operator's error compares with that of a ranking `row`, by its 95% interval."""
    if gate.is_outperformed(row):
        return "clearly better than"
    return "clearly worse than" if (row["difference_high"] or 0) < 0 else "not clearly different from"


def _describe_task(result: xr.Dataset, task: str) -> str:
    if result["quarantined"].sel(task=task):
        return f"the {task} task is quarantined, because training produced non-finite values"
    if not result["valid"].sel(task=task):
        return f"the {task} scores are invalid, because the leakage audit failed"
    rows = {row["model"]: row for row in gate.rank_models(result, task)}
    best, no_pair = gate.select_baselines(list(rows.values()))[0], rows[NO_PAIR]
    return (
        f"{_METRIC_NAMES[task]} is {format_number(rows[MODEL]['mse'])}, {_describe_relation(best)} the best "
        f"baseline ({best['model']}, {format_number(best['mse'])}) and {_describe_relation(no_pair)} the "
        f"model without pairs ({NO_PAIR}, {format_number(no_pair['mse'])})"
    )


def describe_conclusion(result: xr.Dataset) -> str:
    """Return one sentence that compares each task with its best baseline and no_pair, and one of caveats."""
    tasks, epochs = gate.get_tasks(result), json.loads(result.attrs["settings"])["epochs"]
    valid_tasks, caveats = [task for task in tasks if gate.get_status(result, task) == "trained"], []
    for task in valid_tasks:
        for row in gate.select_references(gate.rank_models(result, task)).values():
            if gate.get_excess_difference(result, task, row["model"]).low <= 0:
                caveats.append(
                    f"the {task} advantage over {row['model']} is not clearly more than on surrogates"
                )
    if "forecast" in valid_tasks and ADAPTIVE_VAR not in result["model"]:
        caveats.append("the forecast adapts within each run and no baseline in this result does")
    if any(check["voids"] == "claim" for check in gate.get_evidence(result)["audit"]):
        caveats.append("the subjects were guessed from file names, so the test set may not be independent")
    histories = (result["validation_mse"].sel(task=task, model=MODEL).values for task in valid_tasks)
    if any(np.nanargmin(history) == epochs for history in histories):
        caveats.append(f"training stopped at its limit of {format_count(epochs, 'epoch')}")
    sentences = "; ".join(_describe_task(result, task) for task in tasks), "; ".join(caveats)
    return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences if sentence)


def describe_methods(result: xr.Dataset) -> str:
    settings, evidence_record = json.loads(result.attrs["settings"]), gate.get_evidence(result)
    pairs = f"pair factors of rank {result.sizes['rank']}" if settings["use_pair_state"] else "no pair state"
    sentences = [
        f"A pair operator with {pairs}, states of width {settings['width']} and a causal temporal path "
        f"({settings['temporal']}) was fitted to {result.sizes['parcel']} parcels for these tasks: "
        f"{', '.join(gate.get_tasks(result))}.",
        f"{len(evidence_record['left_out'])} absent or constant parcels were left out.",
        *evidence_record["split"],
        "Its linear paths were fitted by ridge regression, and its network was trained on out-of-fold "
        f"predictions for up to {settings['epochs']} epochs.",
        "Penalties, ranks, stopping points and interval widths, of the baselines too, were chosen on the "
        "validation set. Errors are mean squares in units of the training variance, and differences carry "
        "95% t intervals over test subjects, or over blocks of time where there is one.",
        *(
            [
                "Each clear advantage over the best baseline or no_pair was compared with that of the same "
                "analysis on surrogates that preserve each parcel's spectrum and remove the pairing."
            ]
            if "surrogate_mse" in result
            else []
        ),
        "Pairs were tested by a jackknife over training subjects or blocks, with moderated variances, "
        f"at a false discovery rate of {settings['false_discovery_rate']:g} (Benjamini and Hochberg 1995).",
        *(
            ["Each weight also had to exceed that of the time-reversed signal."]
            if "q_value" in result and result["coupling_factors"].attrs["task"] == "forecast"
            else []
        ),
        "The pairs show predictive coupling, not causal connectivity.",
        *(
            f"The leakage audit failed: {check['reason']}"
            for check in evidence_record["audit"]
            if not check["passed"]
        ),
    ]
    return " ".join(sentences)
