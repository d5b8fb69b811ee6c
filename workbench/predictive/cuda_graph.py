"""The inference loop as a CUDA graph, which launches its hundreds of small kernels in one call."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from workbench.core.backend import Array, Backend
from workbench.predictive.inference import Relaxation
from workbench.predictive.layers import PARAMETERS, Layer
from workbench.predictive.rules import Rules
from workbench.predictive.state import Batch, NetworkState

Value = TypeVar("Value")

MAX_CAPTURED_STEPS = 200  # a graph's size grows with the step count
_WARM_UP_CALLS = 3
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process


def capture_graph(function: Callable[[], Value], device: str) -> tuple[Value, Callable[[], None]]:
    """Return the output of `function`, and a callable that recomputes the output's tensors in place."""
    import torch

    with _CAPTURE_LOCK, torch.cuda.device(device):
        stream = torch.cuda.Stream()  # warm-up creates cuBLAS's workspace, which belongs to one stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = function()
    return output, graph.replay


def can_capture(backend: Backend, layers: Sequence[Layer], rules: Rules) -> bool:
    """Return whether inference is a fixed sequence of CUDA kernels, with no matrix factorisation."""
    return (
        backend.device.startswith("cuda")
        and 0 < rules.inference_steps <= MAX_CAPTURED_STEPS
        and not (rules.exact or rules.tolerance)
        and all(layer.precision.ndim == 1 for layer in layers)
    )


def _list_inputs(layers: Sequence[Layer], batch: Batch) -> list[Array | None]:
    parameters = [getattr(layer, name) for layer in layers for name in PARAMETERS]
    return [*parameters, batch.top, batch.bottom, *(batch.previous or ())]


class GraphCache:
    """One captured inference for each combination of rules, shapes and `has_missing`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._graphs: dict[tuple, tuple[list[Array | None], Relaxation, Callable[[], None]]] = {}

    def run_inference(self, layers: Sequence[Layer], batch: Batch, rules: Rules) -> Relaxation:
        """Return the inference on `batch`. Its tensors are overwritten by the next call."""
        backend, inputs = self._backend, _list_inputs(layers, batch)
        key = rules, batch.has_missing, *(None if tensor is None else tensor.shape for tensor in inputs)
        if key not in self._graphs:
            # A graph reads fixed addresses, so it has its own copy of every input.
            layers, batch = copy.deepcopy((layers, batch))
            graph = capture_graph(
                lambda: Relaxation(NetworkState(backend, layers, *batch), rules), backend.device
            )
            self._graphs[key] = _list_inputs(layers, batch), *graph
        static_inputs, relaxation, replay = self._graphs[key]
        for destination, source in zip(static_inputs, inputs, strict=True):
            if destination is not None:
                destination.copy_(source)
        replay()
        return copy.copy(relaxation)  # so that its cached curvature is not reused
