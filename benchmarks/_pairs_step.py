"""python -m benchmarks._pairs_step gru|operator|bf16 DEVICE PARCELS...: time a training step."""

import json
import resource
import sys

import numpy as np
import torch

from benchmarks._timing import measure_seconds
from workbench.pairs.imputation import IMPUTATION_LAGS
from workbench.pairs.initialization import RANKS
from workbench.pairs.network import PairNetwork
from workbench.pairs.rls import RlsPrior
from workbench.pairs.settings import Settings, limit_lag_count
from workbench.pairs.tasks import Batch
from workbench.pairs.training import Trainer

BATCH_SHAPE = 1, Settings().window


def make_gru_step(signal, target):
    gru, head = torch.nn.GRU(1, 64, batch_first=True), torch.nn.Linear(64, 1)
    optimiser = torch.optim.AdamW([*gru.parameters(), *head.parameters()])
    x, y = (torch.from_numpy(a).transpose(1, 2).flatten(0, 1)[..., None] for a in (signal, target[0]))

    def step():
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(head(gru(x)[0]), y).backward()
        optimiser.step()

    return step


def make_operator_step(signal, target, device, bf16):
    """As the study trains a forecast, with RLS and imputation, at the largest rank that it may select."""
    parcels = signal.shape[2]
    lags = limit_lag_count(Settings().lags, parcels)
    prior = RlsPrior([1 / (lags * parcels)] * lags, [1.0] * len(target))
    model = PairNetwork(
        parcels, lags=lags, pair_rank=RANKS[-1], rls_prior=prior, imputation_lags=IMPUTATION_LAGS
    )
    trainer = Trainer(model, Settings(device=device, bf16=bf16, learning_rate=1e-3))
    arrays = signal, signal[..., :0], target, np.ones(target.shape, bool)
    batch = Batch(*(torch.from_numpy(array).to(device) for array in arrays), np.ones(BATCH_SHAPE, bool))
    shifts = {"right": torch.zeros(len(signal), *model.right.shape, device=device)}

    def step():
        assert not trainer.step(batch, shifts)  # reading the flag waits for a GPU

    return step


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


kind, device, *sizes = sys.argv[1:]
timings, before = [], get_peak_megabytes()
for parcels in map(int, sizes):
    signal, *target = np.random.default_rng(0).standard_normal((4, *BATCH_SHAPE, parcels), np.float32)
    data = signal, np.array(target)
    step = make_gru_step(*data) if kind == "gru" else make_operator_step(*data, device, kind == "bf16")
    elapsed = measure_seconds(step, repeats=15, budget=5)
    megabytes = get_peak_megabytes() - before if device == "cpu" else torch.cuda.max_memory_allocated() / 1e6
    timings.append({"parcels": parcels, "seconds": elapsed, "megabytes": megabytes})
print(json.dumps(timings))
