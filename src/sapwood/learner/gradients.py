"""The gradients that a learner has accumulated since its last step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sapwood.policies import Policy


class Gradients:
    """They lie on the policy's parameters. This knows whether they hold part of a call that failed."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.is_partial = False

    def present(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._policy.parameters() if parameter.grad is not None]

    def filled(self) -> list[Tensor]:
        """One for each trainable weight, of zeros where no batch reached.

        Optimisers pass over a None, and momentum and decay would stall.
        """
        gradients = []
        for _, parameter in self._policy.trainable():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def make_nan(self) -> None:
        """The next step is then skipped."""
        for gradient in self.filled():
            gradient.fill_(math.nan)

    def check(self) -> None:
        if self.is_partial and self.present():
            raise ValueError(
                "A call failed midway, and left part of its gradient among those of earlier calls. "
                "Call `learner.policy.zero_grad()`, and repeat them."
            )
        self.is_partial = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """If the block fails, no step takes the part of a gradient that it leaves."""
        self.check()
        has_earlier = bool(self.present())
        try:
            yield
        except BaseException:
            if has_earlier:
                self.is_partial = True
            else:
                self._policy.zero_grad()
            raise
