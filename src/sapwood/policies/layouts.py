"""What rules a layout out that a comparison on a few tokens cannot see: the configuration, and the model's masks."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from sapwood.policies.attention import attention

LAYOUTS = ("tree", "packed", "rows")
# Our attention again, under a name for which transformers does build its masks, so that they can be read.
INSPECTED = "sapwood_inspected"

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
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
    names = ("layer_types", "layers_block_type", "block_types")
    if others := {str(kind) for name in names for kind in getattr(config, name, None) or ()} - _PLAIN_LAYERS:
        raise Obstacle(f"it has {' and '.join(sorted(others))} layers")
    if getattr(model, "_is_stateful", False):
        raise Obstacle("it has recurrent layers")
    if rope := rope_by_length(model):
        raise Obstacle(f"its RoPE ({rope}) depends on the row's length")
    for name, reason in _FLAGS.items():
        if getattr(config, name, False):
            raise Obstacle(reason)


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


def _mask_with_rule(*, mask_function: Callable[..., Tensor], **settings: Any) -> Tensor | None:
    mask = eager_mask(mask_function=mask_function, **settings)
    if mask is not None:
        vars(mask)["sapwood_rule"] = mask_function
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
        raise Obstacle("its attention has a mask of its own making, or none")
    if not _is_causal_window(rule, given.get("sliding_window"), query.device):
        if _is_causal_window(rule, getattr(getattr(module, "config", None), "sliding_window", None), query.device):
            raise Obstacle("its sliding window exists only in its mask")
        raise Obstacle("its mask is neither causal nor the sliding window that its attention names")
    return attention(module, query, key, value, None, **given)


def _is_causal_window(rule: Callable[..., Tensor], window: int | None, device: torch.device) -> bool:
    """A mask's rule is a function of two positions, so it can be asked about rows of any length at no cost."""
    window = _FAR if window is None else window
    steps = [*range(-2, 9), *(1 << power for power in range(4, 24)), window - 1, window]
    query = torch.tensor([5, _FAR // 2, _FAR - 3], device=device)[:, None]
    key = (query - torch.tensor(steps, device=device)).clamp(min=0)
    zero = query.new_zeros(())
    return bool((rule(zero, zero, query, key) == ((key <= query) & (query - key < window))).all())


AttentionInterface.register(INSPECTED, _inspected)
AttentionMaskInterface.register(INSPECTED, _mask_with_rule)
