"""Held-out evaluation: the number of states, the baselines and the surrogate control.

The recording is divided into contiguous blocks, which are dealt to four folds. One fold is the test set. The
other three cross-validate the number of states, and then together train the models that are tested.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.core.recording import get_valid_step_mask, stack_trials
from workbench.evaluation.baselines import forecast_persistence
from workbench.evaluation.scaling import Standardizer
from workbench.evaluation.surrogates import randomize_phases, randomize_phases_keeping_values
from workbench.kalman.sequences import Sequences
from workbench.switching.model import MIN_STEPS_PER_STATE
from workbench.switching.trainer import Split, Trainer

FOLD_COUNT, TEST_FOLD = 4, 3
MIN_STEPS = 40
_MIN_BLOCKS, _MAX_BLOCKS, _MIN_BLOCK_STEPS = 8, 40, 25
_MIN_TRIALS_TO_MIX = 16
_MAX_CANDIDATES_WITHOUT_GAIN = 2
_DEVICE_GROUP_SIZE = (
    6  # of state counts or surrogates; all state counts in a batch cost as much as its largest
)


@dataclass(frozen=True)
class Blocks:
    """The steps of a recording, grouped into contiguous blocks."""

    segments: list[tuple[int, int, int]]  # (trial, start, stop), each within one block
    segment_block: np.ndarray  # (segment,)
    block_fold: np.ndarray  # (block,)

    @classmethod
    def from_sequences(cls, data: Sequences, seed: int) -> "Blocks":
        """Return blocks with about equal numbers of observed steps. Only trials longer than one are cut."""
        is_observed = ~np.isnan(data.y).all(axis=2)
        if (step_count := int(is_observed.sum())) < MIN_STEPS:
            raise WorkbenchError(
                f"the recording has {step_count} observed steps, and held-out evaluation needs {MIN_STEPS}"
            )
        block_count = np.clip(step_count // _MIN_BLOCK_STEPS, _MIN_BLOCKS, _MAX_BLOCKS)
        block_count -= block_count % FOLD_COUNT
        segments, blocks, done = [], [], 0
        for trial, steps in enumerate(map(np.flatnonzero, is_observed)):
            step_block = (done + np.arange(len(steps))) * block_count // step_count
            if len(steps) * block_count <= step_count:
                step_block[:] = step_block[len(steps) // 2 :][:1]
            for block in np.unique(step_block):
                first, last = steps[step_block == block][[0, -1]]
                segments.append((trial, first, last + 1))
                blocks.append(block)
            done += len(steps)
        # Each run of four blocks covers every fold, in a random order so that none aliases a periodic design.
        used_blocks, segment_block = np.unique(blocks, return_inverse=True)
        folds = np.tile(np.arange(FOLD_COUNT), (block_count // FOLD_COUNT, 1))
        block_fold = np.random.default_rng(seed).permuted(folds, axis=1).ravel()[: len(used_blocks)]
        return cls(segments, segment_block, block_fold)

    def select(self, data: Sequences, blocks: ArrayLike) -> Sequences:
        """Return the segments in `blocks` as trials."""
        segments = [self.segments[i] for i in np.flatnonzero(np.isin(self.segment_block, blocks))]
        (y, lengths), (u, _) = (
            stack_trials([x[trial, start:stop] for trial, start, stop in segments]) for x in (data.y, data.u)
        )
        return Sequences(y, np.nan_to_num(u), lengths)

    def select_training(self, data: Sequences, fold: int) -> Sequences:
        """Return the blocks that are neither in `fold` nor in the test set."""
        return self.select(data, np.flatnonzero(~np.isin(self.block_fold, [fold, TEST_FOLD])))

    def select_each(self, data: Sequences, fold: int) -> list[Sequences]:
        return [self.select(data, block) for block in np.flatnonzero(self.block_fold == fold)]


def draw_surrogate(data: Sequences, is_poisson: bool, rng: np.random.Generator) -> Sequences:
    """Return a linear process with the auto- and cross-spectra of the signal and inputs, and the same gaps.

    A Fourier transform along time joins a trial's ends, which would whiten short trials. Many trials of
    similar length are therefore transformed along the trial axis, which keeps every covariance between steps.
    """
    randomize = randomize_phases_keeping_values if is_poisson else randomize_phases
    lengths, is_missing, channel_count = data.trial_lengths, np.isnan(data.y), data.y.shape[2]
    is_valid = get_valid_step_mask(lengths, data.y.shape[1])[..., None]
    values = np.concatenate([data.y, np.where(is_valid, data.u, np.nan)], axis=2)
    mean = np.nan_to_num(Standardizer.fit(values).mean)
    values = forecast_persistence(values, mean.round() if is_poisson else mean)
    if len(lengths) >= _MIN_TRIALS_TO_MIX and lengths.max() <= 2 * np.median(lengths):
        values = randomize(values, rng)
    else:
        for trial in np.flatnonzero(lengths):
            values[trial, : lengths[trial]] = randomize(values[trial, : lengths[trial]], rng)
    y = np.where(is_missing, np.nan, values[..., :channel_count])
    return Sequences(y, values[..., channel_count:], lengths)


def measure_retention(data: Sequences, surrogate: Sequences) -> float:
    """Return the fraction of the lag-one covariance of `data` that `surrogate` has, from 0.5 to 1.

    Permuting counts whitens them a little, and the states' gain falls about in proportion.
    """
    mean = Standardizer.fit(data.y).mean
    expected, actual = (
        np.tensordot(x[:, 1:], x[:, :-1], ((0, 1), (0, 1)))
        for x in (np.nan_to_num(data.y - mean), np.nan_to_num(surrogate.y - mean))
    )
    return (
        float(np.clip(np.vdot(actual, expected) / np.vdot(expected, expected), 0.5, 1))
        if expected.any()
        else 1.0
    )


def _list_state_counts(limit: int) -> list[int]:
    """Return 1 to 6, and then counts that grow by about a quarter, up to `limit`."""
    counts = [1]
    while counts[-1] < limit:
        counts.append(min(limit, counts[-1] + max(1, (counts[-1] + 2) // 4)))
    return counts


def _select_simplest(scores: dict[int, np.ndarray]) -> int:
    """Return the fewest states whose blocks' `scores` are within one paired standard error of the best."""
    best = max(scores.values(), key=np.sum)
    losses = {count: best - score for count, score in scores.items()}
    return min(count for count, loss in losses.items() if loss.mean() <= loss.std(ddof=1) / len(loss) ** 0.5)


@dataclass(frozen=True)
class Assessment:
    """The held-out scores of the models that `trainer` fits."""

    data: Sequences
    blocks: Blocks
    trainer: Trainer
    progress: Progress

    def _iterate_checkpoints(
        self, stage: str, names: dict[int, str], compute: Callable[[Trainer, list[int]], Sequence[np.ndarray]]
    ) -> Iterator[np.ndarray]:
        """Yield the scores of each key of `names`, from its checkpoint or else from `compute`."""
        group_size = 1 if self.trainer.backend.library == "numpy" else _DEVICE_GROUP_SIZE
        states = {key: self.progress.restore(name) for key, name in names.items()}
        for index, key in enumerate(names):
            self.progress(stage, index, len(names))
            if states[key] is None:
                keys = [other for other, state in states.items() if state is None][:group_size]
                trainer = replace(self.trainer, report=partial(self.progress, stage, index, len(names)))
                for other, scores in zip(keys, compute(trainer, keys), strict=True):
                    states[other] = {"scores": scores}
                    self.progress.checkpoint(names[other], partial(dict, scores=scores))
            yield states[key]["scores"]  # type: ignore[index]

    def _prepare_split(self, data: Sequences, fold: int) -> Split:
        return self.trainer.prepare_split(
            self.blocks.select_training(data, fold), self.blocks.select_each(data, fold)
        )

    def _count_events(self, data: Sequences, fold: int) -> list[float]:
        """Return the spikes in each block of `fold`, or for a Gaussian signal its observed steps."""
        signals = (block.y for block in self.blocks.select_each(data, fold))
        return [
            np.nansum(y) if self.trainer.is_poisson else np.sum(~np.isnan(y).all(axis=2)) for y in signals
        ]

    def select_state_count(self, max_states: int) -> tuple[int, xr.Dataset]:
        """Return the cross-validated number of states, and each candidate's gain over one state."""
        splits = [self._prepare_split(self.data, fold) for fold in range(TEST_FOLD)]
        step_count = min(int(split.training.observed_step_count[0]) for split in splits)
        candidates = _list_state_counts(min(max_states, step_count // MIN_STEPS_PER_STATE))

        def cross_validate(trainer: Trainer, state_counts: list[int]) -> list[np.ndarray]:
            return list(np.hstack(trainer.score(splits, trainer.fit(splits, state_counts)))[..., 0])

        names, scores = {count: f"{count} states" for count in candidates}, {}
        checkpoints = self._iterate_checkpoints("Selecting the number of states", names, cross_validate)
        for index, count in enumerate(candidates):
            scores[count] = next(checkpoints)
            if index - candidates.index(_select_simplest(scores)) >= _MAX_CANDIDATES_WITHOUT_GAIN:
                break
        event_count = max(1, sum(sum(self._count_events(self.data, fold)) for fold in range(TEST_FOLD)))
        gains = [(score - scores[1]).sum() / np.log(2) / event_count for score in scores.values()]
        table = xr.Dataset(
            {"validation_gain": ("candidate_states", gains)}, {"candidate_states": list(scores)}
        )
        return _select_simplest(scores), table

    def _score_test_blocks(self, trainer: Trainer, state_counts: list[int]) -> list[np.ndarray]:
        """Return each block's log-likelihood and value count under one state, the model and its mixture."""
        splits = [self._prepare_split(self.data, TEST_FOLD)]
        baseline, model = trainer.fit(splits, [1, *state_counts])[0]
        return trainer.score(splits, [[baseline, model, trainer.fit_mixture(model)]])

    def _score_surrogates(
        self, state_count: int, seed: int, trainer: Trainer, indices: list[int]
    ) -> list[np.ndarray]:
        """Return each surrogate's gain over one state and its event count, as (2, block)."""
        is_poisson, outputs = trainer.is_poisson, []
        surrogates = [
            draw_surrogate(self.data, is_poisson, np.random.default_rng([seed, i])) for i in indices
        ]
        splits = [self._prepare_split(surrogate, TEST_FOLD) for surrogate in surrogates]
        scores = [x[..., 0] for x in trainer.score(splits, trainer.fit(splits, [1, state_count]))]
        for surrogate, (baseline, model) in zip(surrogates, scores, strict=True):
            retention = measure_retention(self.data, surrogate) if is_poisson else 1
            outputs.append(
                np.array([(model - baseline) / retention, self._count_events(surrogate, TEST_FOLD)])
            )
        return outputs

    def test(self, state_count: int, surrogate_count: int, seed: int) -> xr.Dataset:
        """Return each test block's log-likelihood under the model and the baselines, and on surrogates."""
        (scores,) = self._iterate_checkpoints("Testing", {state_count: "test"}, self._score_test_blocks)
        variables = {
            "test_loglik": (("tested", "block"), scores[..., 0], {"units": "nats"}),
            "test_values": ("block", scores[0, :, 1]),
            "test_events": ("block", self._count_events(self.data, TEST_FOLD)),
        }
        if state_count > 1:
            names = {index: f"surrogate {index}" for index in range(surrogate_count)}
            compute = partial(self._score_surrogates, state_count, seed)
            gains, events = np.stack(list(self._iterate_checkpoints("Fitting surrogates", names, compute)), 1)
            variables["surrogate_gain"] = ("surrogate", "block"), gains, {"units": "nats"}
            variables["surrogate_events"] = ("surrogate", "block"), events
        return xr.Dataset(variables, {"tested": ["one state", "model", "mixture"]})
