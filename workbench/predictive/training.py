"""The training step and the checkpointed epoch loop that both kinds of network use."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, Backend, to_numpy
from workbench.core.errors import Diverged, WorkbenchError, make_choice_error
from workbench.core.progress import Progress
from workbench.core.threads import limit_blas_threads
from workbench.predictive import cuda_graph, learning
from workbench.predictive.inference import Relaxation
from workbench.predictive.layers import PARAMETERS, Layer, Updates, validate_parameter
from workbench.predictive.linear_system import LinearSystem, Observation
from workbench.predictive.parametrization import compute_rate_factor
from workbench.predictive.rules import Rules, validate_number
from workbench.predictive.state import Batch, NetworkState

Metrics = Mapping[str, Any]
FORWARD_PASS = Rules(inference_steps=0)

_STABILITY_INTERVAL = 8  # in updates
_MIN_COMPILED_WEIGHTS, _MIN_COMPILED_SAMPLES = 2**13, 8  # less work would not repay the compilation


class _LearningDiverged(Diverged):
    """The parameters are no longer finite."""


class LearningOptions(NamedTuple):
    """The options of `Network.learn`."""

    rules: Rules
    learning_rate: float = 3e-3
    precision_rate: float = 0.0
    averaged: bool = True
    optimiser: str = "adam"
    backprop: bool = False

    @classmethod
    def from_keywords(cls, rules: Rules, **keywords: Any) -> Self:
        """Return the validated options. Other keywords override `rules`."""
        own_keywords = {name: keywords.pop(name) for name in cls._fields[1:] if name in keywords}
        options = cls(rules.replace(**keywords), **own_keywords)
        validate_number("learning_rate", options.learning_rate, allow_zero=True)
        validate_number("precision_rate", options.precision_rate, allow_zero=True)
        if options.optimiser not in ("adam", "sgd"):
            raise make_choice_error("optimiser", options.optimiser, ("adam", "sgd"))
        if options.backprop and options.precision_rate:
            raise WorkbenchError("backprop=True learns no precisions; leave precision_rate at 0")
        return options._replace(rules=FORWARD_PASS) if options.backprop else options


class ProposedUpdate(NamedTuple):
    relaxation: Relaxation
    parameters: Updates  # the new values
    energy: Array  # the batch's mean F


def _select_prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


class Trainer:
    """The optimiser state of a network, whose `layers` it updates in place."""

    def __init__(self, backend: Backend, layers: list[Layer], seed: int) -> None:
        self._backend, self._layers, self._seed = backend, layers, seed
        self._adam = learning.Adam(backend)
        self._graphs: cuda_graph.GraphCache | None = None  # exists only during a fit

    def set_backend(self, backend: Backend) -> None:
        """Move the parameters and the optimiser's state to `backend`."""
        parameters, adam_state = self.copy_parameters(), self._adam.get_state()
        self._backend, self._adam = backend, learning.Adam(backend)
        self.load_parameters(parameters)
        self._adam.load_state(adam_state)

    def copy_parameters(self) -> dict[str, np.ndarray]:
        return {
            f"{name}_{level}": to_numpy(value).copy()
            for level, layer in enumerate(self._layers)
            for name in PARAMETERS
            if (value := getattr(layer, name)) is not None
        }

    def load_parameters(self, arrays: Mapping[str, Any]) -> None:
        """Set each parameter that `arrays` holds under a key such as `weights_1`. Ignore other keys."""
        for level, layer in enumerate(self._layers):
            for name in PARAMETERS:
                if (key := f"{name}_{level}") in arrays:
                    value = validate_parameter(self._layers, level, name, arrays[key], self._backend.dtype)
                    setattr(layer, name, self._backend.array(value))

    def _run_inference(self, batch: Batch, rules: Rules) -> Relaxation:
        backend, layers = self._backend, self._layers
        if self._graphs and batch.has_missing and cuda_graph.can_capture(backend, layers, rules):
            return self._graphs.run_inference(layers, batch, rules)
        return Relaxation(NetworkState(backend, layers, *batch), rules)

    def _compute_change(
        self, update: Array, moments: list[Array], options: LearningOptions, adam_factor: float = 1.0
    ) -> Array:
        if options.optimiser == "sgd":
            return options.learning_rate * update
        return self._adam.compute_step(update, moments[0], moments[1], adam_factor * options.learning_rate)

    def _compute_new_parameters(self, updates: Updates, options: LearningOptions) -> Updates:
        self._adam.step_count += 1
        parameters, sizes = {}, [layer.size for layer in self._layers]
        is_classifier = self._layers[-1].softmax
        for (level, name), update in updates.items():
            factor = compute_rate_factor(sizes, level) if is_classifier and name == "weights" else 1.0
            moments = self._adam.get_moments((level, name), update)
            parameters[level, name] = self._compute_change(update, moments, options, factor)
            parameters[level, name] += getattr(self._layers[level], name)
        return parameters

    @contextlib.contextmanager
    def _handle_divergence(self, options: LearningOptions) -> Iterator[None]:
        """Add advice to a `Diverged` error, and discard the optimiser's state, which may not be finite."""
        step_count = self._adam.step_count
        try:
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                yield
        except Diverged as error:
            advice = f"lower learning_rate={options.learning_rate:g}"
            has_learned = step_count > 0 or self._adam.step_count > 1
            self._adam.reset()
            if isinstance(error, _LearningDiverged):
                raise Diverged(f"learning diverged; {advice}") from None
            if has_learned and "learning_rate=" not in str(error):
                raise Diverged(f"{error}; or {advice}, since the weights have grown in training") from None
            raise

    def propose_update(self, batch: Batch, options: LearningOptions) -> ProposedUpdate:
        """Run inference and one step of the optimiser, without reading a value from the device."""
        xp, relaxation = self._backend.xp, self._run_inference(batch, options.rules)
        if options.backprop:
            updates = learning.compute_backprop_updates(relaxation.state)
        else:
            updates = learning.compute_local_updates(relaxation.state, relaxation.messages)
        if options.precision_rate and options.averaged:
            learning.average_over_posterior(relaxation, updates)
        parameters = self._compute_new_parameters(updates, options)
        if options.precision_rate:
            for level, change in learning.compute_precision_updates(relaxation).items():
                parameters[level, "precision"] = learning.apply_precision_update(
                    xp, self._layers[level].precision, options.precision_rate * change
                )
        return ProposedUpdate(relaxation, parameters, xp.mean(relaxation.state.compute_energy()))

    def _write_parameters(self, parameters: Updates) -> None:
        vectors = [value.reshape(-1) for value in parameters.values()]
        if not math.isfinite(sum(vector @ vector for vector in vectors)):
            raise _LearningDiverged
        for (level, name), value in parameters.items():
            setattr(self._layers[level], name, value)

    def train_batch(self, batch: Batch, options: LearningOptions) -> tuple[float, list[Array]]:
        """Update the parameters once. Return the batch's mean F, and each layer's inferred values."""
        with self._handle_divergence(options):
            relaxation, parameters, energy = self.propose_update(batch, options)
            relaxation.validate()
            self._write_parameters(parameters)
        return float(energy), relaxation.state.values

    def _can_compile_descent(self, batch: Batch, options: LearningOptions) -> bool:
        rules, layers = options.rules, self._layers
        return (
            (self._backend.library, self._backend.dtype) == ("numpy", "float32")
            and sum(layer.weights.size for layer in layers[2:]) >= _MIN_COMPILED_WEIGHTS
            and all(layer.precision.ndim == 1 and layer.activation != "square" for layer in layers)
            and batch.top is not None
            and batch.has_missing == (False, False)
            and len(batch.top) >= _MIN_COMPILED_SAMPLES
            and rules.inference_steps > 0
            and rules.is_plain_descent
            and not options.precision_rate
        )

    def train_static_batch(self, batch: Batch, options: LearningOptions) -> float:
        """Return the F of `train_batch`, through the compiled descent if that applies and F falls."""
        if self._can_compile_descent(batch, options):
            from workbench.predictive.compiled_descent import run_descent  # numba is slow to import

            step_count, rate = int(options.rules.inference_steps), options.rules.inference_rate
            # Idle BLAS threads spin, which would slow the descent's threads.
            with self._handle_divergence(options), limit_blas_threads():
                descent = run_descent(self._layers, batch.top, batch.bottom, step_count, rate)
                if descent.energy <= descent.initial_energy < math.inf:
                    updates = learning.compute_hebbian_updates(descent.messages, descent.activities)
                    self._write_parameters(self._compute_new_parameters(updates, options))
                    return descent.energy
        return self.train_batch(batch, options)[0]

    def update_linear_system(
        self, system: LinearSystem, moments: list[Array], previous: Array, observation: Observation,
        options: LearningOptions,
    ) -> tuple[Array, Array]:  # fmt: skip
        """Update `system` once, without reading a value from the device. Return F and the inferred values."""
        averaged = bool(options.averaged and options.precision_rate)
        self._adam.step_count += 1
        values, updates, precision_updates, energy = system.compute_updates(previous, observation, averaged)
        system.parameters += self._compute_change(updates, moments, options)
        precision = system.get_precision_diagonal()
        if options.precision_rate:
            precision[...] = learning.apply_precision_update(
                system.xp, precision, options.precision_rate * precision_updates
            )
        return energy, values

    def train_sequence(
        self, steps: Iterable[tuple[np.ndarray, np.ndarray]], previous: list[Array], options: LearningOptions
    ) -> tuple[float, list[Array]]:
        """Update a temporal network at each of `steps`. Return the sum of F, and each layer's last values.

        A step is a (sample, channel) observation, and the (sample, 1) mask of samples that continue a trial.
        """
        backend, total_energy = self._backend, 0.0
        if not options.rules.exact:
            for observed, has_previous in steps:
                mask, has_missing = backend.array(has_previous), (False, bool(np.isnan(observed).any()))
                batch = Batch(None, backend.array(observed), [mask * x for x in previous], has_missing)
                energy, previous = self.train_batch(batch, options)
                total_energy += energy
            return total_energy, previous

        system, values = LinearSystem(backend, self._layers), backend.xp.concat(previous, axis=1)
        layer_moments = {
            key: self._adam.get_moments(key, x) for key, x in system.unpack(system.parameters).items()
        }
        moments = [system.pack({key: pair[i] for key, pair in layer_moments.items()}) for i in range(2)]
        with self._handle_divergence(options):
            for index, (observed, has_previous) in enumerate(steps, 1):
                observation = Observation.from_values(backend, observed)
                energy, values = self.update_linear_system(
                    system, moments, backend.array(has_previous) * values, observation, options
                )
                total_energy += energy
                if index % _STABILITY_INTERVAL == 0:
                    system.stabilize_filter(options.averaged)
            if not math.isfinite(total_energy + system.parameters @ system.parameters):
                raise _LearningDiverged
        system.write_layers()
        for i, vector in enumerate(moments):
            for key, moment in system.unpack(vector).items():
                layer_moments[key][i][...] = moment
        return float(total_energy), [values[:, units] for units in system.slices]

    def run_epochs(
        self, train_epoch: Callable[[np.random.Generator, LearningOptions], Metrics], epochs: int,
        options: LearningOptions, progress: Progress, stage: str, loop_state: dict[str, np.ndarray],
    ) -> dict[str, np.ndarray]:  # fmt: skip
        """Return the metrics by epoch. The learning rate decays linearly over the second half.

        `loop_state` is saved in each checkpoint, and updated in place when a run resumes.
        """
        history: dict[str, list[Any]] = {"energy": []}
        if (checkpoint := progress.restore(stage)) is not None:
            self.load_parameters(checkpoint)
            self._adam.load_state(checkpoint)
            history = {name: list(values) for name, values in _select_prefixed("curve_", checkpoint).items()}
            loop_state |= _select_prefixed("carried_", checkpoint)

        def build_checkpoint() -> dict[str, Any]:
            return (
                self.copy_parameters()
                | self._adam.get_state()
                | {f"curve_{name}": np.array(values) for name, values in history.items()}
                | {f"carried_{name}": values for name, values in loop_state.items()}
            )

        self._graphs = cuda_graph.GraphCache(self._backend)
        try:
            for epoch in range(len(history["energy"]), epochs):
                rng = np.random.default_rng([self._seed, 1, epoch])
                rate = options.learning_rate * min(1, 2 * (1 - epoch / epochs))
                epoch_options = options._replace(learning_rate=rate)
                with self._handle_divergence(epoch_options):
                    metrics = train_epoch(rng, epoch_options)
                for name, value in metrics.items():
                    history.setdefault(name, []).append(value)
                progress.checkpoint(stage, build_checkpoint, final=epoch + 1 == epochs)
                progress(stage, epoch + 1, epochs, float(history["energy"][-1]))
        finally:
            self._graphs = None
        return {name: np.array(values) for name, values in history.items()}
