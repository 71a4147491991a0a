"""A prefix that is held while other passes build on it."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from sapwood.models.gradients import loss_with_gradients, with_gradient_to


class Prefix:
    """Each layer's keys and values, and the hidden states, of the tokens that follow the prefix `before`.

    A recurrent or convolution layer has one state instead, which stands for all tokens so far: `last` reads it.

    Passes read them detached, and their gradients add up in fp32. `backward` then goes through these tokens once.
    After `forget_graph` it cannot, and the tokens must be computed again for `loss_through`.
    """

    def __init__(self, states: dict[Hashable, Tensor], before: Prefix | None = None) -> None:
        self._states, self.before = states, before
        # These are there for their `.grad`, and take no memory themselves.
        self._sums = {
            name: x.new_zeros((), dtype=_wide(x)).expand(x.shape).requires_grad_(x.requires_grad)
            for name, x in states.items()
        }

    def __getitem__(self, name: Hashable) -> Tensor:
        """The states of all tokens from the root to the prefix's end."""
        return torch.cat([part.to(_wide(part)) for part in self._parts(name)])

    def joined(self, name: Hashable, states: Tensor) -> Tensor:
        """What `extend` gives, with no gradient."""
        return torch.cat([*(prefix._states[name].detach().to(states.dtype) for prefix in self._chain()), states])

    def extend(self, name: Hashable, states: Tensor) -> Tensor:
        """The states from the root on, followed by a pass's own."""
        return torch.cat([*(part.to(states.dtype) for part in self._parts(name)), states])

    def last(self, name: Hashable) -> Tensor:
        """A state that this prefix's last token left behind. Those of the prefixes before it are not read."""
        return with_gradient_to(self._states[name], self._sums[name])

    def reach(self, name: Hashable) -> None:
        """Makes `backward` go through these states even if no pass has read them."""
        total = self._sums[name]
        if total.requires_grad and total.grad is None:
            total.grad = total.new_zeros(total.shape)

    def backward(self) -> None:
        reached = [(self._states[name], x.grad) for name, x in self._sums.items() if x.grad is not None]
        if reached:
            states = [state for state, _ in reached]
            torch.autograd.backward(states, [gradient.to(state.dtype) for state, gradient in reached])

    def forget_graph(self) -> None:
        self._states = {name: x.detach() for name, x in self._states.items()}

    def loss_through(self, again: Prefix) -> Tensor:
        """A 0 whose backward pass takes the gradients that have added up here through the same tokens in `again`."""
        reached = {name: x.grad for name, x in self._sums.items() if x.grad is not None}
        if not reached:  # all layers are frozen, but other ranks still go backward
            return next(iter(self._states.values())).new_zeros((), requires_grad=True).double().clone()
        return loss_with_gradients([again._states[name] for name in reached], list(reached.values()))

    def _parts(self, name: Hashable) -> list[Tensor]:
        return [prefix.last(name) for prefix in self._chain()]

    def _chain(self) -> list[Prefix]:
        """From the root to this one."""
        chain = [self]
        while (earlier := chain[-1].before) is not None:
            chain.append(earlier)
        return chain[::-1]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
