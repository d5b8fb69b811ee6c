"""What the hidden Markov model and the switching linear dynamical system have in common."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Backend
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.formatting import format_count
from workbench.core.model import Model
from workbench.core.progress import SILENT, Progress
from workbench.core.recording import get_valid_step_mask
from workbench.core.validation import validate_integers, validate_size
from workbench.evaluation.scaling import Standardizer
from workbench.inference.hmm import find_viterbi_paths, sample_paths
from workbench.kalman.poisson.counts import is_spike_counts, validate_counts
from workbench.kalman.sequences import Sequences, to_sequences, validate_inputs
from workbench.switching.batching import index_models
from workbench.switching.em import EM, Fit, Task
from workbench.switching.likelihood import ChainPrior, Likelihood, MarkovChain, StatePosterior

OBSERVATIONS = ("auto", "gaussian", "poisson")
MAX_CHANNELS = 1000
SIGNAL_AXES = ("trial", "time", "channel")
MIN_STEPS_PER_STATE = 2
_FREQUENCY_COUNT = 128


def to_masked_sequences(data: Any, u: Any = None, *, use_inputs: bool = True) -> Sequences:
    """Return `to_sequences` in float64, with NaN on padding."""
    data = to_sequences(data, u, use_inputs=use_inputs)
    is_valid = get_valid_step_mask(data.trial_lengths, data.y.shape[1])[..., None]
    return replace(data, y=np.where(is_valid, data.y, np.float64("nan")))


def get_signal_units(data: Any) -> str:
    return str(data["signal"].attrs.get("units", "")) if isinstance(data, xr.Dataset) else ""


class SwitchingModel(Model):
    """The base class of `HMM` and `SwitchingLDS`, whose discrete state follows a Markov chain.

    Every method takes `data` as a recording, an array (trial, time, channel) or (time, channel), or a list of
    trials, with NaN for missing values. `u` gives inputs in the same layout, in place of a recording's.

    Attributes
    ----------
    chain : MarkovChain
        The ``initial`` state probabilities and the ``transition`` matrix, whose rows sum to 1.
    emission : tuple of numpy.ndarray
        Each state's parameters, for z-scored inputs and z-scored Gaussian channels. States are numbered from
        the most occupied.
    history : numpy.ndarray
        The EM objective at the start and after each iteration.
    converged : bool
        Whether EM met its tolerance.
    is_poisson : bool
        Whether the observations are Poisson.
    """

    _emission_axes: ClassVar[dict[str, tuple[str, ...]]]
    chain: MarkovChain
    emission: Any

    def __init__(
        self, states: int, observations: str, stickiness: float, restarts: int, iterations: int,
        tolerance: float, seed: int,
    ) -> None:  # fmt: skip
        validate_integers(1, states=states, restarts=restarts)
        validate_integers(0, iterations=iterations, seed=seed)
        if observations not in OBSERVATIONS:
            raise make_choice_error("observations", observations, OBSERVATIONS)
        for name, value in {"stickiness": stickiness, "tolerance": tolerance}.items():
            if not 0 <= value < np.inf:
                raise WorkbenchError(f"{name}={value!r} must be a finite number, at least 0")
        self.states, self.observations, self.restarts, self.seed = states, observations, restarts, seed
        self._em = EM(ChainPrior(stickiness), iterations, tolerance)

    @abstractmethod
    def _build_likelihood(self, data: Sequences) -> Likelihood:
        """Return the likelihood of standardised `data`."""

    @abstractmethod
    def _fit_standardized(self, likelihoods: list[Any], state_counts: Sequence[int], em: EM) -> list[Task]:
        """Initialise the parameters and run `em`, for each likelihood and each state count."""

    @abstractmethod
    def _get_emission_type(self) -> Any:
        """Return the class of `emission`."""

    @abstractmethod
    def _draw_history(
        self, data: Sequences, posterior: StatePosterior, trial: int, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `count` draws of the values at the end of `trial` on which its next step depends."""

    @abstractmethod
    def _draw_initial_history(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` draws of the values that precede a new trial."""

    @abstractmethod
    def _compute_power(self, frequencies: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the spectral density of the z-scores, (state, channel), at each frequency."""

    def uses_poisson(self, data: Sequences, units: str) -> bool:
        """Return whether `fit` would treat `data`, whose signal is in `units`, as Poisson counts."""
        return is_spike_counts(data, units) if self.observations == "auto" else self.observations == "poisson"

    def _standardize(self, data: Sequences) -> Sequences:
        if (count := data.y.shape[2]) != (expected := len(self._scaler.mean)):
            raise WorkbenchError(
                f"the data have {format_count(count, 'channel')}, but the model has {expected}"
            )
        if self.is_poisson:
            validate_counts(data)
        y = np.ascontiguousarray(self._scaler.transform(data.y))
        return Sequences(y, self._standardize_inputs(data.u), data.trial_lengths)

    def _standardize_inputs(self, u: np.ndarray) -> np.ndarray:
        if (count := u.shape[2]) != (expected := len(self._input_scaler.mean)):
            raise WorkbenchError(f"u has {format_count(count, 'input')}, but the model has {expected}")
        return self._input_scaler.transform(u)

    def _validate_fitted(self) -> None:
        if not hasattr(self, "chain"):
            raise WorkbenchError(f"this {type(self).__name__} has no parameters; call fit first")

    def _prepare(self, data: Any, u: Any) -> Sequences:
        self._validate_fitted()
        return to_masked_sequences(self._align(data), u, use_inputs=len(self._input_scaler.mean) > 0)

    def _infer_task(self, data: Sequences) -> Task:
        likelihood = self._build_likelihood(self._standardize(data))
        return self._em.infer([Task(likelihood, index_models(Fit(self.chain, self.emission), None))])[0]

    def fit(self, data: Any, u: Any = None, *, device: str = "cpu", progress: Progress = SILENT) -> Self:
        """Fit the model by EM, and return it.

        Parameters
        ----------
        data, u
            The signal and its inputs.
        device : str, default "cpu"
            ``cuda`` or ``cuda:N`` fits on that GPU, with the restarts as one batch.
        progress : Progress, optional
            Receives the objective as EM proceeds.
        """
        data = self._learn_schema(data)
        units, data = get_signal_units(data), to_masked_sequences(data, u)
        self._learn_scaling(data, self.uses_poisson(data, units))
        em = self._em._replace(
            backend=Backend(device, "float64"),
            report=lambda done, value: progress("Fitting", done, self._em.iterations, value),
        )
        likelihood = self._build_likelihood(self._standardize(data))
        return self._store_fit(self._fit_likelihoods([likelihood], [self.states], em)[0])

    def _learn_scaling(self, data: Sequences, is_poisson: bool) -> None:
        if data.y.shape[2] > MAX_CHANNELS:
            raise WorkbenchError(
                f"the signal has {data.y.shape[2]:,} channels, and the limit is {MAX_CHANNELS:,}; "
                "select some with channels=, or if time is the last axis, say so with dims="
            )
        self._scaler, self.is_poisson = Standardizer.fit(data.y), is_poisson
        if not self._scaler.varies.any():
            raise WorkbenchError("every channel is constant or missing, so there are no states to find")
        if self.is_poisson:  # counts keep their scale, and only a unit that was never observed is dropped
            self._scaler = Standardizer(0 * self._scaler.mean, 1.0 - np.isnan(self._scaler.mean))
        self._input_scaler = Standardizer.fit(
            data.u, get_valid_step_mask(data.trial_lengths, data.u.shape[1])
        )

    def _get_log_scales(self) -> np.ndarray:
        return np.log(self._scaler.scale[self._scaler.varies])

    def _fit_likelihoods(
        self, likelihoods: list[Likelihood], state_counts: Sequence[int], em: EM
    ) -> list[Task]:
        """Return a fit for each likelihood and each state count."""
        state_count = max(state_counts)
        for likelihood in likelihoods:
            if state_count > (limit := likelihood.observed_step_count[0] // MIN_STEPS_PER_STATE):
                raise WorkbenchError(
                    f"states={state_count} is more than the data can support at {MIN_STEPS_PER_STATE} "
                    f"observed steps for each state; choose {limit} or fewer"
                )
            validate_size(
                (likelihood.is_valid.size, 4 * state_count), "the state posterior", advice="reduce states="
            )
        return self._fit_standardized(likelihoods, state_counts, em)

    def _store_fit(self, task: Task) -> Self:
        chain, emission, posterior, _ = index_models(task.fit, 0)
        order = np.argsort(-posterior.probability.sum(axis=(0, 1)), kind="stable")
        self.chain = MarkovChain(chain.initial[order], chain.transition[np.ix_(order, order)])
        by_state = [name for name in emission._fields if self._emission_axes[name][0] == "regime"]
        self.emission = emission._replace(**{name: getattr(emission, name)[order] for name in by_state})
        self.history, self.converged = np.array(task.history), self._em.has_converged(task)
        return self

    def infer(self, data: Any, u: Any = None) -> xr.Dataset:
        """Return the states of a recording, given all of it.

        Returns
        -------
        xarray.Dataset
            ``state`` (trial, time) is the Viterbi path, and -1 on padding. ``state_probability`` is (trial,
            time, regime). A switching LDS also gives ``latent_mean`` (trial, time, latent).
        """
        data = self._prepare(data, u)
        likelihood, fit, _ = self._infer_task(data)
        posterior = index_models(fit.posterior, 0)
        paths = find_viterbi_paths(
            posterior.step_log_likelihood, data.trial_lengths, *map(np.log, self.chain)
        )
        arrays = {"state_probability": ("regime", posterior.probability)}
        if posterior.latents is not None:
            arrays["latent_mean"] = "latent", likelihood.pad_steps(fit.posterior.latents.mean)[0]
        variables: dict[str, Any] = {"state": (("trial", "time"), paths)}
        for name, (axis, values) in arrays.items():
            variables[name] = ("trial", "time", axis), np.where(paths[..., None] < 0, np.nan, values)
        return xr.Dataset(variables, data.get_coords("trial", "time") | {"regime": np.arange(self.states)})

    def predict(self, data: Any, u: Any = None) -> xr.DataArray:
        """Return the expected signal (trial, time, channel), averaged over the states' posterior."""
        data = self._prepare(data, u)
        likelihood, fit, _ = self._infer_task(data)
        expected = self._scaler.inverse_transform(likelihood.predict(fit.emission, fit.posterior)[0])
        expected[~get_valid_step_mask(data.trial_lengths, data.y.shape[1])] = np.nan
        return xr.DataArray(expected, data.get_coords(*SIGNAL_AXES), SIGNAL_AXES, "predicted")

    def compute_log_likelihood(self, data: Any, u: Any = None) -> tuple[float, int]:
        """Return the log-likelihood in nats and the data's units, and the number of values that it covers.

        For a switching LDS, it is the evidence lower bound (ELBO).
        """
        return self._infer_task(self._prepare(data, u)).rescale_log_likelihood(self._get_log_scales())

    def score(self, data: Any, u: Any = None) -> float:
        """Return `compute_log_likelihood` in nats per value."""
        total, value_count = self.compute_log_likelihood(data, u)
        if not value_count:
            raise WorkbenchError("the data have no observed value that the model can score")
        return total / value_count

    def _prepare_future_inputs(self, u: Any, trial_count: int, steps: int, name: str) -> np.ndarray:
        if u is None:
            return np.zeros((trial_count, steps, self._input_scaler.varies.sum()))
        return self._standardize_inputs(validate_inputs(u, np.full(trial_count, steps), steps, name))

    def sample(self, steps: int, trials: int = 1, u: Any = None, seed: int = 0) -> xr.Dataset:
        """Return a simulated recording of `trials` × `steps`, with its true ``state``.

        Without `u`, any inputs are held at their training mean.
        """
        self._validate_fitted()
        validate_integers(1, steps=steps, trials=trials)
        validate_size((trials, steps, len(self._scaler.mean)), "the sample", advice="reduce steps or trials")
        rng, u = np.random.default_rng(seed), self._prepare_future_inputs(u, trials, steps, "u")
        paths = sample_paths(*self.chain, rng.random((trials, steps)))
        y = self.emission.simulate(paths, u, self._draw_initial_history(trials, rng), rng)
        variables = {
            "signal": (SIGNAL_AXES, self._scaler.inverse_transform(y)),
            "state": (SIGNAL_AXES[:2], paths),
        }
        return xr.Dataset(variables, {"channel": self.schema.channels} if self.schema.channels else {})

    def forecast(
        self,
        data: Any,
        steps: int,
        u: Any = None,
        future_u: Any = None,
        *,
        samples: int = 1000,
        seed: int = 0,
    ) -> xr.Dataset:
        """Forecast from the end of each trial, mixing over the state sequences that may follow.

        Parameters
        ----------
        data, u
            The signal so far, and its inputs.
        steps : int
            The number of steps ahead.
        future_u : array_like, optional
            The inputs in those steps. By default, their training mean.
        samples : int, default 1000
            The number of simulated continuations of each trial.
        seed : int, default 0
            The seed of those simulations.

        Returns
        -------
        xarray.Dataset
            ``mean``, and the 90% interval from ``low`` to ``high``, each (trial, horizon, channel); and the
            exact ``state_probability`` (trial, horizon, regime).
        """
        validate_integers(1, steps=steps, samples=samples)
        data, rng = self._prepare(data, u), np.random.default_rng(seed)
        trial_count, _, channel_count = data.y.shape
        validate_size(
            (max(samples, trial_count), steps, channel_count), "the forecast", advice="reduce horizon="
        )
        future_u = self._prepare_future_inputs(future_u, trial_count, steps, "future_u")
        standardized, posterior = (
            self._standardize(data),
            index_models(self._infer_task(data).fit.posterior, 0),
        )
        probability = np.empty((trial_count, steps, self.states))
        current = (
            posterior.probability[np.arange(trial_count), data.trial_lengths - 1] @ self.chain.transition
        )
        current[data.trial_lengths == 0] = self.chain.initial
        for step in range(steps):
            probability[:, step], current = current, current @ self.chain.transition
        summaries = np.empty((3, trial_count, steps, channel_count))
        for trial in range(trial_count):
            paths = sample_paths(probability[trial, 0], self.chain.transition, rng.random((samples, steps)))
            history = self._draw_history(standardized, posterior, trial, samples, rng)
            y = self.emission.simulate(paths, np.tile(future_u[trial], (samples, 1, 1)), history, rng)
            bounds = np.quantile(y, [0.05, 0.95], axis=0, method="inverted_cdf")
            summaries[:, trial] = self._scaler.inverse_transform(np.array([y.mean(axis=0), *bounds]))
        axes = ("trial", "horizon", "channel")
        variables = {name: (axes, x) for name, x in zip(("mean", "low", "high"), summaries, strict=True)}
        coords = {"horizon": np.arange(1, steps + 1), "regime": np.arange(self.states)}
        return xr.Dataset(
            variables | {"state_probability": (("trial", "horizon", "regime"), probability)},
            data.get_coords("trial", "channel") | coords,
        )

    def compute_spectra(self) -> xr.DataArray:
        """Return the one-sided power spectral density (regime, frequency, channel) of each state's dynamics.

        Frequencies are in cycles per unit of the training data's time, or per step. The observations must be
        Gaussian.
        """
        self._validate_fitted()
        if self.is_poisson:
            raise WorkbenchError("observations=poisson gives rates, and no spectra")
        frequencies = np.linspace(0, 0.5, _FREQUENCY_COUNT + 1)[1:]
        interval, time_units = self.schema.sampling_interval or 1.0, self.schema.time_units or "steps"
        power = np.zeros((self.states, len(frequencies), len(self._scaler.scale)))
        power[..., self._scaler.varies] = np.stack(list(self._compute_power(frequencies)), axis=1)
        units = "Hz" if time_units == "s" else f"cycles per {time_units.removesuffix('s')}"
        coords = {"frequency": ("frequency", frequencies / interval, {"units": units})}
        power *= 2 * interval * self._scaler.scale**2
        return xr.DataArray(power, coords, ("regime", "frequency", "channel"), "spectrum")

    def _serialize(self) -> xr.Dataset:
        self._validate_fitted()
        variables: dict[str, Any] = {
            "initial_probability": ("regime", self.chain.initial),
            "transition": (("regime", "next_regime"), self.chain.transition),
            "objective": ("iteration", self.history, {"units": "nats"}),
            "converged": int(self.converged),
        }
        for axis, scaler in {"channel": self._scaler, "model_input": self._input_scaler}.items():
            variables |= {f"{axis}_{name}": (axis, values) for name, values in scaler._asdict().items()}
        variables |= {name: (self._emission_axes[name], x) for name, x in self.emission._asdict().items()}
        parameters = self.get_params() | {"observations": "poisson" if self.is_poisson else "gaussian"}
        return xr.Dataset(
            variables, attrs={"model_parameters": json.dumps(parameters, default=np.generic.item)}
        )

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        model = cls(**json.loads(dataset.attrs["model_parameters"]))
        model.is_poisson = model.observations == "poisson"
        model.chain = MarkovChain(dataset["initial_probability"].values, dataset["transition"].values)
        model.history, model.converged = dataset["objective"].values, bool(dataset["converged"])
        model._scaler, model._input_scaler = (
            Standardizer(dataset[f"{axis}_mean"].values, dataset[f"{axis}_scale"].values)
            for axis in ("channel", "model_input")
        )
        emission_type = model._get_emission_type()
        model.emission = emission_type(*(dataset[name].values for name in emission_type._fields))
        return model
