"""The predictive coding study. Trials of one step are labelled images; anything longer is a recording."""

import json
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_number
from workbench.core.progress import Progress
from workbench.core.recording import flatten_features
from workbench.core.study import Score
from workbench.evaluation.comparison import describe_paired_comparison, estimate_ratios
from workbench.evaluation.conclusions import describe_comparison
from workbench.predictive import image_study
from workbench.predictive.model import Network
from workbench.predictive.parametrization import compute_rate_factor
from workbench.predictive.settings import Settings
from workbench.predictive.temporal_model import TemporalNetwork

MAX_CHANNELS = 5000
MODEL_NAME = "predictive coding"

_OPTIONAL_METHODS = {  # by the variable whose presence they describe
    "autoregression_error": "A further baseline was the ridge AR or VAR with the lowest validation error.",
    "sensory_weights": "Validation chose to subtract each channel's ridge autoregression on its own past, "
    "so the network predicted the remainder.",
    "input_weights": "The state-space model had the inputs; the network and the autoregression predicted "
    "what a ridge regression on the current and past inputs left.",
}


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    signal = flatten_features(recording)
    if (channel_count := signal.sizes["channel"]) > MAX_CHANNELS:
        raise WorkbenchError(
            f"the recording has {channel_count} channels, and the limit is {MAX_CHANNELS}; "
            "select some with channels=, or if time is the last axis, say so with dims="
        )
    if signal.sizes["time"] == 1:
        result = image_study.run_image_study(signal, settings, progress)
    else:
        from workbench.predictive import temporal_study  # its Kalman baseline imports numba, which is slow

        result = temporal_study.run_temporal_study(recording, signal, settings, progress)
    return result.assign_coords(epoch=np.arange(1, settings.epochs + 1)).drop_attrs(deep=False)


def compute_metrics(result: xr.Dataset) -> dict[str, float]:
    if "accuracy" in result:
        return {
            "accuracy": result["accuracy"].item(),
            "backprop_accuracy": result["backprop_accuracy"].item(),
            "denoising_error": result["denoising_error"].item(),
            "mean_image's_denoising_error": result["mean_denoising_error"].item(),
            "completion_error": result["completion_error"].item(),
            "mean_image's_completion_error": result["mean_completion_error"].item(),
        }
    network_error, kalman, persistence, _ = result["prediction_error"].values
    return {
        "next_step_error": network_error,
        "kalman_error": kalman,
        **({"AR_error": result["autoregression_error"].item()} if "autoregression_error" in result else {}),
        "persistence_error": persistence,
        "oddball_AUROC": result["oddball_auroc"].item(),
    }


def _compare_methods(
    metric: str, values: dict[str, float], sums: Any = None, counts: Any = None, *, exponent: float = 1.0
) -> tuple[list[Score], dict[str, float]]:
    """Return the scores of the model and its baselines, and the 95% margin of each difference from the model.

    `sums` (method, block) and `counts` are absent from results that predate intervals.
    """
    low = high = margins = np.full(len(values), np.nan)
    if sums is not None:
        _, low, high, margins = estimate_ratios(sums, counts, exponent).values()
    scores = [
        Score(name, "baseline" if index else "model", metric, value, low[index], high[index])
        for index, (name, value) in enumerate(values.items())
    ]
    return scores, dict(zip(values, margins, strict=True))


def _compare_accuracies(result: xr.Dataset) -> tuple[list[Score], dict[str, float]]:
    values = {MODEL_NAME: result["accuracy"].item(), "backpropagation": result["backprop_accuracy"].item()}
    if "block_correct_count" not in result:
        return _compare_methods("accuracy", values)
    sums, counts = result["block_correct_count"].values, result["block_image_count"].values
    scores, margins = _compare_methods("accuracy", values, sums, counts)
    return [
        score._replace(low=np.maximum(score.low, 0), high=np.minimum(score.high, 1)) for score in scores
    ], margins


def _compare_forecasts(result: xr.Dataset) -> tuple[list[Score], dict[str, float]]:
    names = MODEL_NAME, "Kalman filter", "persistence", "mean", "autoregression"
    errors = *result["prediction_error"].values, float(result.get("autoregression_error", np.nan))
    blocks = (result[name].values for name in ("block_squared_error", "block_value_count") if name in result)
    return _compare_methods("one-step error", dict(zip(names, errors, strict=True)), *blocks, exponent=0.5)


def compute_scores(result: xr.Dataset) -> list[Score]:
    """Return the held-out scores of the networks and their baselines."""
    if "accuracy" in result:
        scores = _compare_accuracies(result)[0]
        for task in ("denoising", "completion"):
            scores += [
                Score(MODEL_NAME, "model", f"{task} error", result[f"{task}_error"].item()),
                Score("mean image", "baseline", f"{task} error", result[f"mean_{task}_error"].item()),
            ]
        return scores
    from workbench.predictive.temporal_study import REPORTED_ODDBALL_SIZE

    aurocs = result["oddball_auroc_by_size"].sel(oddball_size=REPORTED_ODDBALL_SIZE).to_series()
    return [
        *_compare_forecasts(result)[0],
        Score(MODEL_NAME, "model", "oddball AUROC", aurocs["surprise"]),
        *(
            Score(str(name), "baseline", "oddball AUROC", value)
            for name, value in aurocs.drop("surprise").items()
        ),
    ]


def describe_conclusion(result: xr.Dataset) -> str:
    """Return two sentences that compare the held-out scores with the baselines'."""
    scores = compute_scores(result)
    if "accuracy" in result:
        errors = [format_number(score.value) for score in scores if score.metric != "accuracy"]
        template = "Denoising error is {} (mean image, {}), and completion error is {} (mean image, {})."
        accuracy = describe_paired_comparison(*_compare_accuracies(result), higher_is_better=True)
        return f"{accuracy} {template.format(*errors)}"
    prediction = describe_paired_comparison(*_compare_forecasts(result))
    if (epoch := int(result["validation_error"].idxmin())) == result.sizes["epoch"]:
        prediction = f"{prediction[:-1]}; validation error was lowest at the limit of epochs={epoch}."
    return f"{prediction} {describe_comparison(scores, 'oddball AUROC', higher_is_better=True)}"


def load_model(result: xr.Dataset) -> Network:
    """Return the classifier of an image result, or the temporal network of a recording."""
    is_image_result = "accuracy" in result
    network = (
        Network.from_dataset(result, "classifier")
        if is_image_result
        else TemporalNetwork.from_dataset(result)
    )
    network.scales_arrays = True
    return network


def _format_sizes(network: Network) -> str:
    return "-".join(map(str, network.sizes))


def _describe_image_methods(result: xr.Dataset, settings: dict) -> list[str]:
    classifier, generator = (Network.from_dataset(result, name) for name in ("classifier", "generator"))
    test_count = int(result["held_out"].sum())
    factors = [compute_rate_factor(classifier.sizes, level) for level in range(1, len(classifier.sizes))]
    rate_scaling = (
        "From the input onwards, the learning rates of its weight matrices were multiplied by "
        f"{', '.join(f'{factor:.2g}' for factor in factors)}."
    )
    return [
        f"A {_format_sizes(classifier)} predictive coding network (Whittington and Bogacz 2017) with "
        f"{classifier.layers[1].activation} units was trained to classify "
        f"{result.sizes['trial'] - test_count} images, and tested on another {test_count}.",
        f"Each batch of {settings['batch']} settled for {classifier.rules.inference_steps} steps of size "
        f"{classifier.rules.inference_rate:g}, under a cross-entropy with labels smoothed by "
        f"{image_study.LABEL_SMOOTHING:g}.",
        *[rate_scaling] * (min(factors) < 1),
        "The same network, from the same weights and with the same batches, was trained by backpropagation.",
        f"A {_format_sizes(generator)} network that predicts pixels from labels (Rao and Ballard 1999), with "
        "learned precisions, repaired the held-out images without their labels: once with Gaussian noise of "
        f"{image_study.NOISE_SD:g} SD added, and once with the lower half hidden. "
        "Errors are root mean squares.",
    ]


def _describe_temporal_methods(result: xr.Dataset, settings: dict) -> list[str]:
    from workbench.predictive import selection, temporal_study

    network, epoch = TemporalNetwork.from_dataset(result), int(result["validation_error"].idxmin())
    refit_epochs = int(result.get("refit_epochs", 0))
    refit = (
        f"Training continued at half the rate for {format_count(refit_epochs, 'epoch')} on those steps too."
    )
    return [
        f"A {_format_sizes(network)} temporal predictive coding network (Rao and Ballard 1999; Bogacz 2017) "
        f"with {network.layers[0].activation} units and learned precisions was trained on z-scored channels "
        f"to predict the next step, without the last {settings['held_out']:.0%} of the recording.",
        f"The last {selection.VALIDATION_FRACTION:.0%} of the rest chose epoch {epoch}, and weight "
        f"updates {'averaged over' if result['averaged_updates'] else 'at the mode of'} the posterior.",
        *[refit] * (refit_epochs > 0),
        "Held-out errors are root mean squares in SDs of each channel, beside those of persistence and of a "
        "state-space model fitted by expectation-maximisation.",
        *(sentence for name, sentence in _OPTIONAL_METHODS.items() if name in result),
        "Surprise is half the squared, precision-weighted error left after inference.",
        "Oddballs were held-out steps pushed, one at a time, in a random direction by "
        f"{temporal_study.REPORTED_ODDBALL_SIZE:g} SD per channel.",
    ]


def describe_methods(result: xr.Dataset) -> str:
    settings = json.loads(result.attrs["settings"])
    sentences = (_describe_image_methods if "accuracy" in result else _describe_temporal_methods)(
        result, settings
    )
    if settings["gate"] or settings["window"] > 1:
        sentences.append(
            f"Errors were gated at {settings['gate']:g} SD and averaged over {settings['window']} steps."
        )
    sentences.append(
        f"Updates were applied by Adam for {settings['epochs']} epochs, at a rate of "
        f"{settings['learning_rate']:g} that fell linearly over the second half."
    )
    return " ".join(sentences)
