"""Tree attention in Triton: an online softmax over the tiles that a `Schedule` lists.

N queries, M keys, H query heads, K key-value heads, D and DV the widths of a head's keys and values, and PD and PDV
those rounded up to powers of two. Tensors are contiguous [tokens, heads, width], so every stride is a constant.
A tile is BQ queries x BK keys. Each kernel runs its loop twice: over whole tiles, with no mask and no bounds
check, and then over the others.

A score is `q . k`, or `tanh(inner * q . k)` under a soft cap. `unit` times a score is a logit in base 2.
Nothing is added atomically, so results are the same from run to run.
"""

import triton
import triton.language as tl

from sapwood.kernels.gpu.functions import LOG2_E, LOWEST, tanh
from sapwood.kernels.gpu.schedule import PADDING

_PADDING = tl.constexpr(PADDING)
# Otherwise Triton builds another binary for sizes that are 1, or multiples of 16.
_SIZES = ["n_queries", "n_keys"]


@triton.jit
def _places(
    x: tl.tensor, block: tl.tensor, head: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Only the block's own offset can pass 2^31.
    corner = x + block.to(tl.int64) * (ROWS * HEADS * WIDTH) + head * WIDTH
    return corner + (tl.arange(0, ROWS)[:, None] * (HEADS * WIDTH) + tl.arange(0, PADDED)[None, :])


@triton.jit
def _load(
    x: tl.tensor, block: tl.tensor, head: tl.tensor, n_rows: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, PADDED] of one head, with zeros past its width and, if the block may be RAGGED, past the last row."""
    places = _places(x, block, head, ROWS, HEADS, WIDTH, PADDED)
    inside = tl.full([ROWS, PADDED], True, tl.int1)
    if RAGGED:
        inside &= (tl.arange(0, ROWS) < n_rows - block * ROWS)[:, None]
    if WIDTH < PADDED:
        inside &= (tl.arange(0, PADDED) < WIDTH)[None, :]
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(
    x: tl.tensor, block: tl.tensor, head: tl.tensor, n_rows: tl.tensor, tile: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    inside = (tl.arange(0, tile.shape[0]) < n_rows)[:, None] & (tl.arange(0, tile.shape[1]) < WIDTH)[None, :]
    tl.store(_places(x, block, head, tile.shape[0], HEADS, WIDTH, tile.shape[1]), tile.to(x.dtype.element_ty), inside)


@triton.jit
def _of_head(x: tl.tensor, head: tl.tensor, n_queries: tl.tensor) -> tl.tensor:
    """A row of an [H, N padded] tensor."""
    return x + head.to(tl.int64) * tl.cdiv(n_queries, _PADDING) * _PADDING


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # By default, fp32 factors would be cut to the 10 bits of TF32.
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Each row of `a` with each row of `b`."""
    return tl.dot(a, tl.trans(b), input_precision="ieee")


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, inner: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    scores = _products(a, b)
    if CAPPED:
        scores = tanh(scores * inner)
    return scores


@triton.jit
def _visible(
    start: tl.tensor, end: tl.tensor, reach: tl.tensor, depth: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    WINDOWED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One of `queries` and `keys` is a row of indices, and the other a column."""
    visible = (tl.load(start + keys) <= queries) & (queries < tl.load(end + keys))
    if WINDOWED:
        visible &= tl.load(depth + queries) < tl.load(reach + keys)
    return visible


@triton.jit
def _d_scores(
    weights: tl.tensor, d_weights: tl.tensor, mean: tl.tensor, scores: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    """The gradient of `scale * q . k`. `mean` is that of `d_weights`, under the weights."""
    d_scores = weights * (d_weights - mean)
    if CAPPED:
        d_scores *= 1 - scores * scores
    return d_scores


@triton.jit(do_not_specialize=_SIZES)
def forward(
    output: tl.tensor, log_totals: tl.tensor, sinks: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, work: tl.tensor, visits: tl.tensor,
    start: tl.tensor, end: tl.tensor, reach: tl.tensor, depth: tl.tensor,
    n_queries: tl.tensor, n_keys: tl.tensor, inner: tl.tensor, unit: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PD: tl.constexpr, PDV: tl.constexpr,
    CAPPED: tl.constexpr, WINDOWED: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output, and the base-2 log of each softmax's denominator."""
    work += tl.program_id(0) // H * 5
    block, head = tl.load(work), tl.program_id(0) % H
    queries = block * BQ + tl.arange(0, BQ)
    q = _load(query, block, head, n_queries, BQ, H, D, PD, True)
    top = tl.full([BQ], LOWEST, tl.float32)
    total = tl.zeros([BQ], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)
    out = tl.zeros([BQ, PDV], tl.float32)
    for masked in tl.static_range(2):
        for visit in range(tl.load(work + 1 + masked), tl.load(work + 2 + masked)):
            other = tl.load(visits + visit)
            scores = _scores(q, _load(key, other, head // (H // K), n_keys, BK, K, D, PD, masked), inner, CAPPED)
            if masked:
                # A weight of 0 would spread a NaN to queries that do not see it, so it moves into the key's scores.
                v = _load(value, other, head // (H // K), n_keys, BK, K, DV, PDV, True)
                is_finite = tl.abs(v.to(tl.float32)) < float("inf")
                scores += tl.sum(tl.where(is_finite, 0.0, float("nan")), 1)[None, :]
                v = tl.where(is_finite, v, tl.zeros_like(v))
                keys = other * BK + tl.arange(0, BK)
                visible = _visible(start, end, reach, depth, queries[:, None], keys[None, :], WINDOWED)
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * unit)
            weights = tl.exp2(scores * unit - new_top[:, None])
            kept = tl.exp2(top - new_top)
            total = total * kept + tl.sum(weights, 1)
            if not masked:
                v = _load(value, other, head // (H // K), n_keys, BK, K, DV, PDV, False)
            out = _add_product(out * kept[:, None], weights, v)
            top = new_top
    total = tl.where(total == 0, 1.0, total)  # past the last query, and where cuDNN has all of a query's keys
    _store(output, block, head, n_queries - block * BQ, out * (1 / total)[:, None], H, DV)
    tl.store(_of_head(log_totals, head, n_queries) + queries, top + tl.log2(total), queries < n_queries)


@triton.jit(do_not_specialize=_SIZES)
def backward_queries(
    d_query: tl.tensor, means: tl.tensor, d_output: tl.tensor, output: tl.tensor, log_totals: tl.tensor,
    scale: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, work: tl.tensor, visits: tl.tensor,
    start: tl.tensor, end: tl.tensor, reach: tl.tensor, depth: tl.tensor,
    n_queries: tl.tensor, n_keys: tl.tensor, inner: tl.tensor, unit: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PD: tl.constexpr, PDV: tl.constexpr,
    CAPPED: tl.constexpr, WINDOWED: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the queries' gradient, and `d_output . output` to `means` for `backward_keys`."""
    work += tl.program_id(0) // H * 5
    block, head = tl.load(work), tl.program_id(0) % H
    queries = block * BQ + tl.arange(0, BQ)
    d_out = _load(d_output, block, head, n_queries, BQ, H, DV, PDV, True)
    out = _load(output, block, head, n_queries, BQ, H, DV, PDV, True)
    mean = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(_of_head(means, head, n_queries) + queries, mean, queries < n_queries)
    log_total = tl.load(_of_head(log_totals, head, n_queries) + queries, queries < n_queries, 0.0)
    q = _load(query, block, head, n_queries, BQ, H, D, PD, True)
    d_q = tl.zeros([BQ, PD], tl.float32)
    for masked in tl.static_range(2):
        for visit in range(tl.load(work + 1 + masked), tl.load(work + 2 + masked)):
            other = tl.load(visits + visit)
            k = _load(key, other, head // (H // K), n_keys, BK, K, D, PD, masked)
            scores = _scores(q, k, inner, CAPPED)
            weights = tl.exp2(scores * unit - log_total[:, None])
            if masked:
                keys = other * BK + tl.arange(0, BK)
                visible = _visible(start, end, reach, depth, queries[:, None], keys[None, :], WINDOWED)
                weights = tl.where(visible, weights, 0.0)
            d_weights = _products(d_out, _load(value, other, head // (H // K), n_keys, BK, K, DV, PDV, masked))
            d_q = _add_product(d_q, _d_scores(weights, d_weights, mean[:, None], scores, CAPPED), k)
    _store(d_query, block, head, n_queries - block * BQ, d_q * scale, H, D)


@triton.jit(do_not_specialize=_SIZES)
def backward_keys(
    d_key: tl.tensor, d_value: tl.tensor, key_parts: tl.tensor, value_parts: tl.tensor,
    means: tl.tensor, d_output: tl.tensor, log_totals: tl.tensor,
    scale: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, work: tl.tensor, visits: tl.tensor,
    start: tl.tensor, end: tl.tensor, reach: tl.tensor, depth: tl.tensor,
    n_queries: tl.tensor, n_keys: tl.tensor, inner: tl.tensor, unit: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PD: tl.constexpr, PDV: tl.constexpr,
    CAPPED: tl.constexpr, WINDOWED: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the keys' and values' gradients, summed over a group's query heads. Its tiles are keys x queries."""
    G: tl.constexpr = H // K
    work += tl.program_id(0) // K * 5
    block, key_head = tl.load(work), tl.program_id(0) % K
    keys = block * BK + tl.arange(0, BK)
    k = _load(key, block, key_head, n_keys, BK, K, D, PD, True)
    v = _load(value, block, key_head, n_keys, BK, K, DV, PDV, True)
    d_k = tl.zeros([BK, PD], tl.float32)
    d_v = tl.zeros([BK, PDV], tl.float32)
    for masked in tl.static_range(2):
        # One loop over tiles and heads together fills the pipeline of loads once, rather than for each head.
        first, last = tl.load(work + 1 + masked) * G, tl.load(work + 2 + masked) * G
        # The masked loop is short, and Triton would give it a buffer for each stage.
        for step in tl.range(first, last, num_stages=2 if masked else None):
            other, head = tl.load(visits + step // G), key_head * G + step % G
            queries = other * BQ + tl.arange(0, BQ)
            real = queries < n_queries if masked else tl.full([BQ], True, tl.int1)
            q = _load(query, other, head, n_queries, BQ, H, D, PD, masked)
            log_total = tl.load(_of_head(log_totals, head, n_queries) + queries, real, 0.0)
            scores = _scores(k, q, inner, CAPPED)
            weights = tl.exp2(scores * unit - log_total[None, :])
            if masked:
                visible = _visible(start, end, reach, depth, queries[None, :], keys[:, None], WINDOWED)
                weights = tl.where(visible, weights, 0.0)
            d_out = _load(d_output, other, head, n_queries, BQ, H, DV, PDV, masked)
            d_v = _add_product(d_v, weights, d_out)
            mean = tl.load(_of_head(means, head, n_queries) + queries, real, 0.0)
            d_k = _add_product(d_k, _d_scores(weights, _products(v, d_out), mean[None, :], scores, CAPPED), q)
    slot = tl.load(work + 4)
    if slot < 0:
        _store(d_key, block, key_head, n_keys - block * BK, d_k * scale, K, D)
        _store(d_value, block, key_head, n_keys - block * BK, d_v, K, DV)
    else:
        _store(key_parts, slot, key_head, BK, d_k * scale, K, D)
        _store(value_parts, slot, key_head, BK, d_v, K, DV)


@triton.jit(do_not_specialize=["first", "length", "n_queries"])
def merge_run(
    output: tl.tensor, log_totals: tl.tensor, run_output: tl.tensor, run_logs: tl.tensor,
    first: tl.tensor, length: tl.tensor, n_queries: tl.tensor,
    H: tl.constexpr, DV: tl.constexpr, PDV: tl.constexpr, BQ: tl.constexpr,
) -> None:  # fmt: skip
    """Takes in what `length` queries, from the `first` on, got from other keys. `run_logs` are natural logarithms."""
    block, head = tl.program_id(0) // H, tl.program_id(0) % H
    queries = block * BQ + tl.arange(0, BQ)
    places = _of_head(log_totals, head, n_queries) + first + queries
    ours, theirs = tl.load(places), tl.load(run_logs + head * length + queries) * LOG2_E
    top = tl.maximum(ours, theirs)
    our_weight, their_weight = tl.exp2(ours - top), tl.exp2(theirs - top)
    total = our_weight + their_weight
    output += first.to(tl.int64) * (H * DV)
    merged = _load(output, block, head, length, BQ, H, DV, PDV, False) * (our_weight / total)[:, None]
    merged += _load(run_output, block, head, length, BQ, H, DV, PDV, False) * (their_weight / total)[:, None]
    tl.debug_barrier()  # several threads read each of the numbers that are now written over
    _store(output, block, head, BQ, merged, H, DV)
    tl.store(places, top + tl.log2(total))


@triton.jit(do_not_specialize=["n_keys"])
def add_parts(
    total: tl.tensor, parts: tl.tensor, shared: tl.tensor, n_keys: tl.tensor,
    ROW: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up, in fp32 and in a fixed order, the [BK, ROW] parts of each block that several programs shared."""
    shared += tl.program_id(0) * 3
    block = tl.load(shared)
    places = tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = places < tl.minimum(n_keys - block * BK, BK) * ROW
    first = tl.load(shared + 1)
    parts += first.to(tl.int64) * (BK * ROW)
    running = tl.zeros([STEP], tl.float32)
    for _ in range(first, tl.load(shared + 2)):
        running += tl.load(parts + places, inside, 0.0)
        parts += BK * ROW
    tl.store(total + block.to(tl.int64) * (BK * ROW) + places, running.to(total.dtype.element_ty), inside)
