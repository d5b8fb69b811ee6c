"""The study on labelled images: a classifier compared with backpropagation, and a generative network."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.progress import Progress
from workbench.evaluation.comparison import MAX_BLOCK_COUNT
from workbench.predictive.inputs import (
    encode_conditions,
    fit_image_scaling,
    get_images,
    has_pixel_grid,
    list_classes,
)
from workbench.predictive.model import Network
from workbench.predictive.settings import Settings

LEARNING_RULES = ["predictive coding", "backpropagation"]
LABEL_SMOOTHING = 0.1
NOISE_SD = 1.0  # added to test denoising, in SDs of the pixels
SCENE_COUNT = 40

_GENERATOR_HIDDEN = (64, 32)  # from the data inwards
_MAX_GENERATOR_UNITS = 128  # in a layer; each update inverts a matrix over all hidden units
_DITHER_SD = 0.1  # keeps the learned precision of a constant pixel finite
_RECONSTRUCTION_STEPS, _MAX_MONITORED_IMAGES = 100, 512


def _get_test_mask(signal: xr.DataArray, settings: Settings) -> np.ndarray:
    trial_count = signal.sizes["trial"]
    if (
        "split" in signal.coords
        and 0 < (is_test := signal["split"].values.astype(str) == "test").sum() < trial_count
    ):
        return is_test
    return np.random.default_rng([settings.seed, 3]).permutation(trial_count) < max(
        1, settings.held_out * trial_count
    )


def _get_lower_half_mask(signal: xr.DataArray) -> np.ndarray:
    """Return the mask of the image's lower half or, without a pixel grid, the later half of the channels."""
    position = np.arange(signal.sizes["channel"])
    if has_pixel_grid(signal):
        position = np.unique(signal["row"].values, return_inverse=True)[1]
    return position >= (position.min() + position.max()) / 2


def _create_classifier(pixel_count: int, class_count: int, settings: Settings) -> Network:
    hidden = settings.hidden or [256, 256]
    activation = "tanh" if settings.activation == "auto" else settings.activation
    return Network(
        [pixel_count, *hidden, class_count], activation=["linear", *[activation] * len(hidden)],
        output="softmax", seed=settings.seed, device=settings.device, **settings.get_rule_overrides(),
    )  # fmt: skip


def _train_classifiers(
    x: np.ndarray,
    targets: np.ndarray,
    is_test: np.ndarray,
    settings: Settings,
    training_options: dict[str, Any],
) -> xr.Dataset:
    labels = targets.argmax(axis=1)
    smoothed_targets = targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / targets.shape[1]
    # Evenly spaced over the training images, which may be sorted by class.
    monitored = np.flatnonzero(~is_test)[:: -(-(~is_test).sum() // _MAX_MONITORED_IMAGES)]

    def train_classifier(rule: str) -> Network:
        network, backprop = (
            _create_classifier(x.shape[1], targets.shape[1], settings),
            rule == LEARNING_RULES[1],
        )

        def evaluate() -> dict[str, Any]:
            true_class_probability = network.predict(x[monitored])[
                np.arange(len(monitored)), labels[monitored]
            ]
            accuracy = np.mean(network.predict(x[is_test]).argmax(axis=1) == labels[is_test])
            batch = monitored[:: -(-len(monitored) // 64)]
            angle = {} if backprop else {"angle": network.compute_angles(x[batch], smoothed_targets[batch])}
            return {
                "loss": -np.log(np.maximum(true_class_probability, 1e-30)).mean(),
                "accuracy": accuracy,
                **angle,
            }

        stage = f"Classifier, by {rule}"
        return network.fit(
            x[~is_test],
            smoothed_targets[~is_test],
            backprop=backprop,
            evaluate=evaluate,
            stage=stage,
            **training_options,
        )

    network, backprop_network = map(train_classifier, LEARNING_RULES)
    history, backprop_history = network.history, backprop_network.history
    is_correct = [
        n.predict(x[is_test]).argmax(axis=1) == labels[is_test] for n in (network, backprop_network)
    ]
    block = np.arange(is_test.sum()) % MAX_BLOCK_COUNT  # interleaved, since images may be sorted by class
    variables = {
        "accuracy": history["accuracy"][-1],
        "backprop_accuracy": backprop_history["accuracy"][-1],
        "training_loss": (("rule", "epoch"), [history["loss"], backprop_history["loss"]], {"units": "nats"}),
        "heldout_accuracy": (("rule", "epoch"), [history["accuracy"], backprop_history["accuracy"]]),
        "angle": (("epoch", "connection"), history["angle"], {"units": "degrees"}),
        "block_correct_count": (("rule", "block"), [np.bincount(block, correct) for correct in is_correct]),
        "block_image_count": ("block", np.bincount(block)),
        "probability": (("trial", "label"), network.predict(x)),
    }
    hidden_names = [f"hidden {k}" for k in range(1, len(network.sizes) - 1)]
    return (
        network.to_dataset("classifier").assign(variables).assign_coords(connection=[*hidden_names, "label"])
    )


def _train_generator(
    x: np.ndarray, targets: np.ndarray, settings: Settings, training_options: dict[str, Any]
) -> Network:
    hidden = [min(size, _MAX_GENERATOR_UNITS) for size in settings.hidden or _GENERATOR_HIDDEN][::-1]
    # In float32, rounding would change the adaptive steps, so results would differ between machines.
    network = Network(
        [targets.shape[1], *hidden, x.shape[1]], activation=["linear", *["tanh"] * len(hidden)],
        precision=[10, 3, *[10] * (len(hidden) - 1), 3], seed=settings.seed, device=settings.device,
        dtype="float64", normalise=True, adaptive=True, inference_rate=0.3,
    ).set(0, bias=targets.mean(axis=0))  # fmt: skip
    dithered = x + np.random.default_rng([settings.seed, 4]).normal(0, _DITHER_SD, x.shape)
    network.fit(targets, dithered, precision_rate=0.02, stage="Generator", **training_options)
    return network


def denoise_images(generator: Network, noisy: np.ndarray, noise_sd: float) -> np.ndarray:
    """Return the posterior mean of the clean images, given added Gaussian noise of SD `noise_sd`."""
    learned_precision = generator.copy_parameters()[f"precision_{len(generator.sizes) - 1}"]
    try:
        generator.set(-1, precision=1 / (1 / learned_precision + noise_sd**2))
        pixels = generator.infer(None, noisy, inference_steps=_RECONSTRUCTION_STEPS).errors[-1]
    finally:
        generator.set(-1, precision=learned_precision)
    return pixels.prediction + pixels.weighted / learned_precision


def run_image_study(signal: xr.DataArray, settings: Settings, progress: Progress) -> xr.Dataset:
    classes, is_test = list_classes(signal), _get_test_mask(signal, settings)
    targets, scaling = encode_conditions(signal, classes), fit_image_scaling(signal, ~is_test)
    labels, (centre, scale) = targets.argmax(axis=1), scaling
    x = (get_images(signal) - centre) / scale
    training_options = settings.get_training_options() | {"progress": progress}
    classifier_result = _train_classifiers(x, targets, is_test, settings, training_options)
    generator = _train_generator(x[~is_test], targets[~is_test], settings, training_options)

    clean, is_masked = x[is_test], _get_lower_half_mask(signal)
    noisy = clean + np.random.default_rng([settings.seed, 5]).normal(0, NOISE_SD, clean.shape)
    masked = np.where(is_masked, np.nan, clean)
    denoised = denoise_images(generator, noisy, NOISE_SD)
    completed = generator.infer(None, masked, inference_steps=_RECONSTRUCTION_STEPS).values[-1]
    inferred_labels = (
        generator.infer(None, clean, inference_steps=_RECONSTRUCTION_STEPS).values[0].argmax(axis=1)
    )
    units = {"units": signal.attrs["units"]} if "units" in signal.attrs else {}

    def compute_error(estimate: Any, where: Any = slice(None)) -> tuple:
        squared_errors = (((estimate - clean) * scale) ** 2)[:, where]
        return (), np.sqrt(np.nansum(squared_errors) / max(1, np.isfinite(squared_errors).sum())), units

    # One of each class first, then a second of each, and so on.
    rank = np.cumsum(targets[is_test], axis=0)[np.arange(len(clean)), labels[is_test]]
    scene_indices = np.lexsort((labels[is_test], rank))[:SCENE_COUNT]
    stages = {
        "original": clean,
        "noisy": noisy,
        "denoised": denoised,
        "half hidden": masked,
        "completed": completed,
    }
    gallery = np.array([stage[scene_indices] for stage in stages.values()])
    variables = {
        "denoising_error": compute_error(denoised),
        "noisy_error": compute_error(noisy),
        "mean_denoising_error": compute_error(0),
        "completion_error": compute_error(completed, is_masked),
        "mean_completion_error": compute_error(0, is_masked),
        "generator_accuracy": np.mean(inferred_labels == labels[is_test]),
        "gallery": (("stage", "scene", "channel"), (gallery * scale + centre).astype(np.float32), units),
        "generated": (("label", "channel"), generator.predict(np.eye(len(classes))) * scale + centre, units),
        "scene_input": (("scene", "channel"), clean[scene_indices]),
        "held_out": ("trial", is_test),
        "centre": ("channel", centre, units),
        "scale": ("channel", scale, units),
    }
    names = [f"{classes[labels[trial]]} (trial {trial})" for trial in np.flatnonzero(is_test)[scene_indices]]
    coords = {"rule": LEARNING_RULES, "label": classes, "stage": list(stages), "scene": names}
    # The recording's own coordinates may share a name with a result, as a stimulus's `angle` does.
    trial_signal = signal.isel(time=0, drop=True).drop_vars(
        [*variables, *classifier_result.variables, "block", "epoch"], errors="ignore"
    )
    dataset = xr.Dataset(variables, {**trial_signal.coords, **coords})
    return xr.merge(
        [dataset, classifier_result, generator.to_dataset("generator")], compat="override", join="exact"
    )
