"""Models with their data as plain arrays: one model on the CPU, or a batch of them on a device.

In a batch, trials are padded with empty ones, and models with inert states that nothing observes or drives.
EM leaves those states unchanged, so folds, starts and candidate sizes can share one batch.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from workbench.core.backend import Array, Backend, to_numpy
from workbench.core.devices import read_crossover
from workbench.core.recording import get_valid_step_mask
from workbench.core.threads import get_thread_count
from workbench.inference.chain_factor import download_posterior
from workbench.inference.smoother import EXACT_TOLERANCE, GaussianChain, Posterior
from workbench.inference.trials import (
    Trials,
    merge_axes,
    multiply_rows,
    stack_padded,
    stack_trials,
    take_entries,
)
from workbench.kalman.parameters import PARAMETER_AXES, Parameters
from workbench.kalman.sequences import Sequences
from workbench.kalman.settings import Settings, estimate_em_seconds

if TYPE_CHECKING:
    from workbench.kalman.model import StateSpace

Arrays = dict[str, Array]  # every parameter by name; a diagonal R is a vector
Value = TypeVar("Value")

CPU = Backend("cpu", "float64")
DEFAULT_PRIOR_PRECISION = 5.0
_BYTES_PER_VALUE, _BYTES_PER_COVARIANCE_VALUE = 48, 160  # on a device, for each step of a padded trial


class Task(NamedTuple):
    """A model, its data and, for a fit, the options that may differ within a batch."""

    model: "StateSpace"
    data: Sequences
    stage: str = "EM"
    free: frozenset[str] = frozenset()
    min_noise: Any = 0.0
    prior_precision: float = DEFAULT_PRIOR_PRECISION
    covariance_tolerance: float = EXACT_TOLERANCE  # of the CPU's Gaussian smoother


def select_backend(device: str, data: Sequences, state_count: int | None, iterations: int) -> Backend:
    """Return the backend of a library call. `auto` takes a GPU if EM on the CPU would take long."""
    if device == "auto":
        seconds = estimate_em_seconds(data.y.shape, state_count or 32, iterations + 1) / get_thread_count()
        device = device if seconds > read_crossover(Settings()) else "cpu"
    return CPU if device == "cpu" else Backend(device, "float64")


def get_padded_arrays(model: Parameters, state_count: int) -> dict[str, np.ndarray]:
    """Return the parameters for `state_count` states. Those that are absent or vary in time are 0."""
    sizes, given = (
        {"state": state_count, "input": model.inputs, "channel": model.channels},
        model.get_arrays(),
    )
    arrays = {}
    for name, axes in PARAMETER_AXES.items():
        is_vector = name == "R" and model.has_diagonal_noise
        shape = [sizes[axis.removesuffix("_column")] for axis in (axes[:1] if is_vector else axes)]
        arrays[name] = np.eye(state_count) if name in ("Q", "P0") else np.zeros(shape)
        if name in given and name not in model.varying:
            value = given[name].diagonal() if is_vector else given[name]
            arrays[name][*map(slice, value.shape)] = value
    return arrays


class Batch:
    """The parameters and the trials of `models`. Arrays have a leading model axis only on a device.

    Steps are indices into the flattened (trial, time). A device pads them with a step of an empty trial.
    """

    def __init__(self, models: Sequence["StateSpace"], trials: Sequence[Trials], backend: Backend) -> None:
        self.models, self.xp, self._backend, self._host_trials = models, backend.xp, backend, trials
        self.is_on_device = backend.library == "torch"
        self.trials = stack_trials(trials, backend) if self.is_on_device else trials[0]
        padded = [get_padded_arrays(model, max(m.states for m in models)) for model in models]
        self.arrays = {name: self.stack([arrays[name] for arrays in padded]) for name in PARAMETER_AXES}

    def stack(self, values: Sequence[Any]) -> Array:
        """Return one value of the same shape for each model, as an array of the batch."""
        return self._backend.to_device(np.array(values)) if self.is_on_device else np.asarray(values[0])

    def read(self, values: Array) -> list[float]:
        """Return one number for each model, from the device to the host."""
        return to_numpy(values).reshape(-1).tolist()

    def extract_arrays(self, arrays: Arrays, index: int, names: frozenset[str]) -> dict[str, np.ndarray]:
        """Return the parameters `names` of one model, without its inert states."""
        if not self.is_on_device:
            return {name: arrays[name] for name in names}
        model = self.models[index]
        slices = {name: map(slice, getattr(model, name).shape[: arrays[name].ndim - 1]) for name in names}
        return {name: to_numpy(arrays[name][index, *slices[name]]) for name in names}

    def extract_posteriors(self, posterior: Posterior) -> list[Posterior | None]:
        """Return each model's posterior on the host, or None where the device could not solve it."""
        if not self.is_on_device:
            return [posterior]
        return [
            download_posterior(posterior, index, (*self._host_trials[index].y.shape[:2], model.states))
            if np.isfinite(total)
            else None
            for index, (model, total) in enumerate(
                zip(self.models, self.read(posterior.log_evidence.sum(-1)), strict=True)
            )
        ]

    def _index_steps(self, get_lengths: Callable[[np.ndarray], np.ndarray]) -> Array:
        """Return each trial's first steps, as many as `get_lengths` gives for the trials' lengths."""
        trial_count, step_count = self.trials.y.shape[-3:-1]
        steps = [
            np.flatnonzero(get_valid_step_mask(get_lengths(trials.length), step_count))
            for trials in self._host_trials
        ]
        return (
            stack_padded(steps, self._backend, trial_count * step_count - 2)
            if self.is_on_device
            else steps[0]
        )

    @cached_property
    def initial_steps(self) -> Array:
        return self._index_steps(lambda lengths: np.minimum(lengths, 1))

    @cached_property
    def source_steps(self) -> Array:
        """The steps that have a successor."""
        return self._index_steps(lambda lengths: lengths - 1)

    @cached_property
    def valid_steps(self) -> Array:
        """The steps that are not padding. On the CPU, a slice if that is all of them."""
        steps = self._index_steps(lambda lengths: lengths)
        return slice(None) if not self.is_on_device and self.is_valid.all() else steps

    @cached_property
    def valid_y(self) -> Array:
        return take_entries(merge_axes(self.trials.y, -3), self.valid_steps)

    @cached_property
    def channel_squares(self) -> Array:
        return self.xp.einsum("...ti,...ti->...i", self.valid_y, self.valid_y)

    @cached_property
    def is_valid(self) -> Array:
        """The (..., trial, time) mask that is false on padding."""
        return self.trials.find_valid_steps()

    @cached_property
    def has_gaps(self) -> bool:
        return any(len(trials.patterns) > 2 for trials in self._host_trials)


def build_chain(arrays: Arrays, u: Array) -> GaussianChain:
    """Return the prior over the states, given the inputs `u` (..., trial, time, input)."""
    drift = arrays["b"][..., None, None, :]
    if u.shape[-1]:
        drift = drift + multiply_rows(u, arrays["B"].mT)
    A, Q = (arrays[name][..., None, :, :] for name in "AQ")
    return GaussianChain(A, Q, drift, arrays["m0"][..., None, :], arrays["P0"])


def _get_batch_key(task: Task) -> Hashable:
    """Return what the tasks of a batch must share, or None if `task` needs the square-root smoother."""
    model = task.model
    if model.diffuse or model.varying or not (model.has_diagonal_noise or len(task.data.mask.patterns) == 1):
        return None
    return task.free, model.channels, model.inputs, model.has_diagonal_noise


def map_tasks(
    run_batch: Callable[[Sequence[Task], Backend], Sequence[Value | None]],
    tasks: Sequence[Task],
    backend: Backend,
) -> list[Value]:
    """Return the value of each task, from batches as large as the device holds.

    The CPU runs tasks one at a time, including those for which `run_batch` returned None on the device.
    """
    groups = defaultdict(list)
    values: dict[int, Value | None] = {}
    for index, task in enumerate(tasks if backend.library == "torch" else []):
        if (key := _get_batch_key(task)) is not None:
            groups[key].append(index)
    for indices in groups.values():
        members = [tasks[index] for index in indices]
        trial_count, step_count, p, n = np.max([(*m.data.y.shape, m.model.states) for m in members], axis=0)
        step_bytes = _BYTES_PER_VALUE * p + _BYTES_PER_COVARIANCE_VALUE * n * n
        batches = backend.map_batches(
            lambda part, members=members: run_batch(members[part], backend),  # type: ignore[misc]
            len(members),
            float(trial_count * step_count * step_bytes),
        )
        values |= dict(zip(indices, (value for batch in batches for value in batch), strict=True))
    return [
        run_batch([task], CPU)[0] if values.get(index) is None else values[index]  # type: ignore[misc]
        for index, task in enumerate(tasks)
    ]
