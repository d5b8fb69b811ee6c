"""Inference: gradient descent of the free values on F, using each layer's error and the error below."""

from collections import deque
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, to_numpy
from workbench.core.errors import Diverged
from workbench.predictive.curvature import Curvature, compute_total_precision
from workbench.predictive.layers import validate_linear
from workbench.predictive.messages import PredictionError, clip_errors, gate_errors, integrate
from workbench.predictive.rules import Rules
from workbench.predictive.state import NetworkState

_RATE_INCREASE, _RATE_DECREASE = 1.2, 0.5
_ROUNDING_TOLERANCE = {"float32": 1e-5, "float64": 1e-13}  # relative to F


class Inference(NamedTuple):
    """The final state of an inference. Lists have one entry for each layer, from the top.

    Parameters
    ----------
    errors : list of PredictionError
        Each field has shape (sample, unit).
    messages : list of numpy.ndarray
        The bottom-up messages: Π ε after gating, clipping and integration.
    misfit : numpy.ndarray, shape (sample, layer)
        ½ εᵀ Π ε, or the cross-entropy, in nats.
    energy : numpy.ndarray, shape (sample,)
        The free energy F, in nats.
    steps : int
        The number of steps taken.
    converged : bool
        Whether the gradient is within ``tolerance``.
    history : tuple of Inference
        With ``record=True``, the initial state and the state after each step.
    """

    errors: list[PredictionError]
    messages: list[np.ndarray]
    misfit: np.ndarray
    energy: np.ndarray
    steps: int
    converged: bool
    history: tuple["Inference", ...] = ()

    @property
    def values(self) -> list[np.ndarray]:
        """The (sample, unit) values of each layer."""
        return [error.value for error in self.errors]

    @property
    def predictions(self) -> list[np.ndarray]:
        """The (sample, unit) top-down predictions of each layer."""
        return [error.prediction for error in self.errors]


class Relaxation:
    """One inference, which updates `state` in place.

    Unless it records or has a tolerance, it reads no value from a GPU, so divergence is left to `validate`.
    """

    def __init__(self, state: NetworkState, rules: Rules, *, record: bool = False) -> None:
        self.state, self.rules, self.steps = state, rules, 0
        self._initial_misfit: Array = None
        self._initial_directions: dict[int, Array] = {}
        self._recent_messages: list[deque[Array]] = [deque(maxlen=int(rules.window)) for _ in state.layers]
        self._history: list[Inference] | None = [] if record else None
        self._rate: Any = rules.inference_rate
        self._previous_directions: dict[int, Array] = {}
        if rules.fixed_predictions:
            state.freeze_predictions()
        # Overflow is detected in F, and reported as divergence.
        with np.errstate(over="ignore", invalid="ignore"):
            self._update_messages()
            self._solve_fixed_point() if rules.exact else self._run_gradient_descent()
            self._misfit = state.xp.sum(state.compute_misfit(), axis=1)

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature(self.state)

    def validate(self) -> Self:
        """Raise `Diverged` if the errors overflowed or the descent was unstable."""
        xp, rules = self.state.xp, self.rules
        if not bool(xp.all(xp.isfinite(self._misfit if rules.exact else self._initial_misfit))):
            raise Diverged("the errors overflowed; they are too large, so scale the data or the weights down")
        with np.errstate(over="ignore", invalid="ignore"):
            if self.steps and not rules.exact and self._has_diverged():
                raise Diverged(
                    f"inference diverged; lower the step size inference_rate={rules.inference_rate:g}"
                    + (f", or reduce window={rules.window}" if rules.window > 1 else "")
                )
        return self

    def _compute_message(self, level: int) -> Array:
        rules, error, precision = self.rules, self.state.errors[level], self.state.precisions[level]
        if error is not None:
            error = gate_errors(error, precision, rules.gate) if rules.gate else error
            error = precision.weight_errors(
                clip_errors(error, precision, rules.clip) if rules.clip else error
            )
        if rules.window == 1 or rules.exact:
            return error
        self._recent_messages[level].append(0.0 if error is None else error)
        tau = rules.tau or rules.window / 2
        return None if error is None else integrate(self._recent_messages[level], rules.window, tau)

    def _update_messages(self) -> None:
        self.messages = [self._compute_message(level) for level in range(len(self._recent_messages))]
        if self._history is not None:
            self._history.append(self._create_snapshot())

    def _solve_fixed_point(self) -> None:
        state = self.state
        validate_linear(state.layers, state.free_levels)
        if directions := state.compute_descent_directions(self.messages):
            step = self.curvature.compute_newton_step(directions)
            state.update_values({level: state.values[level] + change for level, change in step.items()})
            self.steps = 1
            self._update_messages()

    def _run_gradient_descent(self) -> None:
        state, rules = self.state, self.rules
        self._misfit = self._initial_misfit = state.xp.sum(state.compute_misfit(), axis=1)
        while self.steps < rules.inference_steps:
            directions = state.compute_descent_directions(self.messages)
            if not directions or (
                rules.tolerance and self._compute_max_gradient(directions) <= rules.tolerance
            ):
                break
            self._initial_directions = self._initial_directions or directions
            steps = directions
            if rules.normalise:
                steps = {
                    level: direction / compute_total_precision(state, level)
                    for level, direction in directions.items()
                }
            if rules.adaptive:
                self._take_adaptive_step(steps)
            else:
                self._take_step(steps)
            self.steps += 1
            self._update_messages()

    def _take_step(self, directions: dict[int, Array]) -> None:
        new_values = {level: self._rate * direction for level, direction in directions.items()}
        for level, value in new_values.items():
            value += self.state.values[level]
        self.state.update_values(new_values)

    def _take_adaptive_step(self, directions: dict[int, Array]) -> None:
        """Raise a sample's rate while its gradients align, lower it otherwise, and reject a rise in F."""
        state, xp = self.state, self.state.xp
        if self._previous_directions:
            alignment = sum(
                xp.vecdot(directions[level], direction)[:, None]
                for level, direction in self._previous_directions.items()
            )
            self._rate = xp.where(alignment > 0, _RATE_INCREASE * self._rate, self._rate)
            self._rate = xp.where(alignment < 0, _RATE_DECREASE * self._rate, self._rate)
        else:
            self._rate = state.backend.zeros(state.sample_count, 1) + self._rate
        previous_values, self._previous_directions = list(state.values), directions
        self._take_step(directions)
        misfit = xp.sum(state.compute_misfit(), axis=1)
        is_accepted = misfit <= self._misfit * (1 + _ROUNDING_TOLERANCE[state.backend.dtype])
        if xp is not np or not is_accepted.all():
            state.update_values(
                {
                    level: xp.where(is_accepted[:, None], state.values[level], previous_values[level])
                    for level in directions
                }
            )
            self._rate = xp.where(is_accepted[:, None], self._rate, _RATE_DECREASE**2 * self._rate)
        self._misfit = xp.where(is_accepted, misfit, self._misfit)

    def _compute_max_gradient(self, directions: dict[int, Array]) -> float:
        xp, precisions = self.state.xp, self.state.precisions
        return max(
            (
                float(xp.max(abs(direction) / precisions[level].sqrt_diagonal))
                for level, direction in directions.items()
            ),
            default=0.0,
        )

    def _has_diverged(self) -> bool:
        """Return whether F and its gradient have both grown. Gating and clipping can raise one alone."""
        state, rules, xp = self.state, self.rules, self.state.xp
        initial_misfit, final_misfit, initial_directions = (
            self._initial_misfit,
            self._misfit,
            self._initial_directions,
        )
        if not bool(xp.all(xp.isfinite(final_misfit))):
            return True
        if rules.fixed_predictions:  # F rises by design, and each error decays at its own precision
            max_precision = (
                1
                if rules.normalise
                else max(float(xp.max(state.precisions[level].diagonal)) for level in initial_directions)
            )
            return rules.inference_rate * max_precision >= 2
        gated_misfit = rules.gate**2 / 2 * sum(layer.size for layer in state.layers)
        if (
            float(xp.mean(final_misfit))
            <= float(xp.mean(initial_misfit)) * 1.001
            + gated_misfit
            + _ROUNDING_TOLERANCE[state.backend.dtype]
        ):
            return False
        return (
            not self._compute_max_gradient(state.compute_descent_directions(self.messages))
            < self._compute_max_gradient(initial_directions) / 2
        )

    def _create_snapshot(self) -> Inference:
        state = self.state
        errors = [
            PredictionError(*map(to_numpy, state.get_prediction_error(level)))
            for level in range(len(state.layers))
        ]
        pairs = zip(self.messages, errors, strict=True)
        messages = [
            np.zeros_like(error.raw) if message is None else to_numpy(message) for message, error in pairs
        ]
        converged = (
            self.rules.exact
            or self._compute_max_gradient(state.compute_descent_directions(self.messages))
            <= self.rules.tolerance
        )
        return Inference(
            errors,
            messages,
            to_numpy(state.compute_misfit()),
            to_numpy(state.compute_energy()),
            self.steps,
            converged,
        )

    def get_result(self) -> Inference:
        return self._create_snapshot()._replace(history=tuple(self._history or ()))
