"""The leakage audit: checks for data leakage that would inflate test scores."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.evaluation.scaling import Standardizer
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.split import GAP_STEPS, ROLES, Span, Split

# Unfiltered fMRI has a floor of thermal noise, a tenth or a hundredth of its peak power.
_MIN_RELATIVE_POWER = 2e-3
_IDENTITY_PARCELS = 100


class Check(NamedTuple):
    name: str
    passed: bool
    reason: str
    voids: str = "all"  # the task whose scores a failure voids, or "all"; "claim" only closes the gate


def check_separation(split: Split, label: str) -> Check:
    problems = [
        f"{label} {', '.join(shared[:3])}{' and others' * (len(shared) > 3)} in both {role_a} and {role_b}"
        for role_a, role_b in combinations(ROLES, 2)
        if (role_b == "test" or not split.validates_on_training_trials)
        and (shared := sorted(set(split.get_levels(label, role_a)) & set(split.get_levels(label, role_b))))
    ]
    if problems:
        return Check(f"{label}s apart", False, f"The split has {'; '.join(problems)}.")
    if label == "subject" and split.has_guessed_subjects:
        reason = (
            "The subjects were guessed from file names, so one person may be on both sides of the split. "
            "Name the files like sub-01_run-1.csv, or assign the recording's subject coordinate."
        )
        return Check("subjects apart", False, reason, "claim")
    return Check(f"{label}s apart", True, f"No {label} is on both sides of the split.")


def check_overlap(split: Split) -> Check:
    by_trial: dict[int, list[tuple[Span, str]]] = {}
    for role, spans in split.spans.items():
        for span in spans:
            by_trial.setdefault(span.trial, []).append((span, role))
    for trial, trial_spans in by_trial.items():
        for (earlier, role_a), (later, role_b) in combinations(sorted(trial_spans), 2):
            if role_a != role_b and later.start - earlier.stop < GAP_STEPS:
                reason = (
                    f"In trial {trial}, {role_a} and {role_b} windows overlap "
                    f"or lie within {GAP_STEPS} steps."
                )
                return Check("no overlap", False, reason)
    return Check("no overlap", True, "No window reaches across the split.")


def _hash_windows(values: np.ndarray) -> np.ndarray:
    """Return a scale-invariant hash of the signs of each short window's differences."""
    is_increasing = np.diff(values, axis=0) > 0
    parcels, rng = is_increasing.shape[1], np.random.default_rng(0)
    window_steps = max(4, -(-256 // parcels))
    if len(is_increasing) < window_steps:
        return np.zeros(0, np.uint64)
    rows = is_increasing @ rng.integers(2**64, size=parcels, dtype=np.uint64)
    hashes = sliding_window_view(rows, window_steps) @ rng.integers(2**64, size=window_steps, dtype=np.uint64)
    # Windows with few sign changes, as in gaps or very smooth data, could match by chance.
    sign_changes = sliding_window_view(
        (is_increasing[1:] != is_increasing[:-1]).sum(axis=1), window_steps - 1
    ).sum(axis=1)
    return hashes[sign_changes >= 32]


def check_duplicates(window_hashes: dict[str, dict[Span, np.ndarray]]) -> Check:
    for role_a, role_b in combinations(ROLES, 2):
        known = set(np.concatenate(list(window_hashes[role_a].values())).tolist())
        for span, hashes in window_hashes[role_b].items():
            if not known.isdisjoint(hashes.tolist()):
                duplicate = next(
                    p
                    for p, other_hashes in window_hashes[role_a].items()
                    if np.isin(hashes, other_hashes).any()
                )
                reason = (
                    f"Trial {span.trial} ({role_b}) has duplicate windows "
                    f"of trial {duplicate.trial} ({role_a})."
                )
                return Check("no duplicates", False, reason)
    return Check("no duplicates", True, "No window appears on both sides, even rescaled.")


def check_scaling(dataset: StandardizedDataset) -> Check:
    """Check that scaling excluded the test data. Global standardisation leaves a pooled mean of 0."""
    split, name = dataset.split, "training statistics"
    if set(dataset.scaling_spans) - set(split.spans["train"]):
        return Check(name, False, "The scaling statistics were taken from validation or test data.")
    training = dataset.moments.select(sorted({span.trial for span in dataset.scaling_spans}))
    all_centered, training_centered = (
        np.median(abs(s.compute_pooled_moments()[0]) / dataset.scale) < 1e-5
        for s in (dataset.moments, training)
    )
    if all_centered and not training_centered:
        reason = "The recording was standardised as a whole, with statistics taken from test data."
        return Check(name, False, reason)
    reason = "Scaling used the training set alone."
    if dataset.running_level:
        reason += (
            f" Offsets between runs held {dataset.offset_share:.0%} of the variance, "
            "so each run was measured from the mean of its own past."
        )
    return Check(name, True, reason)


def _compute_spectrum(values: np.ndarray) -> np.ndarray | None:
    """Return the power spectrum from zero to the Nyquist frequency.

    Windows with missing values are excluded, because the edges of a gap add broadband power.
    """
    signal = values[:, :: max(1, values.shape[1] // 64)]
    for size in (64, 32, 16):
        if len(signal) >= size:
            windows = sliding_window_view(signal, size, axis=0)[:: size // 4]
            if len(windows := windows[np.isfinite(windows).all(axis=2)]) >= 4:
                centred = windows - windows.mean(axis=1, keepdims=True)
                power = np.median(abs(np.fft.rfft(centred * np.hanning(size))) ** 2, axis=0)
                return np.interp(np.linspace(0, 1, 33), np.linspace(0, 1, len(power)), power)
    return None


def check_filtering(spectra: list[np.ndarray]) -> Check:
    name = "not low-passed"
    if not spectra:
        return Check(name, False, "Too few unbroken steps to check the spectrum for filtering.", "forecast")
    power = np.array(spectra)
    floor = power[:, 8:].min(axis=1) / np.maximum(power.max(axis=1), 1e-30)
    if not (filtered := floor < _MIN_RELATIVE_POWER).any():
        reason = (
            "The spectrum has power up to the highest frequency. A high-pass filter is not ruled out, and "
            "also makes noise predictable; the surrogate control measures that."
        )
        return Check(name, True, reason, "forecast")
    reason = (
        f"{filtered.sum()} of {len(power)} spans were band-passed or low-passed: their upper frequencies "
        f"fall to {np.median(floor[filtered]):.0e} of the peak power. Such a filter mixes the future "
        "into the past, so forecasts are invalid."
    )
    return Check(name, False, reason, "forecast")


def _compute_connectivity(signal: np.ndarray) -> np.ndarray:
    """Return the correlations of a subset of parcels in each half of a span, (2, pair)."""
    columns, halves = signal[:, :: -(-signal.shape[1] // _IDENTITY_PARCELS)], []
    columns = np.nan_to_num(columns - Standardizer.fit(columns).mean)
    for half in np.array_split(columns, 2):
        half = (half - half.mean(axis=0)) / (half.std(axis=0) + 1e-12)
        halves.append((half.T @ half / len(half))[np.triu_indices(half.shape[1], 1)])
    return np.array(halves)


def compute_identity_risk(connectivity: dict[str, np.ndarray], counts: dict[str, int]) -> dict[str, Any]:
    """Match each subject's earlier halves to the nearest of everyone's later halves (Finn et al. 2015)."""
    if len(connectivity) < 2:
        return {"accuracy": None, "text": "Not measured: it needs two or more labelled subjects."}
    earlier, later = np.stack([total / counts[name] for name, total in connectivity.items()], axis=1)
    earlier, later = earlier - earlier.mean(axis=0), later - later.mean(axis=0)
    nearest = (earlier @ later.T / (np.linalg.norm(later, axis=1) + 1e-12)).argmax(axis=1)
    accuracy, subjects = float(np.mean(nearest == np.arange(len(nearest)))), len(nearest)
    text = (
        f"{accuracy:.0%} of {subjects} subjects can be told from the rest by their connectivity "
        f"(chance is {1 / subjects:.0%})."
    )
    return {"accuracy": accuracy, "text": text}


def audit_leakage(dataset: StandardizedDataset) -> tuple[list[Check], dict[str, Any]]:
    """Return the checks and the identity risk, from one pass through the data."""
    split, spectra = dataset.split, []
    window_hashes: dict[str, dict[Span, np.ndarray]] = {role: {} for role in ROLES}
    connectivity: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for role, spans in split.spans.items():
        for span in spans:
            values = dataset.read_raw(span.trial)[span.start : span.stop] / dataset.scale
            window_hashes[role][span] = _hash_windows(values)
            if (spectrum := _compute_spectrum(values)) is not None:
                spectra.append(spectrum)
            if "subject" in split.labels:
                subject = split.labels["subject"][span.trial]
                connectivity[subject] = connectivity.get(subject, 0) + _compute_connectivity(values)
                counts[subject] = counts.get(subject, 0) + 1
    checks = [check_separation(split, label) for label in split.disjoint_labels]
    checks += [
        check_overlap(split),
        check_duplicates(window_hashes),
        check_scaling(dataset),
        check_filtering(spectra),
    ]
    return checks, compute_identity_risk(connectivity, counts)
