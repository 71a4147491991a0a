"""Rows that replay their routes share a position only if they took the same experts there, and before it."""

from collections.abc import Sequence

import numpy as np

from sapwood.plan.forest import Forest
from sapwood.rollouts import Rollouts
from sapwood.rollouts.routes import UNKNOWN

_FIRST_LABEL = 2**31  # above every token id


def with_routes(sequences: Sequence[np.ndarray], batch: Rollouts, rows: np.ndarray) -> Sequence[np.ndarray]:
    """Labels in place of the tokens of `rows`: two rows have the same labels as far as tokens and routes agree."""
    if "routed_experts" not in batch.columns or not len(rows):
        return sequences
    routes = batch.column("routed_experts")
    # Routes are large, and matter only where another row has the same tokens.
    forest = Forest(sequences, np.zeros(len(rows), np.int64))
    reaches = np.maximum(forest.shared, np.append(forest.shared[1:], 0))
    labelled = list(sequences)
    labels: dict[tuple[int, bytes], int] = {}
    for place, reach in zip(forest.order.tolist(), reaches.tolist(), strict=True):
        if routes[rows[place]] is None:
            continue
        tokens = labelled[place] = sequences[place].copy()
        choices = np.sort(routes[rows[place]][:reach])  # the order of a layer's experts means nothing
        for depth, (token, experts) in enumerate(zip(tokens[:reach].tolist(), choices, strict=True)):
            tokens[depth] = labels.setdefault((token, experts.tobytes()), _FIRST_LABEL + len(labels))
    return labelled


def routes_at(batch: Rollouts, owner: np.ndarray, depth: np.ndarray) -> np.ndarray | None:
    """[N, L, k] the routes of the tokens at `depth` in the rows `owner`. None if no row of the batch has any."""
    if "routed_experts" not in batch.columns:
        return None
    routes = batch.column("routed_experts")
    some = next((own for own in routes if own is not None), None)
    if some is None:
        return None
    found = np.full((len(owner), *some.shape[1:]), UNKNOWN, some.dtype)
    for row in np.unique(owner).tolist():
        if routes[row] is not None:
            places = np.flatnonzero((owner == row) & (depth < len(routes[row])))
            found[places] = routes[row][depth[places]]
    return found
