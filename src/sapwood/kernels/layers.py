"""Fast RMS norm, gated MLP and rotary positions.

Each returns None where no kernel takes its input, and the model's own code should then run.
"""

from typing import Any

import torch
from torch import Tensor

from sapwood.kernels import gpu
from sapwood.kernels.dispatch import failed_checks
from sapwood.kernels.linear import Linear
from sapwood.kernels.swiglu import SwiGLU
from sapwood.kernels.table import RMS_NORM, ROTATE, SWIGLU


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor | None:
    """Over the last dimension. `dtype` is `x`'s, or that of the matrix multiplications which alone read the result."""
    kernel = RMS_NORM.fast_kernel(x, weight, epsilon, dtype)
    return None if kernel is None else kernel(x, weight, epsilon, dtype)


def gated_mlp(x: Tensor, gate: Linear, up: Linear, down: Linear) -> Tensor | None:
    """down(silu(gate(x)) * up(x)), in the dtype of the weights' factors."""
    like_gates = gate.weight.factor.T  # it has their device, dtype and width, before they are computed
    swiglu = SWIGLU.fast_kernel(like_gates, like_gates)
    if swiglu is None or not x.numel() or x.dtype == torch.float64:
        return None
    rows = x.reshape(-1, x.shape[-1]).to(like_gates.dtype)
    output = _GatedMLP.apply(rows, swiglu, (gate, up, down), *gate.leaves, *up.leaves, *down.leaves)
    return output.view(*x.shape[:-1], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """`x` [N, heads, D] turned by the constant `cos` and `sin` [N, D], with its halves as the pairs. D is even."""
    kernel = ROTATE.fast_kernel(x, cos, sin)
    return None if kernel is None else kernel(x, cos, sin)


def fused_on(device: torch.device) -> bool:
    """Whether GPU kernels run on this device, and none has failed its check. They keep fewer activations."""
    return gpu.runs_on(device) and not any(back_end == "GPU" for _, back_end, _, _ in failed_checks())


class _GatedMLP(torch.autograd.Function):
    """Of the four wide activations it keeps two, as the kernel's backward pass works in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, swiglu: SwiGLU, layers: tuple[Linear, ...], *leaves: Tensor | None) -> Tensor:
        gate, up, down = ctx.layers = layers
        (gates, gate_lows), (ups, up_lows) = gate.forward(x), up.forward(x)
        y, down_lows = down.forward(swiglu.forward(gates, ups))
        ctx.save_for_backward(x, gates, ups, *gate_lows, *up_lows, *down_lows)
        ctx.swiglu = swiglu
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, down = ctx.layers
        x, gates, ups, *lows = ctx.saved_tensors
        saved = iter(lows)
        gate_lows, up_lows, down_lows = (layer.take_lows(saved) for layer in ctx.layers)
        d_lows = down.low_gradients(d_y)
        inner = down.input_gradient(d_y, d_lows)
        ctx.swiglu.backward_in_place(gates, ups, inner)
        of_down = down.gradients(d_y, d_lows, inner, down_lows)
        del inner
        d_x, gradients = None, []
        for layer, d_output, own_lows in ((gate, gates, gate_lows), (up, ups, up_lows)):
            d_lows = layer.low_gradients(d_output)
            d_x = layer.input_gradient(d_output, d_lows, d_x) if ctx.needs_input_grad[0] else None
            gradients += layer.gradients(d_output, d_lows, x, own_lows)
        return d_x, None, None, *gradients, *of_down
