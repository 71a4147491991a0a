"""The optimiser that the `[optim]` section names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from sapwood.config.project import Project, check_options, construct
from sapwood.config.schema import Optim
from sapwood.distributed.access import is_sharded
from sapwood.errors import require

#: From the trainable (name, parameter) pairs and the learning rate.
OptimizerFactory = Callable[[list[tuple[str, torch.nn.Parameter]], float], Optimizer]

_NAMED = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}
_IN_8_BITS = {torch.optim.AdamW: "AdamW8bit", torch.optim.Adam: "Adam8bit"}
_OWN_KEYS = ("lr", "betas", "eps", "weight_decay")


def build_optimizer(settings: Optim, project: Project) -> OptimizerFactory:
    """It checks the keys at once, so that a mistake in them shows before the model loads."""
    kind = project.load(settings.name, "optim.name", _NAMED)
    if not callable(kind):
        raise ValueError(f"`optim.name` must be an optimiser's class, or a function that makes one, not {kind!r:.60}.")
    is_adam = kind in list(_IN_8_BITS)
    if settings.quantize:
        if not is_adam:
            raise ValueError('`optim.quantize` works with `optim.name = "adamw"` or `"adam"`.')
        kind = getattr(require("bitsandbytes", "quantize", "`optim.quantize`").optim, _IN_8_BITS[kind])
    options = _options(settings, kind)
    if is_adam and not settings.quantize and "foreach" not in options:
        options.setdefault("fused", True)

    def make(parameters: list[tuple[str, torch.nn.Parameter]], rate: float) -> Optimizer:
        if kind is torch.optim.Adafactor and any(is_sharded(parameter) for _, parameter in parameters):
            raise ValueError("torch's Adafactor cannot step sharded or offloaded weights. Choose another `optim.name`.")
        optimizer = construct(partial(kind, parameters), options | {"lr": rate}, "optim")
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"`optim.name` must give a `torch.optim.Optimizer`, not {optimizer!r:.60}.")
        return optimizer

    return make


def _options(settings: Optim, kind: Callable[..., Any]) -> dict[str, Any]:
    """All but the rate. `betas` and `eps` keep the optimiser's own defaults unless they are set."""
    for key in settings.options.keys() & _OWN_KEYS:
        raise ValueError(f"`optim.options.{key}` has a key of its own: `optim.{key}`.")
    check_options(kind, settings.options, "optim.options", given=1)
    parameters = inspect.signature(kind).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {"lr", *settings.model_fields_set.intersection(_OWN_KEYS)}
    for key in sorted(given - parameters.keys()) if not takes_all else ():
        raise ValueError(f"The optimiser that `optim.name` names takes no `{key}`, so it cannot follow `optim.{key}`.")
    given |= {"weight_decay"} & parameters.keys()  # torch's AdamW would decay by default
    return settings.model_dump(include=given - {"lr"}) | settings.options
