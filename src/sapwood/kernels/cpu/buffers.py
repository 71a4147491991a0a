"""Memory for the kernels' results."""

import math

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_SMALL_BYTES = 1 << 18


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `like.new_empty` on the CPU, but in memory that the next such tensor can have again.

    torch asks for aligned memory, and glibc cannot fit that into the hole left by a tensor of the very same size.
    The heap then grows by gigabytes of pages that are dear to touch. NumPy asks for plain memory.
    """
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return like.new_empty(shape, dtype=dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
    result = like.new_empty(0, dtype=dtype)
    return result.set_(storage, 0, shape)  # type: ignore[call-overload]  # the strides are optional
