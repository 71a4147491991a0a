"""What the executor hands to a policy's weights, sharded or not: a list of steps to take in order."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor, nn


class Step(NamedTuple):
    compute: Callable[[], Tensor | None]  # it may give a loss, whose gradient is then added
    forward: bool  # whether it goes forward through the layers


def add_gradient(loss: Tensor | None) -> None:
    if loss is not None and loss.requires_grad:
        loss.backward()


class Unsharded:
    """Weights that lie whole in this process. It answers the learner as a `Sharding` does, and needs no FSDP2."""

    #: The layers that all ranks gather together, and so must go through in the same order.
    layers: tuple[nn.Module, ...] = ()

    def run(self, steps: Iterable[Step], media: bool) -> None:
        """Asks for each step only after the one before, so that a GPU computes while the next pass is laid out."""
        for step in steps:
            add_gradient(step.compute())

    def over_shards(self, number: float) -> float:
        return number
