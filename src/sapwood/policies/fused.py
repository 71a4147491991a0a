"""Faster equivalents of a model's common layers, in place only while sapwood runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class FusedLayers:
    def __init__(self, model: Any) -> None:
        pass

    @contextmanager
    def installed(self, dtype: torch.dtype | None, checkpointing: bool) -> Iterator[None]:
        yield

    @contextmanager
    def reading(self, places: Tensor) -> Iterator[None]:
        """During one forward call: only these positions' outputs are read."""
        yield
