import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import svds

import workbench as wb
from workbench.core.errors import WorkbenchError
from workbench.io.netcdf import read_netcdf
from workbench.kalman import StateSpace
from workbench.predictive import Network, TemporalNetwork, combine, compiled_descent, integrate
from workbench.predictive.inference import Relaxation
from workbench.predictive.learning import compute_hebbian_updates
from workbench.predictive.products import build_matrices
from workbench.predictive.state import Batch
from workbench.predictive.training import LearningOptions

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 4)), RNG.normal(size=(16, 3))


def make_small_network(**options):
    return Network([4, 6, 5, 3], **options)


def make_two_layer_network(precision, **options):
    """Return one unit with a standard normal prior, which predicts each unit below to equal it."""
    network = Network(
        [1, len(precision)], activation="linear", precision=[1, precision], dtype="float64", **options
    )
    return network.set(1, weights=1)


def test_prediction_error_has_five_fields():
    error = make_two_layer_network([4, 9]).infer(2, [5, 1]).errors[1]
    assert_array_equal(np.concatenate(error), [[2, 2], [5, 1], [4, 9], [3, -1], [12, -9]])


def test_errors_propagate_one_layer_per_step():
    network = make_small_network()
    history = network.infer(None, Y, record=True, inference_steps=3).history
    reached = [[bool(message.any()) for message in step.messages] for step in history]
    assert reached == [[False] * (3 - step) + [True] * (step + 1) for step in range(4)]
    for step in history:
        for level, layer in list(enumerate(network.layers))[1:]:
            expected = np.tanh(step.values[level - 1]) @ layer.weights.T + layer.bias
            assert_allclose(step.predictions[level], expected, atol=1e-6)


def test_precision_is_applied_once_in_combining():
    assert combine([1, 0], [4, 1]) == pytest.approx(0.8)
    assert_allclose(combine([[1, 2], [0, 7]], [4, 1]), [0.8, 3])
    one_step = make_two_layer_network([4]).infer(y=1, normalise=True, inference_rate=1, inference_steps=1)
    assert one_step.values[0].item() == pytest.approx(0.8)


def test_weights_move_towards_the_target_and_the_energy_falls():
    for target in (-3, 3):
        network = make_two_layer_network([1])
        energies = [network.learn(1, target, optimiser="sgd", learning_rate=0.1) for _ in range(60)]
        assert (np.diff(energies) < 0).all()
        assert network.predict(1).item() == pytest.approx(target, abs=1e-3)


@given(st.floats(1e-4, 1e4))
def test_gating_and_clipping_do_not_depend_on_units(unit):
    network, y = make_two_layer_network(np.array([4, 4, 100]) / unit**2), unit * np.array([0.4, -0.6, 0.3])
    assert_allclose(network.infer(0, y, gate=1).messages[1] * unit, [[0, -2.4, 30]])
    assert_allclose(network.infer(0, y, clip=1).messages[1] * unit, [[1.6, -2, 10]])


def test_gated_errors_give_zero_updates():
    assert not any(update.any() for update in make_small_network().compute_updates(X, Y, gate=10).values())


@given(st.integers(1, 6), st.floats(0.1, 50))
def test_integration_weights_decay_within_the_window(window, tau):
    weights = integrate(np.eye(8), window, tau)[::-1]
    expected = np.exp(-np.arange(8) / tau) * (np.arange(8) < window)
    assert_allclose(weights, expected / expected.sum())


def test_inference_sends_integrated_errors():
    history = (
        make_small_network(dtype="float64")
        .infer(X, Y, window=3, tau=2, record=True, inference_rate=0.2)
        .history
    )
    weights = np.exp(-np.array([2, 1, 0]) / 2)
    for end, level in ((3, 1), (3, 3), (9, 2)):
        recent = [step.errors[level].weighted for step in history[end - 3 : end]]
        assert_allclose(history[end - 1].messages[level], np.average(recent, 0, weights), atol=1e-14)


def test_tolerance_stops_early_and_sets_converged():
    rules = {"inference_rate": 0.2, "tolerance": 1e-4}
    assert not make_small_network().infer(X, Y, inference_steps=3, **rules).converged
    inference = make_small_network().infer(X, Y, inference_steps=1000, **rules)
    assert inference.converged and 3 < inference.steps < 200


@pytest.mark.parametrize("rate", [1e-4, 1, 1e6, 1e30])
def test_adaptive_descent_is_monotonic_from_any_rate(rate):
    inference = make_small_network().infer(
        X, Y, inference_rate=rate, inference_steps=200, adaptive=True, record=True
    )
    assert (np.diff([step.energy for step in inference.history], axis=0) < 1e-4).all()
    assert_allclose(
        inference.energy,
        make_small_network().infer(X, Y, inference_rate=0.2, inference_steps=200).energy,
        atol=1e-4,
    )


def test_normalising_makes_a_stiff_network_stable():
    with pytest.raises(WorkbenchError, match="diverged"):
        make_two_layer_network([1e4]).infer(y=1, inference_rate=0.5)
    assert make_two_layer_network([1e4]).infer(y=1, inference_rate=0.5, normalise=True).values[
        0
    ] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("rate", [2.5, 100, 1e30])
@pytest.mark.parametrize("rules", [{}, {"clip": 1}, {"window": 3}, {"fixed_predictions": True}])
def test_diverging_inference_names_its_step_size(library, rate, rules):
    network = make_small_network(library=library, inference_rate=rate, **rules)
    before = network.copy_parameters()
    for call in (network.infer, network.learn):
        with pytest.raises(WorkbenchError, match=r"diverged; lower the step size inference_rate=[^;]*$"):
            call(X, Y)
    assert all(np.array_equal(value, network.copy_parameters()[name]) for name, value in before.items())


@pytest.mark.parametrize("options", [{"optimiser": "sgd", "learning_rate": 50}, {"learning_rate": 1e30}])
@pytest.mark.parametrize("backprop", [False, True])
def test_diverging_learning_names_its_step_size_and_leaves_no_nan(options, backprop):
    network = make_small_network(activation="linear")
    with pytest.raises(WorkbenchError, match="lower learning_rate="):
        network.fit(X, Y, backprop=backprop, **options)
    assert all(np.isfinite(value).all() for value in network.copy_parameters().values())


@pytest.mark.parametrize(("library", "backprop"), [("numpy", False), ("torch", False), ("numpy", True)])
@pytest.mark.parametrize(
    ("sizes", "output", "expected_factors"),
    [
        ([300, 256, 256, 300], "softmax", [1, 1, 1]),
        ([4, 512, 512, 3], "softmax", [1, 1 / 2, 1 / 2]),
        ([4, 128, 2048, 3], "softmax", [1, 1 / 2, 1 / 8]),
        ([4, *[8] * 8, 3], "softmax", [1, *[1 / 2] * 8]),
        ([4, 512, 8, 8, 3], "gaussian", [1, 1, 1, 1]),
    ],
)
def test_adam_step_scales_with_classifier_width_and_depth(sizes, output, expected_factors, library, backprop):
    network = Network(sizes, output=output, library=library, dtype="float64", inference_rate=0.2)
    x, y = np.random.default_rng(0).normal(size=(2, sizes[0])), np.eye(sizes[-1])[:2]
    before = network.copy_parameters()
    network.learn(x, y, backprop=backprop)
    after = network.copy_parameters()
    # Adam's first step has magnitude learning_rate, whatever the gradient.
    steps = [np.abs(after[key] - before[key]).max() for key in before if key.startswith("weights")]
    assert_allclose(steps, 0.003 * np.array(expected_factors), rtol=1e-3)


@pytest.mark.parametrize(
    ("hidden", "epochs", "max_norm"), [([1024, 1024], 1, 3), ([64] * 12, 10, 3), ([8, 8192], 2, 10)]
)
def test_wide_and_deep_classifiers_learn_with_default_rates(hidden, epochs, max_norm):
    digits = wb.load("digits")
    is_training = digits.split.values == "train"
    x, labels = digits.signal.values[is_training, 0], digits.condition.values[is_training]
    x = (x - x.mean(axis=0)) / x.std()
    network = Network([64, *hidden, 10], activation=["linear", *["tanh"] * len(hidden)], output="softmax")
    network.fit(x[:1024], labels[:1024], epochs=epochs)
    assert network.score(x[1024:], labels[1024:]) > 0.7
    weights = network.copy_parameters()["weights_2"]
    spectral_norm = svds(weights, 1, v0=np.ones(hidden[0]), return_singular_vectors=False)[0]
    assert spectral_norm < max_norm  # inference diverges above √(2 / inference_rate) ≈ 14


def test_one_network_generates_classifies_denoises_and_completes():
    rng = np.random.default_rng(0)
    patterns, labels = rng.normal(size=(3, 20)), np.arange(300) % 3
    clean = patterns[labels]
    network = Network([3, 8, 20], precision=[5, 10, 3], adaptive=True, normalise=True, inference_rate=0.3)
    network.fit(np.eye(3)[labels], clean + rng.normal(0, 0.1, clean.shape), learning_rate=0.03)
    assert_allclose(network.predict(np.eye(3)), patterns, atol=0.1)
    noisy = network.infer(None, clean + rng.normal(0, 0.5, clean.shape), inference_steps=100)
    assert_array_equal(noisy.values[0].argmax(axis=1), labels)
    assert np.std(noisy.predictions[-1] - clean) < 0.3
    completed = network.infer(None, np.where(np.arange(20) < 10, clean, np.nan), inference_steps=100).values[
        -1
    ]
    assert_allclose(completed[:, :10], clean[:, :10], atol=1e-6)
    assert np.std((completed - clean)[:, 10:]) < 0.4 * np.std(clean[:, 10:])


def test_an_unknown_label_is_predicted_and_gives_no_update():
    network = make_small_network(output="softmax")
    assert_allclose(
        network.infer(X[:2], [np.nan, 1]).values[-1], [network.predict(X[0])[0], [0, 1, 0]], atol=1e-6
    )
    assert not network.compute_updates(X[:1], [np.nan])[2, "weights"].any()


@pytest.mark.parametrize(
    ("activation", "output"), [("tanh", "softmax"), (["tanh", "relu", "linear", "tanh"], "gaussian")]
)
def test_compiled_descent_matches_the_general_descent(activation, output, monkeypatch):
    rng, sizes = np.random.default_rng(0), [4, 70, 125, 3, 5]
    precision = [*(rng.uniform(0.5, 2, size) for size in sizes[:-1]), 1.5]
    network = Network(sizes, activation=activation, output=output, precision=precision, inference_rate=0.1)
    for level in range(1, 5):
        network.set(level, bias=rng.normal(0, 2, sizes[level]))
    x, y = rng.normal(size=(37, 4)), rng.dirichlet(np.ones(5), 37)
    for step_count in (1, 2, 8):
        before = network.copy_parameters()
        expected = network.compute_updates(x, y, inference_steps=step_count)
        expected_energy = network.infer(x, y, inference_steps=step_count).energy.mean()
        with monkeypatch.context() as patch:
            patch.delattr(Relaxation, "_take_step")
            energy = network.learn(x, y, inference_steps=step_count, optimiser="sgd", learning_rate=0.1)
        assert energy == pytest.approx(expected_energy, abs=1e-4)
        for (level, name), update in expected.items():
            change = network.copy_parameters()[f"{name}_{level}"] - before[f"{name}_{level}"]
            assert_allclose(change, 0.1 * update, atol=2e-6)
    with pytest.raises(WorkbenchError, match="lower the step size inference_rate=100"):
        network.learn(x, y, inference_rate=100)


@pytest.mark.parametrize(("activation", "rate"), [("tanh", 0.01), ("tanh", 0.3), ("relu", 0.05)])
def test_reused_products_are_as_accurate_as_float32_descent(activation, rate, monkeypatch):
    rng, matrices = np.random.default_rng(0), []
    x, y = rng.normal(size=(16, 8)), rng.dirichlet(np.ones(5), 16)
    single, double = (
        Network([8, 130, 170, 5], activation=activation, output="softmax", inference_rate=rate, dtype=dtype)
        for dtype in ("float32", "float64")
    )
    monkeypatch.setattr(
        compiled_descent, "build_matrices", lambda w: matrices.append(build_matrices(w)) or matrices[-1]
    )
    descent = compiled_descent.run_descent(single.layers, x, y, 20, rate)
    actual, general = (
        compute_hebbian_updates(descent.messages, descent.activities),
        single.compute_updates(x, y),
    )
    for key, expected in double.compute_updates(x, y).items():
        error, general_error = (np.linalg.norm(updates[key] - expected) for updates in (actual, general))
        assert error <= 3 * general_error + 1e-6 * np.linalg.norm(expected)
    if rate == 0.01:
        assert matrices[0][0]["count"][1].max() <= 6  # of 20 products in each direction


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("is_full", [False, True])
def test_the_block_form_trains_and_filters_as_the_layers_do(averaged, is_full):
    y = np.where(X > 1, np.nan, X)
    y[5], networks = np.nan, [TemporalNetwork([2, 3, 4], dtype="float64") for _ in range(2)]
    for network in networks if is_full else ():
        network.set(2, precision=np.eye(4) + 0.2, recurrent=np.full((4, 4), 0.1))
        network.set(1, recurrent=[0.1, 0.2, 0.3])
    options = LearningOptions(networks[0].rules, 0.01, 0.05, averaged)
    initial = [np.ones((4, size)) for size in networks[0].sizes]
    steps = [(rows, np.ones((4, 1))) for rows in (*np.split(y, 4), X[:4])]
    energy, previous = networks[0]._trainer.train_sequence(steps[:2], initial, options)
    energy += networks[0]._trainer.train_sequence(steps[2:], previous, options)[0]
    previous = initial
    for rows, _ in steps:
        batch_energy, previous = networks[1]._trainer.train_batch(Batch(None, rows, previous), options)
        energy -= batch_energy
    assert energy == pytest.approx(0, abs=1e-10)
    for name, expected in networks[1].copy_parameters().items():
        assert_allclose(networks[0].copy_parameters()[name], expected, atol=1e-10)
    actual = networks[0].filter(y)
    expected = networks[0].filter(y, exact=False, inference_steps=5000, tolerance=1e-10)
    for a, b in zip(
        (actual[0], *actual[1], actual[2]), (expected[0], *expected[1], expected[2]), strict=True
    ):
        assert_allclose(a, b, atol=1e-7)


@pytest.mark.parametrize("rules", [{}, {"exact": False, "inference_steps": 1}])
def test_predictions_stay_bounded_across_a_long_gap(rules):
    network = TemporalNetwork([1, 2], **rules).set(0, recurrent=1.01, bias=0.01).set(1, recurrent=[0, 1.01])
    y = np.ones((1500, 2))
    y[10:, 1] = y[10:1400, 0] = np.nan
    assert np.abs(network.predict(y)).max() < 1e4
    assert np.abs(network.predict(y)[300:1400]).max() < 1


def test_a_network_round_trips_through_a_file(tmp_path):
    network = TemporalNetwork([2, 3, 4], activation=["relu", "tanh"], window=np.int64(2), seed=5)
    network.set(2, precision=np.eye(4) + 0.2, recurrent=0.3)
    network.to_dataset().to_netcdf(tmp_path / "network.nc")
    restored = TemporalNetwork.from_dataset(read_netcdf(tmp_path / "network.nc"))
    assert restored.rules == network.rules
    assert_array_equal(restored.predict(X), network.predict(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Network([4]), "at least two layers"),
        (lambda: Network([4, 0, 2]), r"sizes\[1\]=0"),
        (lambda: Network([4, 2.5]), r"sizes\[1\]=2.5"),
        (lambda: Network([10**5, 10**5]), "limit"),
        (lambda: make_small_network(precision=[1, 1]), "precision has 2 entries"),
        (lambda: make_small_network(precision=[1, 1, 0, 1]), "layer 2's precision is 0"),
        (lambda: make_small_network(precision=np.nan), "layer 0's precision holds NaN"),
        (lambda: make_small_network(precision=1e-60), "layer 0's precision is 0"),
        (lambda: make_small_network().set(3, precision=[1, -2, 1]), "layer 3's precision is -2 at unit 1"),
        (lambda: make_small_network().set(3, precision=np.eye(3) + 2 * (1 - np.eye(3))), "positive definite"),
        (lambda: make_small_network(output="softmax").set(3, precision=[1, 2, 3]), "one number"),
        (lambda: make_small_network().set(2, weights=np.ones((5, 7))), r"layer 2's weights.*layer 1 has 6"),
        (lambda: make_small_network().set(4, bias=0), "no layer 4"),
        (lambda: make_small_network(activation="tanj"), "did you mean 'tanh'"),
        (lambda: make_small_network(inference_rate=0), "inference_rate=0"),
        (lambda: make_small_network(device="tpu"), "device='tpu'"),
        (lambda: make_small_network().infer(X, Y, windw=2), "did you mean 'window'"),
        (lambda: make_small_network().infer(X, Y, exact=True), "linear network"),
        (lambda: make_small_network().predict(Y), "x has shape .16, 3., but layer 0 has 4 units"),
        (lambda: make_small_network().learn(X, X), "layer 3 has 3 units"),
        (lambda: make_small_network().learn(X, Y[:5]), "x has 16 samples but y has 5"),
        (lambda: make_small_network().learn(X, np.zeros(16)), "output='softmax'"),
        (lambda: make_small_network().learn(X, None), "needs y"),
        (lambda: make_small_network().predict(X * np.inf), "x is infinite"),
        (lambda: make_small_network().predict([["a"] * 4]), "real numbers"),
        (lambda: make_small_network(activation="linear").predict(X * 1e300), "too large"),
        (lambda: make_small_network(output="softmax").learn(X, np.full(16, 3)), "label 3"),
        (lambda: make_small_network(output="softmax").learn(X, Y), "probabilities"),
        (lambda: combine([1, 0], [4, 0]), "precisions holds 0"),
        (lambda: TemporalNetwork([2, 3]).filter(X), "layer 1 has 3 units"),
        (lambda: TemporalNetwork([2, 3, 4]).filter(X, propagate=True), "one linear hidden layer"),
        (lambda: TemporalNetwork.from_state_space(StateSpace.random(inputs=1)), "has inputs"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(call, message):
    with pytest.raises(WorkbenchError, match=message):
        call()
