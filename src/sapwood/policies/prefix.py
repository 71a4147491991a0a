"""A shared prefix that is computed once and held while several passes build on it."""

from collections.abc import Hashable

import torch
from torch import Tensor


class Prefix:
    """Each layer's keys and values, and the hidden states, of all tokens from the root to the prefix's end.

    Passes read detached copies, in which their gradients add up. `backward` then goes through the prefix once.
    """

    def __init__(self, states: dict[Hashable, Tensor]) -> None:
        self._states = states
        # The copies are fp32, because that is the dtype in which their gradients add up.
        self._copies = {
            name: x.detach().to(torch.promote_types(x.dtype, torch.float32)).requires_grad_(x.requires_grad)
            for name, x in states.items()
        }

    def __getitem__(self, name: Hashable) -> Tensor:
        return self._copies[name]

    def extend(self, name: Hashable, states: Tensor) -> Tensor:
        """The prefix's states followed by a pass's own."""
        return torch.cat([self._copies[name].to(states.dtype), states])

    def backward(self) -> None:
        reached = [(self._states[name], x.grad) for name, x in self._copies.items() if x.grad is not None]
        if reached:
            torch.autograd.backward([x for x, _ in reached], [gradient.to(x.dtype) for x, gradient in reached])
