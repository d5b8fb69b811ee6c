"""Each task in the peer libraries, as {name: (call, iterations)}. Each must reproduce our likelihood."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter, lgssm_smoother
from statsmodels.tsa.statespace import kalman_filter, kalman_smoother
from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ

jax.config.update("jax_enable_x64", True)


def _build_statsmodels_model(model, trial, task, option):
    peer = kalman_smoother.KalmanSmoother(model.channels, model.states)
    peer.bind(np.asfortranarray(trial.T))
    peer["design"] = np.moveaxis(model.C, 0, -1) if "C" in model.varying else model.C
    peer["obs_cov"], peer["transition"], peer["state_cov"] = model.R, model.A, model.Q
    peer["selection"] = np.eye(model.states)
    if model.diffuse:
        peer.initialize_diffuse()
    else:
        peer.initialize_known(np.array(model.m0), np.array(model.P0))
    for flag in option:
        setattr(peer, flag, True)
    peer.smoother_output = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
    if task == "filter":  # keep only what we return
        peer.set_conserve_memory(
            kalman_filter.MEMORY_CONSERVE
            & ~kalman_filter.MEMORY_NO_FILTERED
            & ~kalman_filter.MEMORY_NO_LIKELIHOOD
        )
    return peer


def _build_statsmodels_call(model, y, task, option):
    """statsmodels needs a model for each trial; constructing those is not timed."""
    models = [_build_statsmodels_model(model, trial, task, option) for trial in y]
    return lambda: sum(getattr(peer, task)().llf_obs.sum() for peer in models)


def build_statsmodels_inference(model, y, task):
    """Return the fastest statsmodels filter that reproduces the likelihood."""
    options = [[], ["filter_univariate"], ["filter_chandrasekhar"]]
    if model.channels > model.states:
        options += [["filter_collapsed"], ["filter_collapsed", "filter_univariate"]]
    expected, times = model.loglik(y), {}
    for option in options:
        try:
            call = _build_statsmodels_call(model, y, task, option)
            call()
            start = time.perf_counter()
            if np.isclose(call(), expected, rtol=1e-6):
                times[time.perf_counter() - start] = call
        except (RuntimeError, NotImplementedError, ValueError):
            continue  # not every method takes every model
    return {"statsmodels": (times[min(times)], 1)}


def build_statsmodels_em(model, y):
    """Return DynamicFactorMQ's EM, which requires one trial and no more states than channels."""
    if len(y) > 1 or model.states > model.channels:
        return {}
    peer = DynamicFactorMQ(
        y[0], factors=1, factor_multiplicities=model.states, idiosyncratic_ar1=False, standardize=False
    )
    Q_root = np.linalg.cholesky(model.Q)[np.tril_indices(model.states)]
    start = np.concatenate([model.C.ravel(), model.A.ravel(), Q_root, model.R.diagonal()])
    assert np.isclose(peer.loglike(start), model.loglik(y), rtol=1e-6)
    peer.ssm.filter_univariate, peer.ssm.filter_collapsed = True, True
    return {"statsmodels": (lambda: peer._em_iteration(start), 1)}


def build_dynamax_model(model):
    peer = LinearGaussianSSM(model.states, model.channels)
    initial_values = {
        "initial_mean": model.m0, "initial_covariance": model.P0, "dynamics_weights": model.A,
        "dynamics_covariance": model.Q, "emission_weights": model.C, "emission_covariance": model.R,
    }  # fmt: skip
    return peer, *peer.initialize(
        jax.random.PRNGKey(0), **{k: jnp.asarray(v) for k, v in initial_values.items()}
    )


def build_dynamax_inference(model, y, task):
    """dynamax rejects missing values. A diagonal R is passed both as a matrix and as a vector."""
    if np.isnan(y).any():
        return {}
    function, data = lgssm_filter if task == "filter" else lgssm_smoother, jnp.asarray(y)
    full = build_dynamax_model(model)[1]
    diagonal = full._replace(emissions=full.emissions._replace(cov=jnp.asarray(model.R.diagonal())))
    compiled = jax.jit(jax.vmap(function, (None, 0)))
    calls = {}
    for name, parameters in (("dynamax", full), ("dynamax (diagonal)", diagonal)):
        assert np.isclose(compiled(parameters, data).marginal_loglik.sum(), model.loglik(y), rtol=1e-6)
        calls[name] = (lambda parameters=parameters: jax.block_until_ready(compiled(parameters, data)), 1)
    return calls


def build_dynamax_em(model, y):
    if np.isnan(y).any():
        return {}
    (peer, parameters, properties), data = build_dynamax_model(model), jnp.asarray(y)

    @jax.jit
    def run_iteration(parameters, data):
        statistics, _ = jax.vmap(lambda trial: peer.e_step(parameters, trial))(data)
        return peer.m_step(parameters, properties, statistics, None)[0]

    return {"dynamax": (lambda: jax.block_until_ready(run_iteration(parameters, data)), 1)}
