"""A dense reference: one joint Gaussian over every state and observation of a trial."""

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from workbench.kalman import StateSpace


def make_random_covariance(rng, size, rank=None):
    root = rng.standard_normal((size, size + 2 if rank is None else rank))
    return root @ root.T / size


def make_random_model(rng, n, p, m=0, steps=None, full_R=True, Q_rank=None, **overrides):
    """Return a random model. With `steps`, every parameter varies in time."""

    def draw_parameter(sample_value):
        return sample_value() if steps is None else np.array([sample_value() for _ in range(steps)])

    parameters = {
        "A": draw_parameter(lambda: 0.8 * rng.standard_normal((n, n)) / np.sqrt(n)),
        "C": draw_parameter(lambda: rng.standard_normal((p, n))),
        "Q": draw_parameter(lambda: make_random_covariance(rng, n, Q_rank)),
        "R": draw_parameter(
            lambda: make_random_covariance(rng, p) if full_R else np.diag(rng.uniform(0.2, 2, p))
        ),
        "B": draw_parameter(lambda: rng.standard_normal((n, m))) if m else None,
        "D": draw_parameter(lambda: rng.standard_normal((p, m))) if m else None,
        "b": draw_parameter(lambda: rng.standard_normal(n)),
        "d": draw_parameter(lambda: rng.standard_normal(p)),
        "m0": rng.standard_normal(n),
        "P0": make_random_covariance(rng, n),
    }
    return StateSpace(**(parameters | overrides))


def compute_dense_posterior(model, y, u=None):
    """Return the means (time, n), the joint covariance (time, n, time, n) and the log-likelihood."""
    steps, n = len(y), model.states
    u = np.zeros((steps, 0)) if u is None else u

    def get_parameter(name, t, shape):
        value = getattr(model, name)
        return np.zeros(shape) if value is None else value[t] if value.ndim > len(shape) else value

    p, m = model.channels, u.shape[1]
    difference = np.eye(steps * n)
    for t in range(1, steps):
        difference[t * n : (t + 1) * n, (t - 1) * n : t * n] = -get_parameter("A", t - 1, (n, n))
    propagator = np.linalg.inv(difference)
    drifts = [get_parameter("B", t, (n, m)) @ u[t] + get_parameter("b", t, (n,)) for t in range(steps - 1)]
    mean = propagator @ np.concatenate([model.m0, *drifts])
    start = np.zeros((n, n)) if model.diffuse else model.P0
    cov = (
        propagator
        @ block_diag(start, *[get_parameter("Q", t, (n, n)) for t in range(steps - 1)])
        @ propagator.T
    )

    is_observed = ~np.isnan(y).ravel()
    C = block_diag(*[get_parameter("C", t, (p, n)) for t in range(steps)])[is_observed]
    R = block_diag(*[get_parameter("R", t, (p, p)) for t in range(steps)])[np.ix_(is_observed, is_observed)]
    offset = np.concatenate(
        [get_parameter("D", t, (p, m)) @ u[t] + get_parameter("d", t, (p,)) for t in range(steps)]
    )
    error, marginal = (y.ravel() - offset)[is_observed] - C @ mean, C @ cov @ C.T + R
    gain = np.linalg.solve(marginal, C @ cov).T
    loglik = multivariate_normal(cov=marginal).logpdf(error) if is_observed.any() else 0.0
    mean, cov = mean + gain @ error, cov - gain @ C @ cov
    if model.diffuse:  # generalised least squares for the start
        design = C @ propagator[:, :n]
        information = design.T @ np.linalg.solve(marginal, design)
        score = design.T @ np.linalg.solve(marginal, error)
        sensitivity, shift = propagator[:, :n] - gain @ design, np.linalg.solve(information, score)
        mean, cov = (
            mean + sensitivity @ shift,
            cov + sensitivity @ np.linalg.solve(information, sensitivity.T),
        )
        loglik += 0.5 * (score @ shift - np.linalg.slogdet(information)[1])
    return mean.reshape(steps, n), cov.reshape(steps, n, steps, n), loglik
