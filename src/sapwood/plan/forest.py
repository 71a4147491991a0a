"""The prefix tree of some rows.

Sorted rows are the tree in depth-first order, and the common prefix of each row with the one before it gives the
tree's whole shape. A subtree is then a range of sorted rows.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np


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

    def longest(self, first: int, last: int) -> int:
        return int(self.lengths[first:last].max())

    def trunk(self, first: int, last: int) -> int:
        """The number of tokens that all these sorted rows start with."""
        return int(self.shared[first + 1 : last].min(initial=self.lengths[first]))

    def common(self, one: int, other: int) -> int:
        """The length of the common prefix of two different sorted rows."""
        if other == one + 1:
            return int(self.shared[other])
        return self.trunk(min(one, other), max(one, other) + 1)

    def branches(self, first: int, last: int, depth: int) -> list[tuple[int, int]]:
        """The ranges of sorted rows that part ways at `depth`."""
        starts = first + 1 + np.flatnonzero(self.shared[first + 1 : last] <= depth)
        return list(pairwise([first, *starts.tolist(), last] if last > first else []))

    def has_media(self, place: int) -> bool:
        return bool(self._kinds[place])


def _common_prefixes(sequences: list[np.ndarray], lengths: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    if not sequences:
        return lengths
    tokens, starts = np.concatenate(sequences), np.cumsum(lengths) - lengths
    before = np.concatenate([[0], lengths[:-1]])
    # The token at the same depth in the row before lies that row's length back.
    differing = np.flatnonzero(tokens != tokens[np.arange(len(tokens)) - np.repeat(before, lengths)])
    first_difference = np.append(differing, len(tokens))[np.searchsorted(differing, starts)] - starts
    return np.minimum(first_difference, np.minimum(lengths, before)) * (kinds == np.roll(kinds, 1))
