"""Neural baselines with one latent state for the whole brain, and none for each parcel.

They are small approximations of the named architectures, not the published models.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from workbench.pairs.gru import apply_gru_recurrence
from workbench.pairs.imputation import impute_missing
from workbench.pairs.layers import (
    CausalAttention,
    ChannelLinear,
    apply_autoregression,
    attend_causally,
    build_seeded_gru,
)
from workbench.pairs.network import Prediction
from workbench.pairs.settings import BRAINVISTA, SHARED_LATENT, TRIBE
from workbench.pairs.tasks import Task

BASELINES_BY_TASK = {
    "forecast": (SHARED_LATENT, BRAINVISTA),
    "masked": (SHARED_LATENT,),
    "stimulus": (SHARED_LATENT, TRIBE),
}


class SequenceBaseline(nn.Module):
    """Encode the step, carry it through time, and read out every parcel.

    The shared-latent model uses a GRU. The other two use causal attention: the TRIBE-style one over the
    stimulus alone, and the BrainVista-style one over history and stimulus, on top of an autoregression.
    """

    autocorrelation: Tensor

    def __init__(self, name: str, task: Task, width: int, own: Tensor | None, seed: int) -> None:
        super().__init__()
        rng, parcels = torch.Generator().manual_seed(seed), task.dataset.parcels
        self.uses_signal, self.outputs = task.name != "stimulus", len(task.horizons)
        self.uses_stimulus = name == BRAINVISTA or not self.uses_signal
        self.encode = ChannelLinear(
            self.uses_signal * parcels + self.uses_stimulus * task.features, width, rng
        )
        self.gru: Any = build_seeded_gru(width, width, rng) if name == SHARED_LATENT else None
        self.attention = None if name == SHARED_LATENT else CausalAttention(width, rng)
        self.read_out = ChannelLinear(2 * width, self.outputs * parcels, rng, gain=0)
        hidden = None if task.groups is None else torch.tensor(task.groups == np.unique(task.groups)[:, None])
        self.register_buffer("hidden", hidden)
        self.register_buffer("autocorrelation", task.autocorrelation)
        self.register_buffer("own", own if name == BRAINVISTA else None)

    def forward(
        self, signal: Tensor, stimulus: Tensor, shifts: Mapping[str, Tensor] | None = None
    ) -> Prediction:
        signal = impute_missing(signal, self.autocorrelation)
        if isinstance(self.hidden, Tensor):
            signal = (signal * ~self.hidden[:, None, None]).flatten(0, 1)
        inputs = [signal] * self.uses_signal + [stimulus] * self.uses_stimulus
        outputs = self._compute_outputs(torch.cat([*inputs, torch.ones_like(signal[..., :1])], dim=2))
        mean = outputs.unflatten(2, (self.outputs, -1)).movedim(2, 0)
        if isinstance(self.hidden, Tensor):
            mean = (mean.unflatten(1, (len(self.hidden), -1)) * self.hidden[:, None, None]).sum(dim=1)
        if isinstance(self.own, Tensor):
            mean = apply_autoregression(self.own, signal) + mean
        return Prediction(mean)

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        """Return (window, time, output) from `inputs` whose last feature is 1.

        The encoder is linear, so where it widens its input, it is multiplied into the next layers' weights.
        """
        encoder = torch.cat([self.encode.weight, self.encode.bias], dim=1)
        is_folded = inputs.is_cpu and inputs.shape[2] < len(encoder)
        features = inputs if is_folded else linear(inputs, encoder)

        def apply_to_latent(weight: Tensor, bias: Tensor) -> Tensor:
            return linear(features, weight @ encoder if is_folded else weight, bias.flatten())

        if self.attention is not None:
            project, combine = self.attention.project, self.attention.combine
            heads = (
                apply_to_latent(weight, bias).unflatten(2, (2, -1)).transpose(1, 2)
                for weight, bias in zip(project.weight.chunk(3), project.bias.chunk(3), strict=True)
            )
            attended = attend_causally(*heads).transpose(1, 2).flatten(2)
            state = gelu(linear(attended, combine.weight, combine.bias.flatten()), approximate="tanh")
        elif inputs.is_cpu:
            input_weight, weight, input_bias, bias = self.gru.parameters()
            state = apply_gru_recurrence(apply_to_latent(input_weight, input_bias), weight, bias)
        else:
            state = self.gru(features)[0]
        latent_weight, state_weight = self.read_out.weight.chunk(2, dim=1)
        return apply_to_latent(latent_weight, self.read_out.bias) + linear(state, state_weight)

    def predict_mean(self, signal: Tensor, stimulus: Tensor, first_step: int = 0) -> Tensor:
        return self(signal, stimulus).mean[:, :, first_step:]
