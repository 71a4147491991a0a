"""Matrix products, by the fastest library for this machine."""

from functools import cache

import torch
from torch import Tensor

from sapwood.kernels import gpu
from sapwood.kernels.cpu.library import call, takes

# oneDNN builds code for each new shape, which only a large product repays.
_ONEDNN_FROM = 1 << 24


@cache
def _prefers_onednn() -> bool:
    # torch's default, MKL, is the faster on Intel's CPUs and up to twice as slow on AMD's. Timing the two instead
    # would let a resumed run round differently.
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkldnn.is_available()


def _through_onednn(a: Tensor, b: Tensor) -> bool:
    return a.is_cpu and a.dtype == torch.float32 and _prefers_onednn() and a.numel() * b.shape[1] >= _ONEDNN_FROM


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b`, without gradient. `out` is a buffer that it may use."""
    if _through_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    return torch.mm(a, b, out=out)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` may be wider than the factors."""
    if total.dtype == a.dtype and not _through_onednn(a, b):
        total.addmm_(a, b)
    elif kernel := gpu.add_product_for(total, a):
        kernel(total, a, b)
    elif total.dtype == torch.float32 and total.is_contiguous() and takes(a, b):
        call("accumulate", a.dtype, *total.shape, product(a, b).view(total.shape), total)
    else:
        total += product(a, b)
