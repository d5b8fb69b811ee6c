"""The linear-Gaussian state-space model."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.model import Model
from workbench.core.progress import SILENT, Progress
from workbench.core.validation import validate_covariance, validate_integers, validate_shape
from workbench.inference.smoother import Posterior
from workbench.kalman import fitting, simulation
from workbench.kalman.batches import Task, map_tasks, select_backend
from workbench.kalman.datasets import label_states
from workbench.kalman.em import get_free_parameters
from workbench.kalman.forecasting import compute_forecast
from workbench.kalman.imputation import compute_expected_signal
from workbench.kalman.labels import align_inputs, read_schema, restrict_schema
from workbench.kalman.parameters import PARAMETER_AXES, Parameters
from workbench.kalman.sequences import Sequences, to_sequences


class Gaussian(NamedTuple):
    """A Gaussian distribution over the state, or a stack of them.

    Parameters
    ----------
    mean : numpy.ndarray
        The mean, (..., state).
    cov : numpy.ndarray
        The covariance, (..., state, state).
    """

    mean: np.ndarray
    cov: np.ndarray


class StateSpace(Parameters, Model):
    """A linear-Gaussian state-space model, or linear dynamical system.

    The model is::

        x[0]   ~ N(m0, P0)
        x[t+1] = A x[t] + B u[t] + b + N(0, Q)
        y[t]   = C x[t] + D u[t] + d + N(0, R)

    A covariance may be a matrix, its diagonal or a scalar. A leading time axis makes a parameter vary.

    Observations ``y`` are a recording, a pandas object indexed by time, a list of trials, or an array of
    shape (time), (time, channel) or (trial, time, channel). NaN is missing. Inputs ``u`` are shaped
    likewise, and default to the recording's. Named channels and inputs are matched to ``schema`` by name.

    Parameters
    ----------
    A, C : array_like
        The transition matrix (state, state) and the emission matrix (channel, state).
    Q, R : array_like
        The covariances of the process noise and of the observation noise. ``R`` must be positive definite.
    m0 : array_like, optional
        The initial state's mean, (state,). By default, 0.
    P0 : array_like or "diffuse", default "diffuse"
        The initial state's covariance, or a flat prior.
    B, D : array_like, optional
        The input matrices, (state, input) and (channel, input).
    b, d : array_like, optional
        The biases, (state,) and (channel,).
    schema : RecordingSchema, optional
        The names of the channels and inputs, and the sampling interval. Fitting sets it.

    Attributes
    ----------
    states, channels, inputs : int
        The dimensions of ``x``, ``y`` and ``u``.
    observations : {"gaussian", "poisson"}
        The observation model. It is ``poisson`` for the subclass `PoissonStateSpace`.
    history : numpy.ndarray
        After a fit, the log-likelihood in nats at the start and after each iteration.
    """

    history = np.empty(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(states={self.states}, channels={self.channels}, inputs={self.inputs})"

    def replace(self, **changes: Any) -> "StateSpace":
        """Return a copy with some parameters changed.

        Parameters
        ----------
        **changes
            Arguments of `StateSpace`.

        Returns
        -------
        StateSpace
            The copy. It keeps the names of the channels and of the inputs, unless their number changes.
        """
        return StateSpace(**({name: getattr(self, name) for name in (*PARAMETER_AXES, "schema")} | changes))

    @classmethod
    def random(cls, states: int = 4, channels: int = 4, inputs: int = 0, seed: int = 0) -> "StateSpace":
        """Return a random stable model of damped oscillations, with states of unit variance.

        Parameters
        ----------
        states, channels, inputs : int
            The dimensions of ``x``, ``y`` and ``u``.
        seed : int, default 0
            The random seed.

        Returns
        -------
        StateSpace
            The model.
        """
        validate_integers(1, states=states, channels=channels)
        validate_integers(0, inputs=inputs, seed=seed)
        return cls(**simulation.draw_parameters(states, channels, inputs, seed))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Rebuild a stored model.

        Parameters
        ----------
        dataset : xarray.Dataset
            The output of ``to_dataset``, or a result of the Kalman or planning study.

        Returns
        -------
        StateSpace
            The model, with its channel names and sampling interval. It is a `PoissonStateSpace` if the
            stored model has Poisson observations.
        """
        if cls is StateSpace and "C" in dataset and dataset["C"].attrs.get("observations") == "poisson":
            from workbench.kalman.poisson.model import PoissonStateSpace  # it imports this module

            return PoissonStateSpace.from_dataset(dataset)  # type: ignore[return-value]
        model = super().from_dataset(dataset)
        model.schema = restrict_schema(read_schema(dataset), model.channels, model.inputs)
        return model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | {"schema": self.schema}

    def filter(self, y: Any, u: Any = None) -> xr.Dataset:
        """Run the Kalman filter, which infers each state from the observations up to its step.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.

        Returns
        -------
        xarray.Dataset
            ``state_mean`` (trial, time, state), ``state_cov`` (trial, time, state, state_column), and
            ``loglik`` in nats, summed over trials.
        """
        data = self._prepare_data(y, u)
        return label_states(data, *self.infer_posterior(data, smooth=False))

    def smooth(self, y: Any, u: Any = None, *, device: str = "cpu") -> xr.Dataset:
        """Run the Kalman smoother, which infers each state from its whole trial.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.
        device : str, default "cpu"
            As in `fit`.

        Returns
        -------
        xarray.Dataset
            ``state_mean`` (trial, time, state), ``state_cov`` (trial, time, state, state_column), and
            ``loglik`` in nats, summed over trials.
        """
        data = self._prepare_data(y, u)
        backend = select_backend(device, data, self.states, iterations=0)
        return label_states(data, *map_tasks(fitting.smooth_batch, [Task(self, data)], backend)[0])

    def loglik(self, y: Any, u: Any = None) -> float:
        """Return the log-likelihood of the observed values.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.

        Returns
        -------
        float
            In nats, summed over trials.
        """
        return self.infer_posterior(self._prepare_data(y, u), smooth=False)[1]

    def score(self, y: Any, u: Any = None) -> float:
        """Return the log-likelihood per observed value.

        Channels whose row of ``C`` is zero, such as those that were constant in training, are not scored.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.

        Returns
        -------
        float
            In nats per value, for data in their own units. Higher is better.
        """
        data = self._prepare_data(y, u)
        is_modelled = self.get_with_time_axis("C").any(axis=(0, 2))
        if not is_modelled.all():
            data = Sequences(np.where(is_modelled, data.y, np.nan), data.u, data.trial_lengths)
        if not (observed_count := data.count_observed_values()):
            raise WorkbenchError("there are no data to score: every value of the model's channels is missing")
        return self.loglik(data) / observed_count

    def predict(self, y: Any, u: Any = None) -> xr.DataArray:
        """Return the expected signal, given every value that is not NaN.

        Observed values are denoised to the smoothed ``C x + D u + d``, and missing values are imputed.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.

        Returns
        -------
        xarray.DataArray
            (trial, time, channel) in the data's units, for the model's channels. Padding is NaN.
        """
        data, axes = self._prepare_data(y, u), ("trial", "time", "channel")
        mean = self.compute_expected_signal(data, self.infer_posterior(data, smooth=True)[0])
        mean[~data.mask.is_valid] = np.nan
        coords = ({"channel": self.schema.channels} if self.schema.channels else {}) | data.get_coords(*axes)
        return xr.DataArray(mean, coords, axes, "signal")

    def forecast(
        self, y: Any, u: Any = None, *, steps: int = 20, future_u: Any = None, full_cov: bool = True
    ) -> xr.Dataset:
        """Forecast the states and observations after each trial's end.

        Time-varying parameters must extend through the forecast.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.
        steps : int, default 20
            The number of steps to forecast.
        future_u : array_like, optional
            (steps, input) or (trial, steps, input). A model with inputs requires it.
        full_cov : bool, default True
            Whether to return ``observation_cov``, which is large for many channels.

        Returns
        -------
        xarray.Dataset
            ``state_mean``, ``state_cov``, ``observation_mean``, ``observation_sd`` and ``observation_cov``,
            by trial and by ``horizon`` from 1.
        """
        validate_integers(1, steps=steps)
        past = self._prepare_data(y, u, allow_extra_steps=True)
        return compute_forecast(self, past, steps, future_u, full_cov)

    def fit(
        self, y: Any, u: Any = None, *, iterations: int = 50, fixed: Iterable[str] = (),
        tolerance: float = 1e-7, min_noise: Any = 0.0, progress: Progress = SILENT, stage: str = "EM",
        device: str = "cpu",
    ) -> "StateSpace":  # fmt: skip
        """Run EM from this model, which is unchanged. A diagonal ``R`` stays diagonal.

        Parameters
        ----------
        y, u : recording or array_like
            The observations and the inputs; see `StateSpace`.
        iterations : int, default 50
            The maximum number of iterations.
        fixed : iterable of str, optional
            The parameters to hold fixed. Time-varying parameters always are.
        tolerance : float, default 1e-7
            EM stops when an iteration gains less than this, in nats per observed value.
        min_noise : float or array_like, default 0
            A lower bound on each channel's noise variance, where the initial ``R`` satisfies it.
        progress : Progress, optional
            Receives each iteration, and stores checkpoints.
        stage : str, default "EM"
            The name of this fit in ``progress``.
        device : str, default "cpu"
            ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for a GPU only if the work is large. A model that a GPU
            cannot solve accurately runs on the CPU.

        Returns
        -------
        StateSpace
            The fitted model, whose ``history`` holds the log-likelihoods.
        """
        validate_integers(0, iterations=iterations)
        task = Task(self, self._prepare_data(y, u), stage, get_free_parameters(self, fixed), min_noise)
        backend = select_backend(device, task.data, self.states, iterations)
        return fitting.fit_gaussian_models(
            [task], backend, iterations=iterations, tolerance=tolerance, progress=progress
        )[0]

    def sample(self, steps: int, u: Any = None, *, trials: int | None = None, seed: int = 0) -> xr.Dataset:
        """Simulate a recording.

        Parameters
        ----------
        steps : int
            The length of each trial.
        u : array_like, optional
            The inputs, (steps, input) or (trial, steps, input). By default, 0.
        trials : int, optional
            The number of trials. By default, that of ``u``, or 1.
        seed : int, default 0
            The random seed.

        Returns
        -------
        xarray.Dataset
            ``signal`` (trial, time, channel), the true ``latent`` states, and any ``inputs``.
        """
        return simulation.sample_recording(self, steps, u, trials, seed)

    def step(self, mean: Any, cov: Any, u: Any = None, *, t: int = 0) -> Gaussian:
        """Predict the state one step ahead.

        Parameters
        ----------
        mean, cov : array_like
            The state's mean (state,) and covariance (state, state) at step ``t``.
        u : array_like, optional
            The input at step ``t``, (input,).
        t : int, default 0
            The current step, for time-varying parameters.

        Returns
        -------
        Gaussian
            The state at step ``t + 1``.
        """
        trajectory = self.rollout(mean, cov, [u], t=t)
        return Gaussian(trajectory.mean[0], trajectory.cov[0])

    def rollout(self, mean: Any, cov: Any, actions: Any, *, t: int = 0) -> Gaussian:
        """Predict the state over a sequence of inputs.

        Parameters
        ----------
        mean, cov : array_like
            The state's mean (state,) and covariance (state, state) at step ``t``.
        actions : array_like or int
            The inputs, (step, input), or a number of steps for a model without inputs.
        t : int, default 0
            The current step, for time-varying parameters.

        Returns
        -------
        Gaussian
            The means (step, state) and covariances (step, state, state) after each step.
        """
        actions = align_inputs(actions, self.schema)
        actions = np.asarray(actions) if hasattr(actions, "to_numpy") else actions
        rows = list(actions) if np.iterable(actions) else None
        validate_integers(1, actions=actions if rows is None else len(rows))
        validate_integers(0, t=t)
        mean, cov = validate_shape(mean, "mean", (self.states,)), validate_covariance(cov, "cov", self.states)
        u = np.array([self.validate_input(row) for row in rows or [None] * actions])
        return Gaussian(self.propagate_mean(mean, u, t), self.propagate_covariance(cov, len(u), t))

    def compute_expected_signal(self, data: Sequences, posterior: Posterior) -> np.ndarray:
        """Return the expected signal (trial, time, channel) under the smoothed ``posterior`` of ``data``."""
        return compute_expected_signal(self, data, posterior)

    def draw_observations(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return random observations (trial, time, channel), given ``C x + D u + d`` as ``mean``."""
        return mean + simulation.draw_noise(self, "R", len(mean), mean.shape[1], rng)

    def _serialize(self) -> xr.Dataset:
        arrays = self.get_arrays().items()
        return xr.Dataset({name: (("time", *PARAMETER_AXES[name])[-a.ndim :], a) for name, a in arrays})

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        if missing := [name for name in "ACQR" if name not in dataset]:
            raise WorkbenchError(f"this dataset holds no state-space model: it lacks {', '.join(missing)}")
        arrays: dict[str, Any] = {name: dataset[name].values for name in PARAMETER_AXES if name in dataset}
        return cls(**arrays)

    def _prepare_data(self, y: Any, u: Any, *, allow_extra_steps: bool = False) -> Sequences:
        data = to_sequences(self._align(y), align_inputs(u, self.schema), use_inputs=bool(self.inputs))
        self.validate_data(data, allow_extra_steps=allow_extra_steps)
        return data
