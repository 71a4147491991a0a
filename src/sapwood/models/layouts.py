"""What rules a layout out that a comparison on a few tokens cannot see: the configuration, and the model's masks."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from sapwood.models.attention import attention

LAYOUTS = ("tree", "packed", "rows")
# Our attention again, under a name for which transformers does build its masks, so that they can be read.
INSPECTED = "sapwood_inspected"

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
_PADDABLE_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding", "chunked_attention"}
_OWN_MASK = "its attention has a mask of its own making, or none"
_FLAGS = {
    "alibi": "it uses ALiBi, which counts positions along the pass",
    "attn_temperature_tuning": "its attention's temperature counts positions along the pass",
}
# Arguments that `attention` applies, or that models hand down with no meaning for it.
_UNDERSTOOD = {"sapwood_attend", "scaling", "sliding_window", "softcap", "s_aux"}
_UNDERSTOOD |= {"position_ids", "cache_position", "logits_to_keep"}
_FAR = 1 << 24

_log = logging.getLogger("sapwood")


class Obstacle(Exception):
    """Its text says why the model's rows cannot be packed or shared."""


def check_layout(asked: str) -> None:
    if asked not in (*LAYOUTS, "auto"):
        raise ValueError(f"Unknown layout {asked!r}. Choose from: auto, {', '.join(LAYOUTS)}.")


def choose_layout(model: Any, asked: str, obstacle: str | None) -> tuple[str, str]:
    """The layout, and why."""
    name = type(model).__name__
    if asked == "rows":
        return asked, "it was asked for"
    if obstacle is None:
        return "tree" if asked == "auto" else asked, "it gave the model's own results when it was loaded"
    if asked != "auto":
        raise ValueError(f"The layout {asked!r} would be wrong for {name}: {obstacle}. Use 'rows' or 'auto'.")
    _log.warning("sapwood runs %s with the slower layout 'rows', because %s.", name, obstacle)
    return "rows", obstacle


def check_configuration(model: Any) -> None:
    """Raises an Obstacle if the configuration shows one."""
    config = model.config.get_text_config()
    if others := _layer_kinds(config) - _PLAIN_LAYERS:
        raise Obstacle(f"it has {' and '.join(sorted(others))} layers")
    if getattr(model, "_is_stateful", False):
        raise Obstacle("it has recurrent layers")
    if rope := rope_by_length(model):
        raise Obstacle(f"its RoPE ({rope}) depends on the row's length")
    for name, reason in _FLAGS.items():
        if getattr(config, name, False):
            raise Obstacle(reason)


def _layer_kinds(config: Any) -> set[str]:
    names = ("layer_types", "layers_block_type", "block_types")
    return {str(kind) for name in names for kind in getattr(config, name, None) or ()}


def rope_by_length(model: Any) -> str | None:
    """The kind of RoPE, if it gives a token other angles in a longer row."""

    def kinds(settings: Any) -> Iterator[str]:
        for name, value in settings.items() if isinstance(settings, Mapping) else ():
            yield from [str(value)] if name in ("rope_type", "type") else kinds(value)

    found = kinds(vars(model.config.get_text_config()))
    return next((kind for kind in found if "dynamic" in kind or kind in ("longrope", "su")), None)


def rope_switch(model: Any) -> int | None:
    """The longest row that a RoPE which depends on the length leaves alone."""
    config, kind = model.config.get_text_config(), rope_by_length(model)
    if kind is None or "dynamic" in kind:
        return None if kind is None else config.max_position_embeddings
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    return settings.get("original_max_position_embeddings") or config.max_position_embeddings


def takes_padding(model: Any, obstacle: str | None) -> bool:
    """False where padding on the left may matter only in rows longer than a comparison's."""
    config = model.config.get_text_config()
    counts = rope_by_length(model) or getattr(config, "attn_temperature_tuning", False) or obstacle == _OWN_MASK
    return not counts and _layer_kinds(config) <= _PLAIN_LAYERS | _PADDABLE_LAYERS


def _mask_with_rule(*, mask_function: Callable[..., Tensor], **settings: Any) -> Tensor | None:
    mask = eager_mask(mask_function=mask_function, **settings)
    if mask is not None:
        vars(mask)["sapwood_rule"] = _Rule(mask_function, settings.get("local_size"), mask.shape[-1], mask.device)
    return mask


def _inspected(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
    if "sapwood_attend" not in given:
        raise Obstacle("it does not hand its forward arguments down to its attention")
    for name, setting in given.items():
        is_idle = setting is None or isinstance(setting, bool) or (name == "dropout" and setting == 0)
        if name not in _UNDERSTOOD and not is_idle:
            raise Obstacle(f"its attention takes `{name}`, which sapwood's does not apply")
    rule = getattr(attention_mask, "sapwood_rule", None)
    if rule is None:
        raise Obstacle(_OWN_MASK)
    if not rule.is_causal(given.get("sliding_window")):
        if rule.is_causal(rule.reach):
            raise Obstacle("its sliding window exists only in its mask")
        raise Obstacle("its mask is neither causal nor a sliding window")
    return attention(module, query, key, value, None, **given)


@dataclass(frozen=True)
class _Rule:
    """A mask as a function of two positions, which can be asked about rows of any length at no cost."""

    function: Callable[..., Tensor]
    reach: int | None  # the window or chunk that the mask was built with
    length: int  # of the row that it was built for
    device: torch.device

    def is_causal(self, window: int | None) -> bool:
        try:
            return self._agrees([5, _FAR // 2, _FAR - 3], window or _FAR, _NoLookups())
        except IndexError:  # it looks tokens up, as in "these belong to one image", so it knows only this row
            return window == self.reach and self._agrees([*range(self.length - 2)], window or _FAR, nullcontext())

    def _agrees(self, queries: list[int], window: int, guard: AbstractContextManager[Any]) -> bool:
        steps = [*range(-2, 9), *(1 << power for power in range(4, 24)), window - 1, window]
        query = torch.tensor(queries, device=self.device)[:, None]
        key, zero = (query - torch.tensor(steps, device=self.device)).clamp(min=0), query.new_zeros(())
        with guard:
            visible = self.function(zero, zero, query, key)
        return bool((visible == ((key <= query) & (query - key < window))).all())


class _NoLookups(TorchFunctionMode):
    """On a GPU, an index out of range would end the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__getitem__", "gather", "index_select", "take"):
            raise IndexError(func.__name__)
        return func(*args, **kwargs or {})


AttentionInterface.register(INSPECTED, _inspected)
AttentionMaskInterface.register(INSPECTED, _mask_with_rule)
