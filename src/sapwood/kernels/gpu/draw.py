"""The portable `draw`, in Triton. It reads the logits once, and makes no copy of them.

One kernel sums the probabilities of each block of the vocabulary. A second finds the block that a chance falls in, and
then the token. `z` is a logit less the largest, over the temperature, in base 2.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels.gpu.functions import LOG2_E, LOWEST, dense
from sapwood.kernels.upload import upload

_LARGEST_BLOCK = 2048


def triton_draw(logits: Tensor, temperature: float, counts: np.ndarray, chances: np.ndarray) -> tuple[Tensor, Tensor]:
    logits, vocabulary = dense(logits), logits.shape[1]
    block = min(_LARGEST_BLOCK, max(16, triton.next_power_of_2(vocabulary)))
    blocks = triton.cdiv(vocabulary, block)
    sizes = vocabulary, block, blocks
    # In fp32 a lower temperature would overflow, and this one is as good as greedy already.
    unit = math.log2(math.e) / max(temperature, 1e-30)
    wanted = upload(np.column_stack([np.repeat(np.arange(len(counts)), counts), chances]), logits.device)
    summaries = logits.new_empty(len(logits), blocks, 2, dtype=torch.float32)
    tokens, log_probs = wanted.new_empty(len(wanted), dtype=torch.long), summaries.new_empty(len(wanted))
    with torch.cuda.device_of(logits):
        _sum_blocks[(len(logits) * blocks,)](summaries, logits, unit, *sizes)
        padded = max(2, triton.next_power_of_2(blocks))
        _pick[(len(wanted),)](tokens, log_probs, wanted, summaries, logits, unit, *sizes, padded, num_warps=8)
    return tokens, log_probs


@triton.jit
def _block(logits: tl.tensor, row: tl.tensor, block: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = block * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(logits + row.to(tl.int64) * V + columns, columns < V, 0.0).to(tl.float32)
    return tl.where(columns < V, own, -float("inf"))


@triton.jit
def _sum_blocks(
    summaries: tl.tensor, logits: tl.tensor, unit: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    """Each block's largest logit, and its sum of 2^z."""
    own = _block(logits, tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, V, BLOCK)
    top = tl.maximum(tl.max(own, 0), LOWEST)
    tl.store(summaries + 2 * tl.program_id(0), top)
    tl.store(summaries + 2 * tl.program_id(0) + 1, tl.sum(tl.exp2((own - top) * unit), 0))


@triton.jit
def _search(masses: tl.tensor, chance: tl.tensor) -> tuple:
    """Which mass a chance in [0, 1) falls in, and where in it. Whatever the rounding, it is never one of 0."""
    index = tl.arange(0, masses.shape[0])
    masses = masses.to(tl.float64)  # in fp32 the running sum would stop noticing rare tokens
    after, point = tl.cumsum(masses, 0), chance * tl.sum(masses, 0)
    last = tl.max(tl.where(masses > 0, index, 0), 0)
    found = tl.min(tl.where((after > point) & (masses > 0), index, last), 0)
    return found, tl.sum(tl.where(index == found, 1 - (after - point) / masses, 0.0), 0)


@triton.jit
def _pick(
    tokens: tl.tensor, log_probs: tl.tensor, wanted: tl.tensor, summaries: tl.tensor, logits: tl.tensor,
    unit: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, chance = tl.load(wanted + 2 * tl.program_id(0)).to(tl.int32), tl.load(wanted + 2 * tl.program_id(0) + 1)
    blocks = tl.arange(0, PADDED)
    summaries += 2 * (row * BLOCKS + blocks)
    tops = tl.load(summaries, blocks < BLOCKS, LOWEST)
    top = tl.max(tops, 0)
    masses = tl.load(summaries + 1, blocks < BLOCKS, 0.0) * tl.exp2((tops - top) * unit)
    block, chance = _search(masses, chance)
    z = (_block(logits, row, block, V, BLOCK) - top) * unit
    column, _ = _search(tl.exp2(z), chance)
    picked = tl.sum(tl.where(tl.arange(0, BLOCK) == column, z, 0.0), 0)
    tl.store(tokens + tl.program_id(0), block * BLOCK + column)
    tl.store(log_probs + tl.program_id(0), (picked - tl.log2(tl.sum(masses, 0))) / LOG2_E)
