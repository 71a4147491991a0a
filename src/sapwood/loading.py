"""From a name, a folder or a model object to a policy."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from sapwood.distributed import world_size
from sapwood.models.adapters import adapted
from sapwood.models.layouts import check_layout
from sapwood.models.sources import Source, find_source, read_companions, read_model
from sapwood.parallel import deferred
from sapwood.policies.base import DTYPES, Policy, vision_tower
from sapwood.policies.language import VALUE_HEAD_FILE, LanguagePolicy


def load_policy(
    model: Any,
    *,
    precision: str = "auto",
    layout: str = "auto",
    device: str | torch.device = "auto",
    lora: Any = None,
    value_head: bool = False,
    actions: Any = None,
    trainable: bool | Callable[[str], bool] = True,
    freeze_vision: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    activation_checkpointing: bool = False,
) -> Policy:
    """A policy from a hub name, a folder or a model object, which is then trained in place.

    `lora` is a `peft.LoraConfig`; a model that comes with an adapter goes on training that. `trainable` is False for
    a frozen policy, or picks the weights that learn by their names. `freeze_vision` freezes the vision tower.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("model", "actions")}
    if actions is None and isinstance(model, str | PathLike) and (Path(model) / "actions.json").exists():
        from sapwood.robots.loading import load_robot_policy

        return load_robot_policy(Path(model), **keywords)
    check_layout(layout)
    device = _device(device)
    precision = _precision(precision, device)
    if not (isinstance(trainable, bool) or callable(trainable)):
        raise ValueError(f"`trainable` takes True, False or a function of a weight's name, not {trainable!r}.")
    source, tokenizer, processor = None, None, None
    if isinstance(model, str | PathLike):
        source = find_source(model, revision, trust_remote_code)
        is_frozen = trainable is False or lora is not None or source.base() is not source
        # A new adapter is drawn in its base's dtype.
        with deferred.stored_dtypes() if world_size() > 1 and lora is None else nullcontext():
            model = read_model(source, DTYPES[precision] if is_frozen else torch.float32)
        tokenizer, processor = read_companions(source)
    elif not isinstance(model, nn.Module):
        raise ValueError(f"`model` takes a hub name, a folder or a transformers model, not a {type(model).__name__}.")
    if actions is None:
        _check_causal(model)
    model = adapted(model, lora)
    # transformers' own switch acts only in training mode, which sapwood leaves off.
    activation_checkpointing |= any(vars(module).get("gradient_checkpointing") for module in model.modules())
    _freeze(model, trainable, freeze_vision)
    if source is not None and world_size() > 1:
        deferred.leave_waiting(model, device)
    _cast(model, DTYPES[precision])
    deferred.move(model, device)
    settings: dict[str, Any] = {
        "layout": layout,
        "precision": precision,
        "tokenizer": tokenizer,
        "processor": processor,
    }
    if actions is not None:
        from sapwood.robots.loading import robot_policy

        policy = robot_policy(model, actions, source, activation_checkpointing=activation_checkpointing, **settings)
    else:
        policy = LanguagePolicy(model, activation_checkpointing=activation_checkpointing, **settings)
    if value_head:
        if not isinstance(policy, LanguagePolicy):
            raise ValueError(f"A {type(model).__name__} gives only logits, so it can have no `value_head`.")
        policy.value_head = _value_head(policy, source).to(device).requires_grad_(trainable is not False)
    return policy


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Pass 'auto', 'cpu', 'cuda' or 'cuda:N'.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {device!r}: torch sees {torch.cuda.device_count()} GPUs.")
    if chosen.type not in ("cpu", "meta", getattr(torch.accelerator.current_accelerator(True), "type", None)):
        raise ValueError(f"There is no device {device!r} on this machine. Pass 'auto' or 'cpu'.")
    return chosen


def _precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        # Emulated bf16 is several times slower than fp32.
        if device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
    if precision not in DTYPES:
        raise ValueError(f"Unknown precision {precision!r}. Choose from: auto, {', '.join(DTYPES)}.")
    return precision


def _check_causal(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(model, "config") or not hasattr(model, "get_output_embeddings"):
        raise ValueError(
            f"A {name} is not a transformers model. Only a robot policy, with `actions`, can be any module."
        )
    if model.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model. sapwood trains causal language models.")
    if model.get_output_embeddings() is None and not model.can_generate():
        raise ValueError(f"{name} has no language-model head. Load it with `AutoModelForCausalLM`.")


def _freeze(model: Any, trainable: bool | Callable[[str], bool], freeze_vision: bool) -> None:
    if freeze_vision:
        if (tower := vision_tower(model)) is None:
            raise ValueError(f"`freeze_vision` is set, but {type(model).__name__} has no vision tower.")
        tower.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if not (trainable(name) if callable(trainable) else trainable):
            parameter.requires_grad_(False)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Small updates vanish in half precision, so what learns is kept in fp32, as is what the model says must be."""
    delicate = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    delicate += (getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    delicate += ["lora_", "modules_to_save"]  # a frozen adapter then gives what the trained one gave
    for name, parameter in model.named_parameters():
        # float64 serves to check things, and stays unless half precision is asked for.
        if parameter.dtype in DTYPES.values() or (parameter.dtype == torch.float64 and dtype != torch.float32):
            is_wide = parameter.requires_grad or any(part in name for part in delicate)
            deferred.cast(parameter, torch.float32 if is_wide else dtype)


def _value_head(policy: LanguagePolicy, source: Source | None) -> nn.Linear:
    width = policy.traits.head.width
    if width is None:
        raise ValueError(f"{type(policy.model).__name__} can have no value head: its last hidden states are not known.")
    head = nn.utils.skip_init(nn.Linear, width, 1)
    if source is not None and (saved := source.file(VALUE_HEAD_FILE)):
        head.load_state_dict(load_file(saved))
    else:
        # Values start near 0, and the same on every rank.
        nn.init.normal_(head.weight, std=0.1 / math.sqrt(width), generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(head.bias)
    return head
