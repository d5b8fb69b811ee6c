"""The study on a recording: one-step prediction, and surprise by time and level."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.core.recording import get_trial_lengths
from workbench.evaluation.baselines import forecast_persistence
from workbench.evaluation.comparison import MAX_BLOCK_COUNT
from workbench.evaluation.metrics import compute_auroc
from workbench.evaluation.scaling import Standardizer
from workbench.predictive.baselines import (
    compute_forecast_errors,
    fit_error_whitening,
    predict_kalman,
    rank_autoregressions,
)
from workbench.predictive.filtering import FilterResult, filter_in_segments
from workbench.predictive.input_filter import InputFilter, get_inputs
from workbench.predictive.learning import compute_rms
from workbench.predictive.selection import (
    Trials,
    get_held_out_mask,
    refit_network,
    select_network,
    split_training_steps,
)
from workbench.predictive.settings import Settings
from workbench.predictive.temporal_model import TemporalNetwork

MODELS = ["predictive coding", "kalman", "persistence", "mean"]
ODDBALL_SIZES, REPORTED_ODDBALL_SIZE = (0.25, 0.5, 1.0, 2.0, 3.0), 2.0  # in SDs of each channel
MIN_TRANSITIONS = 20

_ODDBALL_COUNT, _SCENE_COUNT = 500, 12
_MIN_BLOCK_TRIALS, _MIN_BLOCK_STEPS = 5, 8


def _sum_errors_by_block(step_errors: list[np.ndarray], trial: np.ndarray) -> dict[str, tuple]:
    """Return the sums behind the intervals. A block is some whole trials or, with few, consecutive steps."""
    trials, unit_index = np.unique(trial, return_inverse=True)
    if len(trials) < _MIN_BLOCK_TRIALS:
        unit_index = np.arange(len(trial)) // _MIN_BLOCK_STEPS
    unit_count = unit_index[-1] + 1
    block = unit_index * min(unit_count, MAX_BLOCK_COUNT) // unit_count
    sums = [np.bincount(block, np.nansum(errors**2, axis=1)) for errors in step_errors]
    return {
        "block_squared_error": (("method", "block"), sums),
        "block_value_count": ("block", np.bincount(block, (~np.isnan(step_errors[0])).sum(axis=1))),
    }


def _score_oddballs(
    network: TemporalNetwork,
    y: np.ndarray,
    baselines: list[tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]],
    filtered: FilterResult,
    is_scored: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Perturb held-out steps singly in a random direction, and return the (detector, size) AUROC.

    `y` is the network's input. Each of `baselines` is the (held-out step, channel) values that a perturbation
    adds to, and the function that scores them. Also return, for each level from the senses inwards, the
    fraction of the perturbations of REPORTED_ODDBALL_SIZE whose surprise rose most at that level.
    """
    rng = np.random.default_rng([seed, 6])
    rows = rng.choice(is_scored.sum(), _ODDBALL_COUNT)
    trial, step = np.argwhere(is_scored)[rows].T
    direction, previous = (
        rng.standard_normal((_ODDBALL_COUNT, y.shape[2])),
        [values[trial, step - 1] for values in filtered.values],
    )
    direction /= np.sqrt(np.mean(direction**2, axis=1, keepdims=True))
    normal_scores = [
        filtered.surprise[is_scored].sum(axis=1),
        *(score(values) for values, score in baselines),
    ]
    scores = []
    for size in ODDBALL_SIZES:
        perturbed = y[trial, step] + size * direction
        misfit = network.infer(None, perturbed, previous=previous).misfit
        if size == REPORTED_ODDBALL_SIZE:
            peak_levels = (misfit - filtered.surprise[trial, step])[:, ::-1].argmax(axis=1)
        baseline_scores = (score(values[rows] + size * direction) for values, score in baselines)
        scores.append(list(map(compute_auroc, [misfit.sum(axis=1), *baseline_scores], normal_scores)))
    return np.transpose(scores), np.bincount(peak_levels, minlength=len(network.sizes)) / _ODDBALL_COUNT


def _select_scenes(
    y: np.ndarray, filtered: FilterResult, is_scored: np.ndarray, signal: xr.DataArray
) -> xr.Dataset:
    """Return the inputs and previous values that replay inference at the most surprising held-out steps."""
    trial, step = np.argwhere(is_scored)[
        np.argsort(-filtered.surprise[is_scored].sum(axis=1))[:_SCENE_COUNT]
    ].T
    variables = {"scene_input": (("scene", f"network_layer_{len(filtered.values) - 1}"), y[trial, step])}
    for level, values in enumerate(filtered.values):
        variables[f"scene_previous_{level}"] = ("scene", f"network_layer_{level}"), values[trial, step - 1]
    time, units = signal["time"].values, signal["time"].attrs.get("units", "")
    names = [
        f"trial {i}, " * (len(y) > 1) + f"time {time[t]:.10g} {units}".strip()
        for i, t in zip(trial, step, strict=True)
    ]
    return xr.Dataset(variables, {"scene": names})


def run_temporal_study(
    recording: xr.Dataset, signal: xr.DataArray, settings: Settings, progress: Progress
) -> xr.Dataset:
    raw = Trials(np.ascontiguousarray(signal.values, float), get_trial_lengths(recording))
    raw_training = raw.select_training(settings.held_out)
    if (transition_count := np.maximum(raw_training.length - 1, 0).sum()) < MIN_TRANSITIONS:
        raise WorkbenchError(
            f"there are too few steps: training would have {transition_count} transitions, "
            f"and needs {MIN_TRANSITIONS}"
        )
    scaling = Standardizer.fit(raw_training.y, raw_training.is_valid)
    if not scaling.varies.any():
        raise WorkbenchError("every channel is constant or missing over the steps to be fitted")
    data = Trials(np.ascontiguousarray(scaling.transform(raw.y)), raw.length)
    training = data.select_training(settings.held_out)
    is_scored, is_valid = get_held_out_mask(data, settings.held_out), data.is_valid[..., None]
    training_masks = split_training_steps(data, training)
    inputs, input_filter, residual = np.zeros((*data.y.shape[:2], 0)), None, data
    response: np.ndarray | float = 0.0
    if "inputs" in recording and recording["inputs"].size:
        input_filter = InputFilter.fit(inputs := get_inputs(recording), data.y, *training_masks)
        response = input_filter.compute_response(recording)
        residual = Trials(data.y - response, data.length)
    autoregressions = rank_autoregressions(residual.y, *training_masks)
    autoregression = autoregressions[0].fit(residual.y, training_masks[0] | training_masks[1])
    residual_training = residual.select_training(settings.held_out)
    candidate = select_network(residual_training, autoregressions, settings, progress)
    refit_epochs = refit_network(candidate, residual_training, settings, progress)
    network, averaged, sensory_filter, _ = candidate
    input_residual = residual.y
    if sensory_filter is not None:
        sensory_forecast = sensory_filter.predict(residual.y)
        response, residual = response + sensory_forecast, Trials(residual.y - sensory_forecast, data.length)
    filtered = filter_in_segments(network, residual.zero_padded)
    forecasts = [
        filtered.prediction + response,
        predict_kalman(data.y, inputs, data.length, training.length, progress),
        np.roll(forecast_persistence(data.y), 1, axis=1),
        0,
    ]
    step_errors = [(forecast - data.y)[is_scored] for forecast in forecasts]
    step_errors.append(compute_forecast_errors(autoregression, input_residual, *np.nonzero(is_scored)))
    *errors, autoregression_error = map(compute_rms, step_errors)
    whitening = fit_error_whitening(autoregression, input_residual, training_masks[0] | training_masks[1])
    detectors = [
        (input_residual[is_scored], lambda values: np.nansum(values**2, axis=1)),
        (-step_errors[-1], lambda errors: np.square(np.nan_to_num(errors) @ whitening).sum(axis=1)),
    ]
    oddball_aurocs, peak_fractions = _score_oddballs(
        network, residual.y, detectors, filtered, is_scored, settings.seed
    )
    network.input_filter, network.sensory_filter = input_filter, sensory_filter

    prediction = scaling.inverse_transform(filtered.prediction + response)
    surprise = np.where(is_valid, filtered.surprise[..., ::-1], np.nan)
    surprise[data.length > 0, 0] = 0  # there is no prediction before a trial's first step
    units = {"units": signal.attrs["units"]} if "units" in signal.attrs else {}
    levels = ["senses", *(f"hidden {k}" for k in range(1, len(network.sizes)))]
    variables = {
        "prediction": (signal.dims, np.where(is_valid, prediction, np.nan), units),
        "surprise": (("trial", "time"), surprise.sum(axis=2), {"units": "nats"}),
        "level_surprise": (("trial", "time", "level"), surprise, {"units": "nats"}),
        "held_out": (("trial", "time"), is_scored),
        "prediction_error": ("model", errors, {"units": "SD"}),
        "autoregression_error": ((), autoregression_error, {"units": "SD"}),
        **_sum_errors_by_block(step_errors, np.nonzero(is_scored)[0]),
        "oddball_peak_fraction": ("level", peak_fractions),
        "oddball_auroc": oddball_aurocs[0, ODDBALL_SIZES.index(REPORTED_ODDBALL_SIZE)],
        "oddball_auroc_by_size": (("detector", "oddball_size"), oddball_aurocs),
        "training_energy": ("epoch", network.history["energy"], {"units": "nats"}),
        "validation_error": ("epoch", network.history["error"], {"units": "SD"}),
        "angle": (("epoch", "connection"), network.history["angle"], {"units": "degrees"}),
        "refit_epochs": refit_epochs,
        "averaged_updates": int(averaged),
        "centre": ("channel", np.nan_to_num(scaling.mean), units),
        "scale": ("channel", scaling.scale, units),
    }
    coords = {
        "model": MODELS,
        "method": [*MODELS, "autoregression"],
        "level": levels,
        "connection": levels[-2::-1],
        "detector": ["surprise", "amplitude", "autoregression error"],
        "oddball_size": list(ODDBALL_SIZES),
    }
    # The recording's own coordinates may share a name with a result's, as a reach's `angle` does.
    variables["signal"] = signal.drop_vars([*variables, *coords, "block", "epoch", "scene"], errors="ignore")
    datasets = [
        xr.Dataset(variables, coords),
        _select_scenes(residual.y, filtered, is_scored, signal),
        network.to_dataset(),
    ]
    return xr.merge(datasets, compat="override", join="exact")
