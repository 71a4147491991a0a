"""Which sequences go side by side, padded to one length."""

import numpy as np

# Of a group's own tokens: padding that is accepted however large the group is.
_PADDING_SHARE = 1 / 8


def similar_lengths(lengths: np.ndarray, call_cost: int, max_tokens: int | None = None) -> list[np.ndarray]:
    """Groups of places in `lengths`, each with its longest first.

    `call_cost` is the padding, in tokens, that costs as much as computing one more group does. With its padding, a
    group has at most `max_tokens` tokens, unless it is a single sequence.
    """
    groups: list[list[int]] = []
    longest = tokens = 0
    for place in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[place])
        tokens += length
        padded = longest * (len(groups[-1]) + 1) if groups else 0
        is_wasteful = padded - tokens > call_cost + _PADDING_SHARE * tokens
        if not groups or is_wasteful or (max_tokens is not None and padded > max_tokens):
            groups.append([])
            longest = tokens = length
        groups[-1].append(place)
    return [np.array(group) for group in groups]
