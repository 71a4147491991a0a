"""Telling whether weights are the ones that a run began with."""

import torch
from torch import Tensor


def checksum(tensor: Tensor) -> int:
    """The sum of the tensor's bit patterns in bf16. Checkpoints and run folders store it, so it must not change.

    A sum of integers is exact: the checksums of a weight's shards add up to the whole weight's.
    """
    bits = tensor.detach().bfloat16().view(torch.int16)
    return int(bits.sum(dtype=torch.int64))
