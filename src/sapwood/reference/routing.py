"""The reference's mixtures of experts: a plain model that is forced onto given experts, and how its routers spread.

A router's choice is the last `topk` before a module named `experts` runs. One run of the row finds those calls, and
a second replaces their results. T tokens, E experts, k chosen.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Result = TypeVar("Result")
Places = Sequence[tuple[int, int]]  # (row, response token)

_STEPS = ("topk", "masked_fill", "softmax", "sigmoid")


@dataclass(frozen=True)
class Choice:
    """One layer's."""

    own: Tensor  # [T, k] what the router chose
    taken: Tensor  # [T, k]
    probabilities: Tensor  # [T, E]

    def at(self, tokens: slice) -> "Choice":
        return Choice(self.own[tokens].cpu(), self.taken[tokens].cpu(), self.probabilities[tokens].cpu())


def routed(model: Any, forward: Callable[[], Result], routes: list | None) -> tuple[Result, list[Choice]]:
    """What `forward` gives with the experts in `routes`, a row's `routed_experts`, and each layer's choice."""
    with torch.no_grad(), _Steps(model, [], None) as first:
        forward()
    if not first.choosing or (routes is not None and len(routes[0]) != len(first.choosing)):
        raise ValueError(f"The model has {len(first.choosing)} routers, which does not suit the row or the loss.")
    with _Steps(model, first.choosing, routes) as second:
        return forward(), second.choices


class _Steps(TorchFunctionMode):
    """Numbers the calls that routers are made of. Those numbered in `forced` take their experts from `routes`."""

    def __init__(self, model: Any, forced: list[int], routes: list | None) -> None:
        super().__init__()
        self._model, self._forced, self._routes = model, forced, routes
        self._steps: list[tuple[str, Tensor, Any]] = []  # name, input, result
        self._layer_start = 0  # among the steps
        self._hooks = ExitStack()
        self.choosing: list[int] = []
        self.choices: list[Choice] = []

    def __enter__(self) -> "_Steps":
        for name, module in self._model.named_modules():
            if name.endswith(".experts"):
                self._hooks.enter_context(module.register_forward_pre_hook(self._before_experts))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        super().__exit__(*error)

    def _before_experts(self, *ignored: Any) -> None:
        calls = [number for number in range(self._layer_start, len(self._steps)) if self._steps[number][0] == "topk"]
        self.choosing += calls[-1:]
        self._layer_start = len(self._steps)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if len(self._steps) in self._forced and function.__name__ == "topk":
            result = self._choose(args[0], result.indices)
        if function.__name__ in _STEPS:
            self._steps.append((function.__name__, args[0], result))
        return result

    def _choose(self, scores: Tensor, own: Tensor) -> Any:
        layer, taken = len(self.choices), own.flatten(0, -2).clone()
        for position, layers in enumerate(self._routes or ()):
            if min(layers[layer]) >= 0:
                taken[position] = torch.tensor(layers[layer])

        steps = self._steps[self._layer_start :]
        # Ruling groups of experts out is part of choosing, so it must not reach the weights.
        scores = next((x for name, x, y in steps if name == "masked_fill" and y is scores), scores)
        latest = next((y for name, _, y in steps[::-1] if name in ("softmax", "sigmoid")), None)
        is_over_experts = latest is not None and latest.shape == scores.shape
        weights = (latest.double() if latest is not None and is_over_experts else scores.double().exp()).flatten(0, -2)
        self.choices.append(Choice(own.flatten(0, -2), taken, weights / weights.sum(-1, keepdim=True)))
        return torch.return_types.topk((scores.gather(-1, taken.view_as(own)), taken.view_as(own)))


def expert_loads(choices: Sequence[list[Choice]], places: Places) -> list[Tensor]:
    """For each row, [T] E · Σ f·p, averaged over the layers. f is an expert's share of the choices at `places`."""
    by_layer = []
    for layer in zip(*choices, strict=True):
        experts = layer[0].probabilities.shape[1]
        taken = torch.cat([layer[row].taken[token] for row, token in places])
        shares = taken.bincount(minlength=experts).double() / len(taken)
        by_layer.append([experts * choice.probabilities @ shares for choice in layer])
    return [torch.stack(layers).mean(0) for layers in zip(*by_layer, strict=True)]


def rerouted(choices: Sequence[list[Choice]], places: Places) -> float:
    """The share of the layers at `places` whose router chose other experts than were taken."""
    differs = [
        set(choice.own[token].tolist()) != set(choice.taken[token].tolist())
        for row, token in places
        for choice in choices[row]
    ]
    return sum(differs) / len(differs)
