"""One training loop for every network: resumable, safe against non-finite values, and data-parallel."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim.adamw import adamw

from workbench.core.backend import Backend, to_numpy
from workbench.core.progress import Progress
from workbench.pairs.network import LINEAR_PATHS, Prediction
from workbench.pairs.settings import Settings
from workbench.pairs.split import Span
from workbench.pairs.tasks import Batch, Task

MAX_NONFINITE_STEPS = 5  # consecutive
_STEP_VALUES, _MIN_EPOCH_STEPS = 33_000, 10  # these set the default batch size
_SHUFFLE_BUFFER_SIZE = 40  # spans; their trials stay in the dataset's cache

# A GRU's weights are views of the trainer's flat vector, so cuDNN copies them, which costs little.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


@contextlib.contextmanager
def join_process_group(device: str) -> Iterator[str]:
    """Join the process group under torchrun, and yield this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or distributed.is_initialized():
        yield device
        return
    if device != "cpu":
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def _get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the process count."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def _all_reduce(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values


def _broadcast(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.broadcast(values, 0)
    return values


def compute_total_loss(prediction: Prediction, target: Tensor, scored: Tensor) -> Tensor:
    """Return the squared error, for the mean, plus the Gaussian log loss, for the variance."""
    squares = ((prediction.mean.float() - target) * scored).square()
    if (log_variance := prediction.log_variance) is None:
        return squares.sum()
    likelihood = torch.addcmul(log_variance * scored, squares.detach(), torch.exp(-log_variance))
    return squares.sum() + 0.2 * likelihood.sum()


@dataclass
class TrainingOutcome:
    validation: list[float] = field(default_factory=list)  # the error at the start and after each epoch
    skipped: int = 0
    quarantine: str = ""  # the reason, if any
    is_futile: bool = False  # whether training was abandoned

    @property
    def best_epoch(self) -> int:
        return int(np.nan_to_num(self.validation, nan=np.inf).argmin())

    @property
    def best_error(self) -> float:
        return self.validation[self.best_epoch]

    def record_skipped_steps(self, is_skipped: list[bool]) -> None:
        """Count an epoch's skipped steps, and quarantine the model if too many were consecutive."""
        self.skipped += sum(is_skipped)
        limit = min(MAX_NONFINITE_STEPS, max(2, len(is_skipped)))
        if any(skipped and len(list(steps)) >= limit for skipped, steps in groupby(is_skipped)):
            self.quarantine = f"the loss or its gradient was not finite {limit} steps in a row"

    def is_finished(self, epochs: int) -> bool:
        """Return whether training reached `epochs`, was quarantined, or has stopped improving."""
        completed = len(self.validation) - 1
        stalled = completed > 0 and 0 < self.best_epoch <= completed - max(2, epochs // 3)
        return completed >= epochs or stalled or bool(self.quarantine)


class Trainer:
    """AdamW on one flat vector of the model's parameters, which is also what processes exchange.

    It calls torch's functional AdamW, because the optimiser class imports torch._dynamo, which is slow.
    With `is_averaged`, each epoch ends at the mean parameters of its second half, which have less noise.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        rate: float = 1.0,
        decay: float = 0.0,
        is_averaged: bool = False,
    ) -> None:
        device = Backend(settings.device).device
        self.model: Any = model.to(device)
        # The linear paths were tuned in closed form; gradient steps on them would undo their shrinkage.
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in LINEAR_PATHS)
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.flat_parameters = _broadcast(nn.utils.parameters_to_vector(self.parameters).detach())
        nn.utils.vector_to_parameters(self.flat_parameters, self.parameters)  # each parameter becomes a view
        self.moments = self.flat_parameters.new_zeros(2, len(self.flat_parameters))
        self.steps = self.flat_parameters.new_zeros(())
        self.settings, self._rate, self._decay = settings, rate * settings.learning_rate, decay
        self._is_averaged = is_averaged

    def step(self, batch: Batch, shifts: Mapping[str, Tensor] | None = None, rate: float = 1.0) -> Tensor:
        """Apply one update, unless the loss or a gradient is not finite on some process.

        Return whether the update was skipped, as a tensor, so that a GPU need not synchronise.
        """
        # The gradient, followed by the loss and the scored count.
        if len(batch.signal):
            with (
                torch.autocast(batch.signal.device.type, torch.bfloat16)
                if self.settings.bf16
                else contextlib.nullcontext()
            ):
                prediction = self.model(batch.signal, batch.stimulus, shifts)
            loss = compute_total_loss(prediction, batch.target, scored := batch.is_scored.float())
            parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            totals = torch.cat([part.flatten() for part in (*parts, loss.detach(), scored.sum())])
        else:
            totals = self.flat_parameters.new_zeros(len(self.flat_parameters) + 2)
        gradient = _all_reduce(totals)[:-2]
        norm = torch.linalg.vector_norm(gradient)
        is_skipped = ~(norm + totals[-2]).isfinite()
        adamw(
            [self.flat_parameters],
            [gradient],
            [self.moments[0]],
            [self.moments[1]],
            [],
            [self.steps],
            fused=True,
            grad_scale=torch.maximum(totals[-1].clamp(min=1), norm / self.settings.max_grad_norm),
            found_inf=is_skipped.float(),
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.99,
            eps=1e-8,
            lr=rate * self._rate,
            weight_decay=self._decay,
        )
        return is_skipped

    @torch.no_grad()
    def compute_validation_error(self, task: Task) -> float:
        rank, world_size = _get_rank_and_world_size()
        totals = torch.zeros(2, dtype=torch.float64, device=task.device)
        for batch in task.iterate_batches(task.dataset.split.spans["validation"][rank::world_size]):
            mean, scored = self.model.predict_mean(batch.signal, batch.stimulus), batch.is_scored.float()
            totals += torch.stack([((mean - batch.target) * scored).square().sum(), scored.sum()])
        return float(_all_reduce(totals)[0] / totals[1])

    def _make_batches(
        self, task: Task, folds: Sequence[Sequence[Span]], epoch: int
    ) -> list[list[tuple[int, Span]]]:
        """Return batches of (fold index, window). A bounded shuffle buffer limits the spans in memory."""
        rng = np.random.default_rng([self.settings.seed, epoch])
        spans = [(index, span) for index, fold in enumerate(folds) for span in fold]
        order, windows = rng.permutation(len(spans)), []
        for first in range(0, len(order), _SHUFFLE_BUFFER_SIZE):
            group = [
                (fold, window)
                for fold, span in (spans[i] for i in order[first : first + _SHUFFLE_BUFFER_SIZE])
                for window in span.subdivide(-(-span.steps // self.settings.window))
            ]
            windows += [group[i] for i in rng.permutation(len(group))]
        # A step on few values costs little more than its operations' overhead.
        window_values = task.dataset.parcels * max(window.steps for _, window in windows)
        size = self.settings.batch_size or min(
            _STEP_VALUES // window_values, len(windows) // _MIN_EPOCH_STEPS
        )
        size = max(size, _get_rank_and_world_size()[1])
        return [windows[first : first + size] for first in range(0, len(windows), size)]

    def run_epoch(
        self,
        task: Task,
        folds: Sequence[Sequence[Span]],
        shifts: Mapping[str, Tensor],
        epoch: int,
        report: Callable[[int, int], None],
    ) -> Tensor:
        """Return whether each step was skipped. `report` takes the completed and total step counts."""
        (rank, world_size), batches = _get_rank_and_world_size(), self._make_batches(task, folds, epoch)
        total, is_skipped = len(batches) * self.settings.epochs, []
        average, half = torch.zeros_like(self.flat_parameters), len(batches) // 2
        for completed, windows in enumerate(batches, epoch * len(batches)):
            report(completed, total)
            local_windows = windows[rank::world_size]
            window_shifts = {
                name: values[[fold for fold, _ in local_windows]] for name, values in shifts.items()
            }
            rate = min((completed + 1) / (0.05 * total + 1), 1 - completed / total)
            batch = task.build_batch([window for _, window in local_windows])
            is_skipped.append(self.step(batch, window_shifts, rate))
            if len(is_skipped) > half:
                average.add_(self.flat_parameters, alpha=1 / (len(batches) - half))
        if self._is_averaged:
            self.flat_parameters.copy_(average)
        return torch.stack(is_skipped)

    def fit(
        self,
        task: Task,
        folds: Sequence[Sequence[Span]],
        shifts: Mapping[str, Tensor],
        name: str,
        progress: Progress,
        is_futile: Callable[[list[float]], bool] = lambda errors: False,
    ) -> TrainingOutcome:
        """Train, and leave the model at the finite checkpoint with the least validation error.

        From a quarter of the epochs on, training also stops if `is_futile` of the validation errors so far.
        """
        key, best, outcome = f"{task.name}-{name}", self.flat_parameters.clone(), TrainingOutcome()
        tensors = {"flat": self.flat_parameters, "moments": self.moments, "best": best, "steps": self.steps}
        if (checkpoint := progress.restore(key)) is not None:
            for part, tensor in tensors.items():
                tensor.copy_(torch.tensor(checkpoint[part]))
            outcome = TrainingOutcome(
                checkpoint["validation"].tolist(), int(checkpoint["skipped"]), str(checkpoint["quarantine"])
            )

        def get_state() -> dict[str, object]:
            return {part: to_numpy(tensor).copy() for part, tensor in tensors.items()} | vars(outcome)

        def report(completed: int, total: int) -> None:
            progress(f"{task.name}: {name}", completed, total, outcome.validation[-1])

        def check_finished() -> bool:
            epochs, errors = self.settings.epochs, outcome.validation
            if outcome.is_finished(epochs):
                return True
            outcome.is_futile = len(errors) - 1 >= epochs / 4 and is_futile(errors)
            return outcome.is_futile

        is_finished = check_finished()
        while not is_finished:
            if outcome.validation:
                is_skipped = self.run_epoch(task, folds, shifts, len(outcome.validation) - 1, report)
                outcome.record_skipped_steps(is_skipped.tolist())
            outcome.validation.append(math.nan if outcome.quarantine else self.compute_validation_error(task))
            if not math.isfinite(outcome.validation[-1]):
                outcome.quarantine = outcome.quarantine or "the validation error was not finite"
            elif outcome.best_epoch == len(outcome.validation) - 1:
                best.copy_(self.flat_parameters)
            is_finished = check_finished()
            progress.checkpoint(key, get_state, final=is_finished)
        self.flat_parameters.copy_(best)
        return outcome
