"""`range_attention` through attention.cpp."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.cpu.buffers import empty
from sapwood.kernels.cpu.library import call, has
from sapwood.plan import RangeMask

# The backward pass keeps one copy of the keys' gradients for each thread that shares a key head.
_MAX_SPLITS = 8
_LINE = 16  # their rows are padded to whole cache lines


def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: RangeMask,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    ranges = mask.derive("int32", lambda: torch.from_numpy(np.stack([mask.start, mask.end, mask.depth])).int())
    # The kernel trusts these sizes with raw memory.
    fits = len(query) + mask.first_query == len(key) == ranges.shape[1] and key.shape[:2] == value.shape[:2]
    if not fits or query.shape[2] != key.shape[2] or query.shape[1] % key.shape[1]:
        raise ValueError(f"Attention over {ranges.shape[1]} tokens got {query.shape}, {key.shape} and {value.shape}.")
    settings = ranges, min(window or 2**30, 2**30), float(scale), float(soft_cap or 0)
    # The bf16 kernel reads numbers in pairs.
    stays = all(x.dtype == value.dtype and x.shape[2] % 2 == 0 for x in (query, key, value))
    dtype = value.dtype if stays and has("attention", value.dtype) else torch.float32
    given = (x.to(dtype).contiguous() for x in (query, key, value))
    return _Attention.apply(*given, None if sinks is None else sinks.float().contiguous(), settings).to(value.dtype)


def _problem(query: Tensor, key: Tensor, value: Tensor, settings: tuple[Any, ...]) -> tuple[Any, ...]:
    sizes = len(query), len(key), key.shape[1], query.shape[1] // key.shape[1], key.shape[2], value.shape[2]
    return *sizes, query, key, value, *settings


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, settings: tuple[Any, ...]
    ) -> Tensor:
        output = empty(query, *query.shape[:2], value.shape[2])
        log_total = query.new_empty(query.shape[:2], dtype=torch.float32)
        sinks = None if sinks is None else sinks.view(query.shape[1])
        call("attention", query.dtype, *_problem(query, key, value, settings), sinks, output, log_total)
        ctx.save_for_backward(query, key, value, sinks, output, log_total)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_total = ctx.saved_tensors
        threads = torch.get_num_threads()
        splits = min(threads // math.gcd(threads, key.shape[1]), _MAX_SPLITS)
        d_query, expected = empty(query, *query.shape), torch.empty_like(log_total)
        d_key, d_value = (
            empty(x, splits, *x.shape[:2], x.shape[2] + -x.shape[2] % _LINE, dtype=torch.float32).zero_()
            for x in (key, value)
        )
        given = *_problem(query, key, value, ctx.settings), output, log_total, d_output.contiguous(), splits
        call("attention_backward", query.dtype, *given, d_query, d_key, d_value, expected)
        d_sinks = None if sinks is None else -((sinks - log_total).exp() * expected).sum(0)
        return d_query, d_key[..., : key.shape[2]].sum(0), d_value[..., : value.shape[2]].sum(0), d_sinks, None
