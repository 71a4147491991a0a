"""RMS norm, the gated MLP and rotary positions through layers.cpp."""

from typing import Any

import torch
from torch import Tensor

from sapwood.kernels.cpu.buffers import empty
from sapwood.kernels.cpu.library import call
from sapwood.kernels.linear import Weight
from sapwood.kernels.products import add_product, product


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, rounded: bool = False) -> Tensor:
    """With `rounded`, the result is in bf16 whatever it is given."""
    x = x.to(torch.promote_types(x.dtype, weight.dtype))
    dtype = torch.bfloat16 if rounded else x.dtype
    return _RMSNorm.apply(x.contiguous(), weight.float().contiguous().view(x.shape[-1]), float(epsilon), dtype)


def gated_mlp(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor:
    """down(silu(gate(x)) * up(x)). Of its four wide activations it keeps two."""
    rows = x.reshape(-1, x.shape[-1]).to(gate.factor.dtype)
    output = _GatedMLP.apply(rows, gate.parameter, up.parameter, down.parameter, (gate, up, down))
    return output.view(*x.shape[:-1], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` [N, heads, D] turned by the constant `cos` and `sin` [N, D], in fp32, with its halves as the pairs."""
    cos, sin = (table.float().expand(len(x), x.shape[2]).contiguous() for table in (cos, sin))
    return _Rotate.apply(x, cos, sin, False)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        y, factor = empty(x, *x.shape, dtype=dtype), weight.new_empty(x.numel() // len(weight))
        ctx.kernel = "rms_norm" if dtype == x.dtype else "rounded_rms_norm"
        call(ctx.kernel, dtype, len(factor), len(weight), x, weight, epsilon, y, factor)
        ctx.save_for_backward(x, weight, factor)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        d_x, d_weight = empty(x, *x.shape), weight.new_zeros(torch.get_num_threads(), len(weight))
        given = len(factor), len(weight), x, weight, factor, d_y.contiguous()
        call(f"{ctx.kernel}_backward", d_y.dtype, *given, d_x, d_weight)
        return d_x, d_weight.sum(0), None, None


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters_and_weights: Any) -> Tensor:
        gate, up, down = ctx.weights = parameters_and_weights[-1]
        gates, ups = product(x, gate.factor.T), product(x, up.factor.T)
        inner = empty(gates, *gates.shape)
        call("swiglu", x.dtype, *gates.shape, gates, ups, inner)
        ctx.save_for_backward(x, gates, ups)
        return product(inner, down.factor.T)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, down), (x, d_gates, d_ups) = ctx.weights, ctx.saved_tensors
        inner = product(d_y, down.factor)
        call("swiglu_backward", x.dtype, *inner.shape, d_gates, d_ups, inner)
        d_x = None
        if ctx.needs_input_grad[0]:
            add_product(d_x := product(d_gates, gate.factor), d_ups, up.factor)
        return d_x, gate.gradient(d_gates, x), up.gradient(d_ups, x), down.gradient(d_y, inner), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        y = empty(x, *x.shape)
        call("rotate", x.dtype, *x.shape, x.contiguous(), cos, sin, backward, y)
        ctx.tables = cos, sin, not backward
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(d_y, *ctx.tables), None, None, None
