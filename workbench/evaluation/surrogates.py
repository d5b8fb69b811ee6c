"""Surrogate data, which keep a signal's own statistics and remove its relation to other signals."""

import numpy as np
import scipy  # which imports a submodule when it is first used

_MAX_ADJUSTMENTS, _MAX_SHIFT_CORRELATION = 20, 0.25


def shift_circularly(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `values` rotated along the first axis by a random 20% to 80% of its length.

    All columns share the offset, so autocorrelations and the correlations between columns are preserved.
    """
    return np.roll(values, round(rng.uniform(0.2, 0.8) * len(values)), axis=0)


def draw_trial_permutations(
    strata: list[np.ndarray], part_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return source trial indices, (trial, part), that permute each part independently within each stratum.

    `strata` partition the trial indices. Each part keeps its own dynamics and its trial-locked response.
    """
    source = np.empty((sum(map(len, strata)), part_count), int)
    for trials in strata:
        source[trials] = rng.permuted(np.tile(trials[:, None], part_count), axis=0)
    return source


def _draw_phase_factors(step_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a unit factor for each frequency of a real transform. The mean's is 1, and Nyquist's is ±1."""
    factors = np.exp(2j * np.pi * rng.random(step_count // 2 + 1))
    if step_count % 2 == 0:
        factors[-1] = np.copysign(1, factors[-1].real)
    factors[0] = 1
    return factors


def randomize_phases(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a stationary Gaussian surrogate along the first axis (Prichard and Theiler 1994).

    All columns share each frequency's random phase shift, so every auto- and cross-spectrum is preserved.
    """
    return scipy.fft.irfft(scipy.fft.rfft(values.T) * _draw_phase_factors(len(values), rng), len(values)).T


def randomize_phases_keeping_values(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation of each column along the first axis that has nearly the same spectra.

    This is the multivariate iterative amplitude-adjusted Fourier transform (Schreiber and Schmitz 2000). On
    sparse counts it would converge to a circular shift of `values`, so it stops once it resembles one.
    """
    columns = np.ascontiguousarray(values.reshape(len(values), -1).T, float)
    deviations = columns - columns.mean(axis=1, keepdims=True)
    spectra, sorted_columns, surrogate = scipy.fft.rfft(deviations), np.sort(columns), np.empty_like(columns)
    factors = _draw_phase_factors(len(values), rng)
    for _ in range(_MAX_ADJUSTMENTS):
        order = scipy.fft.irfft(spectra * factors, len(values)).argsort()
        np.put_along_axis(surrogate, order, sorted_columns, axis=1)
        cross_spectrum = np.sum(spectra.conj() * scipy.fft.rfft(surrogate), axis=0)
        cross_correlation = scipy.fft.irfft(cross_spectrum, len(values))
        if cross_correlation.max() > _MAX_SHIFT_CORRELATION * np.sum(deviations**2):
            break
        factors = np.exp(1j * np.angle(cross_spectrum))  # the common shifts that best match the surrogate
    return surrogate.T.reshape(values.shape)
