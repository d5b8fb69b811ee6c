"""The parameters of a linear-Gaussian state-space model: validation, indexing by time, and the E step."""

import copy
import math
from functools import cached_property
from itertools import cycle
from typing import Any, Self

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.schema import RecordingSchema
from workbench.core.validation import is_diagonal, to_float_array, validate_covariance, validate_shape
from workbench.inference.diffuse import build_working_prior, infer_diffuse
from workbench.inference.smoother import EXACT_TOLERANCE, GaussianChain, Posterior, infer_states
from workbench.inference.trajectories import propagate_states
from workbench.kalman.labels import align_inputs, restrict_schema
from workbench.kalman.observations import collapse_observations
from workbench.kalman.sequences import Sequences

PARAMETER_AXES = {
    "A": ("state", "state_column"),
    "B": ("state", "input"),
    "b": ("state",),
    "Q": ("state", "state_column"),
    "C": ("channel", "state"),
    "D": ("channel", "input"),
    "d": ("channel",),
    "R": ("channel", "channel_column"),
    "m0": ("state",),
    "P0": ("state", "state_column"),
}
_MAX_BLOCK_VALUES = 2**22
_EMPTY_SCHEMA = RecordingSchema()


class Parameters:
    """The array-level base of `StateSpace`. Its methods take validated data."""

    observations = "gaussian"

    def __init__(
        self, *, A: Any, C: Any, Q: Any, R: Any, m0: Any = None, P0: Any = "diffuse",
        B: Any = None, D: Any = None, b: Any = None, d: Any = None, schema: RecordingSchema = _EMPTY_SCHEMA,
    ) -> None:  # fmt: skip
        A, C = to_float_array(A, "A"), to_float_array(C, "C")
        self.states = n = A.shape[-1] if A.ndim else 1
        self.channels = p = C.shape[-2] if C.ndim > 1 else C.size if n == 1 else 1
        if not (n and p):
            raise WorkbenchError(f"A has shape {A.shape} and C has {C.shape}; neither may be empty")
        self.inputs = 0
        if B is not None or D is not None:
            input_matrix, row_count = (
                (to_float_array(D, "D"), p) if B is None else (to_float_array(B, "B"), n)
            )
            self.inputs = (
                input_matrix.shape[-1]
                if input_matrix.ndim > 1
                else input_matrix.size
                if row_count == 1
                else 1
            )

        def validate_optional(value: Any, name: str, *shape: int) -> np.ndarray | None:
            return None if value is None else validate_shape(value, name, shape, time_varying=True)

        self.A, self.Q = (
            validate_shape(A, "A", (n, n), time_varying=True),
            validate_covariance(Q, "Q", n, time_varying=True),
        )
        self.C, self.R = (
            validate_shape(C, "C", (p, n), time_varying=True),
            validate_covariance(R, "R", p, allow_singular=False, time_varying=True),
        )
        self.B, self.b = validate_optional(B, "B", n, self.inputs), validate_optional(b, "b", n)
        self.D, self.d = validate_optional(D, "D", p, self.inputs), validate_optional(d, "d", p)
        self.m0 = validate_shape(np.zeros(n) if m0 is None else m0, "m0", (n,))
        self.diffuse = isinstance(P0, str)
        if self.diffuse and P0 != "diffuse":
            raise WorkbenchError(f"P0={P0!r} must be a covariance or 'diffuse'")
        self.P0: Any = P0 if self.diffuse else validate_covariance(P0, "P0", n)
        self.schema = restrict_schema(schema, p, self.inputs)

        # The length of each parameter that varies in time.
        self.varying = {
            name: len(v) for name, v in self.get_arrays().items() if v.ndim > len(PARAMETER_AXES[name])
        }
        if len(set(self.varying.values())) > 1:
            raise WorkbenchError(f"the time axes differ in length: {self.varying}")

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters that are arrays, by name."""
        return {
            name: value for name in PARAMETER_AXES if isinstance(value := getattr(self, name), np.ndarray)
        }

    def substitute_arrays(self, arrays: dict[str, np.ndarray]) -> Self:
        """Return a copy with ``arrays`` of the same shapes, unvalidated. ``R`` may be a vector."""
        model = copy.copy(self)
        vars(model).pop("_working_prior", None)
        vars(model).update(arrays, R=np.diag(R) if (R := arrays.get("R", self.R)).ndim == 1 else R)
        return model

    def get_with_time_axis(self, name: str) -> np.ndarray:
        """Return the parameter ``name`` with a leading time axis, of length 1 if it is constant."""
        value = getattr(self, name)
        return value if name in self.varying else value[None]

    def get_at_step(self, name: str, t: int) -> np.ndarray:
        """Return the parameter ``name`` at step ``t``."""
        if t >= self.varying.get(name, t + 1):
            raise WorkbenchError(f"{name} varies over {self.varying[name]} steps, so it has no step {t}")
        return getattr(self, name)[t] if name in self.varying else getattr(self, name)

    def get_window(self, name: str, t: int, step_count: int) -> np.ndarray:
        """Return ``step_count`` steps of a parameter from step ``t``, or one step if it is constant."""
        last_value = self.get_at_step(name, t + step_count - 1)
        return getattr(self, name)[t : t + step_count] if name in self.varying else last_value[None]

    @cached_property
    def has_diagonal_noise(self) -> bool:
        """Whether ``R`` is diagonal."""
        return is_diagonal(self.R)

    @cached_property
    def _working_prior(self) -> np.ndarray:
        noise = np.diagonal(self.get_with_time_axis("R"), 0, 1, 2)[..., None]
        precision = (self.get_with_time_axis("C") ** 2 / noise).sum(axis=1).mean(axis=0)
        return build_working_prior(self.get_with_time_axis("A").mean(axis=0), precision)

    def compute_offset(self, matrix_name: str, bias_name: str, u: np.ndarray, t: int = 0) -> np.ndarray:
        """Return ``B u + b`` or ``D u + d`` from step ``t``, with leading axes (trial or 1, time or 1)."""
        step_count = u.shape[1]
        total = np.zeros((1, 1, self.states if matrix_name == "B" else self.channels))
        if getattr(self, bias_name) is not None:
            total = total + self.get_window(bias_name, t, step_count)
        if getattr(self, matrix_name) is not None:
            total = total + apply_matrices(self.get_window(matrix_name, t, step_count), u)
        return total

    def validate_data(self, data: Sequences, *, allow_extra_steps: bool = False) -> None:
        """Raise unless ``data`` has the model's numbers of channels, inputs and time-varying steps."""
        (_, step_count, channel_count), input_count = data.y.shape, data.u.shape[2]
        if channel_count != self.channels:
            raise WorkbenchError(f"y has {channel_count} channels but C has {self.channels} rows")
        if input_count != self.inputs:
            raise WorkbenchError(
                f"the model takes {self.inputs} inputs, through B and D, but u has {input_count}"
            )
        for name, length in self.varying.items():
            if length < step_count or (length > step_count and not allow_extra_steps):
                raise WorkbenchError(
                    f"{name} varies over {length} steps; it needs {step_count}, one for each step"
                )

    def infer_posterior(
        self, data: Sequences, *, smooth: bool, cross: bool = False, tolerance: float = EXACT_TOLERANCE
    ) -> tuple[Posterior, float]:
        """Return the posterior over the states, and the log-likelihood in nats.

        Covariances count as converged once a step changes them by less than ``tolerance``.
        """
        y, offset = data.y, self.compute_offset("D", "d", data.u)
        if offset.size > self.channels:
            y, offset = y - offset, np.zeros((1, 1, self.channels))
        A, Q, C, R = self.A[None], self.Q[None], self.C[None], self.R[None]
        if self.varying:
            A, Q, C, R = (self.get_with_time_axis(name)[: y.shape[1]] for name in "AQCR")
        if self.has_diagonal_noise:
            R = R.diagonal(0, 1, 2)[:, None]
        evidence, constant = collapse_observations(np.asarray(y, float), data.mask, C, R, offset[0, 0])
        P0 = self._working_prior if self.diffuse else self.P0
        chain = GaussianChain(A, Q, self.compute_offset("B", "b", data.u), self.m0[None], P0)
        if self.diffuse:
            posterior = infer_diffuse(chain, evidence, smooth=smooth, cross=cross)
        else:
            posterior = infer_states(chain, evidence, smooth=smooth, cross=cross, tolerance=tolerance)
        loglik = constant + sum(posterior.log_evidence.tolist())
        if not math.isfinite(loglik):
            raise WorkbenchError(
                "the filter overflowed; the model is unstable in a state that is not observed"
            )
        return posterior, loglik

    def propagate_mean(self, mean: np.ndarray, u: np.ndarray, t: int = 0) -> np.ndarray:
        """Return the state's mean after each row of ``u``, as (step, state)."""
        drift = np.zeros((1, len(u) + 1, self.states))
        drift[:, :-1] = self.compute_offset("B", "b", u[None], t)
        return propagate_states(self.get_window("A", t, len(u)), mean[None], drift)[0, 1:]

    def propagate_covariance(self, cov: np.ndarray, steps: int, t: int = 0) -> np.ndarray:
        """Return the state's covariance after each of ``steps`` steps, as (step, state, state)."""
        trajectory = np.empty((steps, *cov.shape))
        for out, A, Q in zip(
            trajectory, cycle(self.get_window("A", t, steps)), cycle(self.get_window("Q", t, steps))
        ):
            cov = np.add(A.dot(cov).dot(A.T), Q, out)
        return trajectory

    def validate_input(self, u: Any) -> np.ndarray:
        """Return one step's inputs ``u`` as an (input,) array."""
        if u is None and self.inputs:
            raise WorkbenchError(f"the model takes {self.inputs} inputs, through B and D, but u has 0")
        u = align_inputs(u, self.schema, is_single_step=True)
        return validate_shape(np.empty(0) if u is None else u, "u", (self.inputs,))

    def compute_offset_at_step(self, matrix_name: str, bias_name: str, u: np.ndarray, t: int) -> Any:
        """Return ``B u + b`` or ``D u + d`` at step ``t``."""
        input_term = 0.0 if getattr(self, matrix_name) is None else self.get_at_step(matrix_name, t) @ u
        return input_term + (0.0 if getattr(self, bias_name) is None else self.get_at_step(bias_name, t))


def apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return matrices[t] @ vectors[trial, t]. The time axis of `matrices` may have length 1."""
    if len(matrices) == 1:
        flat = vectors.reshape(vectors.shape[0] * vectors.shape[1], vectors.shape[2])
        return (flat @ matrices[0].T).reshape(*vectors.shape[:2], len(matrices[0]))
    return np.einsum("tij,btj->bti", matrices, vectors)


def compute_projected_variance(loading: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Return only the diagonal of `loading` cov `loading`ᵀ, as (entry, row), for a stack of covariances."""
    blocks = np.array_split(cov, 1 + len(cov) * loading.size // _MAX_BLOCK_VALUES)
    return np.maximum(np.concatenate([np.einsum("eci,ci->ec", loading @ b, loading) for b in blocks]), 0)
