"""Talking to the other ranks. With no process group there is one rank, and nothing is sent."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Ranks wait for each other while the slowest samples or scores rewards, which can outlast NCCL's ten minutes.
_PATIENCE = timedelta(hours=1)


def start(timeout: timedelta = _PATIENCE) -> None:
    """Under `torchrun`, picks this rank's GPU and joins the other ranks. Otherwise, or if joined, it does nothing."""
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return
    if torch.cuda.is_available():
        local, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local >= present:
            raise ValueError(
                f"Local rank {local} has no GPU: this node shows {present}. Lower `--nproc-per-node`, "
                'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )
        torch.cuda.set_device(local)
    join(timeout=timeout)


def join(**settings: Any) -> None:
    # Rows, errors and plans then travel between hosts, and do not queue behind the GPU's work.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", **settings)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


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


def agree(**settings: object) -> None:
    """Raises on all ranks unless they pass the same. Ranks that differ would hang, or add unlike gradients."""
    first, *others = all_gather(settings)
    for other, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"The ranks disagree on `{name}`: {first.get(name)!r:.200} on rank 0, but "
                    f"{theirs.get(name)!r:.200} on rank {other}. Every rank must make the same calls."
                )


@contextmanager
def together(*kinds: type[Exception]) -> Iterator[None]:
    """If the block fails on one rank it fails on all, and none is left waiting. It must hold no collective.

    The other ranks raise the same kind of error if it is one of `kinds` or an OSError, and a ValueError if not.
    Each error is marked `on_all_ranks`, which tells a handler that it may make collective calls.
    """
    kinds = (*kinds, OSError, ValueError)
    try:
        yield
    except Exception as error:
        all_gather((next((at for at, kind in enumerate(kinds) if isinstance(error, kind)), -1), str(error)))
        vars(error)["on_all_ranks"] = True
        raise
    for other, failure in enumerate(all_gather(None)):
        if failure is not None:
            relayed = kinds[failure[0]](f"On rank {other}: {failure[1]}")
            vars(relayed)["on_all_ranks"] = True
            raise relayed
