"""Fast RMS norm, gated MLP and rotary positions. Each returns None where no kernel takes its input, and the model's
own code should then run."""

import torch
from torch import Tensor

from sapwood.kernels import gpu
from sapwood.kernels.cpu import layers as cpu_layers
from sapwood.kernels.cpu.library import takes
from sapwood.kernels.linear import Weight, linear


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor | None:
    """Over the last dimension. `dtype` is `x`'s, or that of the matrix multiplications which alone read the result."""
    if kernel := gpu.rms_norm_for(x, weight, dtype):
        return kernel(x, weight, epsilon, dtype)
    if takes(x, weight) and weight.shape == x.shape[-1:]:
        # A bf16 input with an fp32 weight gives fp32, as the model's own norm does.
        rounded = dtype == torch.bfloat16 != x.dtype
        return cpu_layers.rms_norm(x, weight, epsilon, rounded)
    return None


def gated_mlp(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor | None:
    """down(silu(gate(x)) * up(x)), with no biases, in the dtype of the weights' factors."""
    dtype = gate.factor.dtype
    if gpu.takes(x):
        x = x.to(dtype)
        gates, ups = linear(x, gate, None), linear(x, up, None)
        swiglu = gpu.swiglu_for(gates)
        return linear(swiglu(gates, ups) if swiglu else torch.nn.functional.silu(gates) * ups, down, None)
    if takes(x, gate.factor):
        return cpu_layers.gated_mlp(x, gate, up, down)
    return None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """`x` [N, heads, D] turned by the constant `cos` and `sin` [N, D], with its halves as the pairs. D is even."""
    if kernel := gpu.rotate_for(x, cos):
        return kernel(x, cos, sin)
    return cpu_layers.rotate(x, cos, sin) if takes(x, cos) else None


def fused_on(device: torch.device) -> bool:
    """Whether GPU kernels run on this device, and none has failed its check. They keep fewer activations."""
    return gpu.takes(torch.empty(1, device=device)) and all(gpu.verdicts.values())
