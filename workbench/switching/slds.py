"""The switching linear dynamical system (SLDS), with Gaussian or Poisson observations."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integers
from workbench.inference.trajectories import factor_covariance
from workbench.kalman.sequences import Sequences
from workbench.switching.em import EM, Fit, Task
from workbench.switching.initialization import fit_with_restarts
from workbench.switching.likelihood import StatePosterior
from workbench.switching.model import SwitchingModel
from workbench.switching.variational import ONE_STATE, LatentEmission, LatentLikelihood

_WARM_UP_ITERATIONS = 15  # of each stage of the initialisation


def _start_one_state(likelihood: LatentLikelihood) -> Task:
    posterior = likelihood.make_one_state_posterior(
        likelihood.readout.estimate_latents(likelihood.latent_count)
    )
    readout_parameters = likelihood.readout.initialize(posterior.latents)
    emission = LatentEmission(*likelihood.update_dynamics(posterior), *readout_parameters)
    return Task(likelihood, Fit(ONE_STATE, emission, posterior))


def _start_from_hmm(one_state: Task, hmm: Task) -> Task:
    posterior = hmm.fit.posterior._replace(latents=one_state.fit.posterior.latents)
    emission = one_state.likelihood.update(one_state.fit.emission, posterior)
    return Task(one_state.likelihood, Fit(hmm.fit.chain, emission, posterior))


def _select_better_posterior(task: Task, inferred: Task) -> Task:
    gain = inferred.fit.posterior.log_likelihood - task.fit.posterior.log_likelihood
    fit = inferred.fit._replace(objective=task.fit.objective + gain)
    return task._replace(fit=fit) if gain > 0 else task


class SwitchingLDS(SwitchingModel):
    """A linear dynamical system whose dynamics depend on a discrete state, fitted by variational EM.

    Parameters
    ----------
    states : int, default 2
        The number of discrete states.
    observations : {"auto", "gaussian", "poisson"}, default "auto"
        ``auto`` takes Poisson for spike counts.
    latents : int, default 4
        The number of continuous latents. With fewer channels, their number is used.
    stickiness, restarts, iterations, tolerance, seed
        As for `HMM`.
    """

    _emission_axes: ClassVar = {
        "weights": ("regime", "latent", "regressor"),
        "covariance": ("regime", "latent", "other_latent"),
        "loadings": ("modelled", "offset_and_latent"),
        "noise": ("gaussian_channel",),
    }

    def __init__(
        self, states: int = 2, observations: str = "auto", latents: int = 4, *, stickiness: float = 5.0,
        restarts: int = 4, iterations: int = 200, tolerance: float = 1e-5, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(states, observations, stickiness, restarts, iterations, tolerance, seed)
        validate_integers(1, latents=latents)
        self.latents = latents

    def _build_likelihood(self, data: Sequences) -> LatentLikelihood:
        return LatentLikelihood.from_sequences(data, min(self.latents, data.y.shape[2]), self.is_poisson)

    def _fit_standardized(self, likelihoods: list[Any], state_counts: Sequence[int], em: EM) -> list[Task]:
        """Start from a one-state model, and from an autoregressive HMM on that model's latents."""
        if (count := min(np.count_nonzero(likelihood.time) for likelihood in likelihoods)) <= max(
            state_counts
        ):
            raise WorkbenchError(
                f"the trials have {count} pairs of consecutive steps, too few for the dynamics of "
                f"states={max(state_counts)}; use longer trials, or an HMM"
            )
        warm_up = em._replace(iterations=min(em.iterations, _WARM_UP_ITERATIONS))
        one_state_tasks = warm_up.run(
            [_start_one_state(likelihood.add_prior()) for likelihood in likelihoods]
        )
        switching_counts = [count for count in state_counts if count > 1]
        autoregressions = [
            task.likelihood.build_autoregression(task.fit.posterior.latents) for task in one_state_tasks
        ]
        hmms = fit_with_restarts(autoregressions, switching_counts, warm_up, self.restarts, self.seed)
        parents = [task for task in one_state_tasks for _ in switching_counts]
        tasks = warm_up.run(list(map(_start_from_hmm, parents, hmms)))
        # q(z) stays near its start, so it is inferred afresh now that the parameters are better.
        improved = map(_select_better_posterior, tasks, em.infer(tasks))
        return em.run(
            [task if count == 1 else next(improved) for task, count in product(one_state_tasks, state_counts)]
        )

    def _get_emission_type(self) -> Any:
        return LatentEmission

    def _draw_history(
        self, data: Sequences, posterior: StatePosterior, trial: int, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        draws, last_step = self._draw_initial_history(count, rng), data.trial_lengths[: trial + 1].sum() - 1
        if not data.trial_lengths[trial]:
            return draws
        return (
            posterior.latents.mean[last_step] + draws @ factor_covariance(posterior.latents.cov[last_step]).T
        )

    def _draw_initial_history(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, 1, self.emission.weights.shape[1]))

    def _compute_power(self, frequencies: np.ndarray) -> Iterator[np.ndarray]:
        for latent_factor in self.emission.dynamics.compute_spectral_factors(frequencies, 1):
            factor = self.emission.loadings[:, 1:] @ latent_factor
            yield np.vecdot(factor, factor).real + self.emission.noise
