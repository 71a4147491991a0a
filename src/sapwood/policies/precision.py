"""Running a policy in fp32 for a moment, whatever its weights are kept in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from sapwood.models.swaps import replaced
from sapwood.policies.base import Policy


@contextmanager
def in_fp32(policy: Policy) -> Iterator[None]:
    """Half precision's noise is as large as the mistakes that a comparison looks for.

    Blocks are widened one at a time, as they run, so that no second copy of the model is held.
    """
    with ExitStack() as stack:
        stack.enter_context(replaced(policy, "precision", "fp32"))
        stack.enter_context(policy.autocast())
        if policy.device.type == "cuda":
            products = torch.backends.cuda.matmul
            stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
            products.fp32_precision = "ieee"
        if any(map(_is_half, policy.parameters())):
            inside = {module for block in policy.blocks() for module in block.modules()}
            stack.enter_context(_widened(module for module in policy.modules() if module not in inside))
            for block in policy.blocks():
                stack.enter_context(replaced(block, "forward", partial(_widely, block, block.forward)))
        yield


def _is_half(weight: torch.Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)


def _widely(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _widened(block.modules()):
        return forward(*args, **kwargs)


@contextmanager
def _widened(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            wide = dict(module._parameters)
            for name, weight in wide.items():
                if weight is not None and _is_half(weight):
                    wide[name] = nn.Parameter(weight.detach().float(), weight.requires_grad)
            stack.enter_context(replaced(module, "_parameters", wide))
        yield
