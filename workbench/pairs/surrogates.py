"""Surrogate datasets, which preserve each parcel's own statistics and remove the pairing of parcels."""

from itertools import chain

import numpy as np
from scipy.fft import dct, idct

from workbench.evaluation.surrogates import draw_trial_permutations, shift_circularly
from workbench.pairs.dataset import StandardizedDataset, Trial
from workbench.pairs.split import Span, Split

_MAX_STRATUM_SIZE = 10  # spans; a surrogate trial reads every trial of its stratum


def randomize_cosine_signs(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return independent columns with the means, the cosine spectra and the missing entries of `values`.

    Unlike Fourier phase randomisation, it preserves a cosine high-pass exactly and assumes no periodicity.
    """
    is_observed = np.isfinite(values)
    mean = np.nansum(values, axis=0) / np.maximum(is_observed.sum(axis=0), 1)
    coefficients = dct(np.where(is_observed, values - mean, 0), axis=0) * rng.choice([-1, 1], values.shape)
    return np.where(is_observed, mean + idct(coefficients, axis=0), np.nan)


def make_spectral_surrogate(dataset: StandardizedDataset, seed: int) -> StandardizedDataset:
    """Return `dataset` with independent random cosine signs for every parcel and span."""

    def read_trial(trial: int) -> Trial:
        values = dataset.read_raw(trial).copy()
        for span in dataset.split.get_all_spans():
            if span.trial == trial:
                steps, rng = slice(span.start, span.stop), np.random.default_rng([seed, *span])
                values[steps] = randomize_cosine_signs(values[steps], rng)
        return dataset.standardize_trial(trial, values)

    return dataset.replace_trials(read_trial)


def draw_strata(split: Split, rng: np.random.Generator) -> dict[str, list[list[Span]]]:
    """Return each role's spans in random groups of at most `_MAX_STRATUM_SIZE` that cover the same steps.

    Spans that have no such partner are grouped with those of the most similar start and length.
    """
    strata: dict[str, list[list[Span]]] = {role: [] for role in split.spans}
    for role, spans in split.spans.items():
        groups: dict[tuple[int, int], list[Span]] = {}
        for span in (spans[index] for index in rng.permutation(len(spans))):
            groups.setdefault((span.start, span.stop), []).append(span)
        for group in (group for group in groups.values() if len(group) > 1):
            count = -(-len(group) // _MAX_STRATUM_SIZE)
            strata[role] += [group[index::count] for index in range(count)]
        single = [group[0] for _, group in sorted(groups.items()) if len(group) == 1]
        count = -(-len(single) // _MAX_STRATUM_SIZE)
        strata[role] += [
            single[len(single) * n // count : len(single) * (n + 1) // count] for n in range(count)
        ]
    return strata


def _resize_steps(source_count: int, count: int) -> np.ndarray | slice:
    """Return the index of `count` source steps that keep both ends: the middle is cut out, or repeated."""
    if count == source_count:
        return slice(None)
    steps = np.arange(count)
    return np.where(steps < count // 2, steps, steps + source_count - count) % source_count


def make_permuted_surrogate(dataset: StandardizedDataset, seed: int) -> StandardizedDataset | None:
    """Return `dataset` with each parcel's traces permuted independently across spans, and a rotated stimulus.

    Traces keep their filter transients, non-stationary variance, outliers and missing values.
    A stratum of n spans leaves 1/n of the pairs intact. Return None if that exceeds 1/2 in the training set.
    """
    rng = np.random.default_rng(seed)
    sources: dict[Span, tuple[list[Span], np.ndarray]] = {}  # the stratum, and each parcel's index in it
    strata = draw_strata(dataset.split, rng)
    if 2 * len(strata["train"]) > len(dataset.split.spans["train"]):
        return None
    for stratum in chain.from_iterable(strata.values()):
        permutations = draw_trial_permutations([np.arange(len(stratum))], dataset.parcels, rng)
        sources |= {span: (stratum, row) for span, row in zip(stratum, permutations, strict=True)}

    def read_trial(trial: int) -> Trial:
        signal, is_observed, stimulus, has_stimulus = (array.copy() for array in dataset.read_trial(trial))
        for span in (span for span in sources if span.trial == trial):
            stratum, source_indices = sources[span]
            for index, source_span in enumerate(stratum):
                steps, is_source = _resize_steps(source_span.steps, span.steps), source_indices == index
                for array, source in zip((signal, is_observed), dataset.read(source_span), strict=False):
                    np.copyto(array[span.start : span.stop], source[steps], where=is_source)
        steps = shift_circularly(np.arange(len(stimulus)), np.random.default_rng([seed, trial]))
        return Trial(signal, is_observed, stimulus[steps], has_stimulus[steps])

    return dataset.replace_trials(read_trial)
