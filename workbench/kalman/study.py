"""The Kalman study: fit, forecast, impute missing values, backtest and decode."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.backend import Backend
from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count
from workbench.core.progress import Progress
from workbench.core.recording import flatten_features
from workbench.core.study import Score
from workbench.core.threads import limit_blas_threads
from workbench.core.validation import validate_size
from workbench.evaluation.comparison import describe_paired_comparison
from workbench.evaluation.scaling import Standardizer
from workbench.evaluation.splits import MIN_TRIALS_TO_HOLD_OUT
from workbench.kalman.backtest import SPANS, run_backtest
from workbench.kalman.components import compute_principal_latents
from workbench.kalman.decoding.results import (
    decode_behaviour,
    describe_decoding,
    describe_decoding_methods,
    list_decoding_scores,
)
from workbench.kalman.imputation import compute_imputation_variance
from workbench.kalman.memory import compute_state_limit, validate_memory
from workbench.kalman.model import StateSpace
from workbench.kalman.poisson import study as poisson
from workbench.kalman.poisson.counts import is_spike_counts, validate_counts
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.scaling import Scaler
from workbench.kalman.selection import Selection, select_model
from workbench.kalman.sequences import Sequences, to_sequences
from workbench.kalman.settings import Settings
from workbench.kalman.shared_latents import Identifier, get_max_state_count
from workbench.kalman.splits import FOLD_COUNT, Split, split_sequences
from workbench.kalman.validation import CrossValidation

_STATE_AXES, _SIGNAL_AXES = ("trial", "time", "state"), ("trial", "time", "channel")
MAX_CHANNELS = 5000


def _estimate_states_and_signal(model: StateSpace, data: Sequences, signal: xr.DataArray) -> dict[str, Any]:
    """Return the filtered and smoothed states, and a copy of `signal` with its missing values imputed."""
    is_padding = ~data.mask.is_valid
    variables: dict[str, Any] = {}
    for name, smooth in (("filtered", False), ("state", True)):
        posterior, _ = model.infer_posterior(data, smooth=smooth)
        used_indices, cov_index = np.unique(posterior.cov_index, return_inverse=True)
        sd = np.sqrt(np.diagonal(posterior.cov, 0, 1, 2)[used_indices])[cov_index]
        sd[is_padding] = posterior.mean[is_padding] = np.nan
        variables |= {f"{name}_mean": (_STATE_AXES, posterior.mean), f"{name}_sd": (_STATE_AXES, sd)}
    units = _get_units(signal)
    if isinstance(model, PoissonStateSpace):
        rates = model.compute_expected_signal(data, posterior)
        rates[is_padding] = rates[..., data.count_observed_by_channel() == 0] = np.nan
        variables["rate"] = _SIGNAL_AXES, rates, units
    if len(data.mask.patterns) == 1:  # nothing is missing, so neither array needs memory of its own
        signal = signal.copy()
        filled = signal.values.astype(float, copy=False)
        filled_sd = np.broadcast_to(np.where(is_padding, np.nan, 0)[..., None], filled.shape)
    else:
        if isinstance(model, PoissonStateSpace):
            filled, filled_sd = (
                rates.astype(float),
                poisson.compute_imputation_variance(model, data, posterior, rates),
            )
        else:
            filled_sd = compute_imputation_variance(model, data, posterior)
            filled = model.compute_expected_signal(data, posterior)
        np.sqrt(filled_sd, out=filled_sd)
        np.copyto(filled, data.y, where=~np.isnan(data.y))
        for values in (filled, filled_sd):  # a channel that was never observed cannot be imputed
            values[is_padding] = values[..., data.count_observed_by_channel() == 0] = np.nan
        signal = signal.copy()
    return (
        {"signal": signal}
        | variables
        | {"filled": (_SIGNAL_AXES, filled, units), "filled_sd": (_SIGNAL_AXES, filled_sd, units)}
    )


def _get_units(signal: xr.DataArray) -> dict[str, str]:
    return {"units": signal.attrs["units"]} if "units" in signal.attrs else {}


def _tabulate_selection(selection: Selection) -> xr.Dataset:
    choice = selection.choice
    table = xr.Dataset(
        {
            "structure": ((), choice.structure, {"description": choice.describe()}),
            "interval_scale": selection.interval_scale,
        }
    )
    if not (errors := selection.errors):
        return table
    return table.assign(
        validation_error=("candidate", list(errors.values()), {"units": "SD"}),
        candidate_structure=("candidate", [candidate.structure for candidate in errors]),
        candidate_state_count=("candidate", [candidate.state_count for candidate in errors]),
    )


def _fit_gaussian_models(
    identifier: Identifier, data: Sequences, split: Split, settings: Settings
) -> tuple[StateSpace, StateSpace, xr.Dataset, CrossValidation | None]:
    """Return the model of the training part, that of all `data`, and the selection's table and folds."""
    selection = select_model(
        identifier, split.training, settings.structure, settings.states, compute_state_limit(data)
    )
    validate_memory(data, selection.choice.state_count)
    backtest_model = selection.fit(identifier, split.training, "Backtest")
    return (
        backtest_model,
        selection.fit(identifier, data),
        _tabulate_selection(selection),
        selection.validation,
    )


def _choose_observations(data: Sequences, settings: Settings, units: str) -> str:
    if settings.observations == "auto":
        return "poisson" if settings.supports_poisson and is_spike_counts(data, units) else "gaussian"
    if settings.observations == "poisson":
        validate_counts(data)
    return settings.observations


def _forecast_signal(
    model: StateSpace, data: Sequences, horizon: int, interval_factor: np.ndarray, units: dict[str, str]
) -> dict[str, Any]:
    """Return the forecast after each trial's end, with the inputs held at their mean."""
    mean_input = Standardizer.fit(data.u, data.mask.is_valid).mean
    options: dict[str, Any] = {"levels": [0.9]} if isinstance(model, PoissonStateSpace) else {}
    future_u = np.tile(mean_input, (horizon, 1)) if model.inputs else None
    forecast = model.forecast(data, steps=horizon, future_u=future_u, full_cov=False, **options)
    arrays = {
        "mean": forecast["observation_mean"].values,
        "sd": interval_factor * forecast["observation_sd"].values,
    }
    if options:
        arrays |= {side: forecast[f"observation_{side}"].values[0] for side in ("low", "high")}
    is_unobserved, axes = data.count_observed_by_channel() == 0, ("trial", "horizon", "channel")
    return {
        f"forecast_{name}": (axes, np.where(is_unobserved, np.nan, a), units) for name, a in arrays.items()
    }


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    signal = flatten_features(recording)
    channel_count, source = signal.sizes["channel"], Path(recording.attrs.get("source", "the recording")).name
    if channel_count > MAX_CHANNELS:
        raise WorkbenchError(
            f"{source} has {channel_count} channels, and the limit is {MAX_CHANNELS}; "
            "select some with channels=, or if time is the last axis, say so with dims="
        )
    max_states = get_max_state_count(channel_count)
    if settings.structure in ("auto", "shared") and (settings.states or 0) > max_states:
        raise WorkbenchError(
            f"states={settings.states} is more than the {channel_count} channels in {source} can support "
            f"as shared latents; choose {max_states} or fewer, or set structure=subspace"
        )
    largest_shape = signal.sizes["trial"], settings.horizon, channel_count, settings.states or 8
    validate_size(largest_shape, f"horizon={settings.horizon}", advice="shorten the horizon")
    data = to_sequences(recording, use_inputs=settings.use_inputs, keep_dtype=True)
    validate_memory(data, settings.states or 1)
    backend = Backend(settings.device, "float64")
    identifier = Identifier(settings.iterations, settings.tolerance, settings.noise, progress, backend)
    observations = _choose_observations(data, settings, str(signal.attrs.get("units", "")))
    # BLAS rounds differently with each thread count, and EM in float32 amplifies that into another model.
    is_sensitive = observations == "poisson" and backend.library == "numpy"
    with limit_blas_threads() if is_sensitive else nullcontext():
        return _fit_and_evaluate(recording, signal, data, observations, identifier, settings)


def _fit_and_evaluate(
    recording: xr.Dataset, signal: xr.DataArray, data: Sequences, observations: str, identifier: Identifier,
    settings: Settings,
) -> xr.Dataset:  # fmt: skip
    split, progress = split_sequences(data, settings.held_out), identifier.progress
    backtest_model: StateSpace
    model: StateSpace
    if observations == "poisson":
        backtest_model, model, tables = poisson.fit_models(identifier, data, split, settings)
        validation = None
    else:
        backtest_model, model, tables, validation = _fit_gaussian_models(identifier, data, split, settings)
    progress("Forecasting and smoothing", 0, 0)
    backtest = run_backtest(backtest_model, split, settings.horizon, Scaler(data).signal.scale, validation)
    forecast = _forecast_signal(
        model, data, settings.horizon, backtest["interval_factor"].values, _get_units(signal)
    )
    variables = _estimate_states_and_signal(model, data, signal) | forecast
    eigenvalues = np.sort(np.linalg.eigvals(model.A).astype(complex))[::-1]
    variables |= {
        "observations": observations,
        "loglik": ("iteration", model.history, {"units": "nats"}),
        "eigenvalue_real": ("mode", eigenvalues.real),
        "eigenvalue_imag": ("mode", eigenvalues.imag),
    }
    coords = {"horizon": np.arange(1, settings.horizon + 1), "iteration": np.arange(len(model.history))}
    parts = [
        xr.Dataset(variables, coords),
        model.to_dataset(),
        backtest,
        tables,
    ]
    if tables["structure"] == "shared":
        parts.append(compute_principal_latents(model, parts[0]["state_mean"].values))
    if model.inputs:
        parts.append(recording[["inputs"]].copy(deep=True))
    if "behaviour" in recording:
        states = parts[0]["filtered_mean"].values, parts[0]["state_mean"].values
        parts.append(decode_behaviour(recording, data, *states, settings.folds, settings.seed, progress))
    return xr.merge(parts, compat="override", join="exact", combine_attrs="override")


def _pool_error(result: xr.Dataset) -> xr.DataArray:
    """Return each forecaster's RMS error over all horizons."""
    counts = result["backtest_count"]
    return ((result["backtest_error"] ** 2 * counts).sum("horizon") / counts.sum()) ** 0.5


def _pool_coverage(result: xr.Dataset) -> float:
    """Return the fraction of held-out values inside their 90% interval, over all horizons."""
    counts = result["backtest_count"]
    return float((result["coverage"].sel(level=0.9) * counts).sum() / counts.sum())


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    error = _pool_error(result)
    metrics: dict[str, Any] = {
        "states": result.sizes["state"],
        **(poisson.compute_metrics(result) if _is_poisson(result) else {}),
        "log_likelihood": result["loglik"][-1],
        "forecast_error": error.sel(model="kalman"),
        "persistence_error": error.sel(model="persistence"),
        "constant_mean_error": error.sel(model="mean"),
        "coverage_of_90%": _pool_coverage(result),
    }
    if autoregressions := [name for name in ("AR", "VAR") if name in result["model"]]:
        metrics["autoregression_error"] = error.sel(model=autoregressions).min()
    if "decoder_r2" in result:
        metrics |= {f"R²_{r2['variable'].item()}": r2 for r2 in result["decoder_r2"][:6]}
    return metrics


def _iterate_forecast_scores(result: xr.Dataset) -> Iterator[tuple[list[Score], dict[str, float]]]:
    """Yield each metric's scores, and their margins from the model's, which older results lack."""
    errors = {"one-step error": (SPANS[1], result["backtest_error"].sel(horizon=1))}
    if (horizon := result.sizes["horizon"]) > 1:
        errors = {f"forecast error over {horizon} steps": (SPANS[0], _pool_error(result))} | errors
    names = result["model"].values.tolist()
    for metric, (span, error) in errors.items():
        low, high, margins = (
            result[f"backtest_{name}"].sel(span=span).values
            if "span" in result
            else np.full(len(names), np.nan)
            for name in ("low", "high", "margin")
        )
        scores = [
            Score(name, "model" if name == "kalman" else "baseline", metric, *map(float, values))
            for name, *values in zip(names, error.values, low, high, strict=True)
        ]
        yield scores, dict(zip(names, margins, strict=True))


def compute_scores(result: xr.Dataset) -> list[Score]:
    return [
        *(poisson.compute_scores(result) if _is_poisson(result) else []),
        *(score for scores, _ in _iterate_forecast_scores(result) for score in scores),
        Score("kalman", "model", "coverage of 90% intervals", _pool_coverage(result)),
        *list_decoding_scores(result),
    ]


def describe_conclusion(result: xr.Dataset) -> str:
    sentences = [describe_paired_comparison(*metric) for metric in _iterate_forecast_scores(result)]
    conclusion = " ".join(
        [poisson.describe_cosmoothing(result), sentences[0]] if _is_poisson(result) else sentences
    )
    limit = json.loads(result.attrs["settings"])["iterations"]
    if _get_structure(result) == "shared" and result.sizes["iteration"] > limit:
        conclusion = f"{conclusion[:-1]}; EM stopped at its limit of {format_count(limit, 'iteration')}."
    if "validation_error" in result:
        states = format_count(result.sizes["state"], "state")
        conclusion += f" Validation chose {result['structure'].attrs['description']} ({states})."
    return f"{conclusion} {describe_decoding(result)}".strip()


def _is_poisson(result: xr.Dataset) -> bool:
    return "bits_per_spike" in result


def _get_structure(result: xr.Dataset) -> str:
    return result["structure"].item() if "structure" in result else "shared"


def _describe_fit(result: xr.Dataset, noise: str) -> str:
    iterations = (
        f"{result.sizes['iteration'] - 1} iterations of expectation-maximisation (Shumway and Stoffer 1982)"
    )
    if (structure := _get_structure(result)) == "shared":
        return f"with {noise} observation noise, by {iterations} from a principal-subspace start"
    description = result["structure"].attrs["description"]
    if structure == "subspace":
        return f"by {description} (Larimore 1990) and {iterations}"
    return f"by ridge regression, as {description}" + (", without the inputs" if "inputs" in result else "")


def describe_methods(result: xr.Dataset) -> str:
    settings, sizes = json.loads(result.attrs["settings"]), result.sizes
    held_out_unit = "the trials" if sizes["trial"] >= MIN_TRIALS_TO_HOLD_OUT else "each trial"
    gaussian_fit = [
        f"A linear-Gaussian state-space model with {sizes['state']} states was fitted to "
        f"{format_count(sizes['channel'], 'channel')} in {format_count(sizes['trial'], 'trial')} "
        f"{_describe_fit(result, settings['noise'])}.",
        "The filter marginalised missing values, and constant channels were left out of the fit.",
    ]
    sentences = [
        *(poisson.describe_methods(result) if _is_poisson(result) else gaussian_fit),
        f"For the backtest, the model was fitted without the last {settings['held_out']:.0%} "
        f"of {held_out_unit}, "
        f"which was then forecast up to {settings['horizon']} steps ahead from rolling origins; "
        "errors are root mean squares in units of each channel's standard deviation.",
    ]
    validation = f"{FOLD_COUNT}-fold cross-validation within the backtest's training part"
    if "span" in result:
        sentences.append(
            "Errors were compared by the 95% interval of their difference, from a jackknife over blocks of "
            "trials or consecutive origins."
        )
    if "baseline_order" in result:
        orders = result["baseline_order"].to_series()
        baselines = " and ".join(f"{name}({order})" for name, order in orders[orders > 0].items())
        sentences.append(f"The ridge autoregression, {baselines}, was tuned by {validation}.")
    if "validation_error" in result:
        sentences.append(
            f"The model was selected by its forecast error in {validation}, where its intervals were "
            f"also calibrated, by a factor of {float(result['interval_scale']):.2f}."
        )
    if "interval_factor" in result and not _is_poisson(result):
        sentences.append("Interval widths adapted to earlier held-out errors (after Gibbs and Candès 2021).")
    if "heldout_loglik" in result:
        sentences.append(
            "The number of states was chosen by held-out likelihood within the backtest's training part."
        )
    if "inputs" in result:
        sentences.append("The backtest knew the future inputs; the final forecast holds them at their mean.")
    if "decoder_r2" in result:
        sentences.append(describe_decoding_methods(result))
    return " ".join(sentences)
