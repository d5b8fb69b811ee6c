"""The hidden Markov model (HMM), with Gaussian, autoregressive or Poisson emissions."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integers
from workbench.evaluation.baselines import forecast_persistence
from workbench.kalman.sequences import Sequences
from workbench.switching.em import EM, Task
from workbench.switching.gaussian import GaussianLikelihood
from workbench.switching.initialization import fit_with_restarts
from workbench.switching.likelihood import StatePosterior
from workbench.switching.model import SwitchingModel
from workbench.switching.poisson import PoissonEmission, PoissonLikelihood
from workbench.switching.regression import GaussianEmission

MAX_LAGGED_VALUES = 2000


class HMM(SwitchingModel):
    """A hidden Markov model, fitted by exact EM.

    Parameters
    ----------
    states : int, default 2
        The number of discrete states.
    observations : {"auto", "gaussian", "poisson"}, default "auto"
        ``auto`` takes Poisson for spike counts, unless `lags` is positive.
    lags : int, default 0
        With a positive value, each state is a vector autoregression of this order (an AR-HMM).
    stickiness : float, default 5
        The number of self-transitions that the prior adds to each state.
    restarts : int, default 4
        The number of starting points. The best after a few iterations is continued.
    iterations : int, default 200
        The maximum number of EM iterations.
    tolerance : float, default 1e-5
        EM stops when an iteration gains less than this, in nats per value, or per spike if those are fewer.
    seed : int, default 0
        The seed of the starting points.
    """

    _emission_axes: ClassVar = {
        "weights": ("regime", "modelled", "regressor"),
        "covariance": ("regime", "modelled", "other_modelled"),
    }

    def __init__(
        self, states: int = 2, observations: str = "auto", lags: int = 0, *, stickiness: float = 5.0,
        restarts: int = 4, iterations: int = 200, tolerance: float = 1e-5, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(states, observations, stickiness, restarts, iterations, tolerance, seed)
        validate_integers(0, lags=lags)
        if lags and observations == "poisson":
            raise WorkbenchError(
                "observations=poisson has no autoregressive HMM; for counts, use the switching LDS"
            )
        self.lags = lags

    def uses_poisson(self, data: Sequences, units: str) -> bool:
        """Return whether `fit` would treat `data`, whose signal is in `units`, as Poisson counts."""
        return not self.lags and super().uses_poisson(data, units)

    def _build_likelihood(self, data: Sequences) -> GaussianLikelihood | PoissonLikelihood:
        if (count := self.lags * data.y.shape[2]) > MAX_LAGGED_VALUES:
            raise WorkbenchError(
                f"lags={self.lags} of {data.y.shape[2]} channels gives {count:,} regressors, and the limit "
                f"is {MAX_LAGGED_VALUES:,}; reduce lags, or use the switching LDS"
            )
        if self.is_poisson:
            return PoissonLikelihood.from_sequences(data)
        return GaussianLikelihood.from_sequences(data, self.lags)

    def _fit_standardized(self, likelihoods: list[Any], state_counts: Sequence[int], em: EM) -> list[Task]:
        if (count := min(likelihood.is_used.sum() for likelihood in likelihoods)) <= max(state_counts):
            raise WorkbenchError(
                f"lags={self.lags} leaves {count} steps whose lags are observed, too few for "
                f"{max(state_counts)} states; reduce lags"
            )
        likelihoods = [likelihood.add_prior() for likelihood in likelihoods]
        return fit_with_restarts(likelihoods, state_counts, em, self.restarts, self.seed)

    def _get_emission_type(self) -> Any:
        return PoissonEmission if self.is_poisson else GaussianEmission

    def _draw_history(
        self, data: Sequences, posterior: StatePosterior, trial: int, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        history = self._draw_initial_history(count, rng)
        latest = forecast_persistence(data.y[[trial], : data.trial_lengths[trial]])[0, ::-1][: self.lags]
        history[:, : len(latest)] = latest
        return history

    def _draw_initial_history(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((count, self.lags, self.emission.weights.shape[1]))

    def _compute_power(self, frequencies: np.ndarray) -> Iterator[np.ndarray]:
        for factor in self.emission.compute_spectral_factors(frequencies, self.lags):
            yield np.vecdot(factor, factor).real
