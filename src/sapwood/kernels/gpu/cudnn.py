"""cuDNN's causal attention, for the long unbranched runs of a tree.

It is faster there than the Triton kernels, chiefly as its backward pass makes five products where they make seven.
They take all other pairs of tokens, and the two results are merged by their softmaxes' denominators.

torch gives that denominator only through private operations. Their call for rows of unlike lengths builds a new plan
each time, which takes 70 ms, so each run has a call of its own, and is cut to one of a few lengths.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.plan import RangeMask

#: Shorter runs leave cuDNN's kernels too few tiles to gain anything.
SHORTEST_RUN = 4096
# A run starts with one of the Triton kernels' blocks of keys, and holds whole ones.
_BLOCK = 64
_LEADING_BITS = 4  # of a run's length


class Split(NamedTuple):
    runs: list[tuple[slice, slice]]  # among the queries, and among the keys
    rest: RangeMask  # without the pairs that lie within a run


def split(mask: RangeMask, shortest: int) -> Split:
    return mask.derive(("runs", shortest), lambda: _split(mask, shortest))


def _split(mask: RangeMask, shortest: int) -> Split:
    held, index = mask.first_query, np.arange(len(mask.end))
    runs, start = [], mask.start.copy()
    if np.array_equal(start, index):
        # Neighbours whose subtrees end together are a parent and its only child.
        edges = np.r_[held, held + 1 + np.flatnonzero(np.diff(mask.end[held:])), len(index)]
        firsts = -(-edges[:-1] // _BLOCK) * _BLOCK
        lengths = (edges[1:] - firsts) // _BLOCK * _BLOCK
        for first, length in np.column_stack([firsts, lengths])[lengths >= shortest].tolist():
            dropped_bits = length.bit_length() - _LEADING_BITS
            last = first + (length >> dropped_bits << dropped_bits)
            runs.append((slice(first - held, last - held), slice(first, last)))
            start[first:last] = last
    return Split(runs, replace(mask, start=start))


def forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Of one run of L tokens: the [L, H, Dv] output, and the [H, L] natural log of each softmax's denominator."""
    # A weight of 0 would spread a NaN to queries that do not see it, so it moves into the key.
    key, value = key + (value * 0).sum(-1, keepdim=True, dtype=key.dtype), value.nan_to_num(0, 0, 0)
    output, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(_by_head, (query, key, value)), None, True, 0.0, True, False, scale=scale
    )
    return output[0].transpose(0, 1), log_totals.view(query.shape[1], len(query))


def backward(
    d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_totals: Tensor, scale: float
) -> list[Tensor]:
    """The run's part of the three gradients. `output` and `log_totals` are over all keys that its queries see."""
    tensors = *map(_by_head, (d_output, query, key, value, output)), log_totals.contiguous()[None, :, :, None]
    no_dropout = query.new_empty((), dtype=torch.long)
    gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, no_dropout, no_dropout, None, None, None, len(query), len(key), 0.0, True, scale=scale
    )
    return [x[0].transpose(0, 1) for x in gradients]


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
