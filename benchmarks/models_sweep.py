"""Every causal architecture in the installed transformers, built tiny and compared with the plain reference.

    python benchmarks/models_sweep.py results.jsonl            # goes on where it stopped
    python benchmarks/models_sweep.py results.jsonl llama gpt2 # these again
    python benchmarks/models_sweep.py results.jsonl --table    # for docs/supported-models.md

Windows, chunks and top-k limits are 12 tokens: longer than the load-time comparison's rows, and shorter than these.
It exits non-zero if any architecture gives a wrong gradient or sampler.
"""

import argparse
import contextlib
import copy
import json
import logging
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import sapwood as sw

VOCABULARY, LAYERS, WINDOW, MOST_PARAMETERS, LIMIT = 97, 4, 12, 20_000_000, 2e-4
LOSS = sw.losses.REINFORCE() - 0.1 * sw.losses.Entropy()
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth"
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size text_vocab_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim out_hidden_size "
    "attention_hidden_size lru_width embedding_dim input_embedding_size output_embedding_size hidden_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size moe_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size mlp_dim "
    "shared_experts_intermediate_size mlp_only_intermediate_size feed_forward_size encoder_hash_byte_group_vocab",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads zero_expert_num "
    "num_decoder_attention_heads swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "experts_per_token linear_num_key_heads index_n_heads num_global_key_value_heads swa_num_key_value_heads o_groups",
    1: "n_group num_expert_group n_shared_experts topk_group first_k_dense_replace n_groups "
    "mamba_n_groups mamba_ngroups",
    0: "num_kv_shared_layers",
    16: "head_dim d_head kv_channels global_head_dim kv_lora_rank q_lora_rank o_lora_rank v_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim "
    "hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size chunk_size mamba_chunk_size",
    128: "mamba_d_ssm",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size index_topk keep_window_size "
    "floor_scale local_attention_window_len sliding_window_size local_attention",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= dict.fromkeys(DEPTHS.split(), LAYERS)
# Tried in turn until the plain model runs. None keeps the architecture's own value.
VARIANTS = [
    {},
    {"num_key_value_heads": 4, "head_dim": None, "qk_head_dim": 16},
    {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16},
    {"num_heads": 8, "head_dim": 16},
    {name: None for name in SMALL if "head_dim" in name},
    {name: None for name in SMALL if "head_dim" in name} | {"hidden_size": 256, "num_attention_heads": 2},
    {name: None for name in SMALL if "head_dim" in name}
    | {"hidden_size": 256, "num_attention_heads": 2, "vocab_size": None},
    {"vocab_size": None},
]

ROPE = {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": WINDOW}
# Where an architecture's defaults do not run, or leave out a kind of layer that its checkpoints have.
OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "dots3_note_text": {"per_layer_config": None},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 90, "<image>": 91}},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2, "ngram_vocab_size_base": 100, "ple_embed_dim": 64},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(default, variant):
    """Arguments that make this configuration small, and keep one layer of each of its kinds."""
    own = default.to_dict()
    depth = next((own[name] for name in DEPTHS.split() if isinstance(own.get(name), int)), None)
    sizes = {name: size for name, size in (SMALL | variant).items() if size is not None}
    settings = {}
    for name, value in own.items():
        is_unset = value is None and ("expert" in name or name in ("num_key_value_heads", "head_dim"))
        if isinstance(part := vars(default).get(name), transformers.PreTrainedConfig):
            settings[name] = tiny_settings(part, variant) | {"model_type": part.model_type}
        elif name in sizes and (is_unset or (type(value) is int and value > 0)):
            settings[name] = sizes[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = [sizes[name]] if name in sizes else list({str(kind): kind for kind in value}.values())
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif name.endswith(("_token_id", "_token_index")) and "vocab_size" in sizes and value is not None:
            settings[name] = VOCABULARY - 1 - len(name) % 7 if np.max(value) >= VOCABULARY else value
        elif name == "is_decoder":
            settings[name] = True
    return settings | copy.deepcopy(OWN_SETTINGS.get(default.model_type, {}))


def build(family, kind):
    failure = None
    for variant in VARIANTS:
        try:
            default = transformers.AutoConfig.for_model(family)
            config = type(default)(**tiny_settings(default, variant))
            with torch.device("meta"):
                count = kind.from_config(copy.deepcopy(config)).num_parameters()
            if count > MOST_PARAMETERS:
                raise MemoryError(f"{count} parameters")
            torch.manual_seed(0)
            model = kind.from_config(config, dtype=torch.float32).eval()
            with torch.no_grad():
                for weight in model.parameters():  # gates that start at 0 would hide whole layers
                    weight += 0.05 * torch.randn_like(weight)
            return model, plain(model, forest())
        except Exception as error:
            failure = failure or error
    raise failure


def forest():
    rng = np.random.default_rng(0)
    system, *questions = (rng.integers(5, 80, size).tolist() for size in (17, 6, 9))
    rows = [
        {"prompt": system + question, "response": rng.integers(5, 80, size).tolist(), "advantages": rng.normal()}
        for question in questions
        for size in (14, 14, 3)
    ]
    return sw.Rollouts.from_rows([*rows, {"prompt": [7], "response": system, "advantages": 1.0}])


def plain(model, batch):
    sw.reference.loss(model, batch, LOSS)[0].backward()
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
    model.zero_grad()
    if not all(x.isfinite().all() for x in gradients.values()):
        raise FloatingPointError("the plain gradient is not finite")
    return gradients


@torch.no_grad()
def ignores_the_future(model, batch):
    """If the plain model gives a prefix other logits than it has in its row, no sampler can match the learner."""
    for row in batch:
        ids = torch.tensor([row["prompt"] + row["response"]])
        whole = model(input_ids=ids, use_cache=False).logits
        for stop in range(len(row["prompt"]), ids.shape[1]):
            if not torch.allclose(model(input_ids=ids[:, :stop], use_cache=False).logits, whole[:, :stop], atol=1e-4):
                return False
    return True


def compare(model, want):
    policy = sw.load_policy(model, precision="fp32", device="cpu")
    errors = []
    for max_tokens in (4096, 45):
        learner = sw.Learner(policy, max_tokens=max_tokens)
        learner.forward_backward(forest(), LOSS)
        pairs = [(x, want[name]) for name, x in learner.gradients().items()]
        errors.append(float(sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)))
        policy.zero_grad()
    batch = sw.sample(policy, forest()["prompt"][2:], n=2, max_new_tokens=6, seed=0, stop=range(20, 30))
    gap = float(np.abs(torch.cat(learner.score(batch).log_probs).numpy() - batch.flat("rollout_log_probs")).max())
    is_causal = gap <= 1e-3 or ignores_the_future(model, batch)
    error = float(np.max(errors)) ** 0.5
    return {
        "outcome": policy.layout if error <= LIMIT and (gap <= 1e-3 or not is_causal) else "WRONG",
        "reason": policy.layout_reason,
        "gradient_error": error,
        "sampler_gap": gap,
        "causal": is_causal,
        "traits": repr(policy.traits),
    }


def examine(family, kind):
    try:
        model, want = build(family, kind)
    except Exception as error:
        return {"outcome": "not built", "reason": f"{type(error).__name__}: {error}"[:200]}
    try:
        return compare(model, want)
    except Exception as error:
        return {"outcome": "error", "reason": f"{type(error).__name__}: {error}"[:300]}


def table(results):
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        reason = result["reason"].split(" (")[0] if result["outcome"] in ("rows", "error") else ""
        groups[result["outcome"], reason].append(name + ("" if result.get("causal", True) else "\\*"))
    lines = ["| Layout | Because | Architectures |", "|---|---|---|"]
    for (outcome, reason), names in sorted(groups.items(), key=lambda item: (item[0][0], len(item[1])), reverse=True):
        lines.append(f"| {outcome} ({len(names)}) | {reason} | {', '.join(names)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--table", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # As `load_policy` chooses: with the vision tower where there is one.
    kinds = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    seeing = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kinds |= {name: transformers.AutoModelForImageTextToText for name in kinds if name in seeing}
    results = {}
    with contextlib.suppress(FileNotFoundError):
        results = {(result := json.loads(line))["name"]: result for line in arguments.results.read_text().splitlines()}
    for name in arguments.families or ([] if arguments.table else [name for name in kinds if name not in results]):
        results[name] = {"name": name} | examine(name, kinds.get(name, transformers.AutoModelForImageTextToText))
        with arguments.results.open("a") as file:
            print(json.dumps(results[name]), file=file)
        print(name, results[name]["outcome"], flush=True)
    if arguments.table:
        print(table(results))
    print(f"Largest gradient error: {max(result.get('gradient_error', 0) for result in results.values()):.1e}")
    sys.exit(any(result["outcome"] == "WRONG" for result in results.values()))


if __name__ == "__main__":
    main()
