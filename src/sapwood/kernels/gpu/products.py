"""Matrix products that cuBLAS adds to a wider total."""

import torch
from torch import Tensor


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, for an fp32 total and half-precision factors."""
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
