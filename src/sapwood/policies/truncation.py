"""The lists of ids that a batch's scored tokens are normalised over."""

from collections.abc import Iterable

import numpy as np

from sapwood.errors import RowError
from sapwood.rollouts import Rollouts
from sapwood.rollouts.sampling_mask import SamplingMask


def check_kept_ids(batch: Rollouts, known: range, rows: Iterable[int] | None = None) -> None:
    """Refuses a `sampling_mask`, in any row or in these `rows`, that holds an id which the head has no logit for."""
    masks = batch.column("sampling_mask")
    for row in range(len(batch)) if rows is None else rows:
        if masks[row] is None:
            continue
        ids = masks[row].ids
        if (outside := (ids < known.start) | (ids >= known.stop)).any():
            raise RowError(
                "Row ",
                row,
                f": `sampling_mask` holds id {ids[outside][0]}, outside the policy's vocabulary of ids "
                f"{known.start} to {known.stop - 1}.",
            )


def scored_lists(batch: Rollouts) -> SamplingMask | None:
    """A list for each of the N scored tokens. None if no token has one."""
    masks = batch.column("sampling_mask")
    ids = [mask.ids for mask in masks if mask is not None and len(mask.ids)]
    if not ids:
        return None
    sizes = [
        np.zeros(length, np.int64) if mask is None else mask.sizes
        for mask, length in zip(masks, batch.lengths, strict=True)
    ]
    everything = SamplingMask.of(np.concatenate(ids), np.concatenate(sizes))
    return everything if batch.mask.all() else everything.take(np.flatnonzero(batch.mask))


def list_numbers(lists: SamplingMask, places: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """[P] numbers that tell apart the `lists` at `places`, among the targets of one source. An empty list gets 0."""
    starts, ends = lists.offsets[places], lists.offsets[places + 1]
    numbers = (ends > starts).astype(np.int64)
    # Most positions predict one target, whose list need not be read.
    shares_source = np.bincount(sources)[sources] > 1
    seen: dict[bytes, int] = {}
    for target in np.flatnonzero(shares_source & (ends > starts)):
        numbers[target] = seen.setdefault(lists.ids[starts[target] : ends[target]].tobytes(), len(seen) + 1)
    return numbers
