"""The options of inference, and the time that they cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Real
from typing import Any

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.validation import validate_integers


def validate_number(name: str, value: Any, *, allow_zero: bool = False) -> None:
    if not (
        isinstance(value, Real) and math.isfinite(value) and (float(value) > 0 or (allow_zero and value == 0))
    ):
        raise WorkbenchError(
            f"{name}={value!r} must be a {'number, 0 or more' if allow_zero else 'positive number'}"
        )


@dataclass(frozen=True)
class Rules:
    """Options of inference. Pass them as keywords to a network, as its defaults, or to one call.

    Parameters
    ----------
    inference_steps : int, default 20
        The maximum number of descent steps.
    inference_rate : float, default 0.01
        The step size.
    tolerance : float, default 0
        Stop when the magnitude of every ∂F/∂x, divided by √π, is at most this.
    gate : float, default 0
        Zero errors below this many standard deviations.
    clip : float, optional
        Limit errors to this many standard deviations.
    window : int, default 1
        Average each error over this many steps.
    tau : float, optional
        The time constant of that average, in steps. By default, half of `window`.
    normalise : bool, default False
        Divide each unit's gradient by its total precision, as `combine` does.
    adaptive : bool, default False
        Adapt each sample's step size, so that F never increases.
    fixed_predictions : bool, default False
        Freeze predictions at their initial values, which gives backpropagation's updates.
    exact : bool, default False
        Solve for the fixed point of a linear network.
    """

    inference_steps: int = 20
    inference_rate: float = 0.01
    tolerance: float = 0.0
    gate: float = 0.0
    clip: float | None = None
    window: int = 1
    tau: float | None = None
    normalise: bool = False
    adaptive: bool = False
    fixed_predictions: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        validate_integers(0, inference_steps=self.inference_steps)
        validate_integers(1, window=self.window)
        validate_number("inference_rate", self.inference_rate)
        for name in ("tolerance", "gate"):
            validate_number(name, getattr(self, name), allow_zero=True)
        for name in ("clip", "tau"):
            if getattr(self, name) is not None:
                validate_number(name, getattr(self, name))
        if self.fixed_predictions and self.adaptive:
            raise WorkbenchError("adaptive=True needs a decreasing F; set fixed_predictions=False")
        if self.exact and (self.gate or self.clip or self.fixed_predictions):
            raise WorkbenchError("exact=True cannot gate, clip or fix predictions; set exact=False")

    @property
    def is_plain_descent(self) -> bool:
        """Whether only `inference_steps` and `inference_rate` differ from their defaults."""
        return self == Rules(self.inference_steps, self.inference_rate)

    def replace(self, **changes: Any) -> "Rules":
        """Return a copy with some options changed.

        Parameters
        ----------
        **changes
            New values by option name.

        Returns
        -------
        Rules
            The validated options.
        """
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise make_choice_error("option", name, names)
        return Rules(**(vars(self) | changes)) if changes else self


def estimate_update_seconds(sizes: Sequence[int], rules: Rules, batch: int) -> float:
    """Return the CPU time of one update, from its multiplications and its count of array operations."""
    if rules.exact:
        hidden_count = sum(sizes[:-1])
        return 4e-4 + (batch + hidden_count) * hidden_count * sum(sizes) / 2e9
    # The compiled descent reuses products. A clamped top layer's product is computed once.
    step_seconds, step_products = (1e-4, 0.6) if rules.is_plain_descent else (5e-4, 4)
    weight_counts = [above * below for above, below in pairwise(sizes)]
    inference = step_products * sum(weight_counts[rules.is_plain_descent :]) * batch / 3e10 + step_seconds
    return rules.inference_steps * inference + 5 * sum(weight_counts) * batch / 3e10
