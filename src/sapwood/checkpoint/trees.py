"""Nested state, such as an optimiser's, as JSON beside named tensors. Nothing is pickled."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON that keeps tuples, counters and keys that are not strings. Tensors go into `tensors`, by their path."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach()
        return {"tensor": path}
    if isinstance(value, Mapping):
        # A scheduler's functions are part of the program, and stay as the program makes them.
        items = [[key, encode(x, f"{path}/{key}", tensors)] for key, x in value.items() if not callable(x)]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [encode(x, f"{path}/{at}", tensors) for at, x in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError(
        f"`{path}` is a {type(value).__name__}, which cannot be saved without pickling. "
        "Keep state in tensors, numbers, strings, lists and dicts."
    )


def decode(value: Any, tensor: Callable[[str], Any]) -> Any:
    match value:
        case {"tensor": name}:
            return tensor(name)
        case {"dict": items}:
            return {key: decode(x, tensor) for key, x in items}
        case {"counter": items}:
            return Counter(dict(items))
        case {"tuple": items}:
            return tuple(decode(items, tensor))
        case list():
            return [decode(x, tensor) for x in value]
    return value
