"""The pair operator: a training step beside a GRU, planted edges, nulls and the map."""

import json
import sys

import numpy as np
import torch
import xarray as xr
from scipy.fft import dct, idct
from scipy.signal import butter, lfilter, sosfiltfilt

import workbench as wb
from benchmarks._pairs_page import benchmark_interactions
from benchmarks._timing import format_duration, print_table, run_in_fresh_process
from workbench.evaluation.metrics import compute_auroc
from workbench.pairs import gate, planted


def _time_step(*arguments):
    return json.loads(run_in_fresh_process([sys.executable, "-m", "benchmarks._pairs_step", *arguments])[2])


def benchmark_steps():
    print(
        "\nOne training step on the default batch, 1 × 512 steps. Memory is the growth of the process's peak."
    )
    gru = _time_step("gru", "cpu", 1000)[0]
    rows = [("per-parcel GRU, width 64", gru)]
    rows += [("pair operator", timing) for timing in _time_step("operator", "cpu", 250, 500, 1000, 2000)]
    if torch.cuda.is_available():
        rows += [(f"{kind} on a GPU", _time_step(kind, "cuda", 1000)[0]) for kind in ("operator", "bf16")]
    print_table(
        ["Model", "Parcels", "Step", "Memory", "Times faster than the GRU"],
        (
            (
                name,
                timing["parcels"],
                format_duration(timing["seconds"]),
                f"{timing['megabytes']:.0f} MB",
                f"{gru['seconds'] / timing['seconds']:.1f}" if timing["parcels"] == 1000 else "",
            )
            for name, timing in rows
        ),
    )


def _score_edges(seed, **options):
    recording = planted(seed, subjects=24, **options)
    settings = {"progress": False, "epochs": 1, "rollout_steps": 1}
    result = wb.run("pairs", recording.isel(trial=slice(12)), **settings)
    size, edges, significant = (
        abs(result.coupling.values),
        recording.planted.values != 0,
        result.significant.values,
    )
    if not edges.any():
        return np.nan, significant.sum(), np.nan
    others = size[~edges & ~np.eye(len(size), dtype=bool)]
    replication = wb.run("pairs", recording.isel(trial=slice(12, None)), **settings | {"epochs": 0})
    same_sign = np.mean((replication.coupling * result.coupling).values[significant] > 0)
    return compute_auroc(size[edges], others), significant.sum(), same_sign


def benchmark_planted_edges():
    cases = {
        "plain": {},
        "shared noise 0.7, jitter 1 s": {"shared_noise": 0.7, "hrf_jitter": 1},
        "no coupling": {"coupling": 0},
        "no coupling, shared stimulus": {"coupling": 0, "features": 4},
    }
    means = (
        (name, np.mean([_score_edges(seed, **c) for seed in range(100, 105)], axis=0))
        for name, c in cases.items()
    )
    print_table(
        ["Planted data, mean of 5 seeds", "AUROC", "Significant of 3,540", "Same sign in new subjects"],
        ((name, *(f"{value:.3g}".replace("nan", "") for value in values)) for name, values in means),
    )


def benchmark_shared_signal():
    counts = []
    for rng in map(np.random.default_rng, range(200, 205)):
        shared = lfilter([0.6], [1, -0.8], rng.standard_normal((12, 400, 1)), axis=1)
        recording = _make_recording(shared * rng.uniform(0.5, 1.5, 12) + rng.standard_normal((12, 400, 12)))
        counts.append(int(wb.run("pairs", recording, progress=False, epochs=1).significant.sum()))
    print(f"\nSignificant of 132 pairs with one shared signal and no coupling, by seed: {counts}")


def _make_recording(signal):
    subjects = [f"sub-{index:02}" for index in range(len(signal))]
    return xr.Dataset({"signal": (("trial", "time", "channel"), signal)}, {"subject": ("trial", subjects)})


def _make_high_passed_noise(seed, butterworth_order):
    """Return white noise at a repetition time of 2 s. Order 0 selects a 128 s cosine basis."""
    noise = np.random.default_rng(seed).standard_normal((15, 200, 20))
    if butterworth_order:
        signal = sosfiltfilt(butter(butterworth_order, 0.01, "highpass", fs=0.5, output="sos"), noise, axis=1)
    else:
        signal = idct(dct(noise, axis=1) * (np.arange(200) >= 7)[:, None], axis=1)
    return _make_recording(signal)


def _make_unequal_noise(seed):
    """Return runs of 150 to 220 steps, each with its own first-order Butterworth high-pass."""
    rng, signal = np.random.default_rng(seed), np.full((15, 220, 20), np.nan)
    sections = butter(1, 0.01, "highpass", fs=0.5, output="sos")
    for run_signal, steps in zip(signal, rng.permutation(np.arange(150, 221, 5)), strict=True):
        run_signal[:steps] = sosfiltfilt(sections, rng.standard_normal((steps, 20)), axis=0)
    return _make_recording(signal)


def _get_findings(recording):
    result = wb.run("pairs", recording, progress=False, rollout_steps=1)
    passed = {item["name"]: item["passed"] for item in gate.get_gate(result)["items"]}
    findings = passed["Beats the best baseline"], passed["Pairs help"]
    return *findings, all(findings)


def benchmark_high_passed_noise():
    rows = []
    for order in (0, 1, 2, 5):
        seeds = range(1000 + 10 * order, 1008 + 10 * order)
        counts = np.sum([_get_findings(_make_high_passed_noise(seed, order)) for seed in seeds], axis=0)
        rows.append((f"0.01 Hz Butterworth, order {order}" if order else "128 s cosine basis", *counts))
    counts = np.sum([_get_findings(_make_unequal_noise(seed)) for seed in range(1100, 1105)], axis=0)
    rows.append(("Order 1, runs of unequal length, of 5", *counts))
    print_table(["High-passed noise, of 8 seeds", "Beats the best baseline", "Pairs help", "Both"], rows)


def _print_models(result, columns):
    rows = zip(result.model.values, *(column.values for column in columns.values()), strict=True)
    print_table(
        ["Model", *columns], ((name, *(f"{v:.4f}".replace("nan", "") for v in row)) for name, *row in rows)
    )


def benchmark_other_tasks(path):
    """Masking, the stimulus and its shifted control. They take minutes: python -m benchmarks.pairs FILE."""
    real = wb.run("pairs", path, tasks=["masked", "stimulus"], progress=False)
    shifted = wb.run("pairs", path, tasks=["stimulus"], stimulus_shift=150, progress=False)
    columns = {
        "Masked error": real.mse.sel(task="masked"),
        "Masked coverage": real.coverage.sel(task="masked", level=0.9),
        "Stimulus r": real.correlation.sel(task="stimulus"),
        "Stimulus coverage": real.coverage.sel(task="stimulus", level=0.9),
        "Shifted r": shifted.correlation.sel(task="stimulus").reindex(model=real.model),
    }
    _print_models(real, columns)


def run(options):
    benchmark_steps()
    benchmark_planted_edges()
    benchmark_shared_signal()
    benchmark_high_passed_noise()
    benchmark_interactions()


if __name__ == "__main__":
    benchmark_other_tasks(sys.argv[1])
