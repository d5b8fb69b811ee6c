"""A filter that takes one observation at a time, for closed-loop use."""

from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import to_numeric_array
from workbench.inference.smoother import Evidence, GaussianChain, infer_states
from workbench.kalman.labels import label_last_axis
from workbench.kalman.model import Gaussian, StateSpace
from workbench.kalman.observations import collapse_observations
from workbench.kalman.poisson.counts import to_counts, validate_counts
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.sequences import Sequences, to_sequences


class OnlineFilter:
    """A Kalman filter that takes one observation at a time. Alternate `update` and `predict`.

    Parameters
    ----------
    model : StateSpace
        The model to filter with. A `PoissonStateSpace` gives a point-process filter.

    Attributes
    ----------
    t : int
        The current step.
    mean, cov : numpy.ndarray
        The state's mean (state,) and covariance (state, state) at step ``t``.
    loglik : float
        The log-likelihood of the observations so far, in nats.
    schema : RecordingSchema
        The model's channel names and sampling interval.
    """

    def __init__(self, model: StateSpace) -> None:
        self.model, self.schema = model, model.schema
        self._offset_free_model = model.replace(D=None, d=None) if model.diffuse else model
        self.reset()

    def reset(self) -> None:
        """Return to step 0 and the model's initial state."""
        model = self.model
        self.t, self.loglik, self.mean = 0, 0.0, model.m0
        self.cov = np.diag(np.full(model.states, np.inf)) if model.diffuse else model.P0
        self._is_updated = False
        self._last_prediction: tuple[GaussianChain, Gaussian] | None = None  # its prior and its result
        # Until a diffuse initial state is determined, a mean and covariance cannot summarise the past.
        self._buffered_y = np.full((1, model.channels), np.nan)
        self._buffered_u = np.zeros((1, model.inputs))

    def update(self, y: Any, u: Any = None) -> Gaussian:
        """Condition the state on the observation at the current step.

        Parameters
        ----------
        y : array_like
            (channel,), with NaN for missing values. A Series or DataArray is matched by channel name.
        u : array_like, optional
            The input, (input,). It is required only if the model has ``D``.

        Returns
        -------
        Gaussian
            The filtered state.
        """
        model = self.model
        if self._is_updated:
            raise WorkbenchError(f"step {self.t} already has its observation; call predict() first")
        if (
            self.schema.channels
            and (labelled := label_last_axis(y, "channel", is_single_step=True)) is not None
        ):
            labelled = labelled.reset_coords(drop=True)  # a trial's length does not apply to one step
            y = model._align(labelled if "time" in labelled.dims else labelled.expand_dims("time"))["signal"]
        data = to_sequences(to_numeric_array(y, "y").reshape(1, 1, -1))
        if data.y.size != model.channels:
            raise WorkbenchError(f"y has {data.y.size} channels but C has {model.channels} rows")
        u = model.validate_input(np.zeros(model.inputs) if u is None and model.D is None else u)
        offset = np.zeros(model.channels) + model.compute_offset_at_step("D", "d", u, self.t)
        if isinstance(model, PoissonStateSpace):
            self.loglik += self._condition_on_counts(
                model, Sequences(data.y, u[None, None], data.trial_lengths)
            )
        elif np.isfinite(self.cov).all():
            R = model.get_at_step("R", self.t)
            noise = R.diagonal()[None] if model.has_diagonal_noise else R
            evidence, constant = collapse_observations(
                data.y, data.mask, model.get_at_step("C", self.t)[None], noise[None], offset
            )
            self.loglik += constant + self._condition_on_evidence(evidence)
        else:
            self._buffered_y[-1], self._buffered_u[-1] = data.y[0, 0] - offset, u
            self._refilter_buffer()
        self._is_updated = True
        return Gaussian(self.mean, self.cov)

    def predict(self, u: Any = None) -> Gaussian:
        """Advance to the next step.

        Parameters
        ----------
        u : array_like, optional
            The input at the current step, (input,).

        Returns
        -------
        Gaussian
            The predicted state.
        """
        if np.isfinite(self.cov).all():
            model, t = self.model, self.t
            A, Q = model.get_at_step("A", t), model.get_at_step("Q", t)
            drift = np.zeros(model.states) + model.compute_offset_at_step(
                "B", "b", model.validate_input(u), t
            )
            transition = GaussianChain(A[None], Q[None], drift[None, None], self.mean[None], self.cov)
            self.mean, self.cov = A @ self.mean + drift, A @ self.cov @ A.T + Q
            self._last_prediction = transition, Gaussian(self.mean.copy(), self.cov.copy())
        else:
            self._buffered_u[-1] = self.model.validate_input(u)
            self._buffered_y = np.pad(self._buffered_y, ((0, 1), (0, 0)), constant_values=np.nan)
            self._buffered_u = np.pad(self._buffered_u, ((0, 1), (0, 0)))
            self._refilter_buffer()
        self.t, self._is_updated = self.t + 1, False
        return Gaussian(self.mean, self.cov)

    def _condition_on_counts(self, model: PoissonStateSpace, data: Sequences) -> float:
        """Filter one step of counts, and return its ELBO."""
        validate_counts(data, self.schema.channels)
        counts = to_counts(data, model.max_counts)
        posterior = model.filter_batch(counts, m0=np.asarray(self.mean, float)[None], P0=self.cov)
        self.mean, self.cov = posterior.mean[0, 0], posterior.cov[posterior.cov_index[0, 0]]
        return model.compute_elbo(counts, posterior)

    def _condition_on_evidence(self, evidence: Evidence) -> float:
        """Repeat the last prediction in square-root form, for precision, and return the log evidence."""
        zeros = np.zeros((1, *self.cov.shape))
        chain = GaussianChain(zeros, zeros, zeros[:, :1], self.mean[None], self.cov)
        # The caller may have assigned `mean` or `cov` since the prediction.
        if self._last_prediction and all(
            map(np.array_equal, self._last_prediction[1], (self.mean, self.cov))
        ):
            W, z = evidence.W[evidence.pattern_index[0]], evidence.z
            W, z = np.concatenate([0 * W, W]), np.concatenate([0 * z, z], axis=1)
            chain, evidence = self._last_prediction[0], Evidence(W, np.array([[0, 1]]), z, np.array([2]))
        posterior = infer_states(chain, evidence, smooth=False)
        self.mean, self.cov = posterior.mean[0, -1], posterior.cov[posterior.cov_index[0, -1]]
        return float(posterior.log_evidence[0])

    def _refilter_buffer(self) -> None:
        buffered = Sequences(
            self._buffered_y[None], self._buffered_u[None], np.array([len(self._buffered_y)])
        )
        posterior, self.loglik = self._offset_free_model.infer_posterior(buffered, smooth=False)
        self.mean, self.cov = posterior.mean[0, -1], posterior.cov[posterior.cov_index[0, -1]]
