"""A model's decoder layers, which are the units of sharding."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

Slot = tuple[dict[str, Any], str, Tensor]  # where a parameter is held: a module's dict, the key, and the parameter


def find_decoder(model: nn.Module) -> tuple[nn.Module | None, list[nn.Module]]:
    """The module that holds the token embedding beside a list of layers, and those layers.

    Every pass runs them once and in order, whatever its rows hold. That is not so of a vision tower.
    """
    embeddings = {
        module.get_input_embeddings()  # type: ignore[operator]
        for module in model.modules()
        if hasattr(type(module), "can_generate") and module.get_output_embeddings() is not None  # type: ignore[operator]
    }
    for module in model.modules():
        lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
        if lists and not embeddings.isdisjoint(module.children()):
            return module, list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))
    return None, []


def separable_layers(model: nn.Module) -> list[nn.Module]:
    """The decoder's layers that can be gathered one at a time: those that share no weight, and always run."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return [
        layer
        for layer in find_decoder(model)[1]
        if all(uses[id(p)] == 1 for p in layer.parameters()) and "CrossAttention" not in type(layer).__name__
    ]


def slots(model: nn.Module) -> Iterator[Slot]:
    for module in model.modules():
        yield from ((module._parameters, name, p) for name, p in module._parameters.items() if p is not None)
