"""Simulators with known parameters, and reference computations that share no mathematics with the models."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment

from workbench.inference.hmm import forward_backward
from workbench.switching.batching import index_models
from workbench.switching.em import Fit
from workbench.switching.model import to_masked_sequences


class Planted(NamedTuple):
    y: np.ndarray
    states: np.ndarray
    true_probability: np.ndarray  # the states' posterior under the true parameters


def build_transition(state_count, stay):
    return stay * np.eye(state_count) + (1 - stay) * (1 - np.eye(state_count)) / max(state_count - 1, 1)


def draw_states(rng, state_count, step_count, stay):
    jumps = (rng.random(step_count) > stay) * rng.integers(1, max(state_count, 2), step_count)
    return jumps.cumsum() % state_count


def build_rotations(rng, state_count, size, radius=0.95):
    """Return a damped rotation for each state, each at its own angle and in its own planes."""
    matrices = []
    for angle in np.linspace(0.15, 0.75, state_count):
        block = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        basis = stats.special_ortho_group.rvs(size, random_state=rng)
        matrices.append(radius * basis @ np.kron(np.eye(size // 2), block) @ basis.T)
    return np.array(matrices)


def simulate_dynamics(rng, A, states, noise_sd):
    x = noise_sd * rng.standard_normal((len(states), A.shape[1]))
    for t in range(1, len(x)):
        x[t] += A[states[t]] @ x[t - 1]
    return x


def simulate_hmm(kind, seed, state_count=3, step_count=2000, channel_count=4, stay=0.96):
    """Return data from a "gaussian", "poisson" or "autoregressive" HMM."""
    rng = np.random.default_rng(seed)
    states = draw_states(rng, state_count, step_count, stay)
    if kind == "gaussian":
        means = rng.standard_normal((state_count, channel_count))
        roots = np.eye(channel_count) + 0.2 * rng.standard_normal((state_count, channel_count, channel_count))
        y = means[states] + np.einsum(
            "tij,tj->ti", roots[states], rng.standard_normal((step_count, channel_count))
        )
        densities = [
            stats.multivariate_normal(m, L @ L.T).logpdf(y) for m, L in zip(means, roots, strict=True)
        ]
    elif kind == "poisson":
        rates = np.exp(rng.normal(-0.7, 0.6, (state_count, 3 * channel_count)))
        y = rng.poisson(rates[states]).astype(float)
        densities = [stats.poisson.logpmf(y, rate).sum(axis=1) for rate in rates]
    else:
        A = build_rotations(rng, state_count, channel_count)
        y = simulate_dynamics(rng, A, states, 1.0)
        densities = [np.append(0, stats.norm.logpdf(y[1:] - y[:-1] @ a.T).sum(axis=1)) for a in A]
    posterior = forward_backward(
        np.transpose(densities)[None, :, None].copy(),
        np.array([step_count]),
        np.full(state_count, -np.log(state_count)),
        np.log(build_transition(state_count, stay))[None],
    )
    return Planted(y, states, posterior.probability[0, :, 0])


def filter_regimes(y, A, noise_sd, C, d, observation_sd, transition):
    """Return each step's state log-likelihoods from an interacting-multiple-model filter (Blom 1984).

    Without `observation_sd`, y is Poisson, and each update is a Laplace approximation.
    """
    state_count, size = A.shape[:2]
    probability, densities = np.full(state_count, 1 / state_count), np.empty((len(y), state_count))
    mean, cov = np.zeros((state_count, size)), np.tile(np.eye(size), (state_count, 1, 1))
    for t, observed in enumerate(y):
        predicted = probability @ transition
        mixing = probability[:, None] * transition / predicted
        spread = mean[:, None] - mixing.T @ mean
        cov = np.einsum("jk,jkab->kab", mixing, cov[:, None] + spread[..., None] * spread[:, :, None])
        prior_mean = mean = np.einsum("kab,kb->ka", A, mixing.T @ mean)
        precision = np.linalg.inv(A @ cov @ A.mT + noise_sd**2 * np.eye(size))
        for _ in range(1 if observation_sd else 3):
            linear = mean @ C.T + d
            weight = np.full_like(linear, observation_sd**-2) if observation_sd else np.exp(linear)
            residual = (observed - linear) * weight if observation_sd else observed - weight
            cov = np.linalg.inv(precision + C.T * weight[:, None] @ C)
            gradient = residual @ C - np.einsum("kab,kb->ka", precision, mean - prior_mean)
            mean = mean + np.einsum("kab,kb->ka", cov, gradient)
        linear, shift = mean @ C.T + d, mean - prior_mean
        fit = (
            -((observed - linear) ** 2) * weight / 2 if observation_sd else observed * linear - np.exp(linear)
        )
        penalty = np.einsum("ka,kab,kb->k", shift, precision, shift) - np.linalg.slogdet(cov @ precision)[1]
        densities[t] = fit.sum(axis=1) - penalty / 2
        probability = predicted * np.exp(densities[t] - densities[t].max())
        probability /= probability.sum()
    return densities


def simulate_slds(kind, seed, state_count=3, step_count=3000, channel_count=10, size=4, *, infer=True):
    """Return data from a switching LDS with "gaussian" or "poisson" observations."""
    rng, stay, noise_sd = np.random.default_rng(seed), 0.98, 0.3
    states, A = draw_states(rng, state_count, step_count, stay), build_rotations(rng, state_count, size)
    x = simulate_dynamics(rng, A, states, noise_sd)
    if kind == "gaussian":
        C, observation_sd = rng.normal(0, size**-0.5, (channel_count, size)), 0.5
        y = rng.normal(x @ C.T, observation_sd)
    else:
        C, observation_sd = rng.normal(0, 0.6 * size**-0.5, (3 * channel_count, size)), None
        y = rng.poisson(np.exp(x @ C.T)).astype(float)
    if not infer:
        return Planted(y, states, None)
    transition = build_transition(state_count, stay)
    densities = filter_regimes(y, A, noise_sd, C, 0, observation_sd, transition)
    posterior = forward_backward(
        densities[None, :, None], np.array([step_count]), np.zeros(state_count), np.log(transition)[None]
    )
    return Planted(y, states, posterior.probability[0, :, 0])


def simulate_autoregression(seed, step_count=2000, channel_count=2):
    """Return one damped oscillation, which does not switch."""
    rng = np.random.default_rng(seed)
    return simulate_dynamics(rng, build_rotations(rng, 1, channel_count), np.zeros(step_count, int), 1.0)


def start_em(model, data):
    """Return the likelihood of `data`, and a fit with the parameters of `model` that EM can continue."""
    likelihood = model._build_likelihood(model._standardize(to_masked_sequences(data))).add_prior()
    chain, emission = (index_models(parameters, None) for parameters in (model.chain, model.emission))
    fit = Fit(chain, emission, likelihood.initialize_posterior(chain, emission))
    return likelihood, model._em.run_e_step(likelihood, fit)


def compute_accuracy(probability, states):
    """Return the fraction of steps whose most probable state is right, under the best relabelling."""
    confusion = np.zeros((probability.shape[-1], states.max() + 1))
    np.add.at(confusion, (probability.argmax(axis=-1).ravel(), states.ravel()), 1)
    return confusion[linear_sum_assignment(confusion, maximize=True)].sum() / states.size
