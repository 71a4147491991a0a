"""What the kernels have in common. Softmaxes work in base 2, which the hardware exponentiates."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
# Where a running maximum starts. From -inf, a first block that is all hidden would give -inf + inf.
LOWEST = tl.constexpr(-3.4e38)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The hardware's own is good to 11 bits only, which a soft cap of 30 would turn into errors of 0.01.
    return 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)


def dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and aligned, so that every call runs the very binary that was checked."""
    if dtype not in (None, x.dtype) or not x.is_contiguous():
        return x.to(dtype or x.dtype, memory_format=torch.contiguous_format).contiguous()
    return x.clone() if x.storage_offset() * x.itemsize % 16 else x


def padded_width(width: int) -> int:
    """A tile's side is a power of two, and a matrix instruction takes no fewer than 16."""
    return max(16, triton.next_power_of_2(width))
