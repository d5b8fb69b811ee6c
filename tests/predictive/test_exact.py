"""Checks with exact answers: autograd, dense Gaussian algebra, and the Kalman filter."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from workbench.kalman import StateSpace
from workbench.predictive import Network, TemporalNetwork

FUNCTIONS = {"tanh": torch.tanh, "relu": torch.relu, "linear": lambda x: x, "square": torch.square}
CONVERGENCE_RULES = {"inference_steps": 20_000, "tolerance": 1e-10, "adaptive": True}


def make_random_network(sizes, full=False, network_class=Network, **options):
    """Return a float64 network in which no parameter has a special value."""
    rng, network = np.random.default_rng(1), network_class(sizes, dtype="float64", **options)
    for level, size in enumerate(sizes):
        root = rng.normal(size=(size, size))
        precision = root @ root.T / size + np.eye(size) if full else rng.uniform(0.5, 2, size)
        network.set(
            level,
            bias=rng.normal(0, 0.3, size),
            precision=1.7 if network.layers[level].softmax else precision,
        )
    return network


def compute_energy_by_autograd(network, values, previous=None):
    """Return F for each sample, and the gradients of its sum."""
    leaves = network.copy_parameters() | {f"value_{level}": value for level, value in enumerate(values)}
    p = {name: torch.tensor(value, requires_grad=True) for name, value in leaves.items()}
    f, energy = [FUNCTIONS[layer.activation] for layer in network.layers], 0
    for k, layer in enumerate(network.layers):
        mean, precision = p[f"bias_{k}"], p[f"precision_{k}"]
        if k:
            mean = mean + f[k - 1](p[f"value_{k - 1}"]) @ p[f"weights_{k}"].T
        if previous:
            recurrent = p[f"recurrent_{k}"]
            mean = (
                mean
                + f[k](torch.tensor(previous[k])) @ (recurrent if recurrent.ndim == 2 else recurrent.diag()).T
            )
        if layer.softmax:
            energy += precision[0] * torch.nn.functional.cross_entropy(
                mean, p[f"value_{k}"], reduction="none"
            )
        else:
            precision, error = precision if precision.ndim == 2 else precision.diag(), p[f"value_{k}"] - mean
            energy += (((error @ precision) * error).sum(axis=1) - precision.logdet()) / 2
    energy.sum().backward()
    return energy.detach().numpy(), {name: leaf.grad.numpy() for name, leaf in p.items()}


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("activation", "output", "full", "network_class"),
    [
        ("tanh", "gaussian", False, Network),
        ("relu", "softmax", False, Network),
        ("square", "gaussian", True, Network),
        ("linear", "softmax", True, Network),
        ("tanh", "gaussian", False, TemporalNetwork),
    ],
)
@pytest.mark.parametrize("clamped", [True, False])
def test_the_updates_are_the_gradient_of_the_energy(
    library, activation, output, full, network_class, clamped
):
    rng, sizes = np.random.default_rng(0), [3, 5, 4, 6, 2]
    rules = {"normalise": False, "adaptive": False, "inference_rate": 0.02, "inference_steps": 6}
    network = make_random_network(
        sizes, full, network_class, activation=activation, output=output, library=library, **rules
    )
    x = rng.normal(size=(7, 3)) if clamped else None
    y = rng.integers(2, size=7) if output == "softmax" else rng.normal(size=(7, 2))
    previous = [rng.normal(size=(7, size)) for size in sizes] if network_class is TemporalNetwork else None
    history = network.infer(x, y, previous=previous, record=True).history
    assert len(history) == 7
    for step, state in enumerate(history):  # the first steps skip the layers that no error has reached
        energy, gradient = compute_energy_by_autograd(network, state.values, previous)
        assert_allclose(state.energy, energy)
        for level in range(clamped, 4) if step < 6 else ():
            change = history[step + 1].values[level] - state.values[level]
            assert_allclose(change, -0.02 * gradient[f"value_{level}"], atol=1e-13)
    updates = network.compute_updates(x, y, previous=previous)
    assert len(updates) == 9 + 5 * bool(previous)
    for (level, name), update in updates.items():
        assert_allclose(update, -gradient[f"{name}_{level}"] / 7, atol=1e-13)


def compute_joint_gaussian(network):
    """Return the mean and covariance of all of a linear network's units, from the generative model."""
    boundaries, p = np.cumsum([0, *network.sizes]), network.copy_parameters()
    weights, noise = np.zeros((2, boundaries[-1], boundaries[-1]))
    for k in range(len(network.sizes)):
        units, precision = slice(boundaries[k], boundaries[k + 1]), p[f"precision_{k}"]
        noise[units, units] = np.linalg.inv(precision if precision.ndim == 2 else np.diag(precision))
        if k:
            weights[units, boundaries[k - 1] : boundaries[k]] = p[f"weights_{k}"]
    transfer = np.linalg.inv(np.eye(boundaries[-1]) - weights)
    return transfer @ np.concatenate(
        [p[f"bias_{k}"] for k in range(len(network.sizes))]
    ), transfer @ noise @ transfer.T


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "rules",
    [
        CONVERGENCE_RULES,
        CONVERGENCE_RULES | {"normalise": True},
        CONVERGENCE_RULES | {"adaptive": False, "window": 3, "inference_rate": 0.1},
        {"exact": True},
    ],
)
def test_a_linear_network_converges_to_the_posterior_mean(library, full, rules):
    network, nan = make_random_network([3, 4, 5], full, activation="linear", library=library), np.nan
    x = np.array([[nan, nan, nan], [1, nan, -1], [1, 2, 3], [nan, 1, nan]])
    y = np.array([[1, 2, 0, -1, 3], [nan, 2, nan, 0, 1], [0, 0, 1, nan, 1], [nan] * 5])
    inference = network.infer(x, y, **rules)
    assert inference.converged
    mean, cov = compute_joint_gaussian(network)
    for actual, clamps in zip(
        np.hstack(inference.values), np.hstack([x, np.full((4, 4), nan), y]), strict=True
    ):
        is_observed = ~np.isnan(clamps)
        expected = mean + cov[:, is_observed] @ np.linalg.solve(
            cov[np.ix_(is_observed, is_observed)], (clamps - mean)[is_observed]
        )
        assert_allclose(actual, expected, atol=1e-8)


def test_bogacz_2017_example():
    network = Network([1, 1], activation="square", dtype="float64").set(0, bias=3).set(1, weights=1)
    assert network.infer(y=2, **CONVERGENCE_RULES).values[0].item() == pytest.approx(1.567468, abs=5e-7)


@pytest.fixture(params=["gaussian", "softmax"])
def supervised_problem(request):
    rng, network = np.random.default_rng(0), make_random_network([4, 6, 5, 3], output=request.param)
    x = rng.normal(size=(8, 4))
    return network, x, rng.integers(3, size=8) if request.param == "softmax" else rng.normal(size=(8, 3))


def compute_loss_gradient(network, x, y):
    """Return the negative gradient of the ordinary feed-forward loss, by autograd."""
    p = {name: torch.tensor(value, requires_grad=True) for name, value in network.copy_parameters().items()}
    out, y = torch.tensor(x), torch.tensor(y)
    for k in (1, 2, 3):
        out = torch.tanh(out) @ p[f"weights_{k}"].T + p[f"bias_{k}"]
    if network.layers[-1].softmax:
        loss = p["precision_3"][0] * torch.nn.functional.cross_entropy(out, y)
    else:
        loss = (p["precision_3"] * (out - y) ** 2).sum() / 2 / len(x)
    loss.backward()
    return {(k, name): -p[f"{name}_{k}"].grad.numpy() for k in (1, 2, 3) for name in ("weights", "bias")}


def compute_relative_error(updates, expected):
    actual_vector, expected_vector = (
        np.concatenate([u[key].ravel() for key in expected]) for u in (updates, expected)
    )
    return np.linalg.norm(actual_vector - expected_vector) / np.linalg.norm(expected_vector)


def test_updates_approach_backpropagation_as_the_output_precision_falls(supervised_problem):
    network, x, y = supervised_problem
    errors, angles, rules = [], [], CONVERGENCE_RULES | {"tolerance": 1e-13}
    for precision in (1, 1e-2, 1e-4):
        network.set(-1, precision=precision)
        errors.append(
            compute_relative_error(
                network.compute_updates(x, y, **rules), compute_loss_gradient(network, x, y)
            )
        )
        angles.append(network.compute_angles(x, y, **rules).max())
    assert errors[0] > 0.1 and errors[1] < 0.027 and errors[2] < 2.7e-4
    assert errors[1] / errors[2] == pytest.approx(100, rel=0.05)
    assert angles[0] > 2 and angles[2] < 0.02


def test_with_fixed_predictions_updates_equal_backpropagation(supervised_problem):
    network, x, y = supervised_problem
    expected = compute_loss_gradient(network, x, y)
    fixed = network.compute_updates(x, y, fixed_predictions=True, inference_rate=0.5, inference_steps=200)
    assert compute_relative_error(fixed, expected) < 1e-12
    assert compute_relative_error(network.compute_updates(x, y, backprop=True), expected) < 1e-12


def test_adam_matches_torch(supervised_problem):
    network, x, y = supervised_problem
    copies = {
        key: torch.tensor(network.copy_parameters()[f"{key[1]}_{key[0]}"])
        for key in network.compute_updates(x, y)
    }
    adam = torch.optim.Adam(copies.values(), lr=0.01, maximize=True)
    for _ in range(4):
        for key, update in network.compute_updates(x, y).items():
            copies[key].grad = torch.tensor(update)
        adam.step()
        network.learn(x, y, learning_rate=0.01)
    for (level, name), copy in copies.items():
        assert_allclose(network.copy_parameters()[f"{name}_{level}"], copy, atol=1e-12)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_learned_precisions_are_inverse_variances(library):
    rng, network = (
        np.random.default_rng(0),
        Network([1, 3], library=library, dtype="float64").set(1, weights=0),
    )
    x, y = rng.normal(0, 2, (500, 1)), rng.normal(0, [0.1, 1, 5], (500, 3))
    y[::3, 0] = np.nan
    for _ in range(100):
        network.learn(x, y, learning_rate=0, precision_rate=0.5)
    assert_allclose(network.copy_parameters()["precision_0"], 1 / np.mean(x**2, axis=0))
    assert_allclose(network.copy_parameters()["precision_1"], 1 / np.nanmean(y**2, axis=0))


def test_a_hidden_layer_s_learned_variance_does_not_collapse():
    rng, weights, sd = (
        np.random.default_rng(0),
        np.array([[1], [0.8], [-0.6], [1.2]]),
        np.array([1, 0.7, 0.9, 1.5]),
    )
    y = rng.normal(0, 0.8, (8000, 1)) @ weights.T + rng.normal(0, sd, (8000, 4))
    network = Network([1, 4], activation="linear", exact=True).set(1, weights=weights)
    for _ in range(100):
        network.learn(None, y, learning_rate=0, precision_rate=1)
    assert_allclose(network.layers[0].precision, 1 / 0.8**2, rtol=0.06)
    assert_allclose(network.layers[1].precision, 1 / sd**2, rtol=0.06)


def test_averaged_updates_are_the_gradient_of_the_marginal_likelihood():
    network = make_random_network([2, 3, 4], activation="linear", exact=True)
    y, before = np.random.default_rng(0).normal(size=(9, 4)), network.copy_parameters()
    p = {name: torch.tensor(value, requires_grad=True) for name, value in before.items()}
    mean, cov = p["bias_0"], (1 / p["precision_0"]).diag()
    for k in (1, 2):
        W = p[f"weights_{k}"]
        mean, cov = W @ mean + p[f"bias_{k}"], W @ cov @ W.T + (1 / p[f"precision_{k}"]).diag()
    torch.distributions.MultivariateNormal(mean, cov).log_prob(torch.tensor(y)).mean().backward()
    network.learn(None, y, learning_rate=1, precision_rate=0.01, optimiser="sgd")
    for name, after in network.copy_parameters().items():
        if name.startswith("precision"):
            assert_allclose(np.log(after / before[name]), 0.02 * before[name] * p[name].grad.numpy())
        else:
            assert_allclose(after - before[name], p[name].grad)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("rules", [{}, CONVERGENCE_RULES | {"exact": False}])
def test_the_temporal_form_is_the_kalman_filter_only_with_its_covariance_propagated(library, rules):
    model = StateSpace.random(3, 4, seed=2)
    model = model.replace(b=[0.1, 0, -0.2], d=[1, 2, 3, 4], R=model.R + 0.05, m0=[1, 0, -1])
    y = model.sample(12, trials=2).signal.values
    y[0, 3], y[1, 5, :2], y[0, 0, 1] = np.nan, np.nan, np.nan
    expected = model.filter(y).state_mean.values
    network, start = TemporalNetwork.from_state_space(model, library=library, **rules), (model.m0, model.P0)
    filtered = network.filter(y, propagate=True, start=start)
    assert_allclose(filtered.values[0], expected, atol=1e-8)
    assert_allclose(
        filtered.prediction[:, 1:], (expected[:, :-1] @ model.A.T + model.b) @ model.C.T + model.d, atol=1e-7
    )
    assert np.abs(network.filter(y, start=start).values[0] - expected).max() > 0.05
