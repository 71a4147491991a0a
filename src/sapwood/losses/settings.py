"""Checks on the settings of losses, estimators and corrections."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"Unknown `{name}` {value!r}. Choose from: {', '.join(map(str, choices))}.")


def check_range(
    low: float = -math.inf, high: float = math.inf, /, *, strict: bool = False, optional: bool = False, **values: Any
) -> None:
    """Each value is a number from `low` to `high`, ends excluded if `strict`, or None if `optional`."""
    for name, value in values.items():
        if optional and value is None:
            continue
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and (low < value < high if strict else low <= value <= high)):
            limits = f"({low}, {high})" if strict else f"[{low}, {high}]"
            raise ValueError(f"`{name}` must be a number in {limits}, not {value!r}.")
