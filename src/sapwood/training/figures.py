"""From the outcomes of an evaluation to its figures: over all sets, for each set, and for each reward function."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from sapwood.runs.intervals import interval
from sapwood.tasks.outcomes import Outcome


def summarise(outcomes: Sequence[Outcome], pass_threshold: float) -> dict[str, Any]:
    """Each item counts once, however many samples it has: those of one item are not independent."""
    summary = _figures(outcomes, pass_threshold)
    sets = grouped(outcomes, lambda outcome: outcome.set)
    summary["sets"] = {name: _figures(own, pass_threshold) for name, own in sets.items()}
    if categories := grouped([one for one in outcomes if one.category is not None], lambda one: one.category):
        summary["categories"] = {
            name: interval([one.reward for one in categories[name]]) for name in sorted(categories)
        }
    return summary


def grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], Any]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(known) if known else None


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of an item's `samples`, drawn without replacement, hold one of those that `passed`."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _figures(outcomes: Sequence[Outcome], threshold: float) -> dict[str, Any]:
    attempts = [outcome.attempts for outcome in outcomes]
    figures = interval([outcome.reward for outcome in outcomes])
    figures |= _passes([[sample.reward for sample in own] for own in attempts], threshold)
    samples = [sample for own in attempts for sample in own]
    for name in dict.fromkeys(name for sample in samples for name in sample.functions):
        values = [[sample.functions.get(name) for sample in own] for own in attempts]
        own_figures = interval([mean_of_known(own) for own in values]) | _passes(values, threshold)
        figures.setdefault("functions", {})[name] = own_figures
    if truncated := sum(sample.truncated for sample in samples):
        figures["truncated"] = truncated / len(samples)
    if unscored := sum(mean_of_known([sample.reward]) is None for sample in samples):
        figures["unscored"] = unscored / len(samples)
    return figures


def _passes(items: Sequence[Sequence[float | None]], threshold: float) -> dict[str, float]:
    """pass@k for the powers of 2, and for the most samples that all items have.

    A sample with no value has not passed. An item with no value at all is left out, as it is from the mean.
    """
    items = [values for values in items if mean_of_known(values) is not None]
    most = min(map(len, items), default=0)
    if most < 2:
        return {}
    least = threshold - 1e-9  # weights such as 0.7, 0.2 and 0.1 add up to a hair under 1
    counts = [(len(values), sum(value is not None and value >= least for value in values)) for values in items]
    ks = sorted({*(2**power for power in range(most.bit_length())), most})
    return {f"pass@{k}": fmean(pass_at(k, *count) for count in counts) for k in ks}
