"""From a name, a folder or a model object to a policy."""

import math
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from sapwood.policies.base import DTYPES, Policy
from sapwood.policies.language import VALUE_HEAD_FILE, LanguagePolicy
from sapwood.policies.layouts import choose_layout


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
    revision: str | None = None,
    trust_remote_code: bool = False,
    activation_checkpointing: bool = False,
) -> Policy:
    """A policy from a hub name, a folder or a model object, which is then trained in place."""
    device = _device(device)
    precision = _precision(precision, device)
    tokenizer, source = None, model
    if isinstance(source, str | PathLike):
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_safetensors=True, **options)
        if not Path(source).is_dir() or (Path(source) / "tokenizer_config.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(source, **options)
    for name, parameter in model.named_parameters():
        if not (trainable(name) if callable(trainable) else trainable):
            parameter.requires_grad_(False)
        if parameter.is_floating_point() and parameter.dtype != torch.float64:
            # Small updates vanish in half precision, so what learns is kept in fp32.
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPES[precision])
    model.to(device)
    settings = {"precision": precision, "tokenizer": tokenizer, "activation_checkpointing": activation_checkpointing}
    if actions is not None:
        from sapwood.policies.robot import robot_policy

        return robot_policy(model, actions, layout=layout, **settings)
    with torch.autocast(device.type, DTYPES[precision], precision != "fp32"):
        policy = LanguagePolicy(model, layout=choose_layout(model, layout), **settings)
    if value_head:
        policy.value_head = _value_head(model, source).to(device).requires_grad_(trainable is not False)
    return policy


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return torch.device(device)


def _precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        # Emulated bf16 is several times slower than fp32.
        if device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
    if precision not in DTYPES:
        raise ValueError(f"Unknown precision {precision!r}. Choose from: auto, {', '.join(DTYPES)}.")
    return precision


def _value_head(model: Any, source: Any) -> nn.Linear:
    width = model.get_output_embeddings().in_features
    head = nn.utils.skip_init(nn.Linear, width, 1)
    if isinstance(source, str | PathLike) and (Path(source) / VALUE_HEAD_FILE).exists():
        head.load_state_dict(load_file(Path(source) / VALUE_HEAD_FILE))
    else:
        # Values start near 0, and the same on every rank.
        nn.init.normal_(head.weight, std=0.1 / math.sqrt(width), generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(head.bias)
    return head
