"""The array library of a model: NumPy on the CPU, and torch on a GPU."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from array_api_compat import is_torch_array

from workbench.core.devices import resolve_device
from workbench.core.errors import WorkbenchError

Array = Any  # a NumPy array or a torch tensor
Value = TypeVar("Value")

_FREE_MEMORY_FRACTION = 0.5
_HOST_BATCH_BYTES = 2**30


def get_namespace(array: Array) -> Any:
    """Return the array API namespace of `array`. NumPy implements the standard without a wrapper."""
    if not is_torch_array(array):
        return np
    import array_api_compat.torch

    return array_api_compat.torch


def is_gpu_memory_error(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure on a GPU, for which torch has no single class."""
    return bool(re.search(r"CUDA.*out of memory|CU\w+_ALLOC_FAILED", str(error)))


def to_numpy(array: Any) -> np.ndarray:
    """Return `array` as a NumPy array, copied to the host if it is on a GPU."""
    if type(array) is np.ndarray:
        return array
    return array.detach().cpu().numpy() if is_torch_array(array) else np.asarray(array)


class Backend:
    """A device, a float dtype and an array library.

    `library="torch"` runs the GPU's code on the CPU, and `device="meta"` runs it without values.
    """

    def __init__(self, device: str = "cpu", dtype: str = "float32", library: str | None = None) -> None:
        self.device, self.dtype = device if device == "meta" else resolve_device(device), dtype
        libraries = ("numpy", "torch") if self.device == "cpu" else ("torch",)
        self.library = library or libraries[0]
        if self.library not in libraries:
            raise WorkbenchError(f"library={library!r} must be {' or '.join(libraries)} on {self.device}")
        if dtype not in ("float32", "float64"):
            raise WorkbenchError(f"dtype={dtype!r} must be 'float32' or 'float64'")

    @property
    def xp(self) -> Any:
        """The array API namespace."""
        if self.library == "numpy":
            return np
        import array_api_compat.torch

        return array_api_compat.torch

    def array(self, values: Any) -> Array:
        """Return a copy of `values` on the device, in the backend's dtype."""
        return self.to_device(np.array(values, self.dtype))

    def to_device(self, array: np.ndarray) -> Array:
        """Return `array` on the device, in its own dtype. On the CPU, it shares memory."""
        return self.xp.asarray(array, device=self.device)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=getattr(self.xp, self.dtype), device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=getattr(self.xp, self.dtype), device=self.device)

    def get_batch_bytes(self) -> int:
        """Return the memory that one batch of work may use."""
        if not self.device.startswith("cuda"):
            return _HOST_BATCH_BYTES
        import torch

        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(_FREE_MEMORY_FRACTION * (torch.cuda.mem_get_info(self.device)[0] + cached_bytes))

    def map_batches(
        self, function: Callable[[slice], Value], item_count: int, item_bytes: float
    ) -> list[Value]:
        """Return `function` of consecutive slices of range(item_count), each as large as memory allows.

        A batch that runs out of GPU memory is halved and repeated, so `function` must not modify its inputs.
        """
        batch_size = max(1, int(self.get_batch_bytes() // max(item_bytes, 1)))
        outputs, start = [], 0
        while start < item_count:
            stop = min(start + batch_size, item_count)
            try:
                outputs.append(function(slice(start, stop)))
                start = stop
            except RuntimeError as error:
                if stop - start == 1 or not is_gpu_memory_error(error):
                    raise
                batch_size = (stop - start) // 2
        return outputs
