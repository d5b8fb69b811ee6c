"""The predictive distribution of a count whose log rate is Gaussian."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import betainc, nbdtrik

_DISPERSION_RANGE = 1e-7, 1e4
_MIN_LOG_MEAN = -100.0
_ENUMERATED_COUNTS = 32  # quantiles above it are found by root finding, which is much slower


def compute_dispersion(log_rate_variance: np.ndarray) -> np.ndarray:
    """Return the squared coefficient of variation of a log-normal rate."""
    return np.expm1(np.clip(log_rate_variance, *np.log1p(_DISPERSION_RANGE)))


class CountDistribution(NamedTuple):
    """The negative binomial with the mean and variance of a Poisson log-normal mixture.

    Its variance is mean + dispersion × mean².
    """

    mean: np.ndarray
    dispersion: np.ndarray

    @classmethod
    def from_log_rate(cls, mean: np.ndarray, variance: np.ndarray, max_counts: np.ndarray) -> Self:
        """Return the distribution for a log rate with `mean` and `variance`. `max_counts` bound its mean."""
        log_mean = np.clip(mean + variance / 2, _MIN_LOG_MEAN, np.log(max_counts))
        return cls(np.exp(log_mean), compute_dispersion(variance))

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.mean * (1 + self.dispersion * self.mean))

    def _compute_zero_probability(self) -> np.ndarray:
        return np.exp(-np.log1p(self.dispersion * self.mean) / self.dispersion)

    def compute_cdf(self, counts: np.ndarray) -> np.ndarray:
        """Return P(count ≤ `counts`)."""
        cdf, is_positive = self._compute_zero_probability() * (counts >= 0), counts > 0
        mean, dispersion = self.mean[is_positive], self.dispersion[is_positive]
        cdf[is_positive] = betainc(1 / dispersion, counts[is_positive] + 1, 1 / (1 + dispersion * mean))
        return cdf

    def compute_quantile(self, probability: float) -> np.ndarray:
        """Return the least count whose cumulative probability is at least `probability`."""
        quantile, index = np.zeros(self.mean.size), np.arange(self.mean.size)
        mean, dispersion = self.mean.ravel(), self.dispersion.ravel()
        cdf = pmf = self._compute_zero_probability().ravel()
        for count in range(1, _ENUMERATED_COUNTS):
            is_below = cdf < probability
            index, mean, dispersion, cdf, pmf = (a[is_below] for a in (index, mean, dispersion, cdf, pmf))
            quantile[index] = count
            pmf = pmf * mean * (1 + (count - 1) * dispersion) / (count * (1 + dispersion * mean))
            cdf = cdf + pmf
        quantile[index] = np.ceil(nbdtrik(probability, 1 / dispersion, 1 / (1 + dispersion * mean)))
        return quantile.reshape(self.mean.shape)

    def compute_coverage(self, counts: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return how many of `counts` lie in the central interval of each of `levels`. NaN is skipped.

        It is the expectation over the randomised probability integral transform, which
        is uniform between P(count < observed) and P(count ≤ observed).
        """
        low, high = (self.compute_cdf(counts - shift)[~np.isnan(counts)] for shift in (1, 0))
        width = np.maximum(high - low, 1e-300)
        bounds = (1 + np.outer(levels, [-1, 1])) / 2
        return np.diff([[np.clip((b - low) / width, 0, 1).sum() for b in pair] for pair in bounds])[:, 0]
