"""The random inputs of a run: context, noise, perturbations and initial parameters.

Each day and population has its own random stream, consumed cell by cell. Adding days or cells therefore
leaves the other draws unchanged, and two conditions with one seed are exactly paired.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.bci.rule import kernel
from workbench.bci.sampling import draw_normal, draw_word, get_state
from workbench.bci.settings import Settings
from workbench.core.errors import WorkbenchError
from workbench.core.threads import get_thread_count
from workbench.core.validation import to_float_array, validate_shape, validate_size
from workbench.inference.simd import allocate_padded

_CONTEXT_STREAM, _CELL_STREAM, _WEIGHT_STREAM = range(3)
_MIN_PREFETCH_SIZE = 200_000  # noise values per day, below which a prefetch thread costs more than it saves
_MAX_CACHED_SIZE = 2_000_000  # noise and context values of a run, which take about 18 MB


def _make_rng(seed: int, *key: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))


class Initial(NamedTuple):
    """The parameters before learning. P and its bias start at 0.

    Parameters
    ----------
    W : array_like, shape (cell, input)
        The forward weights.
    A : array_like, shape (cell, feature)
        The vectorizer's weights.
    coupling : array_like, shape (cell,)
        The gain from each soma to its dendrite.
    """

    W: np.ndarray  # (cell, input)
    A: np.ndarray  # (cell, feature)
    coupling: np.ndarray  # (cell,)

    @classmethod
    def from_seed(cls, settings: Settings | None = None, /, **changes: Any) -> Self:
        """Return the initial parameters that a run with these settings draws.

        Parameters
        ----------
        settings : Settings, optional
            The base settings. By default, the study's defaults.
        **changes
            Settings by name, which override `settings`.

        Returns
        -------
        Initial
            Drawn from ``model_seed``, or else ``seed``.
        """
        settings = Settings.from_source(settings, **changes)
        _, seed = settings.effective_seeds
        input_count, feature_count = settings.context_dim, len(settings.features)
        # A's second column is drawn even when unused, which pairs the two kinds of feedback.
        normal = np.concatenate(
            [
                _make_rng(seed, _WEIGHT_STREAM, population).standard_normal((size, 3 + input_count))
                for population, size in enumerate(settings.population_sizes)
            ]
        )
        return cls(
            0.15 * normal[:, 3:] / math.sqrt(input_count),
            0.05 * normal[:, 1 : 1 + feature_count] / math.sqrt(feature_count),
            settings.coupling_scale * np.exp(0.2 * normal[:, 0]),
        )


class DayDraws(NamedTuple):
    """One day's draws in the kernels' layout: (step, episode, ·), with cells padded to whole vectors."""

    context: np.ndarray
    noise: np.ndarray
    perturbations: np.ndarray

    @classmethod
    def allocate(cls, step_count: int, episode_count: int, input_count: int, cell_count: int) -> Self:
        noise = allocate_padded(step_count, episode_count, cell_count)
        return cls(np.ones((step_count, episode_count, input_count)), noise, np.zeros(noise.shape, np.int8))

    @classmethod
    def from_arrays(cls, context: np.ndarray, noise: np.ndarray, perturbations: np.ndarray) -> Self:
        """Convert arrays of shape (episode, step, ·)."""
        if (np.abs(perturbations) != 1).any():
            raise WorkbenchError("perturbations must all be 1 or -1; their size does not affect the estimate")
        episode_count, step_count, cell_count = noise.shape
        day = cls.allocate(step_count, episode_count, context.shape[2], cell_count)
        for destination, source in zip(day, (context, noise, perturbations), strict=True):
            destination[..., : source.shape[2]] = source.swapaxes(0, 1)
        return day


@kernel
def _draw_context(words: np.ndarray, ar: float, context: np.ndarray) -> None:
    step_count, episode_count, input_count = context.shape
    scale, state = math.sqrt(1 - ar * ar), (words[0], words[1], words[2], words[3])
    for k in range(1, input_count):
        for episode in range(episode_count):
            value = 0.0
            for t in range(step_count):
                deviate, state = draw_normal(state)
                context[t, episode, k] = value = ar * value + scale * deviate


@kernel
def _draw_cells(
    words: np.ndarray, scale: float, noise: np.ndarray, signs: np.ndarray, start: int, stop: int
) -> None:
    """Fill columns `start` to `stop` of the (sample, cell) arrays. One word gives 32 samples' signs."""
    sample_count, state = len(noise), (words[0], words[1], words[2], words[3])
    sign_bits = np.empty((-(-sample_count // 32), stop - start), np.uint32)
    for cell in range(start, stop):
        for group in range(len(sign_bits)):
            word, state = draw_word(state)
            sign_bits[group, cell - start] = word >> np.uint64(32)
            for sample in range(32 * group, min(32 * group + 32, sample_count)):
                deviate, state = draw_normal(state)
                noise[np.uintp(sample), cell] = scale * deviate
    for sample in range(sample_count):
        bits, row, mask = sign_bits[sample // 32], signs[sample, start:stop], np.uint32(1 << sample % 32)
        for cell in range(len(row)):
            row[cell] = 1 if np.uint32(bits[cell] & mask) else -1


class DrawGenerator(NamedTuple):
    """The settings that determine the draws. Runs with equal generators can share their draws."""

    seed: int
    step_count: int
    episode_count: int
    input_count: int
    population_sizes: tuple[int, int, int]
    noise_sd: float
    context_ar: float

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        seed, _ = settings.effective_seeds
        shape = settings.steps_per_episode, settings.episodes_per_day, settings.context_dim
        return cls(seed, *shape, settings.population_sizes, settings.process_noise, settings.context_ar)

    def draw_day(self, day: int, buffer: DayDraws | None = None) -> DayDraws:
        """Return the draws of the zero-based `day`, written into `buffer` if it is given."""
        out = buffer or DayDraws.allocate(
            self.step_count, self.episode_count, self.input_count, sum(self.population_sizes)
        )
        _draw_context(get_state(_make_rng(self.seed, _CONTEXT_STREAM, day)), self.context_ar, out.context)
        start, (noise, signs) = 0, (array.reshape(-1, array.shape[2]) for array in out[1:])
        for population, size in enumerate(self.population_sizes):
            state = get_state(_make_rng(self.seed, _CELL_STREAM, day, population))
            _draw_cells(state, self.noise_sd, noise, signs, start, start + size)
            start += size
        return out

    def iterate_days(self, start: int, stop: int) -> Iterator[DayDraws]:
        """Yield each day's draws, valid until the next iteration. A thread prefetches large days."""
        current = spare = None
        if (
            get_thread_count() == 1
            or self.step_count * self.episode_count * sum(self.population_sizes) < _MIN_PREFETCH_SIZE
        ):
            for day in range(start, stop):
                yield (current := self.draw_day(day, current))
            return
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.draw_day, start)
            for day in range(start, stop):
                spare, current = current, future.result()
                if day + 1 < stop:
                    future = pool.submit(self.draw_day, day + 1, spare)
                yield current

    def get_days(self, start: int, stop: int) -> Iterable[DayDraws]:
        """Like `iterate_days`, but a small run reuses the last one's draws. They take a third of its time."""
        width = sum(self.population_sizes) + self.input_count
        if stop * self.step_count * self.episode_count * width > _MAX_CACHED_SIZE:
            return self.iterate_days(start, stop)
        return _draw_days(self, stop)[start:]


@lru_cache(maxsize=1)
def _draw_days(generator: DrawGenerator, day_count: int) -> list[DayDraws]:
    return [generator.draw_day(day) for day in range(day_count)]


class Draws:
    """The random inputs of a whole run.

    Parameters
    ----------
    context : array_like, shape (day, episode, step, input)
        The inputs x, including the constant.
    noise : array_like, shape (day, episode, step, cell)
        The noise in each cell's input, already scaled by ``process_noise``.
    perturbations : array_like, shape (day, episode, step, cell)
        The signs ξ of node perturbation, each 1 or -1.
    """

    def __init__(self, context: Any, noise: Any, perturbations: Any) -> None:
        context, noise = to_float_array(context, "context"), to_float_array(noise, "noise")
        if context.ndim != 4 or noise.ndim != 4 or context.shape[:3] != noise.shape[:3]:
            raise WorkbenchError(
                f"context has shape {context.shape} and noise {noise.shape}; "
                "they must be (day, episode, step, input) and (day, episode, step, cell)"
            )
        perturbations = validate_shape(perturbations, "perturbations", noise.shape)
        self._shape = (*context.shape, noise.shape[3])
        self._days = [DayDraws.from_arrays(*day) for day in zip(context, noise, perturbations, strict=True)]

    @classmethod
    def from_seed(cls, settings: Settings | None = None, /, **changes: Any) -> Self:
        """Return the draws that a run with these settings generates.

        Parameters
        ----------
        settings : Settings, optional
            The base settings. By default, the study's defaults.
        **changes
            Settings by name, which override `settings`.

        Returns
        -------
        Draws
            Drawn from ``task_seed``, or else ``seed``.
        """
        settings = Settings.from_source(settings, **changes)
        shape = (
            settings.days,
            settings.episodes_per_day,
            settings.steps_per_episode,
            settings.cell_count + settings.context_dim,
        )
        validate_size(shape, "the draws", advice="simulate fewer days, episodes or cells")
        draws = cls.__new__(cls)
        draws._shape, draws._days = (
            _get_shape(settings),
            [DrawGenerator.from_settings(settings).draw_day(day) for day in range(settings.days)],
        )
        return draws

    def get_days(self, settings: Settings) -> list[DayDraws]:
        """Return the draws of each day of a run, after checking their shape.

        Parameters
        ----------
        settings : Settings
            The run's settings. It may have fewer days than the draws.

        Returns
        -------
        list of DayDraws
            One item for each day.
        """
        names = ("days", "episodes_per_day", "steps_per_episode", "context_dim", "cells")
        for name, available, required in zip(names, self._shape, _get_shape(settings), strict=True):
            if available < required or (available > required and name != "days"):
                raise WorkbenchError(f"{name}={required} does not match these draws, which have {available}")
        return self._days[: settings.days]

    def _stack_field(self, field_index: int, width: int) -> np.ndarray:
        return np.stack([day[field_index][..., :width].swapaxes(0, 1) for day in self._days])

    @property
    def context(self) -> np.ndarray:
        """A copy of the context, of shape (day, episode, step, input)."""
        return self._stack_field(0, self._shape[3])

    @property
    def noise(self) -> np.ndarray:
        """A copy of the noise, of shape (day, episode, step, cell)."""
        return self._stack_field(1, self._shape[4])

    @property
    def perturbations(self) -> np.ndarray:
        """A copy of the perturbations, of shape (day, episode, step, cell)."""
        return self._stack_field(2, self._shape[4])


def _get_shape(settings: Settings) -> tuple[int, ...]:
    return (
        settings.days,
        settings.episodes_per_day,
        settings.steps_per_episode,
        settings.context_dim,
        settings.cell_count,
    )
