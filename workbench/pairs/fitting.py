"""Fit and score every model of one task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.core.backend import to_numpy
from workbench.core.errors import Diverged, WorkbenchError
from workbench.core.progress import Progress
from workbench.core.threads import limit_blas_threads
from workbench.evaluation.ridge import Moments
from workbench.pairs import adaptive_var, initialization, linear, long_ar, rls, scoring
from workbench.pairs.initialization import Initialization
from workbench.pairs.network import PairNetwork, summarize_sources
from workbench.pairs.scoring import PARCEL_AXIS, ErrorStatistics, Predictor
from workbench.pairs.sequence_baselines import BASELINES_BY_TASK, SequenceBaseline
from workbench.pairs.settings import (
    ABLATION_LEVELS,
    ADAPTIVE_VAR,
    LINEAR_MODEL,
    LONG_AR,
    MODEL,
    NO_PAIR,
    Settings,
)
from workbench.pairs.split import Span
from workbench.pairs.tasks import Task, make_missing_data_error
from workbench.pairs.training import Trainer, TrainingOutcome


class _Schedule(NamedTuple):
    """How a sequence baseline is trained."""

    batch_size: int
    epoch_multiplier: int
    is_averaged: bool
    candidates: tuple[tuple[int, float, float], ...]  # width, learning rate multiplier, weight decay


# Forecasts and encoding models overfit within a few epochs. The masked task's error keeps falling.
_SHORT_SCHEDULE = _Schedule(12, 1, True, ((96, 0.3, 1.0), (32, 0.5, 2.0)))
_LONG_SCHEDULE = _Schedule(6, 2, False, ((96, 0.1, 1.0), (32, 0.3, 0.1)))
_IMPUTATION_ITERATIONS = 2
_MIN_THREADED_PARCELS = 64
_FLAT_TOLERANCE, _RACE_TOLERANCE = 0.001, 0.01  # relative validation errors at which training is futile


@contextmanager
def limit_threads(parcels: int) -> Iterator[None]:
    """Use one thread for few `parcels`, where waking a thread pool costs more than most operations do."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if parcels < _MIN_THREADED_PARCELS else thread_count)
    try:
        with limit_blas_threads():  # NumPy's pool would contend with torch's
            yield
    finally:
        torch.set_num_threads(thread_count)


def make_neural_predictor(model: PairNetwork | SequenceBaseline, has_sd: bool = False) -> Predictor:
    @torch.no_grad()
    def predict(signal: Tensor, stimulus: Tensor) -> tuple[Tensor, Tensor | None]:
        if not has_sd:
            return model.predict_mean(signal, stimulus), None
        mean, log_variance = model(signal, stimulus)
        return mean, (log_variance / 2).exp().expand_as(mean)

    @torch.no_grad()
    def predict_next_step(signal: Tensor, stimulus: Tensor) -> Tensor:
        return model.predict_mean(signal, stimulus, first_step=-1)[0, :, 0]

    fed_back = model.predict_fed_back if isinstance(model, PairNetwork) else None
    return Predictor(predict, predict_next_step, fed_back)


def _get_network_indices(task: Task) -> list[int]:
    if task.dataset.networks is None:
        raise WorkbenchError("network_blocks=true needs a `network` label for each channel; there are none")
    return np.unique(task.dataset.networks, return_inverse=True)[1].tolist()


def _build_network(task: Task, settings: Settings, initial: Initialization) -> PairNetwork:
    model = PairNetwork(
        task.dataset.parcels,
        task=task.name,
        horizons=task.horizons,
        features=task.features,
        lags=task.lags,
        pair_rank=initial.weights["left"].shape[2] if settings.use_pair_state else 1,
        networks=_get_network_indices(task) if settings.network_blocks else None,
        groups=None if task.groups is None else task.groups.tolist(),
        rank_groups=None if initial.rank_groups is None else initial.rank_groups.tolist(),
        rls_prior=initial.rls_prior,
        imputation_lags=len(task.autocorrelation),
        **settings.get_architecture(),
    )
    model.to(task.device).load_state_dict(
        initial.weights | {"autocorrelation": task.autocorrelation}, strict=False
    )
    return model


def _fit_linear_models(task: Task, settings: Settings) -> tuple[Task, linear.LinearFit, Moments, Moments]:
    """Return the task with its imputation weights, the fit, and the training and validation moments.

    Missing targets are masked by EM: each becomes its own prediction, which leaves it no residual.
    """
    spans = [task.dataset.split.spans[role] for role in ("train", "validation")]
    iteration_count = _IMPUTATION_ITERATIONS * linear.has_missing_targets(task, spans[0] + spans[1])
    for iteration in range(iteration_count + 1):
        train, validation = (linear.compute_moments(task, role_spans) for role_spans in spans)
        if not (train.row_count and validation.row_count):
            raise make_missing_data_error("validation" if train.row_count else "training")
        fit = linear.FIT_FUNCTIONS[task.name](task, train, validation, settings.hrf_lag_steps)
        if iteration < iteration_count:
            task = replace(task, imputation_weights=fit.refits[-1](train))
    return task, fit, train, validation


class LinearStage:
    """A task's linear baselines, and the initial weights of the operator with and without its pairs."""

    def __init__(self, task: Task, settings: Settings, progress: Progress, resample: bool = True) -> None:
        progress(f"{task.name}: linear baselines", 0, 1)
        task, fit, train, validation = _fit_linear_models(task, settings)
        self._adaptive_candidates, self.autoregression = fit.adaptive_candidates, fit.autoregression
        self.task, self.tuning, self.paired = task, fit.tuning, None
        ones = train.xy.new_ones(len(task.horizons), 1, task.dataset.parcels)
        self_weights = {"train_mean": 0 * ones}
        if fit.autoregression is not None:
            self_weights |= {"persistence": ones, "ar_ridge": fit.autoregression}
        self.predictors = {
            **{name: scoring.make_autoregressive_predictor(task, w) for name, w in self_weights.items()},
            **{name: scoring.make_linear_predictor(task, w) for name, w in fit.baselines.items()},
        }
        if settings.use_pair_state:
            folds = initialization.make_folds(task) if resample else []
            self.paired = paired = initialization.initialize_with_pairs(
                task, fit, train, validation, settings.pair_rank, folds, progress
            )
            self.predictors[LINEAR_MODEL] = scoring.make_linear_predictor(task, paired.dense)
            if task.name == "forecast":
                covariance = train.xx[: task.dataset.parcels, : task.dataset.parcels] / train.row_count
                whitening = paired.weights["whitening"] = rls.fit_whitening(covariance)
                paired.rls_prior = adaptive_var.tune_correction(task, [paired.dense], whitening)[1]
                self.tuning[MODEL] = paired.rls_prior._asdict()
        self.unpaired = initialization.initialize_without_pairs(task, fit, train, self.paired)

    def fit_baseline(self, name: str) -> Predictor:
        """Return the predictor of `adaptive_var`, `long_ar` or one of `predictors`."""
        if name == ADAPTIVE_VAR:
            predictor, self.tuning[name] = adaptive_var.fit_adaptive_var(self.task, self._adaptive_candidates)
        elif name == LONG_AR and self.autoregression is not None:
            predictor, self.tuning[name] = long_ar.fit_long_ar(self.task, self.autoregression)
        else:
            predictor = self.predictors[name]
        return predictor


@dataclass(eq=False)
class TaskFit:
    task: Task
    stage: LinearStage
    operator: PairNetwork
    predictor: Predictor
    interval_scale: np.ndarray
    scores: dict[str, ErrorStatistics] = field(default_factory=dict)
    rollouts: dict[str, np.ndarray] = field(default_factory=dict)
    outcomes: dict[str, TrainingOutcome] = field(default_factory=dict)

    def find_linear_models(self) -> set[str]:
        """Return the names of the networks whose forecasts training left unchanged."""
        return {
            name for name, outcome in self.outcomes.items() if outcome.is_futile or not outcome.best_epoch
        }


def _build_variants(settings: Settings) -> dict[str, Settings]:
    changes: dict[str, dict[str, Any]] = {MODEL: {}, NO_PAIR: {"use_pair_state": False}}
    if settings.ablation:
        changes |= ABLATION_LEVELS
    return {name: settings.replace(**change, ablation=False) for name, change in changes.items()}


def _is_behind(rival_errors: list[float], errors: list[float]) -> bool:
    """Return whether a candidate is clearly worse than its rival was after as many epochs."""
    return min(errors) > (1 + _RACE_TOLERANCE) * min(rival_errors[: len(errors)], default=np.inf)


def _fit_sequence_baseline(
    name: str,
    stage: LinearStage,
    settings: Settings,
    progress: Progress,
    suffix: str = "",
    only_width: int | None = None,
) -> tuple[SequenceBaseline, TrainingOutcome]:
    """Return the candidate with the least validation error, or the one of `only_width`."""
    task, folds = stage.task, [stage.task.dataset.split.spans["train"]]
    candidates: list[tuple[TrainingOutcome, int, SequenceBaseline]] = []
    schedule = _LONG_SCHEDULE if task.name == "masked" else _SHORT_SCHEDULE
    baseline_settings = settings.replace(
        window=48,
        batch_size=min(schedule.batch_size * (settings.batch_size or 1), 1024),
        epochs=schedule.epoch_multiplier * settings.epochs,
    )
    for width, rate, decay in (c for c in schedule.candidates if only_width in (None, c[0])):
        model = SequenceBaseline(name, task, width, stage.autoregression, settings.seed)
        trainer = Trainer(model, baseline_settings, rate, decay, schedule.is_averaged)
        is_behind = partial(_is_behind, candidates[0][0].validation if candidates else [])
        outcome = trainer.fit(task, folds, {}, f"{name}-{width}{suffix}", progress, is_behind)
        candidates.append((outcome, width, model))
    outcome, width, model = min(
        candidates, key=lambda candidate: (bool(candidate[0].quarantine), candidate[0].best_error)
    )
    stage.tuning[name] = {"width": width, "epoch": outcome.best_epoch}
    return model, outcome


def _train_network(
    task: Task,
    network: PairNetwork,
    initial: Initialization,
    settings: Settings,
    name: str,
    progress: Progress,
) -> TrainingOutcome:
    """Train the operator, or leave it with its linear forecast if the gates have nothing to add.

    That needs a flat validation error, and no advantage on one training span from each fold.
    """
    folds = initialization.make_folds(task)

    @torch.no_grad()
    def is_flat(errors: list[float]) -> bool:
        if max(errors) - min(errors) > _FLAT_TOLERANCE * errors[0]:
            return False
        squares, first = torch.zeros(2, device=task.device), 0
        for batch in task.iterate_batches([fold[0] for fold in folds]):
            shifts = {
                key: values[first : first + len(batch.signal)] for key, values in initial.shifts.items()
            }
            inputs, first = (batch.signal, batch.stimulus, shifts), first + len(batch.signal)
            means = torch.stack([network.predict_mean(*inputs), network.predict_linear(*inputs)])
            squares += ((means - batch.target) * batch.is_scored).square().flatten(1).sum(dim=1)
        return bool(squares[0] > (1 - _FLAT_TOLERANCE) * squares[1])

    outcome = Trainer(network, settings).fit(task, folds, initial.shifts, name, progress, is_flat)
    if outcome.is_futile:
        network.reset_gates()
    return outcome


def train_operator(task: Task, settings: Settings, progress: Progress) -> PairNetwork:
    """Train the pair operator as `fit_task` does, without the neural baselines and the ablations."""
    stage = LinearStage(task, settings, progress)
    operator = _build_network(task, settings, initial := stage.paired or stage.unpaired)
    outcome = _train_network(task, operator, initial, settings, MODEL, progress)
    if outcome.quarantine:
        raise Diverged(f"{outcome.quarantine} with learning_rate={settings.learning_rate:g}; reduce it")
    return operator.eval()


def compute_reference_errors(
    task: Task,
    data_fit: TaskFit,
    settings: Settings,
    references: Sequence[str],
    units: dict[str, list[Span]],
    progress: Progress,
    suffix: str,
) -> dict[str, np.ndarray]:
    """Fit the operator and `references` to a surrogate, and return their test errors by unit.

    A network that kept its linear forecast in `data_fit` is not trained here. A neural baseline keeps its
    width, which can only raise the advantage on the surrogate. The errors of a quarantined model are NaN.
    `suffix` distinguishes the surrogate's checkpoint keys.
    """
    linear_models = data_fit.find_linear_models()
    stage = LinearStage(task, settings, progress, resample=not {MODEL, NO_PAIR} <= linear_models)
    variants, errors = _build_variants(settings), {}
    network: PairNetwork | SequenceBaseline
    for name in (MODEL, *references):
        outcome = TrainingOutcome()
        if name in variants:
            initial = (stage.paired if name == MODEL else None) or stage.unpaired
            network = _build_network(task, variants[name], initial)
            if name not in linear_models:
                outcome = _train_network(task, network, initial, variants[name], name + suffix, progress)
            predictor = make_neural_predictor(network)
        elif name in BASELINES_BY_TASK[task.name]:
            width = data_fit.stage.tuning[name]["width"]
            network, outcome = _fit_sequence_baseline(name, stage, settings, progress, suffix, width)
            predictor = make_neural_predictor(network)
        else:
            predictor = stage.fit_baseline(name)
        mse = scoring.compute_test_statistics(task, predictor, units).compute_mse((PARCEL_AXIS,))[:, 0]
        errors[name] = np.full_like(mse, np.nan) if outcome.quarantine else mse
    return errors


def fit_task(task: Task, settings: Settings, units: dict[str, list[Span]], progress: Progress) -> TaskFit:
    stages = {task.features: LinearStage(task, settings, progress)}
    stage = stages[task.features]
    names = [*stage.predictors, LONG_AR, ADAPTIVE_VAR] if task.name == "forecast" else stage.predictors
    models = {name: stage.fit_baseline(name) for name in names}
    outcomes, tasks_by_model = {}, {}
    for name in BASELINES_BY_TASK[task.name]:
        network, outcomes[name] = _fit_sequence_baseline(name, stage, settings, progress)
        models[name] = make_neural_predictor(network)

    trained: dict[str, tuple[PairNetwork, TrainingOutcome, Predictor, np.ndarray]] = {}
    for name, variant in _build_variants(settings).items():
        tasks_by_model[name] = model_task = Task.from_settings(task.name, task.dataset, variant)
        if model_task.features not in stages:
            stages[model_task.features] = LinearStage(model_task, variant, progress)
        initial = (
            stages[model_task.features].paired
            if variant.use_pair_state
            else stages[model_task.features].unpaired
        )
        assert initial is not None
        operator = _build_network(model_task, variant, initial)
        if (key := repr(operator.config)) not in trained:  # ablations coincide where a part has no effect
            outcome = _train_network(model_task, operator, initial, variant, name, progress)
            predictor, interval_scale = scoring.calibrate_intervals(
                model_task, make_neural_predictor(operator, has_sd=True)
            )
            trained[key] = operator, outcome, predictor, interval_scale
        _, outcomes[name], models[name], _ = trained[key]

    operator, _, predictor, interval_scale = next(iter(trained.values()))
    task_fit = TaskFit(task, stage, operator, predictor, interval_scale, outcomes=outcomes)
    for index, (name, model) in enumerate(models.items()):
        progress(f"{task.name}: testing", index, len(models))
        model_task = tasks_by_model.get(name, task)
        task_fit.scores[name] = scoring.compute_test_statistics(model_task, model, units)
        if name in outcomes and not np.isfinite(task_fit.scores[name].squares).all():
            outcomes[name].quarantine = outcomes[name].quarantine or "the test error was not finite"
        if task.name == "forecast":
            task_fit.rollouts[name] = scoring.compute_rollout_errors(
                model_task, model, units, settings.rollout_steps, settings.seed
            )
    return task_fit


@torch.no_grad()
def compute_effective_factors(task_fit: TaskFit) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the map's factors, (2, parcel, rank), and the source factor without each fold.

    The network gates the pair path. To measure by how much, R is perturbed, and the change in each parcel's
    prediction is regressed on the change in its linear input. That gain goes into the target factor.
    """
    model, task, initial = task_fit.operator, task_fit.task, task_fit.stage.paired
    if initial is None:
        return np.zeros((2, task.dataset.parcels, 1)), None
    left, right = model.compute_factors()
    perturbation, sums = 0.05 * right, right.new_zeros(2, task.dataset.parcels)
    for span in task.dataset.split.spans["validation"][:2]:
        signal, stimulus = task.build_batch([span])[:2]
        raised, lowered = (
            model(signal, stimulus, {"right": shift}).mean[0] for shift in (perturbation, -perturbation)
        )
        source = model.project(stimulus)[0] if task.name == "stimulus" else task.impute_inputs(signal)
        expected = summarize_sources(source, perturbation) @ left[0].T
        sums += torch.stack([(raised - lowered) / 2 * expected, expected**2]).sum(dim=(1, 2))
    gain = sums[0] / sums[1].clamp(min=1e-20)
    factors = to_numpy(torch.stack([gain[:, None] * left[0], right.sum(dim=0)]))
    if "right" not in initial.shifts:
        return factors, None
    return factors, to_numpy(model.compute_factors(initial.shifts["right"])[1].sum(dim=1))
