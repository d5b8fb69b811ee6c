"""The Markov chain of discrete states, and the interface of the emissions that depend on it.

Every array has a leading model axis, and is a NumPy array or a torch tensor. A model with fewer states than
its batch has probability 0 on the others.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.recording import get_valid_step_mask
from workbench.inference.batched_hmm import count_device_values, smooth_hidden_states
from workbench.inference.dense import make_identity
from workbench.kalman.sequences import Sequences

_TRANSITION_PSEUDO_COUNT = 1.0  # in each row, divided equally among the next states


class MarkovChain(NamedTuple):
    initial: Array  # (model, state)
    transition: Array  # (model, state, next state)

    @property
    def state_mask(self) -> Array:
        """1 for a model's own states and 0 for padding, as (model, state)."""
        return get_namespace(self.initial).sign(self.initial)


class StatePosterior(NamedTuple):
    probability: Array  # (model, trial, time, state); 0 on padding
    transition_counts: Array = None  # (model, state, next state)
    log_likelihood: Array = None  # (model,); with continuous latents, its lower bound
    step_log_likelihood: Array = None  # (model, trial, time, state)
    latents: Any = None  # the posterior of the continuous latents, if the model has them


class ChainPrior(NamedTuple):
    """A Dirichlet prior with `stickiness` extra self-transitions. A mixture's steps are independent."""

    stickiness: float
    is_mixture: bool = False

    def _build_pseudo_counts(self, mask: Array) -> Array:
        share = _TRANSITION_PSEUDO_COUNT / mask.sum(axis=1)[:, None, None]
        return mask[:, :, None] * mask[:, None] * (share + self.stickiness * make_identity(mask))

    def update(self, chain: MarkovChain, posterior: StatePosterior) -> MarkovChain:
        mask = chain.state_mask
        transition = posterior.transition_counts + self._build_pseudo_counts(mask)
        initial = (posterior.probability[:, :, 0].sum(axis=1) + 1) * mask
        if self.is_mixture:
            initial = initial + transition.sum(axis=1)
            transition = mask[:, :, None] * initial[:, None]
        row_totals = transition.sum(axis=2) + (1 - mask)
        return MarkovChain(initial / initial.sum(axis=1)[:, None], transition / row_totals[..., None])

    def compute_log_density(self, chain: MarkovChain) -> Array:
        xp, pseudo_counts = get_namespace(chain.initial), self._build_pseudo_counts(chain.state_mask)
        log_initial, log_transition = (xp.log(p + (p == 0)) for p in chain)
        return log_initial.sum(axis=1) + (pseudo_counts * log_transition).sum(axis=(1, 2))


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """One family of emissions, bound to standardised data. `emission` is the family's parameters.

    Zeros must be valid padding for every field, so that datasets of different sizes can share a batch.
    """

    max_sweeps: ClassVar[int] = 0  # the repetitions that an E step without a previous posterior may need

    is_valid: Array  # (model, trial, time); false on padding
    observed_step_count: Array  # (model,): the steps with any observed value
    value_counts: Array  # (model, channel): the number of values that the likelihood scores
    sample_size: Array  # (model,): the unit of the convergence tolerance

    @staticmethod
    def describe_steps(data: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """Return `is_valid` and `observed_step_count` of one dataset, whose padding is NaN."""
        is_valid = get_valid_step_mask(data.trial_lengths, data.y.shape[1])
        return is_valid[None], np.array([np.count_nonzero(~np.isnan(data.y).all(axis=2))])

    @abstractmethod
    def infer(self, chain: MarkovChain, emission: Any, previous: StatePosterior | None) -> StatePosterior:
        """Run the E step. A variational one starts from `previous`."""

    @abstractmethod
    def update(self, emission: Any, posterior: StatePosterior) -> Any:
        """Return the emission after the M step."""

    @abstractmethod
    def compute_log_prior(self, emission: Any, state_mask: Array) -> Array:
        """Return the log prior density of each model's `emission`, up to a constant."""

    @abstractmethod
    def predict(self, emission: Any, posterior: StatePosterior) -> np.ndarray:
        """Return the expected signal, (model, trial, time, channel)."""

    @abstractmethod
    def count_step_values(self, state_count: int) -> int:
        """Return the approximate number of floats that an iteration on a device needs for each step."""

    def add_prior(self) -> Self:
        """Return this likelihood of one dataset with the prior that fitting needs, and inference does not."""
        return self

    def initialize_posterior(self, chain: MarkovChain, emission: Any) -> StatePosterior | None:
        """Return the start of a variational E step, for one model on the host."""
        return None

    def estimate_device_bytes(self, state_count: int) -> int:
        hmm_values = count_device_values(self.is_valid.shape[2], state_count)
        return int(8 * self.is_valid.size * (self.count_step_values(state_count) + 3 * hmm_values))

    def smooth_states(
        self, chain: MarkovChain, densities: Array, log_constant: Array = 0.0
    ) -> StatePosterior:
        """Return the state posterior, given each step's log-likelihood as (model, trial × time, state)."""
        densities = densities.reshape(*self.is_valid.shape, densities.shape[-1])
        with np.errstate(divide="ignore"):
            log_initial, log_transition = map(get_namespace(densities).log, chain)
        probability, counts, log_normaliser = smooth_hidden_states(
            densities[:, :, :, None], self.is_valid, log_initial, log_transition[:, None]
        )
        return StatePosterior(probability[:, :, :, 0], counts[:, 0], log_normaliser + log_constant, densities)

    def crop_posterior(self, posterior: StatePosterior, state_count: int) -> StatePosterior:
        """Return the `posterior` of this dataset without the padding that its batch added."""
        (_, trial_count, step_count), states = self.is_valid.shape, slice(state_count)
        return posterior._replace(
            probability=posterior.probability[:, :trial_count, :step_count, states].copy(),
            transition_counts=posterior.transition_counts[:, states, states],
            step_log_likelihood=posterior.step_log_likelihood[:, :trial_count, :step_count, states].copy(),
        )
