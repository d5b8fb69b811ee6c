"""A GRU for small batches on the CPU, where torch's own spends most of its time on each step's overhead."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Recurrence(torch.autograd.Function):
    """The recurrence of `nn.GRU` from a zero state, with the reset, update and new gates r, z and n.

    Arrays end with the axes (window, width), so that each gate of a step is contiguous.
    """

    @staticmethod
    @np.errstate(all="ignore")  # the trainer detects values that are not finite
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the states, from the gates' `inputs`, (time, gate, window, width)."""
        gates, n = inputs.detach().numpy().copy(), inputs[:, 2].detach().numpy().copy()
        gates[:, 2] = 0
        gates += bias.detach().numpy().reshape(3, 1, -1)
        weights = weight.detach().unflatten(0, (3, -1)).mT.contiguous().numpy()
        states, half = np.zeros((len(n) + 1, *n.shape[1:]), n.dtype), np.array(0.5, n.dtype)
        for step, new, previous, state in zip(gates, n, states, states[1:], strict=False):
            step += previous @ weights  # these become r, z, and the recurrent term of n
            np.add(np.tanh(step[:2] * half) * half, half, out=step[:2])  # the sigmoid, by a SIMD function
            np.tanh(new + step[0] * step[2], out=new)
            np.add(new, step[1] * (previous - new), out=state)
        context.arrays = weight.detach().numpy(), gates, n, states[:-1]
        return torch.from_numpy(states[1:])

    @staticmethod
    @np.errstate(all="ignore")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, gates, n, previous = context.arrays
        r, z, recurrent = gates.swapaxes(0, 1)
        by_n = (1 - z) * (1 - n * n)
        by_gate = np.stack([by_n * r * (1 - r) * recurrent, (previous - n) * z * (1 - z), by_n * r], axis=2)
        totals, carried = gradient.numpy().copy(), np.zeros_like(n[0])
        for step, total, update in zip(by_gate[::-1], totals[::-1], z[::-1], strict=True):
            total += carried
            step *= total[:, None]
            carried = total * update + np.dot(step.reshape(len(step), -1), weights)
        rows = torch.from_numpy(by_gate).view(-1, len(weights))
        by_weight, by_bias = rows.T @ torch.from_numpy(previous).flatten(0, 1), rows.sum(dim=0)
        by_gate[:, :, 2] = by_n * totals
        return torch.from_numpy(by_gate).transpose(1, 2), by_weight, by_bias


def apply_gru_recurrence(gate_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the (window, time, width) states of `nn.GRU` with the recurrent `weight` and `bias`.

    `gate_inputs`, (window, time, 3 × width), are the inputs after the input weights and bias.
    """
    by_gate = gate_inputs.to(weight.dtype).unflatten(2, (3, -1)).permute(1, 2, 0, 3)
    return _Recurrence.apply(by_gate, weight, bias).transpose(0, 1)
