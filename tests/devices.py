"""Checks of the GPU's code, which run with or without a GPU."""

import pytest

from workbench.core import devices
from workbench.core.backend import Backend


def count_operations(function):
    """Return the number of torch operations that `function` runs in this thread, views excluded."""
    from torch.utils._python_dispatch import TorchDispatchMode

    operations = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            # Whether a reshape copies depends on which axes have length 1.
            if not operation.is_view and operation.__name__.split(".")[0] not in ("clone", "_unsafe_view"):
                operations.append(operation)
            return operation(*args, **(kwargs or {}))

    with Counter():
        function()
    return len(operations)


def _refuse_conversion(tensor, *_args, **_kwargs):
    raise TypeError("NumPy cannot read a tensor on a GPU; use to_numpy or Backend.to_device")


@pytest.fixture
def device(monkeypatch):
    """Return "cuda:0". Without a GPU, its `Backend` has CPU tensors that NumPy refuses to read."""
    if devices.count_gpus():
        return "cuda:0"
    import torch

    initialize = Backend.__init__

    def initialize_on_cpu(backend, *args, **kwargs):
        initialize(backend, *args, **kwargs)
        backend.device = backend.device.replace("cuda:0", "cpu")

    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    monkeypatch.setattr(Backend, "__init__", initialize_on_cpu)
    monkeypatch.setattr(torch.Tensor, "__array__", _refuse_conversion)
    return "cuda:0"
