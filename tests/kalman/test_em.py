import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.kalman.reference import compute_dense_posterior, make_random_model
from workbench.kalman import StateSpace
from workbench.kalman.batches import CPU, Task
from workbench.kalman.em import MStep
from workbench.kalman.fitting import build_batch, run_e_step
from workbench.kalman.sequences import Sequences


def simulate_ragged_trials(rng, model, steps=25):
    u = rng.standard_normal((4, steps, 1))
    y = model.sample(steps, u, seed=1).signal.values
    y[rng.random(y.shape) < 0.2] = np.nan
    lengths = [steps, steps - 3, 9, steps]
    return [y[i, :end] for i, end in enumerate(lengths)], [u[i, :end] for i, end in enumerate(lengths)]


def compute_dense_loglik(model, y, u):
    return sum(compute_dense_posterior(model, *trial)[2] for trial in zip(y, u, strict=True))


@pytest.mark.parametrize("full_R", [False, True])
@pytest.mark.parametrize("fixed", [[], ["A", "d"], ["C", "B", "m0"], ["Q", "R", "D"]])
def test_loglik_increases_and_fixed_parameters_are_unchanged(full_R, fixed):
    rng = np.random.default_rng(0)
    y, u = simulate_ragged_trials(rng, make_random_model(rng, 2, 4, 1, full_R=full_R))
    start = make_random_model(rng, 2, 4, 1, full_R=full_R)
    fitted = start.fit(y, u, iterations=25, fixed=fixed)
    assert (np.diff(fitted.history) > 0).all()
    assert fitted.history[-1] == pytest.approx(compute_dense_loglik(fitted, y, u))
    assert fitted.has_diagonal_noise != full_R
    for name, value in start.get_arrays().items():
        assert np.array_equal(getattr(fitted, name), value) == (name in fixed)


@pytest.mark.parametrize("full_R", [False, True])
@pytest.mark.parametrize(
    ("free", "varying"), [("ABbQ", ""), ("CDdR", ""), ("BQDR", "AC"), ("AC", "bD"), (["m0"], "QR")]
)
def test_em_converges_to_a_stationary_point_of_the_dense_loglik(free, varying, full_R):
    rng = np.random.default_rng(5)
    time_varying = make_random_model(rng, 2, 3, 1, steps=25, full_R=full_R).get_arrays()
    # Well away from zero noise, which EM only approaches.
    given = {"A": [[0.5, 0.4], [-0.4, 0.5]], "C": [[1, 0], [0, 1], [1, -1]], "Q": 1}
    given["R"] = np.eye(3) + 0.3 * full_R
    truth = make_random_model(rng, 2, 3, 1, **(given | {name: time_varying[name] for name in varying}))
    y, u = simulate_ragged_trials(rng, truth)
    fitted = truth.fit(y, u, iterations=1500, tolerance=1e-13, fixed=set(truth.get_arrays()) - set(free))
    for name in free:
        value = getattr(fitted, name)
        direction = value @ value if name in "QR" else rng.standard_normal(value.shape)
        up, down = (
            compute_dense_loglik(fitted.replace(**{name: value + h * direction}), y, u) for h in (1e-5, -1e-5)
        )
        assert abs(up - down) / 2e-5 < 2e-2, name


@pytest.mark.parametrize("offset", [10, 1e7])
def test_em_is_invariant_to_an_offset(offset):
    start = StateSpace.random(2, 4).replace(d=np.zeros(4))
    y = StateSpace.random(2, 4, seed=1).sample(50, trials=3).signal.values
    expected = start.fit(y, iterations=3)
    actual = start.replace(d=np.full(4, offset)).fit(y + offset, iterations=3)
    assert_allclose([actual.R.diagonal(), actual.d - offset], [expected.R.diagonal(), expected.d], atol=1e-6)


def test_em_is_invariant_to_an_offset_of_the_states():
    start = StateSpace.random(2, 4).replace(b=np.zeros(2), d=np.zeros(4), m0=np.zeros(2))
    y, offset = StateSpace.random(2, 4, seed=1).sample(50, trials=3).signal.values, np.full(2, 1e7)
    shifted = start.replace(b=offset - start.A @ offset, d=-start.C @ offset, m0=offset)
    expected, actual = (model.fit(y, iterations=2, fixed=["A", "C", "b", "d"]) for model in (start, shifted))
    assert_allclose(actual.Q, expected.Q, atol=1e-6)


def test_transition_statistics_from_moments_skip_padding_and_the_joins_of_trials():
    rng, lengths = np.random.default_rng(0), np.array([0, 9, 1, 4, 0, 9, 6])
    model, u = make_random_model(rng, 2, 3, 1), rng.standard_normal((7, 9, 1))
    y = np.where(np.arange(9)[:, None] < lengths[:, None, None], rng.standard_normal((7, 9, 3)), np.nan)
    batch = build_batch([task := Task(model, Sequences(y, u, lengths))], CPU)
    posterior, _ = run_e_step(batch, task, batch.arrays)
    trials, steps = np.nonzero(np.arange(9) < lengths[:, None] - 1)
    z = np.c_[posterior.mean[trials, steps], u[trials, steps], np.ones(len(steps))]
    residual = posterior.mean[trials, steps + 1] - z @ np.c_[model.A, model.B, model.b].T
    sums = MStep(batch, frozenset("A"), batch.arrays, posterior).expand_transition_statistics()
    for actual, expected in zip(sums, (z.T @ z, residual.T @ z, residual.T @ residual), strict=True):
        assert_allclose(actual, expected, atol=1e-10)


def test_em_recovers_planted_eigenvalues():
    truth = StateSpace.random(states=2, channels=6, seed=3)
    fitted = StateSpace.random(states=2, channels=6, seed=9).fit(truth.sample(5000, seed=0), iterations=300)
    assert_allclose(np.sort(np.linalg.eigvals(fitted.A)), np.sort(np.linalg.eigvals(truth.A)), atol=0.02)
    assert_allclose(fitted.R.diagonal(), truth.R.diagonal(), atol=0.04)
    assert len(fitted.history) < 300


def test_zero_process_noise_stays_zero():
    truth = StateSpace(A=[[1, 1], [0, 1]], C=[1, 0], Q=[0, 0.1], R=1, P0=1)
    fitted = truth.replace(Q=[0, 1]).fit(truth.sample(300), fixed=["A", "C"])
    assert not fitted.Q[0].any()
    assert (np.diff(fitted.history) > -1e-8).all()
