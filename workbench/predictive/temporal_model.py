"""Temporal predictive coding: each layer is predicted by the layer above and by its own previous value.

ε_l(t) = x_l(t) − (W_l f(x_above(t)) + A_l f(x_l(t − 1)) + b_l)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Array, to_numpy
from workbench.core.errors import WorkbenchError
from workbench.core.model import to_labelled_recording
from workbench.core.progress import SILENT, Progress
from workbench.core.recording import flatten_features, get_trial_lengths, get_valid_step_mask
from workbench.core.validation import to_float_array, validate_covariance, validate_integers, validate_shape
from workbench.evaluation.scaling import Standardizer
from workbench.predictive.filtering import FilterResult, filter_in_segments, filter_signal
from workbench.predictive.input_filter import InputFilter
from workbench.predictive.learning import compute_rms
from workbench.predictive.model import Network
from workbench.predictive.sensory_filter import SensoryFilter
from workbench.predictive.training import LearningOptions, Metrics

if TYPE_CHECKING:
    from workbench.kalman import StateSpace

UPDATES_PER_EPOCH = 64

_INITIAL_SPECTRAL_RADIUS = 0.7  # of the recurrent weights
_TIME_INVARIANT_NDIM = {"A": 2, "C": 2, "Q": 2, "R": 2, "b": 1, "d": 1}


class TemporalNetwork(Network):
    """A predictive coding network that predicts the next step of a signal.

    A signal is a recording, or an array shaped (time,), (time, channel) or (trial, time, channel), with NaN
    for missing data. Unless ``scales_arrays`` is true, an array's channels should have about unit variance.

    Parameters
    ----------
    sizes : sequence of int
        The number of units in each layer, from the top down. The last is the channel count.
    activation : str or sequence of str, default "linear"
        As in `Network`. A linear network solves for each step's fixed point, unless ``exact=False``.
    **options
        The other options of `Network`. By default, descent is normalised and adaptive, from a rate of 0.3.

    Attributes
    ----------
    input_filter : InputFilter or None
        The response to a recording's ``inputs``, which the study fits. The layers see the signal without it.
    sensory_filter : SensoryFilter or None
        Each channel's prediction from its own past, which the study may fit. It is subtracted likewise.
    """

    input_filter: InputFilter | None = None
    sensory_filter: SensoryFilter | None = None

    def __init__(
        self, sizes: Sequence[int], *, activation: str | Sequence[str] = "linear", **options: Any
    ) -> None:
        is_linear = set(np.atleast_1d(activation)) == {"linear"}
        defaults: dict[str, Any] = {
            "exact": is_linear,
            "normalise": True,
            "adaptive": True,
            "inference_rate": 0.3,
        }
        super().__init__(sizes, activation=activation, **(defaults | options))
        rng = np.random.default_rng([self.seed, 2])
        for level, size in enumerate(self.sizes[:-1]):
            rotation = np.linalg.qr(rng.standard_normal((size, size)))[0]
            self.set(level, recurrent=_INITIAL_SPECTRAL_RADIUS * rotation)
        self.set(-1, recurrent=0.0)

    @classmethod
    def from_state_space(cls, model: StateSpace, **options: Any) -> Self:
        """Return the two-layer network with a state-space model's A, C, Q⁻¹ and R⁻¹.

        Parameters
        ----------
        model : StateSpace
            A time-invariant model without inputs.
        **options
            The options of the constructor. The default ``dtype`` is float64.

        Returns
        -------
        TemporalNetwork
            The equivalent network.
        """
        has_inputs = any(gain is not None and gain.size for gain in (model.B, model.D))
        if has_inputs or any(np.ndim(getattr(model, name)) > n for name, n in _TIME_INVARIANT_NDIM.items()):
            raise WorkbenchError(
                "the model has inputs or varies in time; a temporal network supports neither"
            )
        if model.observations != "gaussian":
            raise WorkbenchError('a network needs Gaussian observations; fit with observations="gaussian"')
        if np.linalg.matrix_rank(model.Q) < len(model.Q):
            raise WorkbenchError("the model's Q is singular, so its states have no precision")
        b, d = (0.0 if bias is None else bias for bias in (model.b, model.d))
        network = cls(model.C.shape[::-1], **({"dtype": "float64"} | options))
        network.set(0, recurrent=model.A, bias=b, precision=np.linalg.inv(model.Q))
        return network.set(1, weights=model.C, bias=d, precision=np.linalg.inv(model.R))

    def fit(  # type: ignore[override]
        self, y: Any, *, lengths: Any = None, epochs: int = 30, batch: int = 64, learning_rate: float = 3e-3,
        precision_rate: float = 0.05, evaluate: Callable[[], Metrics] = dict, monitor: str | None = None,
        progress: Progress = SILENT, stage: str = "Training", **options: Any,
    ) -> Self:  # fmt: skip
        """Train while filtering the signal from several positions, starting from the current parameters.

        Parameters
        ----------
        y : recording or array_like
            The signal.
        lengths : array_like, shape (trial,), optional
            The number of steps in each trial, excluding padding.
        epochs : int, default 30
            The number of epochs, of 64 updates each.
        batch : int, default 64
            The number of positions.
        learning_rate : float, default 0.003
            The initial rate, which decays linearly over the second half.
        precision_rate : float, default 0.05
            The learning rate of the log precisions.
        evaluate : callable, optional
            Called after each epoch. It returns metrics by name, which are appended to ``history``.
        monitor : str, optional
            A metric's name. The parameters of the epoch that minimised it are restored at the end.
        progress : Progress, optional
            Receives progress reports and checkpoints.
        stage : str, default "Training"
            The name of this fit in those reports.
        **options
            The options of `Network.learn`. Here ``averaged`` is False by default.

        Returns
        -------
        TemporalNetwork
            This network.
        """
        validate_integers(1, batch=batch, epochs=epochs)
        # Averaged updates divide the noise between layers better, but can diverge with few channels.
        options = {
            "averaged": False,
            "learning_rate": learning_rate,
            "precision_rate": precision_rate,
        } | options
        learning_options = LearningOptions.from_keywords(self.rules, **options)
        if self.scaling is None and (recording := to_labelled_recording(y)) is not None:
            self._fit_scaling(recording)
        signal, _, trial_lengths = self._prepare_signal(y)
        if lengths is not None and np.shape(lengths) != trial_lengths.shape:
            raise WorkbenchError(f"lengths has shape {np.shape(lengths)}, but y has {len(signal)} trials")
        is_valid = get_valid_step_mask(
            trial_lengths if lengths is None else np.asarray(lengths), signal.shape[1]
        )
        samples, has_previous = signal[is_valid], np.nonzero(is_valid)[1] > 0
        if not has_previous.any():
            raise WorkbenchError("y has no trial of at least two steps, so there is nothing to predict")
        self._select_device(learning_options.rules, batch, epochs * UPDATES_PER_EPOCH)
        # These keys are part of the checkpoint format: "place" is each batch row's index into `samples`.
        loop_state: dict[str, Any] = {
            **{f"last_{level}": np.zeros((batch, size)) for level, size in enumerate(self.sizes)},
            "place": np.arange(batch) * len(samples) // batch,
            "lowest": np.array(np.inf),
        }

        def train_epoch(_: np.random.Generator, epoch_options: LearningOptions) -> Metrics:
            previous = [self.backend.array(loop_state[f"last_{level}"]) for level in range(len(self.sizes))]
            indices = (loop_state["place"] + np.arange(UPDATES_PER_EPOCH + 1)[:, None]) % len(samples)
            steps = ((samples[rows], has_previous[rows, None]) for rows in indices[:-1])
            total_energy, previous = self._trainer.train_sequence(steps, previous, epoch_options)
            loop_state["place"] = indices[-1]
            loop_state.update({f"last_{level}": to_numpy(x) for level, x in enumerate(previous)})
            metrics = {"energy": total_energy / UPDATES_PER_EPOCH, **evaluate()}
            if monitor and metrics[monitor] < loop_state["lowest"]:
                loop_state.update(self.copy_parameters(), lowest=np.array(metrics[monitor]))
            return metrics

        self.history = self._trainer.run_epochs(
            train_epoch, epochs, learning_options, progress, stage, loop_state
        )
        self._trainer.load_parameters(loop_state)
        return self

    def predict(self, x: Any) -> Any:
        """Predict each step of a signal from the steps before it.

        Parameters
        ----------
        x : recording or array_like
            The signal.

        Returns
        -------
        xarray.DataArray or numpy.ndarray
            For a recording, (trial, time, channel) in the data's units, with NaN on padding. For an array,
            an array of its shape and units.
        """
        if to_labelled_recording(x) is None:
            prediction = self.filter(x).prediction
            return (self._unscale(prediction) if self.scales_arrays else prediction).reshape(np.shape(x))
        recording = self._align(x)
        signal, expected, lengths = self._prepare_signal(recording)
        is_valid = get_valid_step_mask(lengths, signal.shape[1])[..., None]
        standardized = filter_in_segments(self, signal).prediction + expected
        prediction = np.where(is_valid, self._unscale(standardized), np.nan)
        return flatten_features(recording).copy(data=prediction).rename("prediction")

    def score(self, y: Any) -> float:  # type: ignore[override]
        """Return the negative RMS one-step error.

        Parameters
        ----------
        y : recording or array_like
            The signal. Missing values and the first step of each trial are not scored.

        Returns
        -------
        float
            The score, in the network's standardised units: SDs of each channel in training.
        """
        signal, _, lengths = self._prepare_signal(y)
        errors = filter_in_segments(self, signal).prediction - signal
        scored_errors = errors[:, 1:][get_valid_step_mask(lengths, signal.shape[1])[:, 1:]]
        if np.isnan(scored_errors).all():
            raise WorkbenchError(
                "y has no observed value after a trial's first step, so nothing can be scored"
            )
        return -compute_rms(scored_errors)

    def filter(self, y: Any, *, propagate: bool = False, start: Any = None, **rules: Any) -> FilterResult:
        """Predict each step, and then infer the hidden layers from it.

        Parameters
        ----------
        y : recording or array_like
            The signal.
        propagate : bool, default False
            Whether to update the top layer's precision as (A Σ Aᵀ + Π⁻¹)⁻¹, which gives the Kalman filter.
        start : tuple of array_like, optional
            The top layer's mean and covariance at the first step.
        **rules
            `Rules` for this call.

        Returns
        -------
        FilterResult
            Predictions, values and surprise, in the network's standardised units.
        """
        signal, expected, _ = self._prepare_signal(y)
        prior = None if start is None else self._create_prior(*start)
        prediction, values, surprise = filter_signal(
            self, signal, self.rules.replace(**rules), propagate, prior
        )
        return FilterResult(prediction + expected, [*values[:-1], values[-1] + expected], surprise)

    def _compute_input_response(self, y: Any) -> np.ndarray | float:
        if self.input_filter is None:
            return 0.0
        return self.input_filter.compute_response(y if isinstance(y, xr.Dataset) else xr.Dataset())

    def _serialize(self, name: str = "network") -> xr.Dataset:
        dataset = super()._serialize(name)
        for part in (self.input_filter, self.sensory_filter):
            dataset = dataset if part is None else dataset.assign(part.to_variables())
        return dataset

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset, name: str = "network", **options: Any) -> Self:
        network = super()._deserialize(dataset, name, **options)
        network.input_filter = InputFilter.from_dataset(dataset)
        network.sensory_filter = SensoryFilter.from_dataset(dataset)
        if network.scaling is not None and "prediction" in dataset:
            # A result stores centre 0 for a channel that had no values, and predicts it as NaN.
            is_unobserved = dataset["prediction"].isnull().all(["trial", "time"]).values
            network.scaling = network.scaling._replace(
                mean=np.where(is_unobserved, np.nan, network.scaling.mean)
            )
        return network

    def _fit_scaling(self, recording: xr.Dataset) -> None:
        signal = flatten_features(recording).values
        scaling = Standardizer.fit(signal, get_valid_step_mask(get_trial_lengths(recording), signal.shape[1]))
        if signal.shape[2] == self.sizes[-1]:  # constant channels have units too, so none is dropped
            scaling = scaling._replace(scale=np.where(scaling.varies, scaling.scale, 1.0))
        if scaling.varies.sum() != self.sizes[-1]:
            raise WorkbenchError(
                f"the recording has {signal.shape[2]} channels, but sizes[-1]={self.sizes[-1]}"
            )
        self._learn_schema(recording)
        self.scaling, self.scales_arrays = scaling, True

    def _prepare_signal(self, y: Any) -> tuple[np.ndarray, np.ndarray | float, np.ndarray]:
        """Return the layers' (trial, time, channel) input, what the filters removed, and the lengths."""
        response = self._compute_input_response(y := self._align(y))
        if isinstance(y, xr.Dataset):
            signal, lengths = self._scale(flatten_features(y).values) - response, get_trial_lengths(y)
            signal = np.where(get_valid_step_mask(lengths, signal.shape[1])[..., None], signal, 0.0)
        else:
            signal = to_float_array(y, "y", allow_nan=True)
            signal = (
                signal[None, :, None] if signal.ndim == 1 else signal[None] if signal.ndim == 2 else signal
            )
            signal, lengths = self._scale(signal) if self.scales_arrays else signal, None
        if signal.ndim != 3 or signal.shape[2] != self.sizes[-1] or not signal.size:
            raise WorkbenchError(
                f"y has shape {signal.shape}, but layer {len(self.sizes) - 1} has {self.sizes[-1]} units; "
                f"give (time, {self.sizes[-1]}) or (trial, time, {self.sizes[-1]})"
            )
        if self.sensory_filter is not None:
            forecast = self.sensory_filter.predict(signal)
            signal, response = signal - forecast, response + forecast
        signal = to_float_array(signal, "y", self.backend.dtype, allow_nan=True)
        return signal, response, np.full(len(signal), signal.shape[1]) if lengths is None else lengths

    def _create_prior(self, mean: Any, covariance: Any) -> tuple[Array, Array]:
        mean = validate_shape(mean, "start's mean", self.sizes[:1])
        covariance = validate_covariance(covariance, "start's covariance", self.sizes[0])
        if np.linalg.eigvalsh(covariance)[0] <= 0:
            raise WorkbenchError("start's covariance is singular; it must be positive definite")
        return self.backend.array(mean), self.backend.array(np.linalg.inv(covariance)[None])
