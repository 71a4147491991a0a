"""Talking to the other ranks. With no process group there is one rank, and nothing is sent."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from sapwood.rollouts import Rollouts

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_rows(batch: Rollouts) -> tuple[Rollouts, slice]:
    """All ranks' rows in rank order, without their media, and the place of this rank's among them.

    Tokens are tiny beside activations. With the whole batch in hand, every rank derives the same weights,
    statistics and errors from the code that one process runs.
    """
    if world_size() == 1:
        return batch, slice(0, len(batch))
    parts = all_gather(batch.select(*(name for name in batch.columns if name != "media")))
    first = sum(len(part) for part in parts[: rank()])
    return Rollouts.concat(parts), slice(first, first + len(batch))


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on one rank it fails on all, and none is left waiting. It must hold no collective."""
    try:
        yield
    except Exception as error:
        all_gather((isinstance(error, OSError), str(error)))
        raise
    for other, failure in enumerate(all_gather(None)):
        if failure is not None:
            is_os_error, message = failure
            raise (OSError if is_os_error else ValueError)(f"On rank {other}: {message}")
