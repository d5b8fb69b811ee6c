"""Coordinate ascent on the ELBO from several initialisations, which advance in batches.

Plain ascent converges to local optima with the roles permuted in some trials, or with the wrong cluster as
the boundary. So each restart begins with a search phase. Restarts with one schedule share their search's
batches, and all share those of the ascent. On a long recording, each search reads a subset of the trials.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable
from copy import copy
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array
from workbench.core.progress import Progress, State
from workbench.dmbd.batching import concatenate_models, copy_arrays, select_model
from workbench.dmbd.e_step import LatentMoments
from workbench.dmbd.initialization import impose_blanket, initialize_statistics, merge_and_split
from workbench.dmbd.padding import pad_array
from workbench.dmbd.parameters import STORED_STATISTIC_NAMES, SufficientStatistics
from workbench.dmbd.problem import Fit, InferenceProblem, to_host

_OPERATIONS_PER_ROUND, _MAX_STEPS_PER_ROUND, _CONVERGENCE_WINDOW = 2e7, 10, 5
_MIN_SEARCH_TRIALS, _MIN_SEARCH_STEPS = 16, 2**13


class SearchStep(Enum):
    IGNORE_LATENTS = auto()  # infer roles without the latents, which aligns roles across trials
    STICKY = auto()  # fix sticky transitions, so that roles explain contiguous segments
    SPLIT_MERGE = auto()  # merge two roles, split another, refine, and accept if the ELBO rises
    ASCENT = auto()  # plain coordinate ascent


class SearchSchedule(NamedTuple):
    is_constrained: bool  # whether the search uses the blanket's masks
    mean_scale: float
    search: list[SearchStep]
    refinement: list[SearchStep]  # the steps after a split-merge proposal


_IGNORE, _STICKY, _SPLIT_MERGE, _ASCENT = ([step] for step in SearchStep)
_SCHEDULES = {
    "clusters": SearchSchedule(
        False,
        0.3,
        18 * _IGNORE + 6 * _STICKY + 3 * (_IGNORE + 6 * _STICKY) + 2 * _SPLIT_MERGE + 8 * _ASCENT,
        4 * _IGNORE + 4 * _STICKY + _IGNORE + 7 * _STICKY,
    ),
    "dynamics": SearchSchedule(
        False, 0.1, 8 * _IGNORE + 34 * _STICKY + 2 * _SPLIT_MERGE + 8 * _ASCENT, 16 * _STICKY
    ),
    "random": SearchSchedule(True, 1.0, _IGNORE, []),
}
_START_CYCLES = {
    "mixed": ["clusters", "dynamics", "random", "clusters", "dynamics", "random", "clusters", "dynamics"],
    "free": ["clusters", "dynamics"],
    "random": ["random"],
}


def _draw_search_trials(trial_lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Return the longest trial, which previews show, and random others; or None if that is most of them."""
    trials, longest = np.flatnonzero(trial_lengths), trial_lengths.argmax()
    count = max(_MIN_SEARCH_TRIALS, math.ceil(_MIN_SEARCH_STEPS / trial_lengths[trials].mean()))
    if 2 * count > len(trials):
        return None
    return np.append(longest, rng.choice(trials[trials != longest], count - 1, replace=False))


class Restart:
    """One initialisation and its fit. Each step has its own seed, so resuming does not change the result."""

    def __init__(self, index: int, problem: InferenceProblem, unconstrained: InferenceProblem) -> None:
        self.index, self._constrained, self._unconstrained = index, problem, unconstrained
        self._settings = settings = problem.spec.settings
        start_cycle = _START_CYCLES[settings.starts]
        self.schedule_name = start_cycle[index % len(start_cycle)]
        self.schedule = schedule = _SCHEDULES[self.schedule_name]
        search_length = min(len(schedule.search), settings.iterations)
        self.search = [
            schedule.search[step * len(schedule.search) // search_length] for step in range(search_length)
        ]
        self.total_steps = search_length + settings.iterations
        self.completed_steps = 0
        self.elbo_history = list[float]()
        rng, spec = self.make_rng(self.total_steps), self.problem.spec
        statistics = initialize_statistics(spec.unpadded, problem.data, schedule.mean_scale, rng)
        self.fit = Fit(problem.to_device(spec.pad(statistics)), self.problem.make_zero_latents())
        is_subsampled = not schedule.is_constrained and not settings.batch
        self.search_trials = _draw_search_trials(problem.data.trial_lengths, rng) if is_subsampled else None

    @property
    def is_searching(self) -> bool:
        return self.completed_steps < len(self.search)

    @property
    def is_finished(self) -> bool:
        return self.completed_steps == self.total_steps

    @property
    def problem(self) -> InferenceProblem:
        is_constrained = self.schedule.is_constrained or not self.is_searching
        return self._constrained if is_constrained else self._unconstrained

    def make_rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.index, step])

    def project_fit(self, fit: Fit) -> Fit:
        """Return `fit`, projected on the blanket structure if this restart is still unconstrained."""
        if (problem := self._constrained) is self.problem:
            return fit
        spec, rng = problem.spec, self.make_rng(self.total_steps + 1)
        statistics, mapping = impose_blanket(
            self._unconstrained.spec.unpadded, spec.unpadded, spec.crop(to_host(fit.statistics)), rng
        )
        mean = fit.latents.mean @ problem.to_device(pad_array(mapping, [spec.latent_count] * 2)).mT
        return Fit(problem.to_device(spec.pad(statistics)), LatentMoments.from_mean(mean, spec))

    def record_ascent_step(self, fit: Fit, elbo: float, is_mini_batch: bool) -> None:
        problem, settings, history = self._constrained, self._settings, [*self.elbo_history, elbo]
        min_gain = settings.tolerance * settings.learning_rate * problem.data.observed_count
        recent_elbos = history[-_CONVERGENCE_WINDOW - 1 :]
        has_converged = (
            len(recent_elbos) > _CONVERGENCE_WINDOW and np.ptp(recent_elbos) < _CONVERGENCE_WINDOW * min_gain
        )
        completed_steps = (
            self.total_steps if has_converged and not is_mini_batch else self.completed_steps + 1
        )
        if completed_steps == self.total_steps:
            fit = copy_arrays(fit)  # a view would keep its whole batch in memory
            if is_mini_batch:  # most trials' latents are stale: they were inferred in earlier mini-batches
                fit = fit._replace(latents=problem.infer_latents(fit.statistics))
        self.fit, self.elbo_history, self.completed_steps = fit, history, completed_steps

    def to_checkpoint(self) -> dict[str, Any]:
        statistics, latents = to_host(self.fit)
        state: dict[str, Any] = {"done": self.completed_steps, "history": self.elbo_history}
        state |= dict(zip(STORED_STATISTIC_NAMES, statistics, strict=True)) | latents._asdict()
        return {f"{name}_{self.index}": np.asarray(value) for name, value in state.items()}

    def restore(self, state: State) -> None:
        def read_arrays(*names: str) -> list[np.ndarray]:
            return [np.array(state[f"{name}_{self.index}"]) for name in names]

        self.completed_steps, self.elbo_history = (value.tolist() for value in read_arrays("done", "history"))
        statistics = SufficientStatistics(*read_arrays(*STORED_STATISTIC_NAMES))
        self.fit = self.problem.to_device(
            Fit(statistics, LatentMoments(*read_arrays(*LatentMoments._fields)))
        )


class _Search:
    """The search steps of a batch of restarts."""

    def __init__(self, problem: InferenceProblem, restarts: list[Restart]) -> None:
        self.problem, self.restarts = problem, restarts
        self.generators = [restart.make_rng(restart.completed_steps) for restart in restarts]
        subsets = [restart.search_trials for restart in restarts if restart.search_trials is not None]
        self.trials = np.stack(subsets) if subsets else None

    def apply_step(self, step: SearchStep, fit: Fit, *, use_mini_batches: bool) -> tuple[Fit, Array]:
        problem, ignore_latents = self.problem, step is SearchStep.IGNORE_LATENTS
        if step is not SearchStep.ASCENT:
            transitions = problem.spec.make_sticky_counts(fit.statistics.transitions)
            fit = fit._replace(statistics=fit.statistics._replace(transitions=transitions))
        if use_mini_batches and (trials := problem.draw_mini_batches(self.generators)) is not None:
            return problem.run_iteration(fit, trials, ignore_latents=ignore_latents)
        return problem.run_e_step(fit, self.trials, ignore_latents=ignore_latents)

    def propose_split_merge(self, fit: Fit) -> Fit:
        """Return the better of each restart's fit and its refined proposal."""
        proposals = []
        for restart, rng in zip(self.restarts, self.generators, strict=True):
            spec = restart.problem.spec
            statistics = merge_and_split(spec.unpadded, spec.crop(to_host(restart.fit.statistics)), rng)
            proposals.append(self.problem.to_device(spec.pad(statistics)))
        proposal = Fit(concatenate_models(proposals), copy_arrays(fit.latents))
        for step in self.restarts[0].schedule.refinement:
            proposal = self.apply_step(step, proposal, use_mini_batches=True)[0]
        proposal, proposed_elbo = self.apply_step(SearchStep.STICKY, proposal, use_mini_batches=False)
        fit, elbo = self.apply_step(SearchStep.STICKY, fit, use_mini_batches=False)
        is_better = (proposed_elbo > elbo).tolist()
        return concatenate_models([select_model(proposal if x else fit, i) for i, x in enumerate(is_better)])

    def advance(self, fit: Fit) -> None:
        first = self.restarts[0]
        index, is_last = first.completed_steps, first.completed_steps + 1 == len(first.search)
        if (step := first.search[index]) is SearchStep.SPLIT_MERGE:
            fit = self.propose_split_merge(fit)
        else:
            fit = self.apply_step(step, fit, use_mini_batches=index > 0)[0]
        if is_last and self.trials is not None:  # the other trials have no latents yet
            fit = fit._replace(latents=self.problem.estimate_latents(fit.statistics)[0])
        for model, restart in enumerate(self.restarts):
            restart.fit = (
                restart.project_fit(select_model(fit, model)) if is_last else select_model(fit, model)
            )
            restart.completed_steps += 1


def run_step(restarts: list[Restart]) -> None:
    """Advance, as one batch, restarts that are all in the ascent, or all at one step of one search."""
    problem, fit = restarts[0].problem, concatenate_models([restart.fit for restart in restarts])
    problem = problem._replace(spec=problem.spec.join([restart.problem.spec for restart in restarts]))
    if restarts[0].is_searching:
        _Search(problem, restarts).advance(fit)
        return
    trials = problem.draw_mini_batches(restart.make_rng(restart.completed_steps) for restart in restarts)
    fit, elbo = problem.run_iteration(fit, trials)
    for index, (restart, value) in enumerate(zip(restarts, elbo.tolist(), strict=True)):
        restart.record_ascent_step(select_model(fit, index), value, trials is not None)


def _run_steps(step_count: int, restarts: list[Restart]) -> None:
    for _ in range(step_count):
        if restarts := [restart for restart in restarts if not restart.is_finished]:
            run_step(restarts)


def _group_by_phase(restarts: list[Restart]) -> list[list[Restart]]:
    """Return the groups that can advance as batches. The ascent waits until every search has ended."""
    searches = defaultdict(list)
    for restart in restarts:
        if restart.is_searching:
            searches[restart.schedule_name, restart.completed_steps].append(restart)
    return list(searches.values()) or [restarts]


def create_restarts(problem: InferenceProblem, indices: range | None = None) -> list[Restart]:
    """Return the restarts in `indices`, by default all."""
    unconstrained, count = problem.remove_constraints(), problem.spec.settings.restarts
    return [Restart(index, problem, unconstrained) for index in indices or range(count)]


def run_restarts(
    restarts: list[Restart],
    progress: Progress,
    preview: Callable[[list[Restart]], Any] | None = None,
    *,
    stage: str = "Fitting",
    checkpoint: str = "restarts",
) -> None:
    """Run `restarts` to their end, reporting progress and checkpointing between rounds."""
    spec, data, _, _ = problem = restarts[0].problem
    if state := progress.restore(checkpoint):
        for restart in restarts:
            restart.restore(state)
    step_cost = data.values.shape[2] * (spec.role_count + 8) + spec.latent_count**3 / 4
    steps_within_budget = _OPERATIONS_PER_ROUND / (data.trial_lengths.sum() * step_cost) / len(restarts)
    steps_per_round = int(np.clip(steps_within_budget, 1, _MAX_STEPS_PER_ROUND))
    while unfinished := [restart for restart in restarts if not restart.is_finished]:
        problem.map_models(partial(_run_steps, steps_per_round), *_group_by_phase(unfinished))
        completed_steps = sum(restart.completed_steps for restart in restarts)
        total_steps = sum(restart.total_steps for restart in restarts)
        progress.checkpoint(
            checkpoint,
            lambda: ChainMap(*map(Restart.to_checkpoint, restarts)),
            final=completed_steps == total_steps,
        )
        best_elbo = max(
            (restart.elbo_history[-1] for restart in restarts if restart.elbo_history), default=None
        )
        build_preview = partial(preview, [*map(copy, restarts)]) if preview else None
        progress(stage, completed_steps, total_steps, best_elbo, build_preview)
