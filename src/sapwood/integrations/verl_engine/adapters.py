"""What verl asks of a policy with LoRA."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils.fsdp_utils import replace_lora_wrapper

from sapwood.integrations.verl_engine.models import lora_config, model_folder, stored_weights
from sapwood.policies import Policy


@contextmanager
def disabled(policy: Policy) -> Iterator[None]:
    """For the block, the policy is its base model, which verl takes as the reference."""
    _enable(policy, False)
    try:
        yield
    finally:
        _enable(policy, True)


def _enable(policy: Policy, enabled: bool) -> None:
    learns = {parameter: parameter.requires_grad for parameter in policy.parameters()}
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    for module in policy.model.modules():
        if isinstance(module, kinds):
            module.enable_adapters(enabled)
    # peft also freezes and thaws the adapter. FSDP2 notes which weights learn only once, at their first pass.
    for parameter, flag in learns.items():
        parameter.requires_grad_(flag)


def adapter_weights(policy: Policy, device: Any) -> Iterator[tuple[str, Tensor]]:
    """Whole, and named as in peft's files. Every rank must go through all of it."""
    (adapter,) = policy.model.peft_config
    weights = peft.get_peft_model_state_dict(policy.model, adapter_name=adapter, save_embedding_layers=False)
    for name, weight in weights.items():
        weight = weight.detach().to(device, copy=True)
        yield f"base_model.model.{name}", weight.full_tensor() if isinstance(weight, DTensor) else weight


def base_weights(policy: Policy, config: Any) -> Iterator[tuple[str, Tensor]]:
    """For a vLLM that started on random weights. The base never changes, so it comes straight from its files."""
    is_tied = config.share_embeddings_and_output_weights
    for name, weight in stored_weights(model_folder(config)):
        if not (is_tied and name.endswith("lm_head.weight")):
            yield replace_lora_wrapper(name, lora_config(policy)), weight
