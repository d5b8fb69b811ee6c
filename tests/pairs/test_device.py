"""The study on a GPU, or on its stand-ins."""

from functools import partial

import numpy as np
import pytest
import torch

import workbench as wb
from tests.devices import count_operations
from tests.pairs.recordings import run_debug_study
from workbench.core.backend import Backend, to_numpy
from workbench.core.progress import SILENT, Progress
from workbench.evaluation.ridge import Moments, RidgeFit, RidgePath
from workbench.pairs import linear, planted, rls, scoring
from workbench.pairs.dataset import StandardizedDataset
from workbench.pairs.network import PairNetwork
from workbench.pairs.priors import build_prior_factor
from workbench.pairs.sequence_baselines import BASELINES_BY_TASK, SequenceBaseline
from workbench.pairs.settings import TASKS, Settings
from workbench.pairs.split import make_split
from workbench.pairs.surrogates import make_permuted_surrogate
from workbench.pairs.tasks import Task
from workbench.pairs.training import Trainer


def make_irregular_recording(subjects=6, parcels=12):
    """Return a recording with missing values, a missing volume and a short trial."""
    recording = planted(subjects=subjects, steps=60, parcels=parcels, rank=1, features=2, segments=3)
    recording.signal[:, 20], recording.signal[:, 30:33, 2], recording.signal[0, 50:] = np.nan, np.nan, np.nan
    recording.inputs[:, 40, 0] = np.nan
    return wb.load(recording)


def make_meta_task(name, subjects, parcels):
    """Return a surrogate's task, whose tensors have no values."""
    recording = make_irregular_recording(subjects, parcels)
    dataset = StandardizedDataset(recording, make_split(recording, ["subject"], 0), use_inputs=True)
    surrogate = make_permuted_surrogate(dataset, 0)
    for span in dataset.split.get_all_spans():
        surrogate.read(span)  # standardising runs on the host, once
    return Task.from_settings(name, surrogate, Settings(device="meta"))


def fit_linear_models(task):
    train, validation = (linear.compute_moments(task, task.dataset.split.spans[r]) for r in ("train", "test"))
    ridge = RidgeFit(np.nan, 0.1, build_prior_factor(task, np.ones(task.lags), np.eye(16, 4)))
    errors = RidgePath(train, validation, ridge.basis).compute_errors(train, validation)
    one_step = train.select_outputs(slice(task.dataset.parcels))
    weights = linear.solve_with_unpenalized_self_lags(task, one_step, ridge)
    batch = task.build_batch(task.dataset.split.spans["test"])
    forecast = scoring.make_linear_predictor(task, ridge.solve(train)).predict(*batch[:2])[0]
    prior = rls.RlsPrior([0.1, 0.1], [1, 2, 5])
    correction = rls.compute_rls_correction(batch.signal, batch.signal, forecast, task.horizons, prior)
    outputs = errors, weights, correction, linear.fit_autoregression(task, train, validation)
    assert all(output.is_meta for output in outputs)


def train_networks(task):
    parcels, spans = task.dataset.parcels, task.dataset.split.spans["train"]
    operator = PairNetwork(
        parcels,
        task=task.name,
        features=task.features,
        pair_rank=5,
        groups=None if task.groups is None else task.groups.tolist(),
        rls_prior=([0.1], [1, 2, 5]) if task.name == "forecast" else None,
        imputation_lags=8,
    )
    own = torch.zeros(3, 4, parcels, device="meta")
    baselines = [SequenceBaseline(name, task, 8, own, 0) for name in BASELINES_BY_TASK[task.name]]
    shifts = {"right": torch.zeros(1, *operator.right.shape, device="meta")}
    for model in (operator, *baselines):
        trainer = Trainer(model, Settings(device="meta", window=20, batch_size=3 * len(spans)))
        run_epoch = partial(trainer.run_epoch, task, [spans], shifts, 0, lambda *_: None)
        run_epoch()  # fills the caches
        yield run_epoch


def test_linear_fits_need_no_host_and_a_fixed_number_of_operations():
    tasks = [make_meta_task("forecast", *sizes) for sizes in ((5, 12), (9, 20))]
    assert len({count_operations(partial(fit_linear_models, task)) for task in tasks}) == 1


@pytest.mark.parametrize("name", TASKS)
def test_an_epoch_needs_no_host_and_a_fixed_number_of_operations(name):
    small, large = (
        list(map(count_operations, train_networks(make_meta_task(name, *sizes))))
        for sizes in ((5, 12), (9, 20))
    )
    assert small == large


def test_ridge_on_the_device_matches_numpy(device):
    rng, backend = np.random.default_rng(0), Backend(device, "float64")
    x, basis = rng.standard_normal((2, 80, 30)), rng.standard_normal((30, 20))
    y = x @ rng.normal(0, 0.2, (30, 4)) + rng.standard_normal((2, 80, 4))

    def fit(convert):
        train, validation = (Moments.from_blocks([(convert(x[n]), convert(y[n]))]) for n in range(2))
        path = RidgePath(train, validation, convert(basis))
        return path.compute_errors(train, validation), path.select_penalty(train, validation).solve(train)

    for actual, expected in zip(fit(backend.array), fit(np.asarray), strict=True):
        np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-8, rtol=0)


class MemoryCheckpoints(Progress):
    """Keeps each loop's checkpoint after its first epoch."""

    def __init__(self):
        super().__init__()
        self.states = {}

    def checkpoint(self, name, state, *, final=False):
        if len(state()["validation"]) == 2:
            self.states[name] = {key: np.array(value) for key, value in state().items()}

    def restore(self, name):
        return self.states.get(name)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_study_agrees_with_the_cpu_and_resumes_there(device, bf16):
    recording, checkpoints = make_irregular_recording(), MemoryCheckpoints()
    settings = {
        "tasks": list(TASKS[: 1 if bf16 else 3]),
        "epochs": 2,
        "bf16": bf16,
        "surrogate_count": int(not bf16),
    }
    on_device = run_debug_study(recording, device=device, progress=checkpoints, **settings)
    assert "forecast-pair_operator" in checkpoints.states
    for progress in (SILENT, checkpoints):
        on_cpu = run_debug_study(recording, device="cpu", progress=progress, **settings)
        for name in ("mse", "rollout_mse"):
            np.testing.assert_allclose(on_device[name], on_cpu[name], rtol=0.02)


def test_only_a_large_study_is_estimated_to_take_over_a_minute():
    small, large = (planted(subjects=2, steps=2, parcels=parcels) for parcels in (40, 1000))
    assert Settings().estimate_cpu_seconds(small) < 60 < Settings().estimate_cpu_seconds(large)
