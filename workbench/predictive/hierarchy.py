"""The parameters of a predictive coding network, their storage, and inference on one batch."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Array, Backend, to_numpy
from workbench.core.devices import read_crossover, resolve_device
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.model import Model
from workbench.core.recording import flatten_features
from workbench.core.threads import get_thread_count, limit_blas_threads
from workbench.core.validation import to_float_array, validate_integers
from workbench.evaluation.scaling import Standardizer
from workbench.predictive import inputs, learning
from workbench.predictive.inference import Inference, Relaxation
from workbench.predictive.layers import ACTIVATIONS, PARAMETERS, Layer, Updates
from workbench.predictive.parametrization import compute_initial_gain
from workbench.predictive.rules import Rules, estimate_update_seconds
from workbench.predictive.settings import Settings
from workbench.predictive.state import NetworkState
from workbench.predictive.storage import decode_network, encode_network
from workbench.predictive.training import Trainer

MAX_WEIGHTS = 500_000_000


class Hierarchy(Model):
    """The base class of `Network`, which documents the constructor."""

    def __init__(
        self, sizes: Sequence[int], *, activation: str | Sequence[str] = "tanh", output: str = "gaussian",
        precision: Any = 1.0, seed: int = 0, device: str = "cpu", dtype: str = "float32",
        library: str | None = None, **rules: Any,
    ) -> None:  # fmt: skip
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise WorkbenchError(f"sizes={sizes!r} must list at least two layers")
        validate_integers(1, **{f"sizes[{level}]": size for level, size in enumerate(sizes)})
        validate_integers(0, seed=seed)
        self.sizes = sizes = tuple(map(int, sizes))
        if sum(map(math.prod, pairwise(sizes))) > MAX_WEIGHTS:
            raise WorkbenchError(f"sizes={sizes} needs more than the limit of {MAX_WEIGHTS:,} weights")
        if output not in ("gaussian", "softmax"):
            raise make_choice_error("output", output, ("gaussian", "softmax"))
        self.backend = Backend("cpu" if device == "auto" else device, dtype, library)
        self._may_move_to_gpu = device == "auto" and library != "numpy"
        self.rules, self.seed = Rules().replace(**rules), seed
        self.history: dict[str, np.ndarray] = {}
        self.scaling: Standardizer | None = None
        self.classes: np.ndarray | None = None
        self.scales_arrays, self._is_classifier = False, output == "softmax"
        self.layers: list[Layer] = []
        self._trainer, rng = Trainer(self.backend, self.layers, seed), np.random.default_rng(seed)
        activations = [*inputs.broadcast_to_layers(activation, len(sizes) - 1, "activation"), "linear"]
        for level, layer_precision in enumerate(
            inputs.broadcast_to_layers(precision, len(sizes), "precision")
        ):
            if activations[level] not in ACTIVATIONS:
                raise make_choice_error("activation", activations[level], ACTIVATIONS)
            softmax = self._is_classifier and level == len(sizes) - 1
            self.layers.append(
                Layer(self.backend.zeros(sizes[level]), None, activations[level], softmax=softmax)
            )
            self.set(level, precision=layer_precision)
            if level:
                shape = sizes[level], sizes[level - 1]
                gain = (
                    compute_initial_gain(sizes, level, activations[level - 1]) if self._is_classifier else 1
                )
                self.set(level, weights=rng.uniform(-gain, gain, shape) / math.sqrt(shape[1]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.sizes)})"

    def set(self, level: int, **parameters: Any) -> Self:
        """Set the parameters of one layer.

        Parameters
        ----------
        level : int
            The layer's index, from the top. It may be negative.
        **parameters
            ``weights`` (unit, unit above), ``bias`` (unit,), and ``precision`` or ``recurrent``, each a
            (unit, unit) matrix or its diagonal. A scalar is broadcast.

        Returns
        -------
        Network
            This network.
        """
        if level not in range(-len(self.sizes), len(self.sizes)):
            raise make_choice_error("layer", level, range(len(self.sizes)))
        for name, value in parameters.items():
            if name not in PARAMETERS:
                raise make_choice_error("parameter", name, PARAMETERS)
            self._trainer.load_parameters({f"{name}_{int(level) % len(self.sizes)}": value})
        return self

    def copy_parameters(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters.

        Returns
        -------
        dict of numpy.ndarray
            Keyed by parameter and layer, as in ``weights_1``.
        """
        return self._trainer.copy_parameters()

    def infer(
        self, x: Any = None, y: Any = None, *, previous: Any = None, record: bool = False, **rules: Any
    ) -> Inference:
        """Minimise the free energy over the free values.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit), optional
            The clamped values. The one that holds the signal may be a recording.
        previous : list of array_like, optional
            Each layer's value at the previous time step, for a temporal network.
        record : bool, default False
            Whether to store every step in the result's ``history``.
        **rules
            `Rules` for this call.

        Returns
        -------
        Inference
            The final state, in the network's standardised units.
        """
        state = self._create_state(x, y, previous)
        return Relaxation(state, self.rules.replace(**rules), record=record).validate().get_result()

    def compute_updates(
        self, x: Any, y: Any, *, backprop: bool = False, previous: Any = None, **rules: Any
    ) -> dict[tuple[int, str], np.ndarray]:
        """Return the direction of each parameter's update, without applying it.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit)
            As in `infer`.
        backprop : bool, default False
            Whether to use backpropagation instead of the local rule.
        previous : list of array_like, optional
            As in `infer`.
        **rules
            `Rules` for this call.

        Returns
        -------
        dict of numpy.ndarray
            Keyed by (layer index, parameter name).
        """
        updates = self._compute_updates(x, y, backprop, previous, **rules)
        return {key: to_numpy(update) for key, update in updates.items()}

    def _compute_updates(self, x: Any, y: Any, backprop: bool, previous: Any = None, **rules: Any) -> Updates:
        state = self._create_state(x, y, previous)
        if backprop:
            return learning.compute_backprop_updates(state)
        messages = Relaxation(state, self.rules.replace(**rules)).validate().messages
        return learning.compute_local_updates(state, messages)

    def compute_angles(self, x: Any, y: Any, **options: Any) -> np.ndarray:
        """Return the angles between the local weight updates and backpropagation's.

        Parameters
        ----------
        x, y : array_like, shape (sample, unit)
            As in `infer`.
        **options
            ``previous`` and any `Rules`.

        Returns
        -------
        numpy.ndarray
            Degrees, for the weights into each layer below the top.
        """
        with limit_blas_threads():  # a small angle magnifies rounding, which varies with the thread count
            local, exact = (self._compute_updates(x, y, flag, **options) for flag in (False, True))
        keys = [(level, "weights") for level in range(1, len(self.sizes))]
        return np.array([learning.compute_angle(local[key], exact[key]) for key in keys])

    def _serialize(self, name: str = "network") -> xr.Dataset:
        options = {
            "sizes": self.sizes,
            "activation": [layer.activation for layer in self.layers[:-1]],
            "output": "softmax" if self._is_classifier else "gaussian",
            "dtype": self.backend.dtype,
            **vars(self.rules),
        }
        dataset = encode_network(name, options, self.copy_parameters())
        if self.scaling is not None:
            dataset = dataset.assign(
                centre=("channel", self.scaling.mean), scale=("channel", self.scaling.scale)
            )
        if self.classes is not None:
            dataset = dataset.assign_coords(label=self.classes)
        return dataset.assign_attrs(scales_arrays=int(self.scales_arrays))

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset, name: str = "network", **options: Any) -> Self:
        stored_options, parameters = decode_network(dataset, name)
        network = cls(**(stored_options | options))
        network._trainer.load_parameters(parameters)
        if "centre" in dataset and "scale" in dataset:
            network.scaling = Standardizer(dataset["centre"].values, dataset["scale"].values)
        network.classes = dataset["label"].values if "label" in dataset.dims else None
        network.scales_arrays = bool(dataset.attrs.get("scales_arrays"))
        return network

    def _select_device(self, rules: Rules, batch: int, update_count: int) -> None:
        """Under ``device="auto"``, move to a GPU if the estimated time exceeds the study's crossover."""
        seconds = update_count * estimate_update_seconds(self.sizes, rules, batch) / get_thread_count()
        if self._may_move_to_gpu and seconds > read_crossover(Settings()) and resolve_device("auto") != "cpu":
            self.backend, self._may_move_to_gpu = Backend("cuda", self.backend.dtype), False
            self._trainer.set_backend(self.backend)

    def _scale(self, values: Any) -> Any:
        if self.scaling is None:
            return values
        array, channel_count = to_float_array(values, "the signal", allow_nan=True), len(self.scaling.mean)
        if array.shape[-1:] != (channel_count,):
            raise WorkbenchError(
                f"the signal has shape {array.shape}, but the model has {channel_count} channels"
            )
        return self.scaling.transform(array)

    def _unscale(self, values: np.ndarray) -> np.ndarray:
        return values if self.scaling is None else self.scaling.inverse_transform(values)

    def _to_device(self, *clamps: Array) -> list[Array]:
        return [None if values is None else self.backend.array(values) for values in clamps]

    def _prepare_clamp(self, values: Any, level: int, name: str) -> Array:
        if values is None:
            return None
        holds_signal = self._is_classifier == (level == 0)
        if holds_signal and inputs.is_recording(values):
            values = self._scale(inputs.get_images(flatten_features(self._align(values))))
        elif holds_signal and self.scales_arrays:
            values = self._scale(values)
        return inputs.to_layer_values(values, self.layers[level], level, name, self.backend.dtype)

    def _prepare_clamps(self, x: Any, y: Any) -> tuple[Array, Array]:
        top, bottom = self._prepare_clamp(x, 0, "x"), self._prepare_clamp(y, len(self.sizes) - 1, "y")
        if top is not None and bottom is not None and len(top) != len(bottom):
            raise WorkbenchError(f"x has {len(top)} samples but y has {len(bottom)}")
        return top, bottom

    def _create_state(self, x: Any, y: Any, previous: Any = None) -> NetworkState:
        clamps = self._to_device(*self._prepare_clamps(x, y))
        if previous is not None:
            previous = inputs.broadcast_to_layers(previous, len(self.sizes), "previous")
            for level, layer in enumerate(self.layers):
                values = inputs.to_layer_values(
                    previous[level], layer, level, f"previous[{level}]", self.backend.dtype, allow_nan=False
                )
                previous[level] = self.backend.array(values)
            if len({len(values) for values in (*clamps, *previous) if values is not None}) > 1:
                raise WorkbenchError("x, y and previous must have the same number of samples")
        with np.errstate(over="ignore", invalid="ignore"):
            return NetworkState(self.backend, self.layers, clamps[0], clamps[1], previous)
