"""Taking NumPy arrays and torch tensors alike, without importing torch."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_tensor(array: Any) -> bool:
    """Whether `array` is a torch tensor, which it cannot be unless the caller has imported torch."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def on_gpu(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False))


def dtype_name(array: Any) -> str:
    """`float32` and so on, for an array or a tensor."""
    if isinstance(array, np.ndarray):
        return array.dtype.type.__name__ if array.dtype.isnative else str(array.dtype)
    return str(array.dtype).removeprefix("torch.")


def to_numpy(array: Any, dtype: Any = None) -> NDArray[Any]:
    """A C-ordered array on the host, sharing memory where it can."""
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.numpy(force=True), dtype)


def like(array: Any, model: Any) -> Any:
    """`array` as the kind of thing that `model` is, on its device."""
    return sys.modules["torch"].as_tensor(array, device=model.device) if is_tensor(model) else to_numpy(array)
