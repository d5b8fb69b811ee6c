"""The batched fits of a device, against the CPU's sequential ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.devices import count_operations
from tests.interrupt import InMemoryProgress, Stopped
from workbench.core.backend import Backend
from workbench.core.progress import SILENT
from workbench.kalman import PoissonStateSpace, StateSpace, fitting, identify
from workbench.kalman.batches import CPU, Task, select_backend
from workbench.kalman.em import get_free_parameters
from workbench.kalman.poisson import counts
from workbench.kalman.poisson.em import Iteration, fit_poisson_models
from workbench.kalman.sequences import Sequences

FIT_FUNCTIONS = {StateSpace: fitting.fit_gaussian_models, PoissonStateSpace: fit_poisson_models}
both_models = pytest.mark.parametrize("model_class", list(FIT_FUNCTIONS))


@pytest.fixture
def forbid_cpu(monkeypatch):
    """Return a function after which a task that falls back to the CPU fails."""
    return lambda: monkeypatch.setattr("workbench.kalman.batches.CPU", None)


@pytest.fixture
def float64_counts(monkeypatch):
    monkeypatch.setattr(counts, "_COUNT_DTYPE", np.float64)


def make_task(model_class, state_count, lengths, fixed=(), *, has_gaps=True, seed=0):
    """Return a model with an input, and unequal trials of another model."""
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((len(lengths), max(lengths), 1))
    y = model_class.random(2, 6, 1, seed=9).sample(max(lengths), u, seed=seed).signal.values
    if has_gaps:
        y[0, 2:5, :2] = y[-1, 3] = y[..., 5] = np.nan
    model = model_class.random(state_count, 6, 1, seed=seed)
    model = model.replace(b=rng.normal(0, 0.1, state_count), D=rng.normal(0, 0.1, (6, 1)), d=np.full(6, -0.5))
    free = get_free_parameters(model, [*fixed, *["R"] * (model_class is PoissonStateSpace)])
    return Task(model, Sequences(y, u, np.array(lengths)), f"seed {seed}", free)


def assert_same_fit(actual, expected):
    assert_allclose(actual.history, expected.history, rtol=1e-8)
    for name, value in expected.get_arrays().items():
        assert_allclose(getattr(actual, name), value, atol=1e-8, err_msg=name)


@both_models
@pytest.mark.parametrize("lengths", [[9], [12, 12, 0, 1, 12, 12, 7]])
def test_smoother_matches_the_cpu(model_class, lengths, device, float64_counts, forbid_cpu):
    model, data, *_ = make_task(model_class, 3, lengths)
    expected = model.smooth(data)
    forbid_cpu()
    for name, values in model.smooth(data, device=device).items():
        assert_allclose(values, expected[name], atol=1e-8, err_msg=name)


@both_models
def test_batch_of_folds_and_sizes_matches_separate_cpu_fits(model_class, device, float64_counts, forbid_cpu):
    tasks = [
        make_task(model_class, 1, [20] * 6, has_gaps=False),
        make_task(model_class, 3, [25, 0, 14, 25, 25, 1, 25, 25], seed=1),
        make_task(model_class, 2, [40, 33, 40], seed=2),
        make_task(model_class, 2, [60], ["P0", "A"], seed=3),
    ]
    options = {"iterations": 12, "tolerance": 2e-3, "progress": SILENT}
    expected = FIT_FUNCTIONS[model_class](tasks, CPU, **options)
    assert len({len(model.history) for model in expected}) > 1
    forbid_cpu()
    actual = FIT_FUNCTIONS[model_class](tasks, Backend(device, "float64"), **options)
    for models in zip(actual, expected, strict=True):
        assert_same_fit(*models)


def test_full_noise_matches_the_cpu(device, forbid_cpu):
    model, data, *_ = make_task(StateSpace, 2, [30, 21, 30], has_gaps=False)
    model = model.replace(R=model.R + 0.05)
    expected = model.fit(data, iterations=5, min_noise=0.2)
    forbid_cpu()
    assert_same_fit(model.fit(data, iterations=5, min_noise=0.2, device=device), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"Q": [0, 1]},
        {"Q": 1e-14},
        {"P0": 0},
        {"P0": "diffuse"},
        {"d": np.ones((30, 6))},
        {"R": np.eye(6) + 0.1},
    ],
)
def test_model_that_needs_the_square_root_smoother_stays_exact(changes, device):
    model, data, *_ = make_task(StateSpace, 2, [30, 21])
    model = model.replace(A=np.eye(2), **changes)
    assert model.smooth(data, device=device).equals(model.smooth(data))
    assert_same_fit(model.fit(data, iterations=2, device=device), model.fit(data, iterations=2))


def count_iteration_operations(model_class, state_counts, trial_count):
    """Run one whole iteration on the `meta` device, where a read by the host raises."""
    tasks = [make_task(model_class, count, [4] * (trial_count - 1) + [3]) for count in state_counts]
    backend = Backend("meta", "float64")
    if model_class is StateSpace:
        batch = fitting.build_batch(tasks, backend)

        def run_iteration():
            posterior, _ = fitting.run_e_step(batch, tasks[0], batch.arrays)
            fitting.run_m_step(batch, tasks[0].free, batch.arrays, posterior, batch.arrays["R"])
    else:
        iteration = Iteration(tasks, [counts.to_counts(t.data, t.model.max_counts) for t in tasks], backend)
        arrays, mean = (
            iteration.batch.arrays,
            backend.zeros(*iteration.batch.trials.y.shape[:3], max(state_counts)),
        )

        def run_iteration():
            updated, _ = iteration.run_m_step(arrays, iteration.run_e_step(arrays, mean)[0])
            iteration.extrapolate(updated, arrays, backend.zeros(len(tasks)))

    run_iteration()  # builds the indices that a fit caches
    return count_operations(run_iteration)


@both_models
def test_operation_count_is_independent_of_models_and_trials(model_class, monkeypatch):
    monkeypatch.setattr("workbench.kalman.poisson.em._MEAN_ITERATIONS", 1)
    small, large = (
        count_iteration_operations(model_class, *sizes) for sizes in (([2, 2], 5), ([1, 2, 4], 11))
    )
    assert small == large


@pytest.mark.parametrize("observations", ["gaussian", "poisson"])
def test_study_matches_the_cpu_and_resumes_on_either_device(observations, device, monkeypatch):
    for name, value in {
        "study._MIN_READOUT_STEPS": 0, "training._MIN_STEPS": 16, "training._BATCH_SIZE": 128,
        "selection._STATE_COUNTS": (1, 2), "baselines._PENALTIES": (1e2, 1e1),
        "baselines._KERNEL_SDS": (2, 4),
    }.items():  # fmt: skip
        monkeypatch.setattr(f"workbench.kalman.poisson.{name}", value)
    monkeypatch.setattr("workbench.kalman.shared_latents._STATE_COUNTS", (1, 2))
    y = PoissonStateSpace.random(2, 4, seed=1).sample(8, trials=32).signal.values
    y[::5, 3:6, 0] = np.nan
    settings = {"observations": observations, "structure": "shared", "iterations": 3, "horizon": 2}
    expected = wb.run("kalman", y, device="cpu", **settings)
    for first, second in (("cpu", device), (device, "cpu")):
        checkpoints = {}
        with pytest.raises(Stopped):
            wb.run("kalman", y, device=first, progress=InMemoryProgress(checkpoints, 7), **settings)
        assert checkpoints
        actual = wb.run("kalman", y, device=second, progress=InMemoryProgress(checkpoints), **settings)
        assert_allclose(wb.get_scores(actual).value, wb.get_scores(expected).value, atol=1e-3)
        assert_allclose(actual.loglik, expected.loglik, rtol=1e-5)


def test_identify_selects_the_same_size(device):
    y = StateSpace.random(2, 4).sample(200).signal.values
    expected = identify(y, iterations=5)
    assert_same_fit(identify(y, iterations=5, device=device), expected)


def test_auto_keeps_small_fits_on_the_cpu(device):
    small, large = (Sequences(np.broadcast_to(0.0, (n, 200, 100)), None, None) for n in (10, 10**6))
    assert select_backend("auto", small, 8, 50).library == "numpy"
    assert select_backend("auto", large, 8, 500).library == "torch"
