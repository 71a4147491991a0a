"""A model's decoder layers: finding them, and leaving them on the disk until they are sharded."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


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


def place(model: nn.Module, device: torch.device, frozen_dtype: torch.dtype) -> None:
    """Moves and casts a freshly loaded model, but for its decoder's layers.

    Those stay as transformers left them, mapped from their files, which costs no memory of the process's own.
    Until `settle` is called on it, a layer is copied to the device for each call.
    """
    visit, layers = _Visit(device, frozen_dtype), separable_layers(model)
    waiting = {id(p) for layer in layers for p in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in waiting:
            tensor.data = tensor.data.to(device, visit.dtype(tensor), copy=True)
    for layer in layers:
        layer.register_forward_pre_hook(visit.arrive)
        layer.register_forward_hook(visit.leave, always_call=True)


def settle(layer: nn.Module) -> None:
    """Brings a layer that `place` left behind to its device for good. Other layers stay as they are."""
    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(visit := getattr(hook, "__self__", None), _Visit):
                del hooks[key]
                # The parameters are new ones, as a policy and its reference share those that are frozen.
                for holder, name, p in list(slots(layer)) if hook == visit.arrive else ():
                    holder[name] = nn.Parameter(p.detach().to(visit.device, visit.dtype(p), copy=True), p.requires_grad)


class _Visit:
    def __init__(self, device: torch.device, frozen_dtype: torch.dtype) -> None:
        self.device, self._frozen_dtype = device, frozen_dtype
        self._at_home: list[tuple[dict[str, Any], str, Tensor]] = []

    def dtype(self, tensor: Tensor) -> torch.dtype:
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            return tensor.dtype
        return torch.float32 if tensor.requires_grad else self._frozen_dtype

    def arrive(self, layer: nn.Module, inputs: Any) -> None:
        self._at_home = list(slots(layer))
        for holder, name, parameter in self._at_home:
            holder[name] = parameter.to(self.device, self.dtype(parameter))

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        while self._at_home:
            holder, name, parameter = self._at_home.pop()
            holder[name] = parameter


def slots(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Each place where a parameter is held: the module's dict, the key and the parameter."""
    for module in model.modules():
        yield from ((module._parameters, name, p) for name, p in module._parameters.items() if p is not None)
