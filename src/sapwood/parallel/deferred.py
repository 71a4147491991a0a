"""Loading a model that no rank could hold.

A policy is loaded before a learner shards it. Meanwhile its decoder's layers wait as transformers found them: mapped
from their files, which costs a process no memory of its own. A waiting layer is copied to the device for each call,
so the policy works as usual, if slowly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.parallel.layers import Slot, separable_layers, slots

_DUE = "sapwood_dtype"  # on a waiting weight: the dtype that it is due to have


@contextmanager
def stored_dtypes() -> Iterator[None]:
    """Keeps `from_pretrained` from casting the matrices that it reads, as that copies them. The caller must cast.

    Asking it for the stored dtype instead would also round the model's constants, and any wider weights.
    """
    from transformers import core_model_loading as loading

    read: Any = getattr(loading, "_materialize_copy", None)  # were it renamed, loading would only take more memory

    def read_as_stored(stored: Any, device: Any = None, dtype: Any = None) -> Tensor:
        tensor = stored[...]
        is_plain = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        return read(tensor, device, None if is_plain and tensor.ndim > 1 else dtype)

    loading._materialize_copy = read_as_stored
    try:
        yield
    finally:
        loading._materialize_copy = read


def leave_waiting(model: nn.Module, device: torch.device) -> None:
    visit = _Visit(device)
    for layer in separable_layers(model):
        layer.register_forward_pre_hook(visit.arrive)
        layer.register_forward_hook(visit.leave, always_call=True)
        for weight in layer.parameters():
            setattr(weight, _DUE, weight.dtype)


def cast(weight: Tensor, dtype: torch.dtype) -> None:
    if hasattr(weight, _DUE):
        setattr(weight, _DUE, dtype)
    else:
        weight.data = weight.data.to(dtype)


def due_dtype(weight: Tensor) -> torch.dtype:
    # What learns has a wide master, even if a deep copy of the model has dropped the mark.
    return getattr(
        weight, _DUE, torch.promote_types(weight.dtype, torch.float32) if weight.requires_grad else weight.dtype
    )


def move(model: nn.Module, device: torch.device) -> None:
    """`model.to(device)`, for all that does not wait."""
    model._apply(lambda tensor: tensor if hasattr(tensor, _DUE) else tensor.to(device))


def frozen_copy(weight: Tensor, dtype: torch.dtype) -> nn.Parameter:
    if not hasattr(weight, _DUE):
        return nn.Parameter(weight.detach().to(dtype, copy=True), False)
    copy = nn.Parameter(weight.detach(), False)  # nothing writes to a waiting weight
    setattr(copy, _DUE, dtype)
    return copy


def stop_waiting(model: nn.Module) -> None:
    """The caller must then put each weight on its device, in its `due_dtype`."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), _Visit)]:
                del hooks[key]


class _Visit:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._at_home: list[Slot] = []

    def arrive(self, layer: nn.Module, inputs: Any) -> None:
        self._at_home = list(slots(layer))
        for holder, name, weight in self._at_home:
            visitor = weight.to(self._device, due_dtype(weight))
            # peft re-registers the frozen weights of experts, and would take a plain tensor for a buffer.
            holder[name] = visitor if weight.requires_grad else nn.Parameter(visitor, False)

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        while self._at_home:
            holder, name, weight = self._at_home.pop()
            holder[name] = weight
