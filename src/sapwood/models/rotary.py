"""A fast kernel for the rotary positions in one model's attention layers.

They call a function of their Python module. Replacing that would reach every model of the family in the process,
so each layer gets a copy of its own `forward` which finds the fast function under that name.
"""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from sapwood.kernels import layers
from sapwood.models.recognition import is_llama_rotary

_NAME = "apply_rotary_pos_emb"


def forward_with_fast_rotary(kind: type[nn.Module]) -> Callable[..., Any] | None:
    """What to call in place of the class's `forward`, if that rotates as Llama's does."""
    inner = unwrap(kind.forward)
    if not isinstance(inner, FunctionType) or _NAME not in inner.__code__.co_names:
        return None
    own = inner.__globals__.get(_NAME)
    if own is None or not is_llama_rotary(own):
        return None
    return _with_globals(kind.forward, {_NAME: partial(_rotary, own)})


def _with_globals(function: Any, changes: dict[str, Any]) -> FunctionType | None:
    """A copy of the function, with its decorators, in which these global names mean something else."""
    if not isinstance(function, FunctionType):
        return None
    names, closure = function.__globals__, function.__closure__
    if (wrapped := vars(function).get("__wrapped__")) is None:
        names = names | changes
    else:
        changed = _with_globals(wrapped, changes)
        if changed is None or closure is None:
            return None
        closure = tuple(CellType(changed) if cell == CellType(wrapped) else cell for cell in closure)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotary(
    own: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are [rows, heads, N, D], and `cos` and `sin` [rows, N, D]. The kernel takes one row."""
    is_one_row = q.ndim == 4 and len(q) == 1 and cos.shape == sin.shape == (1, *q.shape[2:])
    if is_one_row and q.shape[3] % 2 == 0 and not (args or kwargs or cos.requires_grad):
        query, key = (layers.rotate(x.squeeze(0).transpose(0, 1), cos[0], sin[0]) for x in (q, k))
        if query is not None and key is not None:
            return query.transpose(0, 1)[None], key.transpose(0, 1)[None]
    return own(q, k, cos, sin, *args, **kwargs)
