"""What holds for any module while sapwood runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sapwood.models.structure import repeated_blocks
from sapwood.models.swaps import Swaps, swapping


@contextmanager
def running(model: nn.Module, device: torch.device) -> Iterator[Swaps]:
    """Locks the model and turns its dropout off, for forward and backward passes. It is left as it was found."""
    # A caller's autocast would reach the head and the backward pass, which choose their own dtypes.
    with swapping(model) as swaps, torch.autocast(device.type, enabled=False):
        for module in model.modules():
            if module.training:  # dropout would make the sampler, the old and the new policy all differ
                swaps.set(module, "training", False)
        yield swaps


def checkpoint_blocks(model: nn.Module, swaps: Swaps) -> None:
    """Each block keeps only its input, and is computed again in the backward pass."""
    for block in repeated_blocks(model):
        swaps.set(block, "forward", partial(checkpoint, block.forward, use_reentrant=False))
