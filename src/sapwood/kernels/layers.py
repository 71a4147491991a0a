"""Fast RMS norm, gated MLP and rotary positions.

Each returns None where no kernel takes its input, and the model's own code should then run.
"""

from typing import Any

import torch
from torch import Tensor

from sapwood.kernels import gpu
from sapwood.kernels.cpu import layers as cpu_layers
from sapwood.kernels.dispatch import failed_checks
from sapwood.kernels.linear import Weight, linear
from sapwood.kernels.products import add_product, product
from sapwood.kernels.table import RMS_NORM, ROTATE, SWIGLU


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor | None:
    """Over the last dimension. `dtype` is `x`'s, or that of the matrix multiplications which alone read the result."""
    kernel = RMS_NORM.fast_kernel(x, weight, epsilon, dtype)
    return None if kernel is None else kernel(x, weight, epsilon, dtype)


def gated_mlp(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor | None:
    """down(silu(gate(x)) * up(x)), with no biases, in the dtype of the weights' factors."""
    like_gates = gate.factor.T  # it has their device, dtype and width, before they are computed
    swiglu = SWIGLU.fast_kernel(like_gates, like_gates)
    if swiglu is None or not x.numel() or x.dtype == torch.float64:
        return None
    x = x.to(gate.factor.dtype)
    if swiglu is not cpu_layers.swiglu:
        return linear(swiglu(linear(x, gate, None), linear(x, up, None)), down, None)
    rows = x.reshape(-1, x.shape[-1])
    output = _CpuGatedMLP.apply(rows, gate.parameter, up.parameter, down.parameter, (gate, up, down))
    return output.view(*x.shape[:-1], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """`x` [N, heads, D] turned by the constant `cos` and `sin` [N, D], with its halves as the pairs. D is even."""
    kernel = ROTATE.fast_kernel(x, cos, sin)
    return None if kernel is None else kernel(x, cos, sin)


def fused_on(device: torch.device) -> bool:
    """Whether GPU kernels run on this device, and none has failed its check. They keep fewer activations."""
    return gpu.runs_on(device) and not any(back_end == "GPU" for _, back_end, _, _ in failed_checks())


class _CpuGatedMLP(torch.autograd.Function):
    """Of the four wide activations it keeps two, as the C++ kernel's backward pass works in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters_and_weights: Any) -> Tensor:
        gate, up, down = ctx.weights = parameters_and_weights[-1]
        gates = product(x, gate.factor.T)
        ups = product(x, up.factor.T)
        ctx.save_for_backward(x, gates, ups)
        return product(cpu_layers.swiglu_forward(gates, ups), down.factor.T)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, down = ctx.weights
        x, gates, ups = ctx.saved_tensors
        d_gates, d_ups, inner = cpu_layers.swiglu_backward_in_place(gates, ups, product(d_y, down.factor))
        d_x = None
        if ctx.needs_input_grad[0]:
            d_x = product(d_gates, gate.factor)
            add_product(d_x, d_ups, up.factor)
        return d_x, gate.gradient(d_gates, x), up.gradient(d_ups, x), down.gradient(d_y, inner), None
