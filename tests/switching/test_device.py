"""The switching models on a device: the same fits as on the CPU, as one batch with no host round trip."""

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.devices import count_operations
from tests.interrupt import InMemoryProgress, Stopped
from tests.switching.planted import simulate_hmm, simulate_slds
from workbench.core.backend import Backend, to_numpy
from workbench.switching import HMM, SwitchingLDS
from workbench.switching.em import stack_tasks
from workbench.switching.examples import simulate_foraging
from workbench.switching.kernels import floor_eigenvalues
from workbench.switching.model import to_masked_sequences
from workbench.switching.trainer import Trainer

MODELS = {
    "gaussian": lambda: HMM(3, "gaussian", iterations=12, restarts=2, tolerance=1e-3),
    "autoregressive": lambda: HMM(3, "gaussian", 2, iterations=12, restarts=2, tolerance=1e-3),
    "poisson": lambda: HMM(3, "poisson", iterations=12, restarts=2, tolerance=1e-3),
    "gaussian SLDS": lambda: SwitchingLDS(3, "gaussian", 2, iterations=4, restarts=2),
    "poisson SLDS": lambda: SwitchingLDS(3, "poisson", 2, iterations=4, restarts=2),
}
CASES = [*((name, 1) for name in MODELS), ("poisson", 0)]


def simulate_trials(name, input_count, lengths, seed=0):
    """Return trials with missing values, a missing step and inputs."""
    rng, kind, step_count = np.random.default_rng(seed), name.split()[0], sum(lengths)
    if "SLDS" in name:
        y = simulate_slds(kind, seed, step_count=step_count, channel_count=3, size=2, infer=False).y
    else:
        y = simulate_hmm(kind, seed, step_count=step_count).y
    y[rng.random(y.shape) < 0.05] = y[2] = np.nan
    y[10, :2], u = np.nan, rng.standard_normal((step_count, input_count))
    trials, inputs = (np.split(x, np.cumsum(lengths)[:-1]) for x in (y, u))
    return to_masked_sequences(trials, inputs if input_count else None)


@pytest.mark.parametrize(("name", "input_count"), CASES)
def test_a_padded_batch_matches_separate_fits_on_the_cpu(name, input_count, device):
    datasets = [
        simulate_trials(name, input_count, lengths, seed)
        for seed, lengths in enumerate([[70, 0, 1, 40], [120], [30, 50]])
    ]
    datasets[1].y[np.isnan(datasets[1].y)] = 1  # it has no incomplete rows
    datasets[2].y[..., 0] = np.nan  # it lacks a channel
    outputs = []
    for trainer in (Trainer(MODELS[name](), Backend(d, "float64")) for d in ("cpu", device)):
        splits = [trainer.prepare_split(data, datasets[:2]) for data in datasets]
        fits = trainer.fit(splits, [1, 2, 3])
        fits[0].append(trainer.fit_mixture(fits[0][2]))
        outputs.append(trainer.score(splits, fits))
        for _, (chain, emission, posterior, _), history in (task for tasks in fits for task in tasks):
            outputs[-1] += [history, *chain, *emission, posterior.probability]
    for expected, actual in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("name", "input_count"), CASES)
def test_an_iteration_stays_on_the_device_with_a_fixed_operation_count(name, input_count):
    model, counts = MODELS[name]().set_params(iterations=0).fit(simulate_trials(name, input_count, [64])), []
    for restart_count, trial_count in ((2, 2), (5, 2), (2, 4)):
        # A switching LDS joins its trials, and the number of levels grows with the logarithm of their length.
        lengths = (
            [64] * trial_count if "SLDS" not in name else [64, *[64 // (trial_count - 1)] * (trial_count - 1)]
        )
        lengths[-1] += -sum(lengths) % 64
        task = model._infer_task(simulate_trials(name, input_count, lengths))
        task = task._replace(likelihood=task.likelihood.add_prior())
        likelihood, fit = stack_tasks([task] * restart_count, Backend("meta", "float64"))
        counts.append(count_operations(lambda: model._em.run_iteration(likelihood, fit)))  # noqa: B023
    assert len(set(counts)) == 1


def test_eigenvalues_are_floored_without_a_decomposition(device):
    values = np.array([[0, 1e-9, 0.5, 1 - 1e-7, 1, 1 + 1e-7, 3, 1e6], 2.0 ** np.arange(8), np.zeros(8)])
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 8, 8)))[0]
    matrices, expected = (vectors * x[:, None] @ vectors.mT for x in (values, values.clip(min=1)))
    actual = floor_eigenvalues(Backend(device, "float64").array(matrices))
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=0, atol=1e-9)


class CancelAtSurrogates(InMemoryProgress):
    def __call__(self, stage, *_update, **_keywords):
        if stage == "Fitting surrogates":
            raise Stopped


def test_the_study_is_the_same_on_a_device_and_resumes_on_the_other(device):
    recording, settings = simulate_foraging(400, 12), {"max_states": 4, "iterations": 12, "surrogates": 2}
    expected = wb.run("switching", recording, device="cpu", progress=False, **settings)

    for first, second in ((device, "cpu"), ("cpu", device)):
        progress = CancelAtSurrogates({})
        with pytest.raises(Stopped):
            wb.run("switching", recording, device=first, progress=progress, **settings)
        assert {"2 states", "test"} <= set(progress.checkpoints)
        progress = InMemoryProgress(progress.checkpoints)
        actual = wb.run("switching", recording, device=second, progress=progress, **settings)
        xr.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)
