"""Kernels for NVIDIA GPUs, and the choice between them and the portable ones.

A variant of a kernel is used on a device only once it has agreed there with the portable path. Triton is imported
when a tensor on such a device first asks for it, and not before.
"""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sapwood.kernels.gpu import checks
from sapwood.kernels.gpu.tiles import choose_tiles
from sapwood.kernels.softmax import Shaping

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST_NORM = 16384  # a row is held in registers
#: For each (name, device, *variant) that has been tried, the kernel, or None if it failed its check.
verdicts: dict[tuple[Hashable, ...], Any] = {}


def attention_for(
    query: Tensor, key: Tensor, value: Tensor, settings: Mapping[str, Any], portable: Callable[..., Tensor]
) -> Callable[..., Tensor] | None:
    """What to call instead of `portable` with these tensors, a mask and these keyword settings, if anything."""
    if not takes(query, key, value) or settings["scale"] <= 0:
        return None
    device = value.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    if (tiles := choose_tiles(_architecture(device), dtype.itemsize, max(key.shape[2], value.shape[2]))) is None:
        return None
    shapes = query.shape[1:], key.shape[1:], value.shape[1:]
    options = frozenset(name for name in ("window", "soft_cap", "sinks") if settings.get(name) is not None)

    def check(kernel: Callable[..., Tensor]) -> None:
        sharing = tiles._replace(unshared=2)  # so that even the check's few tiles are shared out
        checks.attention(partial(kernel, dtype=dtype, tiles=sharing), portable, device, dtype, shapes, options)

    kernel = _checked("attention.triton_attention", check, device, dtype, shapes, options)
    return kernel and partial(kernel, dtype=dtype, tiles=tiles)


def softmax_for(raw: Tensor, shaping: Shaping) -> Any:
    """The class to use instead of `Softmax` on this [C, V] chunk, if any."""
    if not takes(raw) or raw.stride(1) != 1:
        return None
    variant = raw.dtype, raw.shape[1], raw.stride(0), getattr(shaping.bias, "dtype", None), shaping.soft_cap is None
    return _checked("softmax.TritonSoftmax", lambda kernel: checks.softmax(kernel, raw, shaping), raw.device, *variant)


def rms_norm_for(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    """`layers.rms_norm`, if it can give a result of this dtype."""
    if not takes(x, weight) or weight.shape != x.shape[-1:] or len(weight) > _WIDEST_NORM:
        return None
    variant = x.dtype, weight.dtype, dtype, len(weight)
    return _checked("layers.rms_norm", lambda kernel: checks.rms_norm(kernel, x, weight, dtype), x.device, *variant)


def swiglu_for(gates: Tensor) -> Callable[..., Tensor] | None:
    if not takes(gates):
        return None
    variant = gates.dtype, gates.shape[-1]
    return _checked("layers.swiglu", lambda kernel: checks.swiglu(kernel, gates), gates.device, *variant)


def rotate_for(x: Tensor, cos: Tensor) -> Callable[..., Tensor] | None:
    if not takes(x, cos):
        return None
    variant = x.dtype, cos.dtype, x.shape[1:]
    return _checked("layers.rotate", lambda kernel: checks.rotate(kernel, x, cos.dtype), x.device, *variant)


def add_product_for(total: Tensor, a: Tensor) -> Callable[[Tensor, Tensor, Tensor], None] | None:
    """What adds `a @ b` to an fp32 total without storing the product, or rounding it to half precision."""
    if not (total.is_cuda and takes(total, a) and total.dtype == torch.float32 != a.dtype):
        return None
    return _checked("products.add_product", lambda kernel: checks.product(kernel, a.device, a.dtype), a.device, a.dtype)


def takes(*tensors: Tensor) -> bool:
    """Whether these tensors are on a device that the kernels are for, in dtypes that they read."""
    if not _architecture(tensors[0].device) or os.environ.get("SAPWOOD_GPU_KERNELS") == "0":
        return False
    return all(x.dtype in _DTYPES and x.numel() for x in tensors)


def _architecture(device: torch.device) -> int:
    """The compute capability, such as 90, of a device that the kernels are for, and otherwise 0."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    return _capability(device) if _capability(device) >= 80 else 0


@cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _checked(name: str, check: Callable[[Any], None], device: torch.device, *variant: Hashable) -> Any:
    """The `module.function` of this package, or None if this variant of it fails its check."""
    key = name, device, *variant
    if key not in verdicts:
        module, function = name.split(".")
        try:
            kernel = getattr(import_module(f"{__name__}.{module}"), function)
            with _apart(device):
                check(kernel)
            verdicts[key] = kernel
        except torch.OutOfMemoryError:
            raise  # it says nothing about the kernel, and the portable path needs more
        except Exception as error:  # a missing Triton, a missing C compiler and a compiler's fault all differ
            verdicts[key] = None
            warnings.warn(
                f"sapwood's GPU kernel {name} failed its check on {device} with {variant[0]}, so the portable path "
                f"takes over. Results stay exact, but it is slower. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
    return verdicts[key]


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """A check runs in the middle of somebody's pass, and must neither depend on that nor disturb it."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        # Activation checkpointing counts saved tensors, and would miss the check's when it computed the layer again.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield
