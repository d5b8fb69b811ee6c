"""The DMBD study: label each part of a recording as environment, boundary or interior."""

import json

import numpy as np
import xarray as xr

from workbench.core.formatting import format_count
from workbench.core.progress import Progress
from workbench.core.study import Score
from workbench.dmbd.data import to_part_recording
from workbench.dmbd.evidence import compute_held_out_scores, describe_evidence, get_coupling_p_value
from workbench.dmbd.held_out import evaluate_held_out
from workbench.dmbd.model import DMBD
from workbench.dmbd.preprocessing import prepare_training_data
from workbench.dmbd.segments import HELD_OUT_FRACTION
from workbench.dmbd.settings import Settings


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    model = DMBD(**settings.to_dict()).fit(recording, progress=progress)
    raw = prepare_training_data(to_part_recording(recording), settings, None, None)[1]
    held_out_scores = evaluate_held_out(raw, settings, progress)
    datasets = [model.to_dataset(), model.label(recording), model.restarts, held_out_scores]
    return xr.merge(datasets, compat="override", join="exact", combine_attrs="override")


def _get_other_agreements(result: xr.Dataset) -> np.ndarray:
    """Return the label agreement of each other restart with the best."""
    return np.delete(result["restart_agreement"].values, int(result["best_restart"]))


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    label = result["label"].values
    counts = np.bincount(label[label >= 0], minlength=result.sizes["class"])
    fractions = counts / counts.sum()
    metrics = {} if np.isnan(p_value := get_coupling_p_value(result)) else {"coupling_p_value": p_value}
    metrics |= {
        "environment_share": fractions[0],
        "boundary_share": fractions[1::2].sum(),
        "interior_share": fractions[2::2].sum(),
    }
    if len(fractions) > 3:
        metrics["objects_in_use"] = (fractions[1::2] + fractions[2::2] >= 0.01).sum()
    if len(agreements := _get_other_agreements(result)):
        metrics["restart_agreement"] = agreements.mean()
    if "held_out_elbo" in result:
        metrics["held_out_ELBO"] = float(result["held_out_elbo"].mean())
    return metrics | {"ELBO": float(result["restart_elbo"].max())}


def describe_methods(result: xr.Dataset) -> str:
    settings, sizes = json.loads(result.attrs["settings"]), result.sizes
    roles, latents = ("{}, {} and {}".format(*settings[name]) for name in ("roles", "latents"))
    sentences = [
        f"{format_count(sizes['channel'], 'part')} with {format_count(sizes['feature'], 'feature')} in "
        f"{format_count(sizes['trial'], 'trial')} were labelled by dynamic Markov blanket discovery "
        "(Beck and Ramstead 2025) with "
        f"{format_count(settings['objects'], 'object')}, {roles} roles and {latents} latents for the "
        "environment, each boundary and each interior.",
        "Features were standardised, constant ones were left out, and missing values were marginalised.",
        f"The model was fitted by variational Bayes from {format_count(sizes['restart'], 'start')}, and the "
        f"fit with the highest evidence lower bound was kept, after {sizes['iteration']} iterations.",
    ]
    if len(agreements := _get_other_agreements(result)):
        sentences.append(
            f"The other restarts agreed with it on {agreements.min():.0%} to {agreements.max():.0%} of "
            "labels, after matching classes."
        )
    if "held_out_elbo" in result:
        sentences.append(
            f"A separate fit, with about {HELD_OUT_FRACTION:.0%} of the data held out, was compared by "
            "held-out ELBO with the same model without the blanket's zeros, without only those in the "
            "dynamics, and without only those in the transitions."
        )
    if "surrogate_elbo" in result:
        sentences.append(
            f"Coupling was tested against {sizes['surrogate']:,} surrogates, in which each part was permuted "
            "independently across held-out trials or blocks of time."
        )
    if settings["velocities"]:
        sentences.append("Velocities were added by central differences.")
    if floor := settings["noise_floor"]:
        sentences.append(f"Observation noise was at least {floor:g} of each feature's standard deviation.")
    if settings["tempering"] < 1:
        sentences.append(f"The role posterior was tempered to the power {settings['tempering']:.3g}.")
    return " ".join(sentences)


def _has_converged(result: xr.Dataset) -> bool:
    """Return whether the best restart met its tolerance before the iteration limit."""
    return result.sizes["iteration"] < json.loads(result.attrs["settings"])["iterations"]


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return the held-out scores, and then the main fit's diagnostics."""
    values = {"training ELBO (nats)": float(result["restart_elbo"].max())}
    if len(agreements := _get_other_agreements(result)):
        values["restart agreement"] = float(agreements.mean())
    values["converged"] = float(_has_converged(result))
    diagnostics = [Score("DMBD", "model", metric, value) for metric, value in values.items()]
    return compute_held_out_scores(result) + diagnostics


def describe_conclusion(result: xr.Dataset) -> str:
    iterations = result.sizes["iteration"]
    if _has_converged(result):
        status = f"converged after {format_count(iterations, 'iteration')}"
    else:
        status = f"stopped at its iteration limit ({iterations:,})"
    if len(agreements := _get_other_agreements(result)):
        others = format_count(len(agreements), "other restart")
        agreement = f"mean label agreement with {others} is {agreements.mean():.0%}"
    else:
        agreement = "with one restart, the repeatability of its labels is unknown"
    return f"{describe_evidence(result)} The fit {status}; {agreement}."
