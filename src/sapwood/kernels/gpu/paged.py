"""Attention over pages in Triton: an online softmax through one row's page table.

A program takes a tile of queries that share a row and a key-value head. Those of a span are numbered token by token,
G to a token. H heads, K key-value heads, D and DV the widths of keys and values, PD and PDV those as powers of two.
"""

import math
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels.gpu.functions import LOG2_E, LOWEST, dense, tanh
from sapwood.kernels.pages import PAGE, Pages, Spans
from sapwood.kernels.portable.attention import AttentionSettings
from sapwood.kernels.upload import upload

_PAGE = tl.constexpr(PAGE)
_QUERIES = 16  # the fewest that a matrix instruction takes: most tiles hold one token's
_TILE_BYTES = 16384  # of keys, and of values


def triton_paged_attention(query: Tensor, pages: Pages, spans: Spans, settings: AttentionSettings) -> Tensor:
    (tokens, heads, width), (keys, values) = query.shape, pages
    key_heads, value_width, device = keys.shape[1], values.shape[-1], query.device
    group = heads // key_heads
    tiles, table = spans.derive(("tiles", group, device), partial(_schedule, spans, group, device))
    padded, padded_values = (max(16, triton.next_power_of_2(size)) for size in (width, value_width))
    keys_a_step = max(PAGE, min(64, _TILE_BYTES // (max(padded, padded_values) * keys.itemsize)))
    soft_cap, sinks = settings.soft_cap, settings.sinks
    output = values.new_empty(tokens, heads, value_width)
    _paged[len(tiles), key_heads](
        dense(query, keys.dtype), keys, values, None if sinks is None else dense(sinks, torch.float32), output,
        tiles, table,
        settings.scale / (soft_cap or 1.0), (soft_cap or 1.0) * math.log2(math.e), settings.window or 2**30,
        H=heads, K=key_heads, D=width, DV=value_width, PD=padded, PDV=padded_values, BQ=_QUERIES, BK=keys_a_step,
        CAPPED=soft_cap is not None, num_stages=2,
    )  # fmt: skip
    return output


def _schedule(spans: Spans, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each tile: its first query, its span's queries, first token and first place, and its row's first page."""
    sizes = np.diff(spans.first_token)
    counts = -(-sizes * group // _QUERIES)
    span = np.repeat(np.arange(len(sizes)), counts)
    first_query = (np.arange(len(span)) - (np.cumsum(counts) - counts)[span]) * _QUERIES
    of_span = np.column_stack([sizes * group, spans.first_token[:-1], spans.length - sizes, spans.first_page[:-1]])
    tiles = np.column_stack([first_query, of_span[span]])
    return upload(tiles.astype(np.int32), device), upload(spans.pages.astype(np.int32), device)


@triton.jit(do_not_specialize=["window"])
def _paged(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, output: tl.tensor,
    tiles: tl.tensor, table: tl.tensor, inner: tl.tensor, unit: tl.tensor, window: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PD: tl.constexpr, PDV: tl.constexpr,
    BQ: tl.constexpr, BK: tl.constexpr, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    tile, key_head = tiles + tl.program_id(0) * 5, tl.program_id(1)
    numbers, count = tl.load(tile) + tl.arange(0, BQ), tl.load(tile + 1)
    is_query = numbers < count
    numbers = tl.minimum(numbers, count - 1)
    heads = key_head * (H // K) + numbers % (H // K)
    rows = (tl.load(tile + 2) + numbers // (H // K)).to(tl.int64) * H + heads
    places = tl.load(tile + 3) + numbers // (H // K)
    table += tl.load(tile + 4)
    across, across_values = tl.arange(0, PD), tl.arange(0, PDV)
    asking = tl.load(query + rows[:, None] * D + across[None, :], (across < D)[None, :], 0.0)

    top, total = tl.full([BQ], LOWEST, tl.float32), tl.zeros([BQ], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads) * LOG2_E, total + 1
    mixed = tl.zeros([BQ, PDV], tl.float32)
    first, end = tl.maximum(tl.min(places) - window + 1, 0), tl.max(places) + 1
    for start in range(first // BK * BK, end, BK):
        at = start + tl.arange(0, BK)
        is_key = at < end  # a page's unused places may hold anything, NaN too
        pages = tl.load(table + at // _PAGE, is_key, 0).to(tl.int64) * K + key_head
        key_places = (pages * (D * _PAGE) + at % _PAGE)[None, :] + (across * _PAGE)[:, None]
        seen = tl.load(keys + key_places, is_key[None, :] & (across < D)[:, None], 0.0)
        scores = tl.dot(asking, seen, input_precision="ieee") * inner
        if CAPPED:
            scores = tanh(scores)
        distance = places[:, None] - at[None, :]
        logits = tl.where((distance >= 0) & (distance < window), scores * unit, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        value_places = ((pages * _PAGE + at % _PAGE) * DV)[:, None] + across_values[None, :]
        seen_values = tl.load(values + value_places, is_key[:, None] & (across_values < DV)[None, :], 0.0)
        mixed = tl.dot(weights.to(seen_values.dtype), seen_values, mixed * decay[:, None], input_precision="ieee")

    inside = is_query[:, None] & (across_values < DV)[None, :]
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + rows[:, None] * DV + across_values[None, :], result, inside)
