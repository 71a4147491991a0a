"""Linear layers for sampling, during which the weights stay the same: rounded, merged with LoRA and packed once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.kernels.table import FROZEN_LINEAR
from sapwood.models.adapters import low_rank_parts
from sapwood.models.fused import product_dtype
from sapwood.models.recognition import has_hooks, is_llama_mlp
from sapwood.models.structure import vision_modules
from sapwood.models.swaps import Swaps


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether it is a linear layer, with a plain LoRA or none, whose weight is whole and which nobody has changed."""
    base, _ = low_rank_parts(layer)
    if type(base) is not nn.Linear or type(base.weight) is not nn.Parameter:
        return False
    return not any(has_hooks(part) or "forward" in vars(part) for part in layer.modules())


def merged_weight(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a plain linear layer, with its adapter added in fp32."""
    base, adapters = low_rank_parts(layer)
    weight = base.weight.detach()
    for down, up, scale in adapters:
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            weight = torch.addmm(weight.to(wide), up.weight.to(wide), down.weight.to(wide), alpha=scale)
    return weight, base.bias


class FrozenLinears:
    """It must be made while nothing is swapped on the model. Each layer is prepared when it is first called."""

    def __init__(self, model: Any) -> None:
        # A tower's products have many rows, and the head has its own way.
        passed_over = vision_modules(model) | set((model.get_output_embeddings() or nn.Module()).modules())
        self._layers, self._mlps = [], []
        for module in model.modules():
            if module in passed_over:
                continue
            if is_plain_linear(module):
                self._layers.append(module)
                passed_over.update(module.modules())
            elif is_llama_mlp(module) and "forward" not in vars(module):
                self._mlps.append(module)
        self._prepared: dict[tuple[nn.Module, torch.dtype], Callable[[Tensor], Tensor]] = {}

    def install(self, swaps: Swaps) -> None:
        for layer in self._layers:
            base, _ = low_rank_parts(layer)
            swaps.set(layer, "forward", partial(self._forward, layer, base.weight, layer.forward))
        for mlp in self._mlps:  # the learner's fused MLP would go round its three layers
            swaps.set(mlp, "forward", partial(type(mlp).forward, mlp))

    def _forward(self, layer: nn.Module, weight: Tensor, own_forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        dtype = product_dtype(x, weight)
        if dtype is None:
            return own_forward(x)
        if (layer, dtype) not in self._prepared:
            self._prepared[layer, dtype] = FROZEN_LINEAR(*merged_weight(layer), dtype)
        return self._prepared[layer, dtype](x)
