"""Fits and held-out scores of many switching models at once, which a device computes as batches."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Backend
from workbench.kalman.sequences import Sequences
from workbench.switching.em import EM, Fit, Task
from workbench.switching.likelihood import ChainPrior, Likelihood
from workbench.switching.model import SwitchingModel


class Split(NamedTuple):
    """Training and held-out data in the training set's scale, which every state count shares."""

    training: Likelihood
    held_out: list[Likelihood]
    log_scales: np.ndarray  # (channel,)


@dataclass(frozen=True)
class Trainer:
    """Fits models like `template`, whose `observations` are not ``auto``, and calls `report` during EM."""

    template: SwitchingModel
    backend: Backend
    report: Callable[[], None] = lambda: None

    @property
    def is_poisson(self) -> bool:
        return self.template.observations == "poisson"

    @property
    def _em(self) -> EM:
        return self.template._em._replace(backend=self.backend, report=lambda _done, _value: self.report())

    def prepare_split(self, training: Sequences, held_out: Sequence[Sequences]) -> Split:
        model = copy.copy(self.template)
        model._learn_scaling(training, self.is_poisson)
        likelihoods = [model._build_likelihood(model._standardize(data)) for data in (training, *held_out)]
        return Split(likelihoods[0], likelihoods[1:], model._get_log_scales())

    def fit(self, splits: Sequence[Split], state_counts: Sequence[int]) -> list[list[Task]]:
        """Return the fits, by split and then by state count."""
        tasks = iter(self.template._fit_likelihoods([s.training for s in splits], state_counts, self._em))
        return [[next(tasks) for _ in state_counts] for _ in splits]

    def fit_mixture(self, task: Task) -> Task:
        """Return `task` refitted with states that are independent from step to step.

        It describes a skewed or heavy-tailed distribution as well as `task` does, but has no regimes.
        """
        em = self._em._replace(prior=ChainPrior(0, is_mixture=True))
        chain, emission, posterior, _ = task.fit
        return em.run([Task(task.likelihood, Fit(em.prior.update(chain, posterior), emission, posterior))])[0]

    def score(self, splits: Sequence[Split], fits: Sequence[list[Task]]) -> list[np.ndarray]:
        """Return `Task.rescale_log_likelihood` as (fit, held-out dataset, 2), for each split and its fits."""
        pairs = list(zip(splits, fits, strict=True))
        starts = [Task(data, task.fit) for split, tasks in pairs for task in tasks for data in split.held_out]
        inferred = iter(self._em.infer(starts))
        return [
            np.array(
                [[next(inferred).rescale_log_likelihood(s.log_scales) for _ in s.held_out] for _ in tasks]
            )
            for s, tasks in pairs
        ]
