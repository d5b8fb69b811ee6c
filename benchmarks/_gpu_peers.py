"""dynamax's smoothers on a GPU that torch shares."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import lgssm_smoother, parallel_lgssm_smoother

from benchmarks._kalman_peers import build_dynamax_model
from benchmarks._timing import measure_seconds

MAX_SEQUENTIAL_STEPS = 5000


def time_dynamax_smoothers(model, y):
    """Yield the seconds of the sequential and the parallel smoother, from and to arrays on the host.

    The sequential one is timed on a prefix, and scaled. Trials without gaps have equal covariances, so only
    the first trial's are copied.
    """
    parameters = build_dynamax_model(model)[1]
    for smoother, prefix in ((lgssm_smoother, y[:, :MAX_SEQUENTIAL_STEPS]), (parallel_lgssm_smoother, y)):

        @jax.jit
        def smooth_trials(y, smoother=smoother):
            posterior = jax.vmap(smoother, (None, 0))(parameters, y)
            return posterior.smoothed_means, posterior.smoothed_covariances[0]

        def smooth_on_host(prefix=prefix, smooth_trials=smooth_trials):
            return jax.device_get(smooth_trials(prefix))

        np.testing.assert_allclose(smooth_on_host()[0], model.smooth(prefix)["state_mean"], atol=1e-4)
        yield measure_seconds(smooth_on_host) * y.shape[1] / prefix.shape[1]
