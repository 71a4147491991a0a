"""Linear layers that read the same input, and are cheaper to compute together."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from sapwood.models.recognition import is_llama_block, is_untouched_linear


def attention_inputs(block: Any) -> list[nn.Module]:
    """The layers that give a block's queries, keys and values, if it is like Llama's in that. Otherwise none."""
    if not is_llama_block(block) or getattr(block.self_attn, "is_kv_shared_layer", False):
        return []
    layers = [getattr(block.self_attn, name, None) for name in ("q_proj", "k_proj", "v_proj")]
    found = [layer for layer in layers if layer is not None and is_untouched_linear(layer)]
    return found if len(found) == len(layers) else []


class Siblings:
    """The first to be called computes the outputs of all, and the others take theirs if their input is the same."""

    def __init__(self, layers: Sequence[nn.Module], compute: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._layers, self._compute = layers, compute
        self._input: Tensor | None = None
        self._waiting: dict[nn.Module, Tensor] = {}

    def forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        if x is not self._input or layer not in self._waiting:
            self._input, self._waiting = x, dict(zip(self._layers, self._compute(x), strict=True))
        output = self._waiting.pop(layer)
        if not self._waiting:
            self._input = None
        return output
