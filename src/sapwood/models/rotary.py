"""A fast kernel for the rotary positions in one model's attention layers."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from sapwood.kernels import layers
from sapwood.models.rebinding import with_globals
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
    return with_globals(kind.forward, {_NAME: partial(_rotary, own)})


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
