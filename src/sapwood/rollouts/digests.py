"""Telling media apart by their content."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# A group's rows, and the batches made from them, hold the very same tensors, which never change.
_KNOWN = WeakIdKeyDictionary()


def media_digest(media: Mapping[str, Tensor]) -> str:
    """Equal for equal names, shapes, dtypes and bytes, in every process."""
    parts = [(name, x.dtype, tuple(x.shape), _content_digest(x)) for name, x in sorted(media.items())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _content_digest(x: Tensor) -> bytes:
    if x not in _KNOWN:
        _KNOWN[x] = hashlib.sha256(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()
    return _KNOWN[x]
