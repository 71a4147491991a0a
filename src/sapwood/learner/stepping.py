"""From accumulated gradients to new weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood.distributed.access import is_sharded, local

_CLEAN_STEPS_TO_GROW = 2000


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up. The scale halves on overflow, and slowly grows back."""

    enabled: bool
    value: float = 1.0
    clean_steps: int = 0

    def __post_init__(self) -> None:
        self.value = 65536.0 if self.enabled else 1.0

    def update(self, finite: bool) -> None:
        self.clean_steps = self.clean_steps + 1 if finite else 0
        if self.enabled and (not finite or self.clean_steps == _CLEAN_STEPS_TO_GROW):
            self.value, self.clean_steps = self.value * (2.0 if finite else 0.5), 0


def clipped_step(
    optimizer: Optimizer,
    gradients: list[Tensor],
    loss_scale: float,
    max_norm: float | None,
    over_shards: Callable[[float], float],
) -> float:
    """Returns the norm before clipping. If that is not finite, nothing changes.

    `over_shards` adds a number up over the ranks that hold the gradients' shards, so that all decide alike.
    """
    is_fused = all(group.get("fused") for group in optimizer.param_groups) and not is_sharded(gradients[0])
    gradients = [local(gradient) for gradient in gradients]
    squares = _squares(gradients)
    if squares == math.inf:  # finite entries can have squares that overflow fp32
        squares = sum(_squares([gradient.double()]) for gradient in gradients)
    norm = math.sqrt(over_shards(squares)) / loss_scale
    if not math.isfinite(norm):
        return norm
    excess = 1.0 if max_norm is None else max(1.0, norm / max_norm)
    divisor = loss_scale * excess
    if divisor != 1 and is_fused:
        # torch's fused optimisers divide by this as they go, which saves a pass over the gradients.
        vars(optimizer)["grad_scale"] = torch.tensor(divisor, device=gradients[0].device)
    elif divisor != 1:
        torch._foreach_div_(gradients, divisor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)
    return norm


def _squares(gradients: list[Tensor]) -> float:
    if gradients[0].is_cpu:
        # On a CPU, BLAS's dot product is both faster and more accurate than `vector_norm`.
        return sum(float(torch.dot(g.reshape(-1), g.reshape(-1))) for g in gradients)
    return float(nn.utils.get_total_norm(gradients).double().square())
