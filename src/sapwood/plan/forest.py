"""The prefix tree of some rows, and where to cut it.

Sorted rows are the tree in depth-first order, and the common prefix of each row with the one before it gives the
tree's whole shape. A subtree is then a range of sorted rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

# Holding a prefix costs a pass of its own, so it must save at least this share of a full one.
_WORTH_HOLDING = 1 / 16
_MAX_NESTED_HOLDS = 32


@dataclass
class Cut:
    """The tokens from depth `start` on of some sorted rows. One with children ends at depth `stop` instead: it is
    the prefix that they all share."""

    places: list[int]  # among the sorted rows, ascending
    start: int
    stop: int | None = None
    children: list[Cut] = field(default_factory=list)


class Forest:
    """Sequences of different `kinds` share nothing, however alike their tokens. Kinds other than 0 stand for
    images: repeating their prefix, however short, would run the vision tower again."""

    def __init__(self, sequences: Sequence[np.ndarray], kinds: Sequence[int] | np.ndarray) -> None:
        # Big-endian bytes sort as the numbers do, and are compared in C.
        keys = [(int(kind), tokens.astype(">u4").tobytes()) for kind, tokens in zip(kinds, sequences, strict=True)]
        #: [R] the sequences in depth-first order. The other arrays are in this order.
        self.order = np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.int64)
        self.sequences = [sequences[i] for i in self.order]
        self.lengths = np.array([len(tokens) for tokens in self.sequences], dtype=np.int64)
        self._kinds = np.asarray(kinds)[self.order]
        #: [R] the tokens that each has in common with the one before it.
        self.shared = _common_prefixes(self.sequences, self.lengths, self._kinds)
        self._nodes_before = np.concatenate([[0], np.cumsum(self.lengths - self.shared)])

    def nodes(self, first: int, last: int) -> int:
        """The size of the tree of sorted rows `first` to `last` (excluded) on their own."""
        return int(self._nodes_before[last] - self._nodes_before[first] + self.shared[first])

    def cut(self, max_tokens: int, hold: bool) -> list[Cut]:
        """Passes of at most `max_tokens` tokens, held ones included, unless a single row is longer."""
        return self._cut(0, len(self.order), 0, max_tokens, _MAX_NESTED_HOLDS if hold else 0)

    def _cut(self, first: int, last: int, start: int, max_tokens: int, holds_left: int) -> list[Cut]:
        cuts: list[Cut] = []
        filling: Cut | None = None
        used = 0
        subtrees = list(self._branches(first, last, start))[::-1]
        while subtrees:
            low, high = subtrees.pop()
            size = self.nodes(low, high)
            if size > max(max_tokens, self.lengths[low:high].max()):
                common = int(self.shared[low + 1 : high].min())
                passes = min(high - low, -(-(size - common) // max(max_tokens - common, 1)))
                worth = 0 if self._kinds[low] else _WORTH_HOLDING * max_tokens
                if holds_left and (common - start) * (passes - 1) > worth:
                    cuts.append(Cut([low], start, common, self._cut(low, high, common, max_tokens, holds_left - 1)))
                else:
                    subtrees += list(self._branches(low, high, common))[::-1]
                continue
            added = size - (self.common(filling.places[-1], low) if filling else 0)
            # A row that ends inside the held prefix computes nothing, and rides along with its neighbour.
            if filling is None or (added and used > start and used + added > max_tokens):
                filling, used, added = Cut([], start), 0, size
                cuts.append(filling)
            filling.places += range(low, high)
            used += added
        return cuts

    def common(self, earlier: int, later: int) -> int:
        """The length of the common prefix of two sorted rows."""
        return int(self.shared[later] if later == earlier + 1 else self.shared[earlier + 1 : later + 1].min())

    def _branches(self, first: int, last: int, depth: int) -> Iterator[tuple[int, int]]:
        """The ranges of sorted rows that part ways at `depth`."""
        starts = first + 1 + np.flatnonzero(self.shared[first + 1 : last] <= depth)
        return pairwise([first, *starts.tolist(), last] if last > first else [])


def _common_prefixes(sequences: list[np.ndarray], lengths: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    if not sequences:
        return lengths
    tokens, starts = np.concatenate(sequences), np.cumsum(lengths) - lengths
    before = np.concatenate([[0], lengths[:-1]])
    # The token at the same depth in the row before lies that row's length back.
    differing = np.flatnonzero(tokens != tokens[np.arange(len(tokens)) - np.repeat(before, lengths)])
    first_difference = np.append(differing, len(tokens))[np.searchsorted(differing, starts)] - starts
    return np.minimum(first_difference, np.minimum(lengths, before)) * (kinds == np.roll(kinds, 1))
