"""Tiny mixtures of experts, and rows with routes."""

import zlib

import numpy as np

from tests.support.models import tiny_model

EXPERTS, K, LAYERS = 8, 2, 2
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_DEEPSEEK = _LATENT | {
    "num_hidden_layers": LAYERS + 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": EXPERTS, "sliding_window": 4},
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
}


def tiny_mixture(family="qwen3_moe", **settings):
    return tiny_model(family, num_experts_per_tok=K, **FAMILIES[family] | settings)


def with_routes(rows, seed=0, layers=LAYERS, experts=EXPERTS, k=K):
    """Most rows get random routes. Rows with the same tokens mostly agree, in any order; a few routes are unknown."""
    rng = np.random.default_rng(seed)

    def routes(row):
        tokens = row["prompt"] + row["response"]
        found = np.zeros((len(tokens) - 1, layers, k), int)
        for position in range(len(found)):
            shared = np.random.default_rng(zlib.crc32(repr(tokens[: position + 1]).encode()))
            for layer in range(layers):
                source = rng if rng.random() < 0.02 else shared
                found[position, layer] = rng.permutation(source.permutation(experts)[:k])
                if rng.random() < 0.01:
                    found[position, layer] = -1
        return found

    return [row | {"routed_experts": routes(row)} if rng.random() < 0.85 else row for row in rows]
