"""Tiny models with recurrent or convolution layers."""

import copy

import torch

from tests.support.models import tiny_model

_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _LINEAR | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_SCAN = {"n_groups": 2, "chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS,
    "olmo_hybrid": _DELTA,
    "kimi_linear": _LINEAR
    | _EXPERTS
    | {"linear_num_heads": 2, "linear_head_dim": 8, "num_experts_per_token": 2, "num_key_value_heads": 4}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": _SCAN
    | {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8},
    "granitemoehybrid": _LINEAR | _MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.8},
    "mamba2": _SCAN | {"num_heads": 8, "state_size": 8, "time_step_limit": (0.05, 0.9)},
}


def tiny_hybrid(family="qwen3_5_text", **settings):
    return with_long_memory(tiny_model(family, **copy.deepcopy(HYBRIDS[family]) | settings))


@torch.no_grad()
def with_long_memory(model):
    """As they are initialised, most states fade within a token or two, which would hide a wrong one."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, -1)
        elif name.endswith("dt_bias"):
            parameter.normal_()
    return model
