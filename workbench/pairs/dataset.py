"""A recording as standardised spans, read one trial at a time."""

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import flatten_features, get_trial_lengths
from workbench.evaluation.scaling import BlockMoments
from workbench.pairs.imputation import compute_autocorrelation, encode_missing, impute_missing
from workbench.pairs.split import Span, Split

MAX_PARCELS = 2000
MAX_FEATURES = 64  # more are reduced to their principal components
CACHE_BYTES = 128_000_000
_STIMULUS_SAMPLE_ROWS = 4096


class Trial(NamedTuple):
    signal: np.ndarray  # (time, parcel), standardised, 0 where missing
    is_observed: np.ndarray  # (time, parcel)
    stimulus: np.ndarray  # (time, feature), with missing features imputed
    has_stimulus: np.ndarray  # (time,): whether any feature was observed


def compute_past_mean(values: np.ndarray) -> np.ndarray:
    """Return at each step the mean of the earlier steps, or NaN if there are none."""
    is_observed, filled = np.isfinite(values), np.nan_to_num(values).astype(float)
    count = np.cumsum(is_observed, axis=0) - is_observed
    return (np.cumsum(filled, axis=0) - filled) / np.where(count, count, np.nan)


def project_stimulus(centered: np.ndarray, autocorrelation: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Return `centered` features, (time, input), times `projection`. NaN is imputed, as in the signal."""
    if np.isnan(centered).any():
        centered = impute_missing(
            torch.tensor(encode_missing(centered)), torch.tensor(autocorrelation)
        ).numpy()
    return (centered @ projection).astype(np.float32)


class StandardizedDataset:
    """A recording that is standardised with the statistics of its training spans.

    Where training runs differ in level, predicting the level would inflate the scores. Each run is then
    centred on the mean of its own earlier steps, which uses no later step and leaves white noise white.
    """

    def __init__(
        self, recording: xr.Dataset, split: Split, use_inputs: bool, stimulus_shift: int = 0
    ) -> None:
        self.signal, self.split, self._lengths = (
            flatten_features(recording),
            split,
            get_trial_lengths(recording),
        )
        self._inputs = recording["inputs"].variable if use_inputs and "inputs" in recording else None
        self._stimulus_shift = stimulus_shift
        self._moments_by_span: dict[Span, BlockMoments] = {}
        if (channels := self.signal.sizes["channel"]) > MAX_PARCELS:
            raise WorkbenchError(
                f"the recording has {channels} channels, and the limit is {MAX_PARCELS}; "
                "parcellate it, or select some with channels="
            )
        spans, self.scaling_spans = split.get_all_spans(), split.spans["train"]
        moments = self._compute_moments(spans)
        self._select_parcels(moments, spans)
        moments = moments.select(np.s_[: len(self.scaling_spans), self.channel_indices])
        trials = [Span(trial, 0, length) for trial, length in enumerate(self._lengths)]
        # For the audit: the moments of whole trials, including unused ones.
        self.moments = self._compute_moments(trials).select(np.s_[:, self.channel_indices])

        self._mean, within, between = moments.compute_pooled_moments()
        self.offset_share = float(np.mean(between / (within + between)))
        # The means of finite runs differ by sampling error, which is larger for short runs.
        chance_share = 0.01 + 8 * np.mean([1 / span.steps for span in self.scaling_spans])
        self.running_level = bool(self.offset_share > chance_share)
        self.scale = np.sqrt(within if self.running_level else within + between)
        self.features = 0
        if self._inputs is not None:
            self._fit_stimulus(self._inputs.shape[2])
        self._set_trial_reader(lambda trial: self.standardize_trial(trial, self.read_raw(trial)))

    def replace_trials(self, read_trial: Callable[[int], Trial]) -> Self:
        """Return a dataset with the same split and scaling, whose trials come from `read_trial`."""
        dataset = copy.copy(self)
        dataset._set_trial_reader(read_trial)
        return dataset

    def _set_trial_reader(self, read_trial: Callable[[int], Trial]) -> None:
        trial_bytes = 5 * self.signal.sizes["time"] * (self.parcels + self.features)
        # A recording that is in memory is cached whole, or each pass would standardise it again on the host.
        cache_size = max(2, CACHE_BYTES // trial_bytes) if self.signal.chunks else None
        self.read_trial = lru_cache(cache_size)(read_trial)

    def _compute_moments(self, spans: list[Span]) -> BlockMoments:
        for p in spans:
            if p not in self._moments_by_span:
                self._moments_by_span[p] = BlockMoments.from_blocks(
                    [self.signal.variable[p.trial, p.start : p.stop].values]
                )
        return BlockMoments(*np.concatenate([self._moments_by_span[p] for p in spans], axis=1))

    def _select_parcels(self, moments: BlockMoments, spans: list[Span]) -> None:
        """Keep the parcels that vary in every training and validation span. Test spans have no influence."""
        absent = moments.counts < 2
        if (empty := absent.all(axis=1)).any():
            span = spans[empty.argmax()]
            raise WorkbenchError(
                f"trial {span.trial} has no data from step {span.start} to {span.stop}; "
                "leave it out, or mark it unused in split"
            )
        is_constant = moments.sums_of_squares <= 1e-14 * moments.counts * moments.means**2
        fitted_count = len(spans) - len(self.split.spans["test"])
        constant, absent = (np.asarray(mask[:fitted_count].any(axis=0)) for mask in (is_constant, absent))
        names = self.signal["channel"].values
        self.left_out = {
            str(names[i]): "absent" if absent[i] else "constant" for i in np.flatnonzero(absent | constant)
        }
        self.channel_indices = np.flatnonzero(~(absent | constant))
        self._is_constant = dict(zip(spans, is_constant[:, self.channel_indices], strict=True))
        self.parcels, self.names, self.networks = len(self.channel_indices), names[self.channel_indices], None
        if "network" in self.signal.coords and self.signal["network"].dims == ("channel",):
            self.networks = self.signal["network"].values[self.channel_indices].astype(str)
        if self.parcels < 2:
            raise WorkbenchError(
                f"pairs need 2 parcels that vary in every run; {self.parcels} of {len(names)} do"
            )

    def _read_raw_stimulus(self, trial: int) -> np.ndarray:
        assert self._inputs is not None
        return np.roll(self._inputs[trial, : self._lengths[trial]].values, self._stimulus_shift, axis=0)

    def _fit_stimulus(self, columns: int) -> None:
        def iterate_blocks() -> Iterator[np.ndarray]:
            return (self._read_raw_stimulus(p.trial)[p.start : p.stop] for p in self.scaling_spans)

        self._stimulus_mean, within, between = BlockMoments.from_blocks(
            iterate_blocks()
        ).compute_pooled_moments()
        sd = np.sqrt(within + between)
        varies = sd > 1e-7 * np.abs(self._stimulus_mean)
        weight = np.divide(1, sd, out=np.zeros(columns), where=varies)
        stride = -(-sum(p.steps for p in self.scaling_spans) // _STIMULUS_SAMPLE_ROWS)
        self._stimulus_autocorrelation = compute_autocorrelation(
            torch.from_numpy(encode_missing((block - self._stimulus_mean) * weight))[None]
            for block in islice(iterate_blocks(), 0, None, stride)
        ).numpy()
        if columns <= MAX_FEATURES:
            self._projection = np.diag(weight)[:, varies]
        else:
            rows = [np.nan_to_num((b[::stride] - self._stimulus_mean) * weight) for b in iterate_blocks()]
            sample = np.vstack(rows, dtype=np.float32)
            # Subspace iteration: features may number thousands, and only the leading components are needed.
            basis = sample[np.linspace(0, len(sample) - 1, 2 * MAX_FEATURES).astype(int)].T
            for _ in range(3):
                basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
            _, singular_values, axes = np.linalg.svd(sample @ basis, full_matrices=False)
            component_scale = np.sqrt(np.mean(singular_values[:MAX_FEATURES] ** 2) / len(sample)) or 1.0
            self._projection = weight[:, None] * (basis @ axes[:MAX_FEATURES].T) / component_scale
        self.features = self._projection.shape[1]

    def read_raw(self, trial: int) -> np.ndarray:
        """Return a trial's selected parcels, in the data's units. One that is constant in a span is NaN."""
        values = self.signal.variable[trial, : self._lengths[trial]].values[:, self.channel_indices]
        values = values.astype(np.result_type(values, np.float32), copy=False)
        for span, is_constant in self._is_constant.items():
            if span.trial == trial:
                values[span.start : span.stop, is_constant] = np.nan
        return values

    def compute_offset(self, raw: np.ndarray) -> np.ndarray:
        """Return the offset that is subtracted from each of a trial's values."""
        return compute_past_mean(raw) if self.running_level else np.broadcast_to(self._mean, raw.shape)

    def standardize_trial(self, trial: int, values: np.ndarray) -> Trial:
        """Return the raw `values`, standardised, with the projected stimulus of `trial`."""
        signal = ((values - self.compute_offset(values)) / self.scale).astype(np.float32, order="C")
        stimulus, has_stimulus = np.zeros((len(signal), 0), np.float32), np.ones(len(signal), bool)
        if self.features:
            centered = self._read_raw_stimulus(trial) - self._stimulus_mean
            stimulus = project_stimulus(centered, self._stimulus_autocorrelation, self._projection)
            has_stimulus = ~np.isnan(centered).all(axis=1)
        return Trial(encode_missing(signal), np.isfinite(signal), stimulus, has_stimulus)

    def read(self, span: Span) -> Trial:
        steps = slice(span.start, span.stop)
        return Trial(*[array[steps] for array in self.read_trial(span.trial)])

    def get_scaling_variables(self) -> dict[str, tuple]:
        """Return the result variables that standardise new data."""
        variables: dict[str, tuple] = {
            "parcel_mean": ("parcel", self._mean, {"running_level": int(self.running_level)}),
            "parcel_scale": ("parcel", self.scale),
        }
        if self.features:
            variables["stimulus_mean"] = "input", self._stimulus_mean
            variables["stimulus_autocorrelation"] = (
                ("imputation_lag", "input"),
                self._stimulus_autocorrelation,
            )
            variables["stimulus_projection"] = ("input", "stimulus_component"), self._projection
        return variables
