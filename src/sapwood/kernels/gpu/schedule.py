"""Which tiles of queries x keys the attention kernels visit, and which program takes which.

All of it is computed on the host, in time and memory that grow with the visited tiles alone.
Here queries are counted from the first one of the pass, not from the start of a held prefix.
"""

from typing import NamedTuple

import numpy as np

from sapwood.plan import RangeMask

# Per-token arrays are padded to a multiple of every tile's side, so that kernels read them with no bounds check.
PADDING = 128
# No program gets more than one part in this many of the work. A large GPU runs a few hundred at a time.
_PROGRAMS = 512


class Limits(NamedTuple):
    """Query `i` sees key `j` when `start[j] <= i < end[j]` and `depth[i] < reach[j]`."""

    start: np.ndarray  # [M, padded]
    end: np.ndarray  # [M, padded]
    reach: np.ndarray  # [M, padded]
    depth: np.ndarray  # [N, padded]


class Schedule(NamedTuple):
    """A program owns one block, of queries or of keys, and visits blocks of the other kind.

    A row of `work` is (block, begin, middle, end, slot). The program visits `visits[begin:middle]`, where every
    pair is visible, and then `visits[middle:end]`, which need the mask. With a slot other than -1 it shares its
    block with other programs, and writes its part of the result there.
    """

    work: np.ndarray  # [programs for each head, 5]
    visits: np.ndarray  # [tiles]
    shared: np.ndarray  # [shared blocks, 3]: the block, its first slot and the one after its last


def limits(mask: RangeMask, window: int | None) -> Limits:
    first, n_queries = mask.first_query, len(mask.end) - mask.first_query
    after_keys = (0, -len(mask.end) % PADDING)
    deepest = int(mask.depth.max()) + 1
    return Limits(
        np.pad((mask.start - first).clip(0, n_queries), after_keys, constant_values=n_queries),
        np.pad((mask.end - first).clip(0, n_queries), after_keys),
        np.pad(mask.depth + (deepest if window is None else min(window, deepest)), after_keys),
        np.pad(mask.depth[first:], (0, -n_queries % PADDING)),
    )


def by_queries(mask: RangeMask, window: int | None, queries: int, keys: int) -> Schedule:
    """For tiles of `queries` x `keys`. Each block of queries goes to one program."""
    query_block, key_block, masked = _tiles(mask, window, queries, keys)
    n_blocks = -(-(len(mask.end) - mask.first_query) // queries)
    return _share_out(query_block, key_block, masked, n_blocks, most=max(len(masked), 1))


def by_keys(mask: RangeMask, window: int | None, queries: int, keys: int, heads: int, unshared: int) -> Schedule:
    """A shared prompt's keys are seen by the whole pass. Left to one program a block, they would keep a few
    multiprocessors busy long after the rest had finished, so such blocks are shared, if they have more
    than `unshared` tiles."""
    query_block, key_block, masked = _tiles(mask, window, queries, keys)
    most = max(unshared, len(masked) * heads // _PROGRAMS)
    return _share_out(key_block, query_block, masked, -(-len(mask.end) // keys), most)


def counting(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index `i` repeated `counts[i]` times, and the number of each repeat."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]


def _tiles(mask: RangeMask, window: int | None, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The query block and key block of each tile that may hold a visible pair, and whether it may hold a hidden one."""
    *of_keys, depth = limits(mask, window)
    start, end, reach = (x.reshape(-1, keys) for x in of_keys)
    depth = depth.reshape(-1, queries)
    low, high = start.min(1), end.max(1)
    key_block, step = counting(np.where(low < high, -(-high // queries) - low // queries, 0))
    query_block = (low // queries)[key_block] + step
    first, last = query_block * queries, (query_block + 1) * queries
    # Queries past `high` belong to the next row, and their small depths must not draw this row's old keys in.
    shallowest = np.minimum.accumulate(depth, 1).ravel()[np.minimum(last, high[key_block]) - 1]
    seen = shallowest < reach.max(1)[key_block]
    masked = (first < start.max(1)[key_block]) | (last > end.min(1)[key_block])
    masked |= depth.max(1)[query_block] >= reach.min(1)[key_block]
    return query_block[seen], key_block[seen], masked[seen]


def _share_out(owner: np.ndarray, visited: np.ndarray, masked: np.ndarray, n_blocks: int, most: int) -> Schedule:
    counts = np.bincount(owner, minlength=n_blocks)
    firsts = counts.cumsum() - counts
    parts = np.maximum(1, -(-counts // most))  # a block that visits nothing still has zeros to write
    block, part = counting(parts)
    begin, end = (firsts[block] + counts[block] * edge // parts[block] for edge in (part, part + 1))
    middle = (firsts + np.bincount(owner[~masked], minlength=n_blocks))[block].clip(begin, end)
    slot = np.where(parts[block] > 1, (parts[block] > 1).cumsum() - 1, -1)
    shared = np.flatnonzero(parts > 1)
    last_slots = parts[shared].cumsum()
    # Long programs start first, so that short ones fill the gaps at the end. The sort is coarse, so that neighbours,
    # which read the same blocks, still run together and find them in the cache.
    order = np.argsort(-np.log2(end - begin + 1).astype(int), kind="stable")
    return Schedule(
        np.stack([block, begin, middle, end, slot], 1)[order],
        visited[np.argsort(2 * owner + masked, kind="stable")],
        np.stack([shared, last_slots - parts[shared], last_slots], 1),
    )
