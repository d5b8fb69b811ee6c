from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from workbench.pairs import adaptation, rls
from workbench.pairs.gru import apply_gru_recurrence
from workbench.pairs.layers import ChannelLinear, DiagonalStateSpace, build_seeded_gru, shift_steps
from workbench.pairs.network import PairNetwork, summarize_sources
from workbench.pairs.sequence_baselines import BASELINES_BY_TASK, SequenceBaseline
from workbench.pairs.tasks import Batch

GROUPS = [0, 1, 2] * 3


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_perturbed_network(**options):
    """Return a network with every path active, because a new one's head weights are zero."""
    model = PairNetwork(9, pair_rank=6, **options)
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter += 0.2 * randn(*parameter.shape, seed=seed)
    return model


@pytest.mark.parametrize("task", ["forecast", "masked", "stimulus"])
@pytest.mark.parametrize("temporal", ["ssm", "gru", "transformer"])
def test_changing_the_future_changes_no_prediction(temporal, task):
    model = make_perturbed_network(
        task=task, temporal=temporal, features=2, groups=GROUPS if task == "masked" else None
    )
    signal, stimulus = randn(2, 140, 9), randn(2, 140, 2, seed=1)
    before = model(signal, stimulus)
    signal[:, 70:], stimulus[:, 70:] = randn(2, 70, 9, seed=2), randn(2, 70, 2, seed=3)
    for old, new in zip(before, model(signal, stimulus), strict=True):
        assert torch.equal(old[:, :, :70], new[:, :, :70])
        assert not torch.allclose(old[:, :, 70], new[:, :, 70])


@pytest.mark.parametrize("task", ["forecast", "masked", "stimulus"])
def test_the_last_mean_is_that_of_the_whole_prediction(task):
    model = make_perturbed_network(task=task, features=2, groups=GROUPS if task == "masked" else None)
    signal, stimulus = randn(2, 140, 9), randn(2, 140, 2, seed=1)
    torch.testing.assert_close(
        model.predict_mean(signal, stimulus, first_step=-1), model(signal, stimulus).mean[:, :, -1:]
    )


@pytest.mark.parametrize("use_pair_state", [True, False])
def test_only_the_pair_state_joins_parcels(use_pair_state):
    model, signal = make_perturbed_network(use_pair_state=use_pair_state), randn(1, 30, 9)
    before = model(signal)
    signal[..., 0] += 1
    for old, new in zip(before, model(signal), strict=True):
        assert torch.equal(old[..., 1:], new[..., 1:]) != use_pair_state


def test_nothing_of_a_hidden_group_reaches_its_own_prediction():
    model, signal = make_perturbed_network(task="masked", groups=GROUPS), randn(1, 30, 9)
    before = model(signal)
    signal[..., ::3] = randn(1, 30, 3, seed=5)
    for old, new in zip(before, model(signal), strict=True):
        assert torch.equal(old[..., ::3], new[..., ::3])
        assert not torch.allclose(old[..., 1], new[..., 1])


def test_the_state_space_layer_is_its_recursion():
    layer, z = DiagonalStateSpace(3, None), randn(3, 2, 150, 4)
    keep, state, expected = torch.exp(-torch.exp(-layer.log_timescale))[:, None, None], 0, []
    for step in z.unbind(2):
        expected.append(state := keep * state + (1 - keep) * step)
    torch.testing.assert_close(layer(z), torch.stack(expected, dim=2))


def test_a_layer_takes_its_input_in_parts():
    layer, values = ChannelLinear(5, 4, torch.Generator().manual_seed(0)), randn(5, 2, 3)
    expected = torch.einsum("oi,iab->oab", layer.weight, values).relu()
    torch.testing.assert_close(layer(values[:2], values[2:], rectify=True), expected)


def test_the_summary_is_its_sum():
    signal, right = randn(1, 6, 4), randn(3, 4, 2, seed=1)
    expected = sum(signal[0, 5 - lag, j] * right[lag, j] for lag in range(3) for j in range(4))
    torch.testing.assert_close(summarize_sources(signal, right)[0, 5], expected)


@pytest.mark.parametrize("steps", [20, 300])
def test_adaptation_equals_a_gradient_step_on_the_dense_matrix(steps):
    signal, forecast = randn(1, steps, 5), randn(1, 1, steps, 5, seed=1)
    errors = adaptation.compute_observed_errors(signal, forecast, [2])
    pattern = signal[0].tanh() - signal[0].tanh().mean(1, keepdim=True)
    pattern /= pattern.norm(dim=1, keepdim=True)
    table = sum(torch.outer(signal[0, s + 2] - forecast[0, 0, s], pattern[s]) for s in range(steps - 2))
    actual = adaptation.compute_cross_parcel_correction(signal, errors, [2])[0, 0, -1]
    torch.testing.assert_close(actual, table @ pattern[-1] * 5**0.5 / (steps + 99))


@pytest.mark.parametrize("horizon", [1, 3])
def test_rls_equals_ridge_on_the_known_errors(horizon):
    signal, forecast = randn(1, 40, 5), randn(1, 1, 40, 5, seed=1)
    signal[:, 10] = 0  # a censored volume
    prior = rls.RlsPrior([1.0, 0.25], [2.0])
    actual = rls.compute_rls_correction(signal, signal, forecast, [horizon], prior)[0, 0]
    x = torch.cat([signal[0], 0.5 * torch.cat([torch.zeros(1, 5), signal[0, :-1]])], dim=1)
    for step in (5, 20, 39):
        rows = torch.tensor([row for row in range(step - horizon + 1) if row + horizon != 10])
        errors = signal[0, rows + horizon] - forecast[0, 0, rows]
        weights = torch.linalg.solve(x[rows].T @ x[rows] + 2 * torch.eye(10), x[rows].T @ errors)
        torch.testing.assert_close(actual[step], x[step] @ weights, atol=1e-4, rtol=1e-4)


def test_rls_is_causal_across_blocks(monkeypatch):
    monkeypatch.setattr(rls, "_BLOCK_STEPS", 16)
    model, signal = make_perturbed_network(rls_prior=([0.1, 0.05], [1, 1, 2])), randn(2, 60, 9)
    expected = model(signal).mean[:, :, :40]
    signal[:, 40:], signal[:, 41] = randn(2, 20, 9, seed=1), 0
    torch.testing.assert_close(model(signal).mean[:, :, :40], expected)


def test_an_untrained_network_predicts_its_linear_paths():
    model, signal = PairNetwork(9, pair_rank=6, rls_prior=([0.1], [1, 1, 2])), randn(2, 30, 9)
    corrected, fixed = (
        mean[0, :, -1] for mean in (model(signal).mean, model.predict_linear(signal, None, {}))
    )
    assert not torch.allclose(corrected, fixed)
    torch.testing.assert_close(model.predict_fed_back(signal), fixed.lerp(corrected, rls.FED_BACK_GAIN))


def test_the_gru_has_the_values_and_gradients_of_torch():
    gru = build_seeded_gru(5, 4, torch.Generator().manual_seed(0)).double()
    inputs = randn(3, 20, 5).double().requires_grad_()
    gate_inputs = torch.nn.functional.linear(inputs, gru.weight_ih_l0, gru.bias_ih_l0)
    actual, expected = (
        (states, *torch.autograd.grad((states * randn(3, 20, 4, seed=1)).sum(), [inputs, *gru.parameters()]))
        for states in (apply_gru_recurrence(gate_inputs, gru.weight_hh_l0, gru.bias_hh_l0), gru(inputs)[0])
    )
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("gain", [0, 0.2, 0.8])
def test_the_search_for_the_rls_prior_finds_the_best_of_the_grid(gain):
    signal, transitions = randn(3, 150, 6), gain * torch.linalg.qr(randn(3, 6, 6, seed=1)).Q
    for step in range(1, 150):
        signal[:, step] += (signal[:, step - 1, None] @ transitions)[:, 0]
    target = shift_steps(signal, -1)[None]
    batch, forecasts = Batch(signal, None, target, target != 0, None), [0.3 * signal[None], 0 * signal[None]]

    def compute_error(candidate, prior):
        correction = rls.compute_rls_correction(signal, signal, forecasts[candidate], [1], prior)
        return ((forecasts[candidate] + correction - target) * batch.is_scored).square().sum()

    profiles = [np.array([1, 2.0**-decay]) for decay in rls._LAG_DECAYS]
    variances = [
        (profile / profile.sum() / float(6 * signal.square().mean())).tolist() for profile in profiles
    ]
    expected = min(
        compute_error(candidate, rls.RlsPrior(lag_variances, [penalty]))
        for candidate, lag_variances, penalty in product(range(2), variances, rls._PENALTIES)
    )
    torch.testing.assert_close(compute_error(*rls.select_prior(batch, signal, forecasts, [1], 2)), expected)


def test_top_k_and_network_gates_shape_the_factors():
    model = make_perturbed_network(pair_top_k=2, networks=GROUPS)
    model.gates.data[1] = 0
    left, right = model.compute_factors()
    largest = model.right.square().sum(0).argsort(0, descending=True)[:2]
    assert (right != 0).any(0).sum(0).tolist() == [2] * 6
    assert right[0].gather(0, largest).all()
    assert not left[:, 1::3].any() and left[:, ::3].all()


def test_parameters_grow_linearly_and_all_have_gradients():
    counts = [sum(p.numel() for p in PairNetwork(n).parameters()) for n in (100, 200, 300)]
    assert np.diff(counts, 2) == 0
    model = make_perturbed_network(features=2, networks=GROUPS)
    sum(part.square().sum() for part in model(randn(1, 30, 9), randn(1, 30, 2))).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_building_a_model_preserves_the_global_generator():
    state = torch.get_rng_state()
    PairNetwork(5, temporal="gru")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", BASELINES_BY_TASK["forecast"])
@pytest.mark.parametrize("width", [4, 16])
def test_a_sequence_baseline_equals_its_layers_applied_in_turn(name, width):
    task = SimpleNamespace(
        name="forecast", dataset=SimpleNamespace(parcels=9), horizons=(1, 2), features=0, groups=None,
        autocorrelation=torch.zeros(8, 9),
    )  # fmt: skip
    model, signal = SequenceBaseline(name, task, width, None, 0), randn(2, 70, 9)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data += 0.2 * randn(*parameter.shape, seed=seed)
    latent = model.encode(signal.permute(2, 0, 1))
    if model.gru is None:
        state = torch.nn.functional.gelu(model.attention(latent[..., None])[..., 0], approximate="tanh")
    else:
        state = model.gru(latent.permute(1, 2, 0))[0].permute(2, 0, 1)
    expected = model.read_out(latent, state).unflatten(0, (2, 9)).movedim(1, 3)
    torch.testing.assert_close(model(signal, signal[..., :0]).mean, expected, atol=1e-4, rtol=0)
