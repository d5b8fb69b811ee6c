"""The linear dynamical system with Poisson observations."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.schema import RecordingSchema
from workbench.core.validation import to_float_array, validate_integers, validate_shape
from workbench.inference.poisson import MAX_LOG_RATE, Emission, ExpectedCounts, Sites, infer_in_batches
from workbench.inference.poisson_filter import filter_counts
from workbench.inference.smoother import EXACT_TOLERANCE, GaussianChain, Posterior
from workbench.inference.trials import Trials
from workbench.kalman.batches import (
    CPU,
    DEFAULT_PRIOR_PRECISION,
    Task,
    get_padded_arrays,
    map_tasks,
    select_backend,
)
from workbench.kalman.datasets import label_states
from workbench.kalman.em import get_free_parameters
from workbench.kalman.model import StateSpace
from workbench.kalman.parameters import PARAMETER_AXES
from workbench.kalman.poisson.counts import CountSums, to_counts, validate_counts
from workbench.kalman.poisson.distribution import CountDistribution
from workbench.kalman.poisson.em import fit_poisson_models, smooth_batch, smooth_counts
from workbench.kalman.poisson.readout import Readout, build_features
from workbench.kalman.sequences import Sequences

_EMISSION_NAMES = frozenset(Emission._fields)
_EMPTY_SCHEMA = RecordingSchema()


class PoissonStateSpace(StateSpace):
    """A linear dynamical system with Poisson observations, for spike counts.

    The model is::

        x[0]   ~ N(m0, P0)
        x[t+1] = A x[t] + B u[t] + b + N(0, Q)
        y[t]   ~ Poisson(exp(C x[t] + D u[t] + d))

    It has the methods of `StateSpace`. Its posterior is a Gaussian approximation, and its log-likelihoods
    are evidence lower bounds (ELBOs). No parameter may vary in time.

    Parameters
    ----------
    A, C, Q, m0, B, D, b, d, schema
        As in `StateSpace`. ``Q`` must be positive definite. An omitted ``B``, ``D``, ``b`` or ``d`` is 0.
    P0 : array_like, default 1
        The initial state's covariance, which must be positive definite.
    R : array_like, optional
        Each unit's mean count, which is its mean noise variance and sets the posterior's covariance.
        By default, the mean for states of unit variance. Fitting sets it.
    max_counts : array_like, optional
        Each unit's outlier threshold, (channel,). Observed and expected counts are clipped to it.
    readout : Readout, optional
        A nonlinear map from the posterior to the expected counts, which `predict` uses.
    """

    observations = "poisson"

    def __init__(
        self, *, A: Any, C: Any, Q: Any, R: Any = None, m0: Any = None, P0: Any = 1.0,
        B: Any = None, D: Any = None, b: Any = None, d: Any = None, schema: RecordingSchema = _EMPTY_SCHEMA,
        max_counts: Any = None, readout: Readout | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            A=A, C=C, Q=Q, R=1.0 if R is None else R, m0=m0, P0=P0, B=B, D=D, b=b, d=d, schema=schema
        )
        if self.varying:
            raise WorkbenchError(f"{', '.join(self.varying)} cannot vary in time with Poisson observations")
        for name in ("Q", "P0"):
            if isinstance(cov := getattr(self, name), str) or np.linalg.eigvalsh(cov)[0] <= 0:
                raise WorkbenchError(
                    f"{name} must be a positive definite covariance with Poisson observations"
                )
        n, p, m = self.states, self.channels, self.inputs
        for name, shape in {"b": (n,), "d": (p,), "B": (n, m), "D": (p, m)}.items():
            if getattr(self, name) is None and all(shape):
                setattr(self, name, np.zeros(shape))
        self.emission = Emission(self.C, np.zeros((p, 0)) if self.D is None else self.D, np.asarray(self.d))
        if R is None:
            self.R = np.diag(np.exp(np.minimum(self.emission.d + (self.C**2).sum(axis=1) / 2, MAX_LOG_RATE)))
        max_counts = np.full(p, np.exp(MAX_LOG_RATE)) if max_counts is None else max_counts
        self.max_counts, self.readout = validate_shape(max_counts, "max_counts", (p,)), readout

    def replace(self, **changes: Any) -> "PoissonStateSpace":
        """Return a copy with some parameters changed.

        Parameters
        ----------
        **changes
            Arguments of `PoissonStateSpace`.

        Returns
        -------
        PoissonStateSpace
            The copy. It has no readout unless one is given, since a readout is specific to the parameters.
        """
        names = *PARAMETER_AXES, "schema", "max_counts"
        return PoissonStateSpace(**({name: getattr(self, name) for name in names} | changes))

    @classmethod
    def random(
        cls, states: int = 4, channels: int = 4, inputs: int = 0, seed: int = 0
    ) -> "PoissonStateSpace":
        """Return a random stable model of damped oscillations, with about 0.5 spikes per bin.

        Parameters
        ----------
        states, channels, inputs : int
            The dimensions of ``x``, ``y`` and ``u``.
        seed : int, default 0
            The random seed.

        Returns
        -------
        PoissonStateSpace
            The model.
        """
        model = StateSpace.random(states, channels, inputs, seed)
        B = None if model.B is None else model.B / 3
        return cls(A=model.A, B=B, Q=model.Q, C=0.6 * model.C, d=np.full(channels, -1.0))

    def smooth(self, y: Any, u: Any = None, *, pooled: bool = True, device: str = "cpu") -> xr.Dataset:
        """Infer each state from its whole trial.

        Parameters
        ----------
        y, u : recording or array_like
            The counts and the inputs; see `StateSpace`.
        pooled : bool, default True
            Whether the covariances use each unit's mean count. If False, they use each step's expected
            counts, which gives the best Gaussian approximation, and is 10 to 50 times slower.
        device : str, default "cpu"
            As in `StateSpace.fit`. ``pooled=False`` runs on the CPU.

        Returns
        -------
        xarray.Dataset
            ``state_mean`` (trial, time, state), ``state_cov`` (trial, time, state, state_column), and
            ``loglik``, the ELBO in nats, summed over trials.
        """
        data = self._prepare_data(y, u)
        backend = select_backend(device, data, self.states, iterations=10) if pooled else CPU
        [posterior] = map_tasks(partial(smooth_batch, pooled=pooled), [Task(self, data)], backend)
        return label_states(data, posterior, self.compute_elbo(to_counts(data, self.max_counts), posterior))

    def forecast(
        self, y: Any, u: Any = None, *, steps: int = 20, future_u: Any = None, full_cov: bool = True,
        levels: Sequence[float] = (0.5, 0.9, 0.99),
    ) -> xr.Dataset:  # fmt: skip
        """Forecast the states and counts after each trial's end.

        Parameters
        ----------
        y, u, steps, future_u, full_cov
            As in `StateSpace.forecast`.
        levels : sequence of float, default (0.5, 0.9, 0.99)
            The probabilities of the central count intervals.

        Returns
        -------
        xarray.Dataset
            The variables of `StateSpace.forecast`, for counts, and the intervals' inclusive bounds,
            ``observation_low`` and ``observation_high`` (level, trial, horizon, channel).
        """
        probabilities = to_float_array(levels, "levels").ravel()
        if not (len(probabilities) and ((probabilities > 0) & (probabilities < 1)).all()):
            raise WorkbenchError(f"levels={levels} must be one or more probabilities between 0 and 1")
        forecast = super().forecast(y, u, steps=steps, future_u=future_u, full_cov=full_cov)
        mean, sd = forecast["observation_mean"], forecast["observation_sd"]
        counts = self.build_count_distribution(mean.values, sd.values)
        mean.values, sd.values = counts.mean, counts.sd
        if full_cov:
            cov, diagonal = forecast["observation_cov"].values, np.arange(self.channels)
            np.expm1(np.minimum(cov, MAX_LOG_RATE, out=cov), out=cov)
            cov *= counts.mean[..., None]
            cov *= counts.mean[..., None, :]
            cov[..., diagonal, diagonal] = sd.values**2
        for name, sign in (("low", -1), ("high", 1)):
            bounds = [counts.compute_quantile((1 + sign * level) / 2) for level in probabilities]
            forecast[f"observation_{name}"] = ("level", *mean.dims), np.array(bounds)
        return forecast.assign_coords(level=probabilities)

    def fit(  # type: ignore[override]
        self, y: Any, u: Any = None, *, iterations: int = 50, fixed: Iterable[str] = (),
        tolerance: float = 1e-5, prior_precision: float = DEFAULT_PRIOR_PRECISION,
        progress: Progress = SILENT, stage: str = "EM", device: str = "cpu",
    ) -> "PoissonStateSpace":  # fmt: skip
        """Run variational EM from this model, which is unchanged.

        Parameters
        ----------
        y, u, iterations, tolerance, progress, stage, device
            As in `StateSpace.fit`.
        fixed : iterable of str, optional
            The parameters to hold fixed. ``C`` fixes ``D`` and ``d`` too, which cannot be fixed without it.
        prior_precision : float, default 5
            The precision of the Gaussian prior on each entry of ``C`` and, for z-scored inputs, of ``D``.

        Returns
        -------
        PoissonStateSpace
            The fitted model, without a readout. Its ``history`` holds the ELBOs, less the prior's penalty.
        """
        validate_integers(0, iterations=iterations)
        if not 0 < prior_precision < np.inf:
            raise WorkbenchError(f"prior_precision={prior_precision} must be positive and finite")
        data, free = self._prepare_data(y, u), get_free_parameters(self, fixed) - {"R"}
        if "C" not in free:
            free -= _EMISSION_NAMES
        elif unsupported := sorted(_EMISSION_NAMES & set(self.get_arrays()) - free):
            raise WorkbenchError(f"fixed={unsupported} needs C to be fixed too, with Poisson observations")
        return fit_poisson_models(
            [Task(self, data, stage, free, prior_precision=prior_precision)],
            select_backend(device, data, self.states, 10 * iterations),
            iterations=iterations, tolerance=tolerance, progress=progress,
        )[0]  # fmt: skip

    def infer_posterior(
        self, data: Sequences, *, smooth: bool, cross: bool = False, tolerance: float = EXACT_TOLERANCE
    ) -> tuple[Posterior, float]:
        """Return the posterior over the states, and the ELBO in nats. ``tolerance`` is not used."""
        counts = to_counts(data, self.max_counts)
        if smooth:
            posterior = smooth_counts(get_padded_arrays(self, self.states), counts, cross=cross)
        else:
            posterior = infer_in_batches(lambda batch, _: self.filter_batch(batch), counts, self.states)
        return posterior, self.compute_elbo(counts, posterior)

    def filter_batch(self, counts: Trials, **initial_state: np.ndarray) -> Posterior:
        """Return the filtered posterior, from the chain's ``m0`` and ``P0`` in ``initial_state`` if given."""
        drift = self.compute_offset("B", "b", counts.u)
        chain = GaussianChain(self.A[None], self.Q[None], drift, self.m0[None], self.P0)
        sites = Sites.from_mean_counts(counts, self.R.diagonal())
        return filter_counts(chain._replace(**initial_state), self.emission, counts, sites)

    def compute_expected_signal(self, data: Sequences, posterior: Posterior) -> np.ndarray:
        """Return the expected counts (trial, time, channel) in float32, through any readout."""
        if self.readout is None:
            return self.compute_linear_rates(posterior, data.u)
        rates = self.readout.predict(build_features(posterior, data.u), self.max_counts)
        if not self.readout.covers_gaps:
            is_gap = ~np.take(data.mask.patterns.any(axis=1), data.mask.pattern_index)
            rates[is_gap] = self.compute_linear_rates(posterior, data.u, is_gap)
        return rates

    def compute_linear_rates(self, posterior: Posterior, u: np.ndarray, steps: Any = ...) -> np.ndarray:
        """Return the expected counts without the readout, at ``steps``, an index of (trial, time)."""
        mean, cov_index, u = (array[steps] for array in (posterior.mean, posterior.cov_index, u))
        shape = 1, cov_index.size
        selected = posterior._replace(cov_index=cov_index.reshape(shape))
        expected = ExpectedCounts(self.emission, selected, u.reshape(*shape, self.inputs))
        rates = expected.compute_all(mean.reshape(*shape, self.states)).reshape(
            *cov_index.shape, self.channels
        )
        return np.minimum(rates, self.max_counts.astype(np.float32), out=rates)

    def build_count_distribution(self, mean: np.ndarray, sd: np.ndarray) -> CountDistribution:
        """Convert a forecast by the Gaussian formulas: the log rate's, with ``R`` added to its variance."""
        return CountDistribution.from_log_rate(mean, sd**2 - self.R.diagonal(), self.max_counts)

    def compute_elbo(self, counts: Trials, posterior: Posterior) -> float:
        """Return the ELBO of ``counts`` in nats, given their ``posterior``."""
        return float(
            posterior.log_evidence.sum() + CountSums.from_counts(counts).compute_elbo_terms(self.emission)
        )

    def _prepare_data(self, y: Any, u: Any, *, allow_extra_steps: bool = False) -> Sequences:
        data = super()._prepare_data(y, u, allow_extra_steps=allow_extra_steps)
        if not isinstance(y, Sequences):
            validate_counts(data, self.schema.channels)
        return data

    def draw_observations(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(np.exp(np.minimum(mean, np.log(self.max_counts)))).astype(float)

    def _serialize(self) -> xr.Dataset:
        dataset = super()._serialize().assign(max_counts=("channel", self.max_counts))
        dataset["C"].attrs["observations"] = self.observations
        return dataset if self.readout is None else dataset.merge(self.readout.to_dataset())

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        if "max_counts" not in dataset:
            raise WorkbenchError("this dataset holds no Poisson model; use StateSpace.from_dataset")
        arrays = {name: dataset[name].values for name in (*PARAMETER_AXES, "max_counts") if name in dataset}
        return cls(**arrays, readout=Readout.from_dataset(dataset))  # type: ignore[arg-type]
