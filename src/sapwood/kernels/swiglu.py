"""A back end's kernels for silu(gates) * ups, of matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


@dataclass(frozen=True)
class SwiGLU:
    forward: Callable[[Tensor, Tensor], Tensor]
    #: Over contiguous `gates`, `ups` and the result's gradient, it writes the gradients of the two, and the result.
    backward_in_place: Callable[[Tensor, Tensor, Tensor], None]

    def __call__(self, gates: Tensor, ups: Tensor) -> Tensor:
        rows = (x.flatten(0, -2) for x in (gates, ups))
        return _WithGradient.apply(*rows, self).view(gates.shape)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor, kernels: SwiGLU) -> Tensor:
        ctx.save_for_backward(gates, ups)
        ctx.kernels = kernels
        return kernels.forward(gates, ups)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        d_gates, d_ups, d_y = (x.clone(memory_format=torch.contiguous_format) for x in (*ctx.saved_tensors, d_y))
        ctx.kernels.backward_in_place(d_gates, d_ups, d_y)
        return d_gates, d_ups, None
