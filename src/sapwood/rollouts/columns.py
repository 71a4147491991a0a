"""What each column of a row may hold, and the read-only form in which it is kept."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from sapwood.errors import RowError
from sapwood.rollouts.routes import clean_routes
from sapwood.rollouts.sampling_mask import SamplingMask, clean_sampling_mask

PER_TOKEN = (
    "old_log_probs",
    "ref_log_probs",
    "rollout_log_probs",
    "teacher_log_probs",
    "token_rewards",
)
PER_ROW_OR_TOKEN = ("advantages", "returns", "values", "is_weights")
# Media that some batch holds: each by its id, and the latest of each name and shape.
_COPIES: WeakValueDictionary[Any, torch.Tensor] = WeakValueDictionary()


def clean_row(row: Mapping[str, Any], index: int) -> dict[str, Any]:
    """A checked copy of `row`. A column set to None counts as absent."""
    if not isinstance(row, Mapping):
        raise ValueError(f"Row {index} is a {type(row).__name__}. Pass a dict with `prompt` and `response`.")
    clean: dict[str, Any] = {}
    # Other columns are checked against the response and the mask, so those go first.
    for name in dict.fromkeys(("prompt", "response", "mask", *row)):
        value = row.get(name)
        try:
            if value is not None:
                clean[name] = _CLEANERS.get(name, _own)(value, clean)
            elif name in ("prompt", "response"):
                raise ValueError("is missing")
            elif name != "mask" and name in row:
                clean[name] = None
        except ValueError as error:
            raise RowError("Row ", index, f": `{name}` {error}.") from None
    return clean


def as_array(value: Any) -> np.ndarray:
    """A fresh numeric array from a number, list, array or tensor."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"must hold numbers, not {value!r:.60}")
    return array


def frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _token_ids(value: Any, row: dict[str, Any]) -> np.ndarray:
    ids = as_array(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"must be a flat list of integer token ids, not {ids.dtype} of shape {list(ids.shape)}")
    return frozen(ids.astype(np.int64, copy=False))


def _prompt(value: Any, row: dict[str, Any]) -> np.ndarray:
    ids = _token_ids(value, row)
    if not ids.size:
        raise ValueError("is empty, so nothing predicts the first response token. Start it with the BOS token")
    if ids.min() < 0:
        raise ValueError(f"holds the negative token id {ids.min()}. Pass rows without padding")
    return ids


def _one_per_token(array: np.ndarray, row: dict[str, Any]) -> np.ndarray:
    if array.shape != row["response"].shape:
        raise ValueError(
            f"has shape {list(array.shape)}, but the response has {len(row['response'])} tokens. "
            "Pass one value per response token, and none for the prompt"
        )
    return array


def _mask(value: Any, row: dict[str, Any]) -> np.ndarray:
    mask = _one_per_token(as_array(value), row)
    if mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("must hold only 0 and 1")
    return frozen(mask.astype(bool))


def _per_token(value: Any, row: dict[str, Any]) -> np.ndarray:
    array = _one_per_token(as_array(value), row).astype(np.float64, copy=False)
    bad = ~np.isfinite(array) & row.get("mask", True)
    if bad.any():
        raise ValueError(f"is {array[bad][0]} at scored token {bad.argmax()}. Fix the value or mask the token")
    return frozen(array)


def _per_row_or_token(value: Any, row: dict[str, Any]) -> float | np.ndarray:
    array = as_array(value)
    if array.ndim:
        return _per_token(array, row)
    _per_token(np.full(len(row["response"]), array), row)
    return float(array)


def _number(value: Any, row: dict[str, Any]) -> float:
    array = as_array(value)
    if array.ndim:
        raise ValueError(f"must be one number for the row, not of shape {list(array.shape)}")
    return float(array)


def _temperature(value: Any, row: dict[str, Any]) -> float:
    temperature = _number(value, row)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"must be a finite number, 0 or more, not {temperature}")
    return temperature


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray | torch.Tensor) and not value.ndim else value


def _identifier(value: Any, row: dict[str, Any]) -> int | str:
    value = _scalar(value)
    if not isinstance(value, int | str):
        raise ValueError(f"must be an int or a string, not {value!r:.60}")
    return value


def _step(value: Any, row: dict[str, Any]) -> int:
    value = _scalar(value)
    if not isinstance(value, int):
        raise ValueError(f"must be an int, not {value!r:.60}")
    return value


def _flag(value: Any, row: dict[str, Any]) -> bool:
    flag = _number(value, row)
    if flag not in (0, 1):
        raise ValueError(f"must be true or false, not {value!r}")
    return bool(flag)


def _own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Pixels are large and a group's rows bring equal ones, so neighbours share one copy."""
    if _COPIES.get(id(tensor)) is tensor:
        return tensor
    key = (name, tensor.shape, tensor.dtype, tensor.device)
    last = _COPIES.get(key)
    if last is None or not torch.equal(last, tensor):
        last = tensor.detach().clone()
        _COPIES[key] = _COPIES[id(last)] = last
    return last


def _media(value: Any, row: dict[str, Any]) -> dict[str, torch.Tensor] | None:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict of the processor's tensors, not a {type(value).__name__}")
    media = {}
    for key, item in value.items():
        try:
            media[key] = _own_copy(key, torch.as_tensor(item))
        except (ValueError, TypeError, RuntimeError):
            raise ValueError(f"holds `{key}`, which is not a tensor") from None
    return media or None


def _own(value: Any, row: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        return frozen(value.copy())
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


_CLEANERS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "prompt": _prompt,
    "response": _token_ids,
    "mask": _mask,
    "reward": _number,
    "temperature": _temperature,
    "group": _identifier,
    "episode": _identifier,
    "step": _step,
    "truncated": _flag,
    "media": _media,
    "routed_experts": clean_routes,
    "sampling_mask": clean_sampling_mask,
    **dict.fromkeys(PER_TOKEN, _per_token),
    **dict.fromkeys(PER_ROW_OR_TOKEN, _per_row_or_token),
}


def plain(name: str, value: Any) -> Any:
    """A kept value as the caller gets it back: lists for sapwood's columns, a copy for the user's own."""
    if name not in _CLEANERS:
        return copy.deepcopy(value)
    if isinstance(value, SamplingMask):
        return value.tolist()
    if isinstance(value, np.ndarray):
        return (value.astype(int) if name == "mask" else value).tolist()
    if name == "media" and value is not None:
        return {key: tensor.clone() for key, tensor in value.items()}
    return value
