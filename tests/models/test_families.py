"""Model families, against the plain reference to a relative 2e-4 in fp32, and how their layout is chosen."""

import copy
import logging

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sapwood as sw
from tests.support.models import (
    assert_bf16_is_as_close_as_autocast,
    assert_matches_reference,
    random_rows,
    relative_error,
    tiny_learner,
    tiny_model,
)

MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 3}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
SHARING = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": MIXED | CAPS | {"attn_implementation": "eager"},
    "gemma3_text": MIXED | {"final_logit_softcapping": 1.5},
    "phi3": {"sliding_window": 6, "partial_rotary_factor": 0.5},
    "granite": {"logits_scaling": 8.0, "attention_multiplier": 0.7, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.125, "use_qk_norm": True},
    "gemma4_text": {"sliding_window": 5, "layer_types": MIXED["layer_types"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
    | {"vocab_size_per_layer_input": 37},
    "olmo2": {},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": MIXED | EXPERTS,
    "phimoe": EXPERTS,
}
# Each limit is beyond the load-time comparison's eight tokens, and within the test's rows.
APART = {
    "mamba": ("mamba", {"state_size": 4}, "layers"),
    "jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}, "recurrent layers"),
    "bloom": ("bloom", {}, "attention"),
    "llama4": ("llama4_text", {"attention_chunk_size": 12, "intermediate_size_mlp": 48} | EXPERTS, "chunked"),
    "phimoe": ("phimoe", EXPERTS | {"sliding_window": 12}, "window exists only in its mask"),
    "dynamic": ("llama", DYNAMIC | {"max_position_embeddings": 16}, "RoPE"),
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, "RoPE"),
}
LOSS = sw.losses.PPO(dual_clip=3.0) - 0.1 * sw.losses.Entropy()
PROMPTS = [[1, 5, 6, 7], [4], [1, 5, 9, 9], [1, 5, 6, 7, 8, 8, 3]]


def make(family, settings):
    return tiny_model(family, **copy.deepcopy(settings))


def assert_exact(policy):
    batch = sw.Rollouts.from_rows(random_rows(3, 9, 24))
    assert max(len(row["prompt"] + row["response"]) for row in batch) > 24
    for max_tokens in (4096, 20):
        assert_matches_reference(sw.Learner(policy, max_tokens=max_tokens), batch, LOSS, tolerance=2e-4)
    samples = sw.sample(policy, PROMPTS, n=2, max_new_tokens=8, temperature=1.4, seed=0, stop=range(3, 7))
    for row, want in zip(samples, sw.reference.score(policy.model, samples), strict=True):
        assert row["rollout_log_probs"] == pytest.approx(want["log_probs"].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", SHARING)
def test_families_that_share(family):
    policy = sw.load_policy(make(family, SHARING[family]), precision="fp32")
    assert (policy.layout, policy.traits.head.path, policy.traits.holds) == ("tree", "fused", True)
    assert_exact(policy)


@pytest.mark.parametrize("family", SHARING)
def test_families_in_bf16(family):
    settings = SHARING[family] | {"initializer_range": 0.05}
    if any("experts" in name for name in settings):  # with every expert chosen, rounding changes no route
        settings |= {"num_experts" if family == "qwen3_moe" else "num_local_experts": 2}
    assert_bf16_is_as_close_as_autocast(make(family, settings), max_tokens=4096)


@pytest.mark.parametrize("name", APART)
def test_families_that_cannot_share(name, caplog):
    family, settings, reason = APART[name]
    with caplog.at_level(logging.WARNING, "sapwood"):
        policy = sw.load_policy(make(family, settings), precision="fp32")
    assert policy.layout == "rows" and reason in policy.layout_reason
    (line,) = (record.getMessage() for record in caplog.records if record.name == "sapwood")
    assert policy.layout_reason in line and "\n" not in line
    assert policy.traits.cache != "none"
    assert_exact(policy)
    for layout in ("tree", "packed"):
        with pytest.raises(ValueError, match=reason):
            sw.load_policy(policy.model, layout=layout)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phimoe", EXPERTS | {"sliding_window": 4096}),
        ("llama4_text", {"layer_types": ["full_attention"] * 2, "intermediate_size_mlp": 48} | EXPERTS),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", DYNAMIC),
    ],
)
def test_what_starts_at_thousands_of_tokens_is_seen(family, settings):
    assert sw.load_policy(make(family, settings | {"max_position_embeddings": 32768})).layout == "rows"


@pytest.mark.parametrize(
    ("name", "passes"), [("mamba", 1), ("jamba", 1), ("bloom", 1), ("phimoe", 1), ("dynamic", 4), ("longrope", 4)]
)
def test_rows_of_unequal_length_share_a_pass_unless_their_length_counts(name, passes):
    policy = sw.load_policy(make(*APART[name][:2]), precision="fp32")
    batch = sw.Rollouts.from_rows({"prompt": [n], "response": list(range(n))} for n in (9, 21, 14, 18))
    assert len(policy.plan(batch, np.arange(4), 4096, hold=True)) == passes
    assert_matches_reference(sw.Learner(policy), batch, sw.losses.SFT())


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 0.01 * x.mean(1, keepdim=True), lambda x: x * (1 + 0.01 * x.shape[1])],
    ids=["later tokens", "the row's length"],
)
def test_rows_are_not_padded_for_a_model_that_sees_what_follows(change):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, x: change(x))
    policy = sw.load_policy(model, precision="fp32")
    assert (policy.layout, policy.traits.side_by_side, policy.traits.pads) == ("rows", True, False)
    assert_matches_reference(sw.Learner(policy), sw.Rollouts.from_rows(random_rows(3)), LOSS)


def test_dynamic_rope_forgets_longer_rows():
    model = make(*APART["dynamic"][:2])
    rows = [{"prompt": [1], "response": (np.arange(length) % 30).tolist()} for length in (60, 20)]
    alone = copy.deepcopy(model)(torch.tensor([[1, *rows[1]["response"]]])).logits[0, :-1].log_softmax(-1)
    got = tiny_learner(model).score(sw.Rollouts.from_rows(rows)).log_probs[1]
    torch.testing.assert_close(got, alone[range(20), rows[1]["response"]])


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_sampling_across_a_rope_switch_follows_the_plain_model(name):
    model = make(APART[name][0], APART[name][1] | {"eos_token_id": None})
    batch = sw.sample(sw.load_policy(model, precision="fp32"), [[1] * 14, [3] * 18], n=2, max_new_tokens=6, seed=0)
    for row in batch:
        steps = [torch.tensor([row["prompt"] + row["response"][:at]]) for at in range(6)]
        logits = torch.stack([copy.deepcopy(model)(ids).logits[0, -1] for ids in steps])
        want = logits.log_softmax(-1)[range(6), row["response"]]
        assert row["rollout_log_probs"] == pytest.approx(want.tolist(), abs=1e-4)


def mixing(model):
    """A layer that no configuration tells of: a little of each token's neighbour in the pass."""
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + 0.003 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def counting(model):
    """Positions that come from the place in the pass."""
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, named: (args[:1], {"position_ids": torch.arange(args[0].shape[1])[None]}), with_kwargs=True
    )


def stretching(model):
    """A RoPE that changes when any token of the pass stands far out."""
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, named: (args, {"position_ids": (at := named["position_ids"]) * (1 + (at.max() > 300))}),
        with_kwargs=True,
    )


def selecting(model):
    """An argument that only some attention functions know."""
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"chunk": 4096}), with_kwargs=True
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("change", [mixing, counting, stretching, selecting, None])
def test_the_comparison_sees_what_the_configuration_does_not(change, precision):
    model = tiny_model(initializer_range=0.02)
    if change is not None:
        change(model)
    policy = sw.load_policy(model, precision=precision, trainable=False)
    assert policy.layout == ("rows" if change else "tree")


@pytest.mark.parametrize("family", ["gemma2", "cohere", "qwen3_moe", "gpt_oss", "gpt2"])
def test_half_precision_changes_no_finding(family):
    model = make(family, SHARING[family])
    want = sw.load_policy(copy.deepcopy(model), precision="fp32").traits
    assert sw.load_policy(model, precision="bf16", trainable=False).traits == want


def test_a_layer_that_runs_twice_holds_no_prefix():
    model = tiny_model()
    model.model.layers[1] = model.model.layers[0]
    policy = sw.load_policy(model, precision="fp32")
    assert (policy.layout, policy.traits.holds) == ("tree", False)
    assert_exact(policy)


@pytest.mark.parametrize("family", ["qwen3_moe", "mamba"])
def test_loading_and_running_leave_the_model_and_the_generator_alone(family):
    def state(model):
        return [(sorted(vars(m)), m.training, len(m._forward_pre_hooks)) for m in model.modules()], vars(model.config)

    model = make(family, SHARING.get(family, {})).train()
    model(torch.tensor([[1, 2]]))
    before, generator = copy.deepcopy(state(model)), torch.get_rng_state()
    learner = tiny_learner(model)
    learner.forward_backward(sw.sample(learner.policy, PROMPTS, max_new_tokens=3, seed=0), sw.losses.SFT())
    assert state(model) == before and torch.equal(torch.get_rng_state(), generator)


def test_no_balancing_loss_is_added_and_a_configuration_that_asks_is_told(caplog):
    asking = make("qwen3_moe", SHARING["qwen3_moe"] | {"output_router_logits": True, "router_aux_loss_coef": 1.0})
    gradients = []
    for model in (make("qwen3_moe", SHARING["qwen3_moe"]), asking):
        learner = tiny_learner(model)
        learner.forward_backward(sw.Rollouts.from_rows(random_rows(0)), LOSS)
        gradients.append(learner.gradients())
        assert ("balancing loss" in caplog.text) == (model is asking)
    assert relative_error(*gradients) == 0


def test_a_row_beyond_learned_positions_is_refused():
    learner = tiny_learner(tiny_model("gpt2", max_position_embeddings=16))
    assert len(learner.score(sw.Rollouts.from_rows([{"prompt": [1] * 8, "response": [3] * 8}])).log_probs[0]) == 8
    with pytest.raises(ValueError, match=r"Row 0.*17 tokens.*16 positions"):
        learner.score(sw.Rollouts.from_rows([{"prompt": [1] * 8, "response": [3] * 9}]))
    with pytest.raises(ValueError, match=r"Row 1.*max_new_tokens"):
        sw.sample(learner.policy, [[1], [1] * 8], max_new_tokens=9)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (lambda: "./nowhere", {}, "no folder"),
        (lambda: 3, {}, "hub name"),
        (lambda: torch.nn.Linear(1, 1), {}, "not a transformers model"),
        (lambda: tiny_model().model, {}, "no language-model head"),
        (tiny_model, {"layout": "trie"}, "layout"),
        (tiny_model, {"precision": "fp8"}, "precision"),
        (tiny_model, {"device": "gpu"}, "device"),
        (tiny_model, {"lora": {"r": 4}}, "LoraConfig"),
        (tiny_model, {"trainable": ["lm_head"]}, "trainable"),
        (tiny_model, {"freeze_vision": True}, "no vision tower"),
    ],
)
def test_mistakes_in_loading_are_named(model, settings, message):
    with pytest.raises(ValueError, match=message):
        sw.load_policy(model(), **settings)


def test_a_folder_with_no_causal_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds no model"):
        sw.load_policy(tmp_path)
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a causal language model"):
        sw.load_policy(tmp_path)


def test_tied_embeddings_are_one_weight_throughout(tmp_path):
    learner = tiny_learner(
        tiny_model(tie_word_embeddings=True), value_head=True, optimizer=lambda named: torch.optim.SGD(named, lr=0.1)
    )
    batch = sw.Rollouts.from_rows(random_rows(2))
    assert_matches_reference(learner, batch, LOSS + sw.losses.Value())
    gradients = learner.gradients()
    assert "lm_head.weight" not in gradients
    norm = torch.cat([x.flatten() for x in gradients.values()]).norm().item()
    assert learner.optim_step()["grad_norm"] == pytest.approx(norm, rel=1e-5)
    learner.export(tmp_path / "model")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    again, before = tiny_learner(tmp_path / "model", value_head=True).score(batch), learner.score(batch)
    torch.testing.assert_close(vars(again.padded()), vars(before.padded()))
