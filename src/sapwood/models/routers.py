"""Finding the routers of a mixture of experts, by watching one forward call.

Families differ in how they score and weigh their E experts, but nearly all choose k of them with `torch.topk`. The
last such call before a layer's `experts` run is its choice. Replacing that one result leaves the rest to the family.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood.models.structure import repeated_blocks, vision_modules
from sapwood.models.swaps import swapping
from sapwood.models.traits import NO_MIXTURE, Mixture, Router

_TOP_K = (torch.topk, Tensor.topk)
_ACTIVATIONS = (
    *(torch.softmax, Tensor.softmax, nn.functional.softmax),
    *(torch.sigmoid, Tensor.sigmoid, nn.functional.sigmoid),
)


@dataclass(frozen=True)
class TopK:
    """One call of `topk`, and what led up to it."""

    number: int  # among those that are watched together, from 0
    scores: Tensor  # [..., E] what it ranked, as they were before any group of experts was ruled out
    is_limited: bool  # whether groups were ruled out
    activated: Tensor | None  # [..., E] the latest softmax or sigmoid over all experts
    chosen: Tensor  # [..., k]

    def probabilities(self) -> Tensor:
        """[..., E] in at least fp32, adding up to 1. With no activation so far, `scores` must be the logits."""
        wide = torch.promote_types(self.scores.dtype, torch.float32)
        if self.activated is None:
            return self.scores.to(wide).softmax(-1)
        return self.activated.to(wide) / self.activated.sum(-1, keepdim=True, dtype=wide)


class WatchingTopK(TorchFunctionMode):
    """In this thread and block, each `topk` goes to `decide`, which may return other indices to be taken."""

    def __init__(self, decide: Callable[[TopK], Tensor | None]) -> None:
        super().__init__()
        self._decide = decide
        self.start_again()

    def start_again(self) -> None:
        self._count = 0
        self._activated: Tensor | None = None
        self._filled: Tensor | None = None
        self._before_filling: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _ACTIVATIONS:
            self._activated = result
        elif function is Tensor.masked_fill:
            self._before_filling, self._filled = args[0], result
        elif function in _TOP_K:
            return self._top_k(args[0], result)
        return result

    def _top_k(self, scores: Tensor, result: Any) -> Any:
        # DeepSeek-V2 weighs experts by these scores, in which it has set the groups that it ruled out to 0.
        is_limited = scores is self._filled
        if is_limited and self._before_filling is not None:
            scores = self._before_filling
        activated = self._activated
        if activated is not None and activated.numel() != scores.numel():
            activated = None
        call = TopK(self._count, scores, is_limited, activated, result.indices)
        self._count += 1
        taken = self._decide(call)
        return result if taken is None else torch.return_types.topk((scores.gather(-1, taken), taken))


class MixtureFinder:
    """Call the model inside `watching`, on one row of `tokens` tokens. `mixture` describes the last such call."""

    def __init__(self, model: nn.Module, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._names = {module: name for name, module in model.named_modules()}
        visual = vision_modules(model)
        self._layers = [module for module in self._names if "experts" in module._modules and module not in visual]
        self._mode = WatchingTopK(self._see)
        self._start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with swapping(self._model) as swaps, ExitStack() as stack:
            if self._layers:
                stack.enter_context(self._mode)
                swaps.hook(self._model.register_forward_pre_hook(self._start))
            for layer in self._layers:
                experts = layer.get_submodule("experts")
                swaps.hook(experts.register_forward_pre_hook(partial(self._reach_experts, layer)))
                for part in (layer, *(child for child in layer.children() if child is not experts)):
                    swaps.hook(part.register_forward_pre_hook(self._enter))
                    swaps.hook(part.register_forward_hook(self._leave))
            yield

    def mixture(self) -> Mixture:
        if not self._layers:
            return NO_MIXTURE
        if [layer for layer, *_ in self._found] != self._layers:
            return Mixture(obstacle="its layers of experts do not each run once for all tokens")
        in_blocks = {module for block in repeated_blocks(self._model) for module in block.modules()}
        routers, sizes, gives_probabilities = [], set(), True
        for _, router, call in self._found:
            if call is None or router not in in_blocks:
                return Mixture(obstacle="its routers do not choose by one `topk` over the experts' scores")
            routers.append(Router(self._names[router], call.number))
            sizes.add((call.scores.shape[-1], call.chosen.shape[-1]))
            gives_probabilities &= call.activated is not None or router in self._ranking_logits
        if len(sizes) > 1:
            return Mixture(obstacle="its layers differ in how many experts they have or choose")
        return Mixture(tuple(routers), *sizes.pop(), gives_probabilities=gives_probabilities)

    def _start(self, *ignored: Any) -> None:
        self._inside: dict[nn.Module, int] = {}  # the modules that are running, and each one's calls of `topk` so far
        self._latest: tuple[nn.Module, TopK] | None = None
        self._found: list[tuple[nn.Module, nn.Module, TopK | None]] = []  # layer, router, choice
        self._ranking_logits: set[nn.Module] = set()

    def _enter(self, module: nn.Module, args: tuple) -> None:
        self._inside[module] = 0
        self._mode.start_again()

    def _see(self, call: TopK) -> None:
        for module, count in self._inside.items():  # the innermost is last
            self._latest = module, replace(call, number=count)
            self._inside[module] += 1

    def _leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        del self._inside[module]
        if self._latest is not None and self._latest[0] is module and isinstance(output, tuple):
            scores = self._latest[1].scores
            if any(part is scores for part in output):  # transformers' routers return their logits
                self._ranking_logits.add(module)

    def _reach_experts(self, layer: nn.Module, experts: nn.Module, args: tuple) -> None:
        router, call = self._latest or (layer, None)
        self._latest = None
        is_own = router is layer or router in set(layer.children())
        self._found.append((layer, router, call if call and is_own and self._is_choice(call, args) else None))

    def _is_choice(self, call: TopK, experts_args: tuple) -> bool:
        """Whether the call ranked all experts for each token, and the experts got nothing but its result."""
        shape = call.scores.shape
        if shape[:-1].numel() != self._tokens or call.chosen.shape[:-1] != shape[:-1]:
            return False
        if call.number and not call.is_limited:  # an earlier call has acted on the scores in some other way
            return False
        given = [x for x in experts_args if isinstance(x, Tensor) and not x.is_floating_point()]
        return all(torch.equal(x.flatten().long(), call.chosen.flatten()) for x in given)
