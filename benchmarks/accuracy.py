"""Each study's default on real recordings, beside its strongest baseline and on a null: docs/accuracy.md."""

import math
import re
from functools import cache, partial

import numpy as np
from scipy.linalg import convolution_matrix

import workbench as wb
from benchmarks._recordings import load_recording
from benchmarks._timing import print_table
from workbench.kalman import compute_bits_per_spike
from workbench.kalman.autoregressive import AutoregressionOptions
from workbench.pairs.gate import get_gate
from workbench.plotting.headline import list_figures

MAZE_VISIBLE_STEPS = 35  # of the 45 in a trial


def format_value(value, low=math.nan, high=math.nan):
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{float(value):z.3f}"
    return (text if math.isnan(low) else f"{text} ({low:.3f} to {high:.3f})").replace("-", "−")


def describe_score(result, metric):
    """Return the model's score, and the name and score of its strongest baseline."""
    figure = next(figure for figure in list_figures(result) if figure.score.metric.startswith(metric))
    reference = figure.reference
    return format_value(figure.score.value), f"{reference.name} {format_value(reference.value)}"


def compare_score(result, metric):
    """Return one cell: both scores, and the relation that the result's conclusion states, if any."""
    relations = "better|worse|level|not clearly better than each unit's mean rate"
    pattern = rf"{metric}[^.]* is \S+ (?:bits per spike, )?({relations})"
    match = re.search(pattern, result.attrs["conclusion"], re.IGNORECASE)
    return "; ".join(describe_score(result, metric)) + (f": **{match[1]}**" if match else "")


def score_forecasts(fit, load):
    yield "Recording", "Structure, states", "One-step error", "Error over 10 steps", "90% intervals cover"
    for name in ("Sleep EEG", "Resting fMRI", "One film run", "Nile", "Sleep EEG, shuffled"):
        result = fit("kalman", name)
        yield (
            name,
            f"{result['structure'].item()}, {result.sizes['state']}",
            compare_score(result, "one-step error"),
            compare_score(result, "forecast error"),
            f"{result['coverage'].sel(level=0.9).mean():.1%}",
        )


def interpolate_by_autoregression(y, gaps, order):
    """Return the values in `gaps` (gap, step) that minimise each channel's squared AR innovations."""
    model, filled = AutoregressionOptions(order, 1e-12).fit(y[None]), np.empty((*gaps.shape, y.shape[1]))
    context = gaps[:, :1] + np.arange(-order, gaps.shape[1] + order)
    for channel, mean in enumerate(model.mean):
        whitener = convolution_matrix([1, *-model.coefficients[::-1, channel]], context.shape[1], "valid")
        known = whitener @ np.nan_to_num(y[context, channel] - mean).T
        filled[..., channel] = mean - np.linalg.lstsq(whitener[:, order:-order], known)[0].T
    return filled


def score_imputation(fit, load):
    """Remove a gap from every channel every 3 s. The AR's order is the best on the removed values."""
    yield "Gap", "Imputation error", "AR interpolation"
    for gap_length in (5, 20):
        y = load("Sleep EEG")["signal"].values[0].astype(float)
        gaps = np.arange(150, len(y), 300)[:, None] + np.arange(gap_length)
        expected, sd = y[gaps], y.std(axis=0)
        y[gaps] = np.nan
        estimates = [wb.run("kalman", y, progress=False)["filled"].values[0, gaps]]
        estimates += [interpolate_by_autoregression(y, gaps, order) for order in (4, 8, 16, 32)]
        error, *baseline_errors = (np.sqrt(np.mean(((e - expected) / sd) ** 2)) for e in estimates)
        yield f"{10 * gap_length} ms", format_value(error), format_value(min(baseline_errors))


def score_populations(fit, load):
    yield "Recording", "States", "Co-smoothing", "Forward prediction", "90% intervals cover"
    for name in ("Maze", "Reaches", "Track", "Track, 20 ms", "Track, shuffled"):
        result = fit("kalman", name)
        yield (
            name,
            f"{result.sizes['state']}{', with readout' if 'readout_bounds' in result else ''}",
            compare_score(result, "co-smoothing"),
            compare_score(result, "forward prediction"),
            f"{result['coverage'].sel(level=0.9).mean():.1%}",
        )


def score_maze_test_trials(fit, load):
    """Follow the protocol of the Neural Latents Benchmark."""
    yield "Model", "Co-smoothing", "Forward prediction"
    test, model = load("Maze, test trials"), wb.load_model(fit("kalman", "Maze"))
    counts, is_held_out = test["signal"].astype(float), test["held_out"].values == 1
    visible = counts.copy()
    visible[:, :, is_held_out] = visible[:, MAZE_VISIBLE_STEPS:] = np.nan
    indices = np.s_[:, :MAZE_VISIBLE_STEPS, is_held_out], np.s_[:, MAZE_VISIBLE_STEPS:]
    for name, predictor in {"Default": model, "Without the readout": model.replace()}.items():
        rates = predictor.predict(visible)
        yield name, *(format_value(compute_bits_per_spike(rates[i], counts[i])) for i in indices)


def score_decoders(fit, load):
    methods = "`kalman`", "`wiener`", "`latent`", "`bayesian`"
    yield "Recording", "Variable", "Default", *methods, "p-value", "Median error"
    for name in ("Maze", "Reaches", "Track", "Head direction", "Track, shuffled"):
        result = fit("kalman", name)
        for variable in result["variable"].values:
            row = result.sel(variable=variable)
            values = (row["decoder_r2"], *row["decoder_method_r2"], row["decoder_p_value"])
            yield name, variable, *map(format_value, values), f"{row['decoder_median_error']:.3g}"


def score_switching(fit, load):
    yield "Recording", "States", "Gain", "Mixture", "Surrogates", "Evidence of switching"
    for name, settings in [
        ("Track", {}),
        ("Track", {"max_states": 40}),
        ("Track", {"model": "slds"}),
        ("Reaches", {}),
        ("Track, shuffled", {}),
    ]:
        result = fit("switching", name, **settings)
        scores = wb.get_scores(result)
        gains = scores[scores["metric"].str.startswith("held-out gain")].set_index("name")
        controls = gains["value"].reindex(["mixture without persistence", "stationary surrogates"])
        yield (
            ", ".join([name, *(f"`{key}={value}`" for key, value in settings.items())]),
            result.sizes["regime"],
            format_value(*gains.iloc[0][["value", "low", "high"]]),
            *("" if math.isnan(value) else format_value(value) for value in controls),
            "No" if "no evidence" in result.attrs["conclusion"] else "Yes",
        )


def score_blankets(fit, load):
    yield "Recording", "p-value of coupling", "Agreement between restarts"
    for name in ("Track", "Track, shuffled"):
        counts = load(name)["signal"].values.astype(float)
        result = wb.run("dmbd", np.sqrt(counts), noise_floor=0.3, progress=False)
        scores = wb.get_scores(result).set_index("metric")["value"]
        yield name, format_value(scores["coupling_p_value"]), f"{scores['restart agreement']:.0%}"


def fit_film_splits(fit):
    return [fit("pairs", name) for name in ("Film fMRI", "Film fMRI, second split")]


def score_pair_forecasts(fit, load):
    yield "Model", "First split: 1 step", "2", "4", "Rollout", "Second split: 1 step", "2", "4", "Rollout"
    forecasts = [result.sel(task="forecast") for result in fit_film_splits(fit)]
    for model in (
        "ar_ridge",
        "var_ridge",
        "ar_var",
        "adaptive_var",
        "pair_linear",
        "no_pair",
        "pair_operator",
    ):
        rows = [forecast.sel(model=model) for forecast in forecasts]
        errors = [error for row in rows for error in (*row["mse_by_horizon"], row["rollout_mse"].mean())]
        yield f"`{model}`", *map(format_value, errors)


def score_pair_claims(fit, load):
    yield "One step ahead", "First split", "Second split"
    results = fit_film_splits(fit)
    forecasts = [result.sel(task="forecast") for result in results]
    for model in ("adaptive_var", "no_pair"):
        labels = {"difference": f"Advantage over `{model}`", "excess_difference": "Less that on surrogates"}
        for name, label in labels.items():
            rows = (forecast.sel(model=model) for forecast in forecasts)
            yield label, *(format_value(row[name], row[f"{name}_low"], row[f"{name}_high"]) for row in rows)
    for finding in ("Beats the best baseline", "Pairs help"):
        items = (item for result in results for item in get_gate(result)["items"] if item["name"] == finding)
        yield finding, *("Yes" if item["passed"] else "No" for item in items)
    coverages = (forecast["coverage"].sel(model="pair_operator", level=0.9) for forecast in forecasts)
    yield "90% intervals cover", *(f"{coverage:.1%}" for coverage in coverages)


def score_spikes(fit, load):
    yield "Recording", "Second-half log loss, in bits per spike", "Compressed size, in bytes"
    for name in ("Track, 20 ms", "Reaches", "Grasshopper", "Track, 20 ms, shuffled"):
        result = fit("spikes", name)
        yield name, compare_score(result, "second-half log loss"), compare_score(result, "compressed size")


def score_predictive_recordings(fit, load):
    yield "Recording", "One-step error", "Oddball AUROC at 1 SD"
    for name in ("Sleep EEG", "Resting fMRI", "Reaches", "Nile", "Sleep EEG, shuffled"):
        result = fit("predictive", name)
        aurocs = result["oddball_auroc_by_size"].sel(oddball_size=1).to_series()
        baseline = aurocs.drop("surprise").idxmax()
        auroc_cell = f"{format_value(aurocs['surprise'])}; {baseline} {format_value(aurocs[baseline])}"
        yield name, compare_score(result, "one-step error"), auroc_cell


def score_digits(fit, load):
    yield "Digits, seeds 0 to 4", "Predictive coding", "Baseline"
    results = [fit("predictive", "Digits", seed=seed) for seed in range(5)]

    def summarise(name):
        values = [result[name].item() for result in results]
        return format_value(np.mean(values), min(values), max(values))

    yield "Classifier's accuracy", summarise("accuracy"), f"Backpropagation {summarise('backprop_accuracy')}"
    yield "Generator's accuracy", summarise("generator_accuracy"), ""
    for task in ("denoising", "completion"):
        baseline = format_value(results[0][f"mean_{task}_error"])
        yield f"{task.capitalize()} error", summarise(f"{task}_error"), f"Mean image {baseline}"


TABLES = (
    score_forecasts,
    score_imputation,
    score_populations,
    score_maze_test_trials,
    score_decoders,
    score_switching,
    score_blankets,
    score_pair_forecasts,
    score_pair_claims,
    score_spikes,
    score_predictive_recordings,
    score_digits,
)


def run(options):
    if not options.recordings:
        print("This benchmark needs --recordings.")
        return
    load = partial(load_recording, options.recordings)

    @cache
    def fit(study, name, **settings):
        return wb.run(study, load(name), progress=False, **settings)

    for build_rows in TABLES:
        rows = build_rows(fit, load)
        print_table(next(rows), rows)
