"""The seeded split of a batch into mini-batches."""

import numpy as np

from sapwood.rollouts import Rollouts
from sapwood.rollouts.ids import uniform


def split_rows(batch: Rollouts, parts: int, *seed: int) -> list[np.ndarray]:
    """The row numbers of each mini-batch. Groups stay whole, so fewer groups than `parts` give fewer parts."""
    n_groups = int(batch.groups.max(initial=-1)) + 1
    if min(parts, n_groups) <= 1:
        return [np.arange(len(batch))]
    # Groups are shuffled by their tokens: their ids and their order depend on the ranks that brought them.
    contents = np.zeros(n_groups, np.uint64)
    np.add.at(contents, batch.groups, batch.fingerprints)
    shuffled = np.argsort(uniform(*seed, contents), kind="stable")
    return [np.flatnonzero(np.isin(batch.groups, part)) for part in np.array_split(shuffled, min(parts, n_groups))]
