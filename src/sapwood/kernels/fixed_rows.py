"""The rows of a decode step, in buffers on the device that never move, so that a CUDA graph can read them.

Attention is cut into tiles of a few rows and a range of keys. Long rows are split, so that they fill the GPU, and
neighbours read the pages that they share once. Each tile gives each of its rows one part, and a row's parts are merged.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.gpu.schedule import counting
from sapwood.kernels.pages import PAGE, Spans
from sapwood.kernels.upload import upload

#: The most rows in a tile.
MOST_SHARERS = 8
#: A tile's first token, its tokens, its first page in the table, its first key, the one after its last, and its part.
TILE_FIELDS = 6
# All keys are cut into about this many tiles. Each key-value head of each is a program.
_TILES = 128
# Fewer keys than this are not worth a program of their own.
_FEWEST_KEYS = 4 * PAGE


class FixedRows:
    """For up to `size` rows, whose page tables have `table_size` entries if all are as long as the longest.

    The other rows are padding: they store nothing, and their output is 0.
    """

    def __init__(self, size: int, table_size: int, device: torch.device) -> None:
        self.size, self.count = size, 0
        # Each row has two ranges at most, and each range's last tile may be short.
        self.most_parts = MOST_SHARERS * _TILES + 2 * size
        self.tiles = torch.zeros(_TILES + 2 * size, TILE_FIELDS, dtype=torch.int32, device=device)
        self.table = self.tiles.new_zeros(table_size)
        self.places = self.tiles.new_zeros(size)  # of the new tokens in their rows
        self.first_page = self.tiles.new_zeros(size)  # in the table, and -1 for padding
        self.first_part = self.tiles.new_zeros(size + 1)

    def load(self, pages: Sequence[np.ndarray], places: np.ndarray, steps: int) -> None:
        """For `steps` tokens of each row, from its place on. Rows share best when sorted by their pages."""
        self.count, counts = len(pages), np.array([len(own) for own in pages])
        table = np.zeros((self.count, counts.max()), np.int32)
        table[np.arange(table.shape[1]) < counts[:, None]] = np.concatenate(pages)
        tiles, parts = _tiles(table, places, steps)
        _fill(self.tiles, tiles, 0)
        _fill(self.table[: table.size], table.ravel(), 0)
        _fill(self.places, places, 0)
        _fill(self.first_page, np.arange(self.count) * table.shape[1], -1)
        _fill(self.first_part, np.cumsum([0, *parts]), parts.sum())

    def advance(self) -> None:
        self.places[: self.count].add_(1)

    def spans(self) -> Spans:
        """What the buffers say now, without the padding. It waits for the device."""
        table, firsts, places = (x.cpu().numpy().astype(np.int64) for x in (self.table, self.first_page, self.places))
        firsts, places = firsts[firsts >= 0], places[firsts >= 0]
        pages = [table[first : first + place // PAGE + 1] for first, place in zip(firsts, places, strict=True)]
        return Spans.of([1] * len(pages), (places + 1).tolist(), pages)


def _fill(buffer: Tensor, values: np.ndarray, padding: int) -> None:
    padded = np.full(buffer.shape, padding, np.int32)
    padded[: len(values)] = values
    buffer.copy_(upload(padded, buffer.device))


def _tiles(table: np.ndarray, places: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The tiles, the longest first, and the number of each row's parts."""
    is_full = np.arange(table.shape[1]) < places[:, None] // PAGE
    is_common = (table[1:] == table[:-1]) & is_full[1:] & is_full[:-1]
    firsts, sizes, shared = np.array(list(_runs((is_common.cumprod(1).sum(1) * PAGE).tolist()))).T
    # First each run's shared range of keys, and then each row's own.
    rows, runs = np.arange(len(table)), len(firsts)
    first_row, row_count = np.append(firsts, rows), np.append(sizes, np.ones_like(rows))
    start, end = np.append(np.zeros_like(shared), shared.repeat(sizes)), np.append(shared, places + steps)
    length = -(-(end - start).sum() // (_TILES * _FEWEST_KEYS)) * _FEWEST_KEYS
    counts = -(-(end - start) // length)
    shared_parts = counts[:runs].repeat(sizes)
    first_part = np.append(np.zeros_like(shared), shared_parts)

    owner, number = counting(counts)
    first_key = start[owner] + number * length
    last_key = np.minimum(first_key + length, end[owner])
    first_page = first_row[owner] * table.shape[1]
    tiles = first_row[owner], row_count[owner], first_page, first_key, last_key, first_part[owner] + number
    return np.column_stack(tiles)[np.argsort(first_key - last_key, kind="stable")], shared_parts + counts[runs:]


def _runs(common: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each run's first row, its rows and the keys that they share. Rows `i` and `i + 1` share `common[i]`."""
    first, size, shared = 0, 1, 0
    for row, (before, after) in enumerate(zip(common, [*common[1:], 0], strict=False), 1):
        together = before if size == 1 else min(shared, before)
        saves_more = together >= _FEWEST_KEYS and together * size > shared * (size - 1)
        # A row that has more in common with the next one starts a run with that.
        if saves_more and size < MOST_SHARERS and after <= before:
            size, shared = size + 1, together
        else:
            yield first, size, shared
            first, size, shared = row, 1, 0
    yield first, size, shared
