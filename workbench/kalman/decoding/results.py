"""The decoding part of a Kalman result: its variables, scores and sentences."""

from dataclasses import replace

import numpy as np
import xarray as xr

from workbench.core.formatting import format_name_list
from workbench.core.progress import Progress
from workbench.core.study import Score
from workbench.evaluation.metrics import divide_or_nan
from workbench.kalman.decoder import Decoder, read_behaviour
from workbench.kalman.decoding.data import Behaviour, Steps, compute_decoding_r2
from workbench.kalman.decoding.ensemble import Ensemble
from workbench.kalman.decoding.validation import (
    build_latent_trainers,
    combine_methods,
    evaluate_method,
    evaluate_methods,
    run_shift_control,
    split_contiguous_folds,
)
from workbench.kalman.sequences import Sequences

SIGNIFICANCE_LEVEL = 0.05
TUNING_BIN_COUNT = 24

_BASELINE_METHODS = ("kalman", "wiener")


def _compute_tuning_curves(steps: Steps, behaviour: Behaviour) -> xr.Dataset:
    """Return each channel's mean in equal bins of each variable."""
    signal, centres, means = steps.signal[behaviour.is_known].astype(np.float32), [], []
    is_observed = ~np.isnan(signal)
    signal[~is_observed] = 0
    for values in behaviour.values[behaviour.is_known].T:
        low, high = np.quantile(values, [0.005, 0.995])
        edges = np.linspace(low, high, TUNING_BIN_COUNT + 1)
        membership = np.eye(TUNING_BIN_COUNT, dtype=np.float32)[np.searchsorted(edges[1:-1], values)].T
        centres.append((edges[1:] + edges[:-1]) / 2)
        means.append(divide_or_nan(membership @ signal, membership @ is_observed))
    axes = "variable", "tuning_bin", "channel"
    return xr.Dataset({"tuning_value": (axes[:2], np.array(centres)), "tuning_mean": (axes, np.array(means))})


def decode_behaviour(
    recording: xr.Dataset, data: Sequences, filtered_states: np.ndarray, smoothed_states: np.ndarray,
    fold_count: int, seed: int, progress: Progress,
) -> xr.Dataset:  # fmt: skip
    """Return the cross-validated decoding, its scores and control, and a decoder fitted to every step."""
    behaviour = read_behaviour(recording, None, data)
    steps = Steps.from_sequences(data, filtered_states)
    folds = split_contiguous_folds(steps, behaviour, fold_count)
    evaluations = evaluate_methods(steps, behaviour, folds, seed, progress)
    decoded = combine_methods(evaluations, behaviour, folds)
    smoothed_steps = replace(steps, latents=smoothed_states[data.mask.is_valid])
    smoothed = evaluate_method(
        build_latent_trainers(smoothed_steps, behaviour, folds, seed), steps, behaviour, folds
    )
    p_values, shifted_r2 = run_shift_control(steps, behaviour, folds)

    observed = recording["behaviour"].copy().assign_coords(variable=recording["variable"].values)
    padded = np.full(observed.shape, np.nan)
    padded[data.mask.is_valid] = decoded
    estimates, axes = (
        [evaluation.decoded for evaluation in evaluations.values()],
        ("decoder_method", "variable"),
    )
    variables = {
        "behaviour": observed,
        "decoded": observed.copy(data=padded),
        "decoder_r2": ("variable", compute_decoding_r2(behaviour, decoded)),
        "decoder_median_error": ("variable", np.nanmedian(behaviour.compute_errors(decoded), axis=0)),
        "decoder_p_value": ("variable", p_values),
        "decoder_shifted_r2": ("variable", shifted_r2),
        "decoder_smoothed_r2": ("variable", compute_decoding_r2(behaviour, smoothed.decoded)),
        "decoder_method_r2": (axes, [compute_decoding_r2(behaviour, e) for e in estimates]),
        "decoder_method_median_error": (
            axes,
            [np.nanmedian(behaviour.compute_errors(e), 0) for e in estimates],
        ),
    }
    ensemble = Ensemble.from_evaluations(evaluations, behaviour)
    decoder = Decoder(ensemble.methods["kalman"].model, ensemble=ensemble)
    return decoder.to_dataset().assign(variables).assign(_compute_tuning_curves(steps, behaviour))


def list_decoding_scores(result: xr.Dataset) -> list[Score]:
    scores = []
    for index in range(result["decoder_r2"].size if "decoder_r2" in result else 0):
        row = result.isel(variable=index)
        r2, error = (f"{metric} of {row['variable'].item()}" for metric in ("R²", "median error"))
        scores.append(Score("decoder", "model", r2, float(row["decoder_r2"])))
        if "decoder_p_value" not in row:
            continue
        scores.append(Score("decoder", "model", error, float(row["decoder_median_error"])))
        for metric, name in ((r2, "decoder_method_r2"), (error, "decoder_method_median_error")):
            for method, value in row[name].to_series().items():
                kind = "baseline" if method in _BASELINE_METHODS else "model"
                scores.append(Score(f"{method} decoder", kind, metric, value))  # type: ignore[arg-type]
        scores.append(Score("smoothed latents (not causal)", "model", r2, float(row["decoder_smoothed_r2"])))
        scores.append(Score("time-shifted behaviour", "control", r2, float(row["decoder_shifted_r2"])))
    return scores


def describe_decoding(result: xr.Dataset) -> str:
    """Return a sentence that says which variables are decoded better than their time shifts, if any."""
    if "decoder_p_value" not in result:
        return ""
    r2 = result["decoder_r2"].to_series()
    is_decoded = (result["decoder_p_value"].values <= SIGNIFICANCE_LEVEL) & (r2.values > 0)
    clauses = []
    if is_decoded.any():
        entries = format_name_list((f"{name} (R² {value:.2f})" for name, value in r2[is_decoded].items()), 4)
        clauses.append(f"decoding beats time-shifted behaviour for {entries}")
    if not is_decoded.all():
        clauses.append(
            f"there is no evidence that the signal decodes {format_name_list(r2.index[~is_decoded], 4)}"
        )
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def describe_decoding_methods(result: xr.Dataset) -> str:
    if "decoder_method" not in result.coords:
        return "Behaviour was decoded by a cross-validated, supervised Kalman filter (Wu et al. 2006)."
    bayesian = "a Bayesian filter (Zhang et al. 1998), " * ("bayesian" in result["decoder_method"])
    return (
        f"Behaviour was decoded causally by {bayesian}a Kalman filter (Wu et al. 2006), a Wiener filter "
        "and a readout of the latent states, in nested cross-validation over contiguous folds, which also "
        "chose the methods to average. P-values compare the Wiener filter with refits to shifted behaviour."
    )
