"""Training, prediction and scoring of a predictive coding network on static inputs."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Array, to_numpy
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.recording import flatten_features
from workbench.core.validation import validate_integers
from workbench.predictive import inputs, learning
from workbench.predictive.hierarchy import Hierarchy
from workbench.predictive.inference import Relaxation
from workbench.predictive.state import Batch, NetworkState
from workbench.predictive.training import FORWARD_PASS, LearningOptions, Metrics


class Network(Hierarchy):
    """A hierarchy in which each layer predicts the next.

    ``x`` clamps the first layer and ``y`` the last. Either may be None, and NaN frees one unit. A recording
    of one-step trials, each with a ``condition``, can replace both. A softmax network then predicts the
    condition from the signal, and a Gaussian network the signal from the condition.

    Parameters
    ----------
    sizes : sequence of int
        The number of units in each layer, from the top down.
    activation : {"tanh", "relu", "linear", "square"} or sequence of them, default "tanh"
        One name, or one for each layer but the last.
    output : {"gaussian", "softmax"}, default "gaussian"
        With ``"softmax"``, the last layer holds class labels.
    precision : float or sequence, default 1
        One number, or a number, vector or matrix for each layer.
    seed : int, default 0
        The seed of the initial weights and the batch order.
    device : str, default "cpu"
        ``"cpu"``, a CUDA device, or ``"auto"``, with which a long `fit` moves the network to a GPU.
    dtype : {"float32", "float64"}, default "float32"
        The dtype of parameters and values.
    library : {"numpy", "torch"}, optional
        By default, NumPy on the CPU and torch on a GPU.
    **rules
        The default options of inference; see `Rules`.

    Attributes
    ----------
    history : dict of numpy.ndarray
        The ``energy``, and the metrics of ``evaluate``, for each epoch of the latest `fit`.
    scaling : Standardizer or None
        The channel means and scales, learned at the first `fit` to a recording.
    classes : numpy.ndarray or None
        The condition that each label unit represents.
    scales_arrays : bool
        Whether bare arrays are in the data's units, as recordings always are. It is true after `fit` to a
        recording and after `workbench.load_model`.
    """

    def fit(
        self, x: Any, y: Any = None, *, epochs: int = 30, batch: int = 64, learning_rate: float = 3e-3,
        evaluate: Callable[[], Metrics] = dict, progress: Progress = SILENT, stage: str = "Training",
        **options: Any,
    ) -> Self:  # fmt: skip
        """Train on shuffled batches, starting from the current parameters.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit)
            The values of the first and last layers; ``y`` may be class indices. Or one recording, as ``x``.
        epochs : int, default 30
            The number of passes over the samples.
        batch : int, default 64
            The number of samples in each update.
        learning_rate : float, default 0.003
            The initial rate, which decays linearly over the second half. With Adam, a classifier reduces it
            for the weights of hidden layers that are wider than 256 units or more than two in number.
        evaluate : callable, optional
            Called after each epoch. It returns metrics by name, which are appended to `history`.
        progress : Progress, optional
            Receives progress reports and checkpoints.
        stage : str, default "Training"
            The name of this fit in those reports.
        **options
            The options of `learn`.

        Returns
        -------
        Network
            This network.
        """
        validate_integers(1, batch=batch, epochs=epochs)
        if inputs.is_recording(x) and y is None and self.scaling is None:
            signal = flatten_features(self._learn_schema(x))
            self.classes = inputs.list_classes(signal)
            self.scaling, self.scales_arrays = inputs.fit_image_scaling(signal), True
        top, bottom = self._prepare_training_pair(x, y)
        learning_options = LearningOptions.from_keywords(self.rules, learning_rate=learning_rate, **options)
        batch = min(batch, len(bottom))
        self._select_device(learning_options.rules, batch, epochs * (len(bottom) // batch))
        is_incomplete = [
            np.zeros(len(bottom), bool) if a is None else np.isnan(a).any(axis=1) for a in (top, bottom)
        ]
        top, bottom = self._to_device(top, bottom)

        def train_epoch(rng: np.random.Generator, epoch_options: LearningOptions) -> Metrics:
            order, energies = rng.permutation(len(bottom)), []
            device_order = self.backend.to_device(order)
            # An incomplete last batch is dropped, because its update would be noisy.
            for start in range(0, len(bottom) - batch + 1, batch):
                rows, host_rows = device_order[start : start + batch], order[start : start + batch]
                has_missing = bool(is_incomplete[0][host_rows].any()), bool(is_incomplete[1][host_rows].any())
                clamps = Batch(None if top is None else top[rows], bottom[rows], None, has_missing)
                energies.append(self._trainer.train_static_batch(clamps, epoch_options))
            return {"energy": np.mean(energies), **evaluate()}

        self.history = self._trainer.run_epochs(train_epoch, epochs, learning_options, progress, stage, {})
        return self

    def learn(self, x: Any, y: Any = None, **options: Any) -> float:
        """Run inference on one batch, and update the parameters once.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit)
            As in `fit`.
        **options
            ``learning_rate`` (0.003), ``optimiser`` (``"adam"`` or ``"sgd"``), ``backprop`` (False),
            ``precision_rate`` (0) and any `Rules`. If precisions are learned, ``averaged`` (True) averages
            the weight updates over the posterior.

        Returns
        -------
        float
            The batch's mean free energy, in nats.
        """
        top, bottom = self._prepare_training_pair(x, y)
        has_missing = top is not None and bool(np.isnan(top).any()), bool(np.isnan(bottom).any())
        top, bottom = self._to_device(top, bottom)
        learning_options = LearningOptions.from_keywords(self.rules, **options)
        return self._trainer.train_static_batch(Batch(top, bottom, None, has_missing), learning_options)

    def predict(self, x: Any) -> Any:
        """Return the last layer's values after one forward pass.

        Parameters
        ----------
        x : array_like, shape (sample, unit), or recording
            The input.

        Returns
        -------
        numpy.ndarray or xarray.DataArray
            (sample, unit) values or class probabilities. For a recording, (trial, label) probabilities, or
            from a Gaussian network the (trial, time, channel) signal of each condition in the data's units.
        """
        if not inputs.is_recording(x):
            output = self._predict_array(x)
            return self._unscale(output) if self.scales_arrays and not self._is_classifier else output
        signal = flatten_features(self._align(x))
        if not self._is_classifier:
            images = self._unscale(self._predict_array(self._encode_conditions(signal)))
            return signal.copy(data=images[:, None]).rename("prediction")
        coords = {name: coord for name, coord in signal.coords.items() if coord.dims == ("trial",)}
        coords |= {"label": self._get_classes()}
        return xr.DataArray(self._predict_array(x), coords, ("trial", "label"), name="probability")

    def score(self, x: Any, y: Any = None) -> float:
        """Return the accuracy of a softmax network, or the negative RMS error of a Gaussian network.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit)
            As in `fit`.

        Returns
        -------
        float
            The score. Errors are in the network's standardised units, and missing targets are skipped.
        """
        top, target = self._prepare_training_pair(x, y)
        output = self._run_forward_pass(top)
        if self._is_classifier:
            return float(
                np.mean(output.argmax(axis=1) == target.argmax(axis=1), where=~np.isnan(target[:, 0]))
            )
        return -learning.compute_rms(output - target)

    def _get_classes(self) -> np.ndarray:
        return (
            np.arange(self.sizes[-1 if self._is_classifier else 0]) if self.classes is None else self.classes
        )

    def _encode_conditions(self, signal: xr.DataArray) -> np.ndarray:
        return inputs.encode_conditions(signal, self._get_classes())

    def _run_forward_pass(self, top: Array) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            state = NetworkState(self.backend, self.layers, self._to_device(top)[0], None)
        return to_numpy(Relaxation(state, FORWARD_PASS).validate().state.values[-1])

    def _predict_array(self, x: Any) -> np.ndarray:
        return self._run_forward_pass(self._prepare_clamp(x, 0, "x"))

    def _prepare_training_pair(self, x: Any, y: Any) -> tuple[Array, Array]:
        if y is None and inputs.is_recording(x):
            recording = self._align(x)
            targets = self._encode_conditions(flatten_features(recording))
            x, y = (recording, targets) if self._is_classifier else (targets, recording)
        if y is None:
            raise WorkbenchError("this call needs y, the values of the last layer, or a recording as x")
        return self._prepare_clamps(x, y)
