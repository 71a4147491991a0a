"""Sending gradients elsewhere than autograd would."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def with_gradient_to(values: Tensor, original: Tensor) -> Tensor:
    """`values`, uncopied, with its gradient going to `original`, which has its shape and any dtype."""
    return _Redirect.apply(values.detach(), original)


def loss_with_gradients(values: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """A 0 whose backward pass gives each of the `values` its gradient. It must be added to the loss unscaled."""
    return _Given.apply(list(gradients), *values)


@contextmanager
def saving_nothing() -> Iterator[None]:
    """Like `no_grad`, but results still tell whether they would need a gradient. None may be taken."""

    def refuse(nothing: None) -> Tensor:
        raise RuntimeError("This forward pass kept nothing for a backward pass.")

    with torch.autograd.graph.saved_tensors_hooks(lambda x: None, refuse):
        yield


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = gradients
        return values[0].new_zeros((), dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, d_zero: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # each is then freed as soon as its layer has used it
        return None, *gradients


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, original: Tensor) -> Tensor:
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient  # autograd gives it the original's dtype
