"""Half-precision values whose gradient adds up in an fp32 tensor."""

from typing import Any

import torch
from torch import Tensor


def with_gradient_to(values: Tensor, original: Tensor) -> Tensor:
    """`values`, uncopied, with its gradient going to `original`, which has its shape and any dtype."""
    return _Redirect.apply(values.detach(), original)


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, original: Tensor) -> Tensor:
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient  # autograd gives it the original's dtype
