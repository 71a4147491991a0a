"""Matrix products, by the fastest code for this machine."""

import torch
from torch import Tensor

from sapwood.kernels import gpu
from sapwood.kernels.cpu.buffers import empty
from sapwood.kernels.cpu.library import call, has, takes

_PLAIN = Tensor, torch.nn.Parameter  # a subclass may keep its numbers elsewhere
# Below these, packing an operand or calling the kernel costs more than it gains.
_SHORTEST_SIDE, _FEWEST_MULTIPLICATIONS = 16, 1 << 22


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b`, without gradient. `out` is a buffer that it may use."""
    if not _are_plain_on_cpu(a, b):
        return torch.mm(a, b, out=out)
    out = empty(a, len(a), b.shape[1]) if out is None else out
    if not _suits_cpu_kernel(a, b, out.dtype):
        return torch.mm(a.detach(), b.detach(), out=out)
    _cpu_product(a, b, out, add=False)
    return out


def product_like(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the dtype and layout of `like`, which may be wider than the factors."""
    if like.is_contiguous() and like.dtype == a.dtype:
        return product(a, b)
    if like.is_contiguous() and _suits_cpu_kernel(a, b, like.dtype):
        return product(a, b, empty(like, *like.shape))
    add_product(total := torch.zeros_like(like), a, b)
    return total


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` may be wider than the factors."""
    if total.is_contiguous() and _suits_cpu_kernel(a, b, total.dtype):
        _cpu_product(a, b, total, add=True)
    elif total.dtype == a.dtype:
        total.addmm_(a, b)
    elif kernel := gpu.add_product_for(total, a):
        kernel(total, a, b)
    elif total.dtype == torch.float32 and total.is_contiguous() and takes(a, b):
        call("accumulate", a.dtype, *total.shape, product(a, b).view(total.shape), total)
    else:
        total += product(a, b)


def _are_plain_on_cpu(*tensors: Tensor) -> bool:
    return all(x.is_cpu and type(x) in _PLAIN for x in tensors)


def _suits_cpu_kernel(a: Tensor, b: Tensor, result: torch.dtype) -> bool:
    if not (a.dtype == b.dtype and result in (a.dtype, torch.float32) and _are_plain_on_cpu(a, b)):
        return False
    is_large = min(*a.shape, b.shape[1]) >= _SHORTEST_SIDE and len(a) * b.numel() >= _FEWEST_MULTIPLICATIONS
    return is_large and takes(a, b) and has("product", a.dtype)


def _cpu_product(a: Tensor, b: Tensor, result: Tensor, add: bool) -> None:
    # The kernel trusts these sizes with raw memory.
    if a.shape[1] != len(b) or result.shape != (len(a), b.shape[1]) or result.dtype not in (a.dtype, torch.float32):
        raise ValueError(f"The product of {a.shape} and {b.shape} does not fit {result.dtype} {result.shape}.")
    results = (result, None) if result.dtype == torch.float32 else (None, result)
    call("product", a.dtype, len(a), *b.shape, *_stored(a), *_stored(b), *results, add)


def _stored(x: Tensor) -> tuple[Tensor, bool]:
    """Contiguous memory, and whether `x` is its transpose."""
    return (x.T, True) if x.stride() == (1, len(x)) else (x.contiguous(), False)
