"""The inputs and targets of each task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.core.backend import Backend
from workbench.core.errors import WorkbenchError
from workbench.pairs.dataset import StandardizedDataset, Trial
from workbench.pairs.imputation import compute_autocorrelation, impute_missing
from workbench.pairs.layers import get_lagged_views, shift_steps
from workbench.pairs.settings import Settings, limit_lag_count
from workbench.pairs.split import Span

WARM_UP_STEPS = 4  # steps at the start of a span that are never scored
MASK_GROUPS = 5
STIMULUS_WINDOW = 16
# The signal values in one batch. On a CPU, a network's layers then stay in the cache.
_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 70_000, 2_000_000


class Batch(NamedTuple):
    """Step t of `signal` and `stimulus` is the newest that the predictions made at step t may use."""

    signal: Tensor  # (window, time, parcel), 0 where missing
    stimulus: Tensor  # (window, time, feature)
    target: Tensor  # (horizon, window, time, parcel)
    is_scored: Tensor  # like target
    is_target: np.ndarray  # on the host, (window, time + longest horizon, parcel)


def make_missing_data_error(role: str) -> WorkbenchError:
    return WorkbenchError(
        f"too little data: so much of the {role} set is missing that too few steps can be predicted; "
        "trim the gaps with time_range=, or exclude those runs"
    )


@dataclass(frozen=True)
class Task:
    name: str
    dataset: StandardizedDataset
    horizons: tuple[int, ...]  # (0,) unless forecasting
    lags: int  # of the signal
    features: int  # of the stimulus, or 0
    stimulus_delay: int
    groups: np.ndarray | None  # parcels with the same number are hidden together
    device: str
    imputation_weights: Tensor | None = None  # predict the missing targets of the linear fits

    @classmethod
    def from_settings(cls, name: str, dataset: StandardizedDataset, settings: Settings) -> "Task":
        if name == "stimulus" and not dataset.features:
            raise WorkbenchError("tasks=stimulus needs `inputs`, stimulus features that vary; there are none")
        horizons = tuple(sorted(set(settings.horizons))) if name == "forecast" else (0,)
        lags = 0 if name == "stimulus" else limit_lag_count(settings.lags, dataset.parcels)
        uses_stimulus = name == "stimulus" or (name == "forecast" and settings.use_stimulus)
        delay = settings.get_stimulus_delay(name)
        groups = np.random.default_rng(settings.seed).permutation(dataset.parcels) % MASK_GROUPS
        features = dataset.features if uses_stimulus else 0
        device = Backend(settings.device).device
        return cls(
            name, dataset, horizons, lags, features, delay, groups if name == "masked" else None, device
        )

    @property
    def signal_column_count(self) -> int:
        return self.lags * self.dataset.parcels

    @property
    def batch_values(self) -> int:
        return _CPU_BATCH_VALUES if self.device == "cpu" else _GPU_BATCH_VALUES

    @cached_property
    def autocorrelation(self) -> Tensor:
        """The training set's autocorrelation, (lag, parcel), by which every model imputes missing inputs."""
        batches = self.iterate_batches(self.dataset.split.spans["train"])
        return compute_autocorrelation(batch.signal for batch in batches)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def impute_inputs(self, signal: Tensor) -> Tensor:
        return impute_missing(signal, self.autocorrelation)

    def _get_target_mask(self, trial: Trial) -> np.ndarray:
        """Return which of a span's values may be targets, (time, parcel)."""
        if self.name != "stimulus":
            return trial.is_observed
        has_stimulus = np.pad(trial.has_stimulus, (self.stimulus_delay, 0))[: len(trial.signal)]
        return trial.is_observed & has_stimulus[:, None]

    def find_usable_steps(self, is_target: np.ndarray) -> np.ndarray:
        """Return the mask of the steps with an observed target at every horizon, given `Batch.is_target`."""
        has_target, steps = np.asarray(is_target.any(axis=-1)), is_target.shape[-2] - self.horizons[-1]
        usable = np.all([has_target[..., h : h + steps] for h in self.horizons], axis=0)
        return np.asarray(usable & (np.arange(steps) >= WARM_UP_STEPS))

    def has_usable_steps(self, span: Span) -> bool:
        is_target = np.pad(self._get_target_mask(self.dataset.read(span)), ((0, self.horizons[-1]), (0, 0)))
        return bool(self.find_usable_steps(is_target).any())

    def build_batch(self, spans: Sequence[Span]) -> Batch:
        """Return `spans` on the device, padded with missing values to the longest."""
        steps = max((span.steps for span in spans), default=1)
        signal = np.zeros((len(spans), steps + self.horizons[-1], self.dataset.parcels), np.float32)
        is_target = np.zeros(signal.shape, bool)
        stimulus = np.zeros((len(spans), steps, self.features), np.float32)
        for row, span in enumerate(spans):
            trial, index = self.dataset.read(span), np.s_[row, : span.steps]
            signal[index], stimulus[index] = trial.signal, trial.stimulus[:, : self.features]
            is_target[index] = self._get_target_mask(trial)
        padded = self.to_device(signal), self.to_device(is_target)
        target, is_scored = (torch.stack([a[:, h : h + steps] for h in self.horizons]) for a in padded)
        is_scored[:, :, :WARM_UP_STEPS] = False
        visible = shift_steps(self.to_device(stimulus), self.stimulus_delay)
        return Batch(padded[0][:, :steps].contiguous(), visible, target, is_scored, is_target)

    def partition_spans(self, spans: Sequence[Span], min_steps: int = 0) -> list[Sequence[Span]]:
        """Return consecutive groups of `spans`, each as large as a batch on the device may be."""
        steps = max(min_steps, self.batch_values // self.dataset.parcels)
        size = max(1, steps // max((span.steps for span in spans), default=1))
        return [spans[first : first + size] for first in range(0, len(spans), size)]

    def iterate_batches(self, spans: Sequence[Span]) -> Iterator[Batch]:
        return map(self.build_batch, self.partition_spans(spans))

    def group_spans(self, role: str, label: str, min_level_count: int) -> dict[str, list[Span]]:
        """Return the split's units, excluding those with no observed target."""
        units = self.dataset.split.group_spans(role, label, min_level_count)
        return {name: spans for name, spans in units.items() if any(map(self.has_usable_steps, spans))}

    def build_design_matrix(self, signal: Tensor, stimulus: Tensor) -> Tensor:
        """Return the linear models' regressors: the signal at each lag, then the stimulus at each lag."""
        columns = get_lagged_views(signal, self.lags) if self.lags else []
        return torch.cat(columns + (get_lagged_views(stimulus, STIMULUS_WINDOW) if self.features else []), -1)
