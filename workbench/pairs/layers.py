"""Layers over states laid out as (channel, window, time, parcel).

With the few channels first, a layer is one wide matrix product and every other operation runs over
contiguous memory. Each temporal path is causal: its output at step t depends on no later step.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

_CHUNK_STEPS = 64  # steps handled by one product; also how far back attention reaches


def shift_steps(values: Tensor, steps: int) -> Tensor:
    """Return `values` delayed by `steps` along axis -2, or advanced if `steps` < 0, padded with zeros."""
    if not steps:
        return values
    padded = functional.pad(values, (0, 0, max(steps, 0), max(-steps, 0)))
    return padded.narrow(-2, max(-steps, 0), values.shape[-2])


def get_lagged_views(values: Tensor, count: int) -> list[Tensor]:
    """Return `values` delayed by 0, 1, … steps, as `count` views of one padded copy."""
    padded, steps = functional.pad(values, (0, 0, count - 1, 0)), values.shape[-2]
    return [padded.narrow(-2, count - 1 - lag, steps) for lag in range(count)]


def apply_autoregression(weights: Tensor, signal: Tensor) -> Tensor:
    """Return each parcel's own lags of `signal`, summed with `weights`, which are (horizon, lag, parcel)."""
    lag_weights, lagged = weights[:, :, None, None].unbind(1), get_lagged_views(signal, weights.shape[1])
    total = lag_weights[0] * signal
    for weight, past in zip(lag_weights[1:], lagged[1:], strict=True):
        total.addcmul_(weight, past)
    return total


def sample_uniform_parameter(generator: torch.Generator, bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(bound * (2 * torch.rand(shape, generator=generator) - 1))


def build_seeded_gru(inputs: int, width: int, generator: torch.Generator) -> nn.GRU:
    """Return a GRU initialised from `generator`, leaving torch's global generator unchanged."""
    gru = nn.GRU(inputs, width, batch_first=True, device="meta")
    weights = {
        name: sample_uniform_parameter(generator, width**-0.5, *p.shape) for name, p in gru.named_parameters()
    }
    gru.load_state_dict(weights, assign=True)
    return gru


class ChannelLinear(nn.Module):
    """A linear layer over the first axis. With `gain` 0, its weights start at zero."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = sample_uniform_parameter(generator, gain * inputs**-0.5, outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs, 1))

    def forward(self, *parts: Tensor, rectify: bool = False) -> Tensor:
        """Apply the layer to the concatenation of `parts`, without the cost of materialising it."""
        weights = self.weight.split([len(part) for part in parts], dim=1) if len(parts) > 1 else [self.weight]
        mixed = torch.addmm(self.bias, weights[0], parts[0].flatten(1))
        for weight, part in zip(weights[1:], parts[1:], strict=True):
            mixed.addmm_(weight.to(mixed.dtype), part.flatten(1).to(mixed.dtype))  # autocast skips in-place
        return (mixed.relu_() if rectify else mixed).unflatten(1, parts[0].shape[1:])


class DiagonalStateSpace(nn.Module):
    """h(t) = a h(t−1) + (1 − a) z(t), with a learned timescale for each channel."""

    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.log_timescale = nn.Parameter(torch.linspace(0.5, 4.5, width))

    def forward(self, z: Tensor) -> Tensor:
        rate = torch.exp(-self.log_timescale)[:, None, None, None]
        step = torch.arange(min(_CHUNK_STEPS, z.shape[2]), device=z.device)
        # The clamp keeps subnormal numbers, which are slow, out of the products.
        decay = torch.exp(-(rate * (step[:, None] - step).abs()).clamp(max=30))
        kernel = (-torch.expm1(-rate) * decay).tril()
        carry = torch.exp(-(rate * (step[:, None] + 1)).clamp(max=30))
        chunks: list[Tensor] = []
        for chunk in z.split(_CHUNK_STEPS, dim=2):
            n = chunk.shape[2]
            state = kernel[..., :n, :n] @ chunk
            chunks.append(torch.addcmul(state, carry[:, :, :n], chunks[-1][:, :, -1:]) if chunks else state)
        return torch.cat(chunks, dim=2) if len(chunks) > 1 else chunks[0]


class ParcelGRU(nn.Module):
    """One GRU, shared by the parcels, whose update gates start at a range of timescales."""

    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.gru = build_seeded_gru(width, width, generator)
        self.gru.get_parameter("bias_hh_l0").data[width : 2 * width] = torch.linspace(0, 4, width)

    def forward(self, z: Tensor) -> Tensor:
        states, _ = self.gru(z.permute(1, 3, 2, 0).flatten(0, 1))
        return states.unflatten(0, (z.shape[1], z.shape[3])).permute(3, 0, 2, 1)


def _split_chunks(values: Tensor, overlap: int) -> list[Tensor]:
    """Return each chunk of the time axis, which is axis 2, together with `overlap` chunks before it."""
    if values.shape[2] <= _CHUNK_STEPS:
        return [values]
    starts = range(0, values.shape[2], _CHUNK_STEPS)
    return [values[:, :, max(0, start - overlap * _CHUNK_STEPS) : start + _CHUNK_STEPS] for start in starts]


@lru_cache(16)
def _build_attention_bias(
    query_count: int, key_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the bias, (1, head, query, key), of queries at the last steps of the keys."""
    lag = torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)
    bias = -torch.tensor([0.5, 0.03])[None, :, None, None] * lag
    return bias.masked_fill((lag < 0) | (lag >= _CHUNK_STEPS), -torch.inf).to(device, dtype)


def attend_causally(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return attention over recent steps. Tensors are (sequence, head, time, width)."""
    chunks = [
        functional.scaled_dot_product_attention(
            q, k, v, _build_attention_bias(q.shape[2], k.shape[2], q.dtype, q.device)
        )
        for q, k, v in zip(
            _split_chunks(query, 0), _split_chunks(key, 1), _split_chunks(value, 1), strict=True
        )
    ]
    return torch.cat(chunks, dim=2) if len(chunks) > 1 else chunks[0]


class CausalAttention(nn.Module):
    """Attention over each parcel's own recent steps, with a different decay in each head (ALiBi)."""

    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        size = 2 * -(-width // 2)
        self.project, self.combine = (
            ChannelLinear(width, 3 * size, generator),
            ChannelLinear(size, width, generator),
        )

    def forward(self, z: Tensor) -> Tensor:
        heads = self.project(z).unflatten(0, (3, 2, -1)).permute(0, 3, 5, 1, 4, 2).flatten(1, 2)
        attended = attend_causally(*heads.contiguous()).unflatten(0, (z.shape[1], z.shape[3]))
        return self.combine(attended.permute(2, 4, 0, 3, 1).flatten(0, 1))


TEMPORAL_LAYERS = {"ssm": DiagonalStateSpace, "gru": ParcelGRU, "transformer": CausalAttention}
