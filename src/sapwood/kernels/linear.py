"""Linear and embedding layers whose weight gradients add up where they are kept, with no copy in between."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.kernels.products import add_product, product, product_like


@dataclass(frozen=True)
class Weight:
    parameter: Tensor  # [out, in]
    factor: Tensor  # the same, in the dtype of the products
    in_place: bool  # whether gradients go straight into `parameter.grad`, where autograd's hooks do not see them

    def gradient(self, d_output: Tensor, x: Tensor) -> Tensor | None:
        """What is left to hand to autograd of the parameter's gradient, `d_output.T @ x`."""
        if not self.parameter.requires_grad:
            return None
        if not self.in_place:
            return product(d_output.T, x)
        add_to_gradient(self.parameter, d_output.T, x)
        return None


def add_to_gradient(parameter: Tensor, a: Tensor, b: Tensor) -> None:
    """`parameter.grad += a @ b`. The first product needs no zeros to be added to."""
    if parameter.grad is None:
        parameter.grad = product_like(parameter, a, b)
    else:
        add_product(parameter.grad, a, b)


def gradient_of(parameter: Tensor) -> Tensor:
    """`parameter.grad`, to add to. It starts as zeros."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(weight.factor.dtype)
    return _Linear.apply(rows, weight.parameter, bias, weight).view(*x.shape[:-1], len(weight.factor))


def embedding(ids: Tensor, table: Tensor, padding_id: int | None) -> Tensor:
    """Its gradient touches only the rows that were read, where autograd would make and add a whole table."""
    return _Embedding.apply(ids, table, padding_id)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor, bias: Tensor | None, weight: Weight) -> Tensor:
        ctx.save_for_backward(x if parameter.requires_grad else None)
        ctx.weight = weight
        y = product(x, weight.factor.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, _, needs_bias, _ = ctx.needs_input_grad
        d_bias = d_y.sum(0, dtype=torch.promote_types(d_y.dtype, torch.float32)) if needs_bias else None
        d_x = product(d_y, ctx.weight.factor) if needs_x else None
        return d_x, ctx.weight.gradient(d_y, ctx.saved_tensors[0]), d_bias, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_id: int | None) -> Tensor:
        ctx.given = ids.flatten(), table, padding_id
        return torch.nn.functional.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[None, None, None]:
        ids, table, padding_id = ctx.given
        d_y = d_y.reshape(len(ids), -1)
        gradient_of(table).index_add_(0, ids, d_y if padding_id is None else d_y * (ids != padding_id)[:, None])
        return None, None, None
