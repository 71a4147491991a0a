"""Matrix multiplications by torch's own library."""

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    return torch.mm(a.detach(), b.detach(), out=out)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    else:
        total += torch.mm(a.detach(), b.detach())
