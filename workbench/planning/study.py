"""The planning study: both planners, in open and closed loop, on a known or a fitted model."""

import hashlib
import json
from typing import Any, Literal

import numpy as np
import xarray as xr
from scipy.linalg import block_diag

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.formatting import format_count, format_name_list, format_number
from workbench.core.progress import Progress
from workbench.core.recording import flatten_features
from workbench.core.settings import format_value
from workbench.core.study import Score
from workbench.evaluation.scaling import Standardizer
from workbench.kalman.identification import DEFAULT_ITERATIONS, identify
from workbench.kalman.model import StateSpace
from workbench.kalman.sequences import Sequences, to_sequences
from workbench.planning.closed_loop import control
from workbench.planning.examples import assign_puck_labels, make_puck_model
from workbench.planning.goals import (
    compute_input_scales,
    compute_tolerances,
    describe_miss,
    find_miss_cause,
    replace_zero_scales,
)
from workbench.planning.planner import METHODS, plan
from workbench.planning.settings import Settings

_PLANNER_KINDS: tuple[tuple[str, Literal["model", "baseline"]], ...] = (
    ("optimal", "model"),
    ("shooting", "baseline"),
)
_model_cache: dict[bytes, StateSpace] = {}  # the latest fit, so that changing the goal does not repeat it


def _identify_cached(data: Sequences, states: int | None, progress: Progress) -> StateSpace:
    digest = hashlib.sha256(repr((data.y.shape, data.u.shape, data.schema, states)).encode())
    for array in (data.y, data.u, data.trial_lengths):
        digest.update(np.ascontiguousarray(array).data)
    if (model := _model_cache.get(digest.digest())) is None:
        model = identify(data, states=states, progress=progress)
        _model_cache.clear()
        _model_cache[digest.digest()] = model
    return model


def _find_steered_indices(signal: xr.DataArray, names: list[str] | None) -> list[int]:
    index = {str(name): position for position, name in enumerate(signal["channel"].values)}
    for name in names or []:
        if name not in index:
            raise WorkbenchError(f"steer={format_value(names)}: {make_choice_error('channel', name, index)}")
    return [index[name] for name in names] if names else list(range(min(2, signal.sizes["channel"])))


def _build_plant(model: StateSpace, input_scales: np.ndarray) -> StateSpace:
    """Return the model with actions in units of `input_scales`.

    The latest action is appended to the state, so that the channels include its feedthrough, D u.
    """
    zeros, arrays = np.zeros((model.inputs, model.inputs)), model.get_arrays()
    return StateSpace(
        A=block_diag(model.A, zeros), B=np.vstack([arrays["B"] * input_scales, np.eye(model.inputs)]),
        b=np.append(arrays["b"], zeros[0]), Q=block_diag(model.Q, zeros),
        C=np.hstack([model.C, arrays["D"] * input_scales]), d=model.d, R=model.R,
    )  # fmt: skip


def run_study(recording: xr.Dataset | None, settings: Settings, progress: Progress) -> xr.Dataset:
    is_known_model = recording is None
    if recording is None:
        recording = assign_puck_labels(make_puck_model().sample(2))  # for its labels and sampling interval
    elif "inputs" not in recording:
        raise WorkbenchError(
            "the recording has no inputs, so it cannot be controlled; planning needs `inputs`"
        )
    signal, data = flatten_features(recording), to_sequences(recording)
    steered = _find_steered_indices(signal, settings.steer)
    if settings.goal is not None and len(settings.goal) != len(steered):
        raise WorkbenchError(
            f"goal={format_value(settings.goal)} needs {len(steered)} numbers, one for each steered channel"
        )
    if settings.bounds and len(settings.bounds) not in (2, 2 * recording.sizes["input"]):
        raise WorkbenchError(
            f"bounds={format_value(settings.bounds)} needs one pair of numbers, or a pair for each of the "
            f"inputs {format_name_list(recording['input'].values)}"
        )
    if is_known_model:
        model = make_puck_model().replace(schema=data.schema)
        default_goal, default_bounds = np.array([3.0, 2.0])[steered], (-1.0, 1.0)
        plant, start, start_cov = model, model.m0, model.P0
        channel_scales, input_scales = np.ones(len(steered)), np.ones(model.inputs)
    else:
        if (is_unobserved := np.isnan(data.y[..., steered][data.mask.is_valid]).all(axis=0)).any():
            name = signal["channel"].values[steered[is_unobserved.argmax()]]
            raise WorkbenchError(f"channel {name} has no values to steer by; choose others with steer=")
        model, inputs = _identify_cached(data, settings.states, progress), data.u[data.mask.is_valid]
        mean, sd = Standardizer.fit(data.y[..., steered], data.mask.is_valid)
        default_goal, default_bounds = mean + sd, (inputs.min(axis=0), inputs.max(axis=0))
        channel_scales, input_scales = replace_zero_scales(sd, mean), compute_input_scales(inputs)
        last_trial = data.select_trials(np.flatnonzero(data.trial_lengths)[-1:])
        posterior, _ = model.infer_posterior(last_trial, smooth=False)
        plant, last_step = _build_plant(model, input_scales), last_trial.trial_lengths[0] - 1
        start = np.append(posterior.mean[0, last_step], last_trial.u[0, last_step] / input_scales)
        start_cov = np.pad(posterior.cov[posterior.cov_index[0, last_step]], (0, model.inputs))
    goal = default_goal if settings.goal is None else np.array(settings.goal)
    bounds = np.reshape(settings.bounds, (-1, 2)).T if settings.bounds else default_bounds

    # The squared distance of these channels from their goal is a weighted distance between states.
    C, d = plant.C[steered], 0 if model.d is None else model.d[steered]
    scaled_C, scaled_bounds = C / channel_scales[:, None], tuple(side / input_scales for side in bounds)
    goal_state = np.linalg.pinv(scaled_C) @ ((goal - d) / channel_scales)
    arguments = plant, start, goal_state, settings.horizon, scaled_bounds, settings.action_cost
    options = {
        "weights": scaled_C.T @ scaled_C,
        "candidates": settings.candidates,
        "start_cov": start_cov,
        "seed": settings.seed,
    }
    plans = xr.concat([plan(*arguments, method=method, **options) for method in METHODS], "planner")
    closed_loops = xr.concat(
        [control(*arguments, method=method, progress=progress, **options) for method in METHODS], "planner"
    )

    units, path_axes = dict(signal.attrs), ("planner", "step", "steered")
    variables: dict[str, Any] = {"start": ("steered", C @ start + d, units), "goal": ("steered", goal, units)}
    for prefix, outcome, states in (("", plans, "state_mean"), ("closed_loop_", closed_loops, "true_state")):
        positions, actions = outcome[states].values @ C.T + d, outcome["action"].values
        scaled_errors = (positions - goal) / channel_scales
        cost = (scaled_errors**2).sum(axis=(1, 2)) + settings.action_cost * (actions**2).sum(axis=(1, 2))
        variables |= {
            f"{prefix}path": (path_axes, positions, units),
            f"{prefix}action": (
                ("planner", "step", "input"),
                actions * input_scales,
                recording["inputs"].attrs,
            ),
            f"{prefix}cost": ("planner", cost),
            f"{prefix}distance": ("planner", np.linalg.norm(positions[:, -1] - goal, axis=1), units),
        }
    tolerances = compute_tolerances(C @ start + d, goal, channel_scales)

    def check_channels(outcome: xr.Dataset) -> np.ndarray:
        return np.abs(outcome["state_mean"].values[..., -1, :] @ C.T + d - goal) <= tolerances

    def reaches_goal(is_bounded: bool, action_cost: float) -> bool:
        relaxed = plan(*arguments[:4], scaled_bounds if is_bounded else None, action_cost, **options)
        return bool(check_channels(relaxed).all())

    if not (is_reached := check_channels(plans))[METHODS.index("optimal")].all():
        variables["miss_cause"] = find_miss_cause(reaches_goal, settings.horizon, settings.action_cost)
    variables |= {
        "state_mean": plans["state_mean"].variable[..., : model.states],
        "path_cov": ((*path_axes, "steered_column"), C @ plans["state_cov"].values @ C.T),
        "reached": ("planner", is_reached.all(axis=1)),
        "channel_reached": (("planner", "steered"), is_reached),
        "steered_scale": ("steered", channel_scales, units),
        "action_scale": ("input", input_scales, recording["inputs"].attrs),
        "bounds": (("side", "input"), [np.broadcast_to(side, model.inputs) for side in bounds]),
    }
    if not is_known_model:
        variables["loglik"] = "iteration", model.history, {"units": "nats"}
    coords = {
        "planner": list(METHODS),
        "step": plans["step"].values,
        "steered": signal["channel"].values[steered],
        "channel": signal["channel"].values,
        "input": recording["inputs"]["input"].values,
        "side": ["low", "high"],
    }
    return model.to_dataset().assign(variables).assign_coords(coords)


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    metrics = {
        f"{method}_{label}": result[name].sel(planner=method).item()
        for label, name in (("cost", "cost"), ("in_closed_loop", "closed_loop_cost"))
        for method in METHODS
    }
    return metrics | {"distance_left": result["distance"].sel(planner="optimal").item()}


def compute_scores(result: xr.Dataset) -> list[Score]:
    metrics = {"planned cost": "cost", "closed-loop cost": "closed_loop_cost", "final distance": "distance"}
    return [
        Score(method, kind, metric, result[name].sel(planner=method).item())
        for metric, name in metrics.items()
        for method, kind in _PLANNER_KINDS
    ]


def describe_conclusion(result: xr.Dataset) -> str:
    """Report the costs without ranking them, since shooting and the closed loop are one random run each."""
    (planned, planned_shooting), (closed_loop, closed_loop_shooting) = (
        map(format_number, result[name].sel(planner=list(METHODS)).values.tolist())
        for name in ("cost", "closed_loop_cost")
    )
    verb = "reaches" if result["reached"].sel(planner="optimal") else "does not reach"
    outcome = f"{verb} the goal{describe_miss(result)}"
    caveat = ""
    if result.sizes.get("iteration", 0) > DEFAULT_ITERATIONS:
        caveat = f" The model's EM fit stopped at its limit of {DEFAULT_ITERATIONS} iterations."
    return (
        f"Planned cost is {planned}, the least that the model allows, and the plan {outcome}. "
        f"One run of random shooting costs {planned_shooting}. In one simulation of the closed loop, "
        f"the cost is {closed_loop}, and shooting's is {closed_loop_shooting}.{caveat}"
    )


def describe_methods(result: xr.Dataset) -> str:
    settings = json.loads(result.attrs["settings"])
    model = "A unit mass in a plane, pushed by two forces, was modelled as a double integrator."
    if result.attrs["source"]:
        model = (
            f"A linear-Gaussian state-space model with {result.sizes['state']} states was fitted to the "
            "recording by expectation-maximisation, and planning began from the last filtered state."
        )
    if result.attrs["source"] and "action_scale" in result:
        model += " Each channel was divided by its SD, and each input by half of its recorded range."
    return (
        f"{model} Bounded actions were chosen for {settings['horizon']} steps to minimise the summed "
        f"squared distance of {format_count(result.sizes['steered'], 'channel')} from their goal plus "
        f"{settings['action_cost']:g} times the summed squared actions, exactly (a Riccati pass and a dual "
        "active-set solver; Arnström et al. 2022) and by greedy random shooting with "
        f"{settings['candidates']} candidates. In closed loop, each planner replanned at every step from "
        "the Kalman-filtered state of a simulation of that model, with the same noise."
    )
