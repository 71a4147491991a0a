"""Each kernel against the portable path, on a small input that reaches all of its branches.

A check runs the binary that the caller is about to use. The portable side runs on the CPU in float64, out of reach
of the device's faults and of TF32. Random numbers come from a generator of the check's own.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.softmax import Shaping, Softmax
from sapwood.plan import RangeMask

# Of a whole tensor's norm. In half precision that is about two roundings of every element, all in one direction.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_ROWS = 37


def attention(
    kernel: Callable[..., Tensor],
    portable: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    shapes: Sequence[Sequence[int]],  # (heads, width) of the queries, keys and values
    options: Collection[str],  # of `window`, `soft_cap` and `sinks`
) -> None:
    # A held prefix, a trunk and two branches: whole tiles, masked ones, skipped ones and ragged last ones.
    lengths, held = [100, 60, 170, 35], 100
    size = sum(lengths)
    depth = np.concatenate([np.arange(330), np.arange(160, 195)])
    mask = RangeMask(np.arange(size), np.repeat([size, size, 330, size], lengths), depth, held)
    normal = _normal(dtype)
    inputs = {
        name: normal(rows, *shape)
        for name, rows, shape in zip(("query", "key", "value"), (size - held, size, size), shapes, strict=True)
    }
    if "sinks" in options:
        inputs["sinks"] = normal(shapes[0][0]).float() + 4
    settings: dict[str, Any] = {name: x for name, x in {"window": 240, "soft_cap": 3.0}.items() if name in options}
    settings |= {"mask": mask, "scale": shapes[0][1] ** -0.5}
    _both_ways(partial(kernel, **settings), partial(portable, **settings), inputs, device)


def rms_norm(kernel: Callable[..., Tensor], x: Tensor, weight: Tensor, dtype: torch.dtype) -> None:
    def portable(x: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(x, weight.shape, weight, 0.1)

    inputs = {"x": _normal(x.dtype)(_ROWS, len(weight)), "weight": 1 + _normal(weight.dtype)(len(weight))}
    _both_ways(partial(kernel, epsilon=0.1, dtype=dtype), portable, inputs, x.device)


def swiglu(kernel: Callable[..., Tensor], like: Tensor) -> None:
    gates, ups = 3 * _normal(like.dtype)(2, 3, like.shape[-1])
    inputs = {"gates": gates, "ups": ups}
    _both_ways(kernel, lambda gates, ups: torch.nn.functional.silu(gates) * ups, inputs, like.device)


def rotate(kernel: Callable[..., Tensor], like: Tensor, table_dtype: torch.dtype) -> None:
    cos, sin = tables = _normal(table_dtype)(2, _ROWS, like.shape[2])

    def portable(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    inputs = {"x": _normal(like.dtype)(_ROWS, *like.shape[1:])}
    _both_ways(lambda x: kernel(x, *tables.to(like.device)), portable, inputs, like.device)


def softmax(kernel: Any, like: Tensor, shaping: Shaping) -> None:
    """On a chunk that is laid out as `like` is."""
    vocabulary, normal = like.shape[1], _normal(like.dtype)
    raw = 8 * normal(4, vocabulary)
    raw[0, 1:-1:2] = -torch.inf
    bias = None if shaping.bias is None else normal(vocabulary).to(shaping.bias.dtype)
    shaping = replace(shaping, scale=0.75, soft_cap=None if shaping.soft_cap is None else 30.0)
    # One position has a target twice and another beside it, and one has none.
    sources = torch.tensor([0, 1, 1, 1, 3], device="cpu")
    ids = torch.tensor([0, vocabulary - 1, vocabulary // 2, vocabulary - 1, vocabulary // 3], device="cpu")
    temperature, upstream = normal(4).double().abs() + 0.7, normal(2, 5).float()

    def run(softmax: Any, raw: Tensor, wide: torch.dtype) -> dict[str, Tensor]:
        placed = replace(shaping, bias=None if bias is None else bias.to(raw.device))
        others = (x.to(raw.device) for x in (temperature, sources, ids))
        chunk = softmax(raw, placed, *others, ("entropy", "sum_pi_squared"))
        return chunk.scores | {"gradient": chunk.gradient(*upstream.to(raw.device, wide))}

    want = run(Softmax, raw.double(), torch.float64)
    got = run(kernel, like.new_empty(4, max(like.stride(0), vocabulary))[:, :vocabulary].copy_(raw), torch.float32)
    for name in want:
        _compare(name, got[name], want[name], TOLERANCE[like.dtype if name == "gradient" else torch.float32])


def product(kernel: Callable[[Tensor, Tensor, Tensor], None], device: torch.device, dtype: torch.dtype) -> None:
    normal = _normal(dtype)
    total, a, b = normal(72, 40).float(), normal(50, 72), normal(50, 40)
    got = total.to(device, copy=True)
    kernel(got, a.to(device).T, b.to(device))
    _compare("sum", got, total + a.double().T @ b.double(), TOLERANCE[torch.float32])


def _both_ways(
    kernel: Callable[..., Tensor], portable: Callable[..., Tensor], inputs: dict[str, Tensor], device: torch.device
) -> None:
    """Compares the outputs and every input's gradient."""
    ours = {name: x.to(device, copy=True).requires_grad_() for name, x in inputs.items()}
    plain = {name: x.double().requires_grad_() for name, x in inputs.items()}
    got, want = kernel(**ours), portable(**plain)
    _compare("output", got, want, TOLERANCE[got.dtype])
    d_output = _normal(got.dtype, seed=1)(got.shape)
    got.backward(d_output.to(device))
    want.backward(d_output.double())
    for name, x in ours.items():
        # A sink's gradient is one sum of terms of both signs, whose errors do not cancel as they do.
        tolerance = 8 * TOLERANCE[got.dtype] if name == "sinks" else TOLERANCE[x.dtype]
        _compare(f"gradient of `{name}`", cast(Tensor, x.grad), cast(Tensor, plain[name].grad), tolerance)


def _normal(dtype: torch.dtype, seed: int = 0) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator("cpu").manual_seed(seed), dtype=dtype, device="cpu")


def _compare(name: str, got: Tensor, want: Tensor, tolerance: float) -> None:
    error, size = float((got.detach().cpu().double() - want.detach()).norm()), float(want.detach().norm())
    if not error <= tolerance * size + 1e-6:
        raise ArithmeticError(f"Its {name} is off by {error:.2g} in a norm of {size:.2g}.")
