"""How the metrics of several optimiser steps become one set."""

from collections.abc import Mapping, Sequence

COUNTS = ("tokens/scored", "tokens/computed", "skipped")


def merge_steps(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Counts add; everything else is a mean, weighted by each step's scored tokens."""
    merged = {}
    for name in dict.fromkeys(name for step in steps for name in step):
        having = [step for step in steps if name in step]
        if name in COUNTS:
            merged[name] = sum(step[name] for step in having)
        else:
            weighed = [(step[name], step["tokens/scored"]) for step in having if step["tokens/scored"]]
            total = sum(tokens for _, tokens in weighed)
            merged[name] = sum(value * (tokens / total) for value, tokens in weighed) if total else having[-1][name]
    return merged
