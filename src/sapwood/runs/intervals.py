"""The mean of held-out rewards, with its 95% interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

_Z = NormalDist().inv_cdf(0.975)


def interval(rewards: Sequence[float | None]) -> dict[str, Any]:
    """Wilson's interval for rewards of 0 and 1, and else Student's. Rewards that are not finite are left out."""
    known = [float(reward) for reward in rewards if reward is not None and math.isfinite(reward)]
    n = len(known)
    mean = fmean(known) if known else None
    low = high = None
    if mean is not None and set(known) <= {0.0, 1.0}:
        low, high = _wilson(mean, n)
    elif mean is not None and n > 1:
        half_width = _student(n - 1) * stdev(known) / math.sqrt(n)
        low, high = mean - half_width, mean + half_width
    return {"reward": mean, "low": low, "high": high, "n": n}


def format_interval(result: dict[str, Any] | None) -> str:
    if not result or result["reward"] is None:
        return "none"
    bounds = "" if result["low"] is None else f"95% interval {result['low']:.3f} to {result['high']:.3f}, "
    return f"{result['reward']:.3f} ({bounds}n = {result['n']})"


def _wilson(mean: float, n: int) -> tuple[float, float]:
    shrink = 1 + _Z**2 / n
    centre = (mean + _Z**2 / (2 * n)) / shrink
    half_width = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
    # Rounding must not push a bound past the mean, or out of [0, 1].
    low = max(0.0, min(mean, centre - half_width))
    high = min(1.0, max(mean, centre + half_width))
    return low, high


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t: tabulated, then from Fisher's expansion, which is within 0.3%."""
    if freedom < 6:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
