"""Output heads of every kind, LoRA, the reference policy, and half precision."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlamaForCausalLM

import sapwood as sw
from tests.support.models import (
    assert_matches_reference,
    random_rows,
    reference_result,
    relative_error,
    tiny_learner,
    tiny_model,
)
from tests.support.vision import image_rows, tiny_vlm

BATCH = sw.Rollouts.from_rows(random_rows(5, 8, 14))
LOSS = sw.losses.PPO() - 0.1 * sw.losses.Entropy()
TWO_TOKENS = {"vocab_size": 2, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}


def lora(*targets, **settings):
    settings = {"r": 4, "lora_alpha": 12, "init_lora_weights": False} | settings
    return peft.LoraConfig(target_modules=list(targets) or "all-linear", **settings)


def sgd(named):
    return torch.optim.SGD(named, lr=0.5)


def with_raw_logits(model, logits):
    """Makes the output layer give these after the prompt [0]."""
    hidden = model.base_model(torch.tensor([[0]])).last_hidden_state[0, 0].detach()
    model.lm_head.weight.data = torch.tensor(logits)[:, None] * hidden / hidden.square().sum()
    return model


def log_prob(policy, label, temperature=1.0):
    batch = sw.Rollouts.from_rows([{"prompt": [0], "response": [label], "temperature": temperature}])
    return sw.Learner(policy).score(batch).log_probs[0].item()


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_the_soft_cap_comes_before_the_temperature(layout):
    model = with_raw_logits(tiny_model("gemma2", final_logit_softcapping=30.0, **TWO_TOKENS), [60.0, 30.0])
    policy = sw.load_policy(model, precision="fp32", layout=layout)
    assert (log_prob(policy, 1), log_prob(policy, 1, 2.0)) == pytest.approx((-6.0753, -3.0834), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"), [("cohere", {"logit_scale": 0.125}), ("granite", {"logits_scaling": 8})]
)
def test_scaled_logits(family, settings):
    policy = sw.load_policy(with_raw_logits(tiny_model(family, **settings, **TWO_TOKENS), [8.0, 0.0]), precision="fp32")
    assert policy.traits.head.path == "fused" and log_prob(policy, 1) == pytest.approx(-1.3133, abs=1e-4)


class Bent(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = self.bend(output.logits, inputs["input_ids"])
        return output


class Sine(Bent):
    def bend(self, logits, ids):
        return logits + logits.sin()


class Gained(Bent):
    """Its gain starts at 1, where only a gradient shows it."""

    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.ones(()))

    def bend(self, logits, ids):
        return logits * self.gain


class Copying(Bent):
    def bend(self, logits, ids):
        return logits + nn.functional.one_hot(ids, logits.shape[-1])


class Cut(Bent):
    def bend(self, logits, ids):
        return logits[..., :37]


@pytest.mark.parametrize(("kind", "path"), [(Sine, "own"), (Gained, "own"), (Copying, "whole"), (Cut, "fused")])
def test_a_head_that_cannot_be_fused_takes_the_models_own(kind, path):
    learner = tiny_learner(kind(tiny_model(vocab_size=40).config), max_tokens=20)
    assert (learner.policy.layout, learner.policy.traits.head.path) == ("tree", path)
    assert_matches_reference(learner, BATCH, LOSS)
    assert sw.verify(learner.policy).ok


@pytest.mark.parametrize("part", ["adapter", "bias"])
def test_what_is_added_to_the_head_counts_and_learns(part):
    model = with_raw_logits(tiny_model(**TWO_TOKENS), [0.0, 0.0])
    if part == "bias":
        model.lm_head.bias = nn.Parameter(torch.tensor([1.0, 0.0]))
    hidden = model.model(torch.tensor([[0]])).last_hidden_state[0].detach()
    policy = sw.load_policy(
        model, precision="fp32", lora=lora("lm_head", r=1, lora_alpha=2) if part != "bias" else None
    )
    if part == "adapter":
        model.lm_head.lora_A.default.weight.data = hidden / hidden.square().sum()
        model.lm_head.lora_B.default.weight.data = torch.tensor([[0.5], [0.0]])
    assert policy.traits.head.path == "fused" and log_prob(policy, 0) == pytest.approx(-0.3133, abs=1e-4)
    learner = sw.Learner(policy)
    learner.forward_backward(sw.Rollouts.from_rows([{"prompt": [0], "response": [0]}]), sw.losses.SFT())
    name, scale = ("lm_head.bias", 1) if part == "bias" else ("lm_head.lora_B.default.weight", 2)
    assert (learner.gradients()[name].flatten() / scale).tolist() == pytest.approx([-0.2689, 0.2689], abs=1e-4)


ADAPTERS = {
    "all-linear": lora(),
    "head": lora("q_proj", "down_proj", "lm_head", use_rslora=True),
    "embedding": lora("embed_tokens", "v_proj"),
    "dora": lora("v_proj", "lm_head", use_dora=True),
    "whole head": lora("v_proj", modules_to_save=["lm_head"]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_learns_exactly_and_exports_both_ways(name, tied, tmp_path):
    tiny_model(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    policy = sw.load_policy(tmp_path / "base", precision="fp32", lora=ADAPTERS[name], value_head=True)
    learner = sw.Learner(policy, optimizer=sgd, max_tokens=20)
    assert policy.layout == "tree"
    assert all(any(part in key for part in ("lora_", "modules_to_save", "value_head")) for key in learner.gradients())
    assert_matches_reference(learner, BATCH, LOSS + sw.losses.Value())
    learner.optim_step()
    ids = torch.tensor([[1, 5, 6, 7]])
    want = policy.model(ids).logits
    learner.export(tmp_path / "adapter")
    learner.export(tmp_path / "merged", merge=True)
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (tied and name == "all-linear")
    for model in (policy.model, merged, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        torch.testing.assert_close(model(ids).logits, want, rtol=1e-4, atol=1e-4)
    again = sw.load_policy(tmp_path / "adapter", precision="fp32", value_head=True)
    torch.testing.assert_close(dict(again.trainable()), dict(policy.trainable()))


def test_an_adapter_on_a_vision_language_model(tmp_path):
    tiny_vlm("qwen3_vl").save_pretrained(tmp_path / "base")
    learner = sw.Learner(sw.load_policy(tmp_path / "base", precision="fp32", lora=lora()), optimizer=sgd)
    batch = sw.Rollouts.from_rows(image_rows("qwen3_vl")[:6])
    assert_matches_reference(learner, batch, sw.losses.SFT())
    learner.optim_step()
    for merge in (False, True):
        learner.export(tmp_path / "out", merge=merge)
        got = tiny_learner(tmp_path / "out").score(batch).log_probs.padded()
        torch.testing.assert_close(got, learner.score(batch).log_probs.padded(), rtol=1e-4, atol=1e-4)
    assert AutoModelForImageTextToText.from_pretrained(tmp_path / "out").config.model_type == "qwen3_vl"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("start", ["folder", "wrapper", "no adapter"])
def test_the_reference_is_the_starting_policy(start, precision, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if start != "no adapter":
        peft.get_peft_model(copy.deepcopy(model), lora()).save_pretrained(tmp_path / "adapter")
        model = (
            tmp_path / "adapter" if start == "folder" else peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        )
    policy = sw.load_policy(model, precision=precision)
    reference = sw.Learner(policy.reference())
    frozen = {weight.data_ptr() for weight in policy.parameters() if not weight.requires_grad}
    assert frozen == {x.data_ptr() for x in reference.policy.parameters()} & {x.data_ptr() for x in policy.parameters()}
    assert bool(frozen) == (start != "no adapter") and not reference.policy.trainable()
    learner, before = sw.Learner(policy, optimizer=sgd), reference.score(BATCH).log_probs
    batch, loss = BATCH.with_columns(ref_log_probs=before), sw.losses.SFT() + sw.losses.KL("k3")
    assert learner.update(batch, loss)["kl/loss"] == pytest.approx(0, abs=1e-9)
    assert learner.update(batch, loss)["kl/loss"] > 1e-4
    assert torch.equal(reference.score(BATCH).log_probs.padded(), before.padded())


def test_weights_that_learn_beside_an_adapter_are_never_left_out_of_an_export(tmp_path):
    model = peft.get_peft_model(tiny_model(), lora())
    model.base_model.model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"model\.norm\.weight.*merge=True"):
        tiny_learner(model).export(tmp_path / "adapter")


def test_a_second_or_foreign_adapter_is_refused():
    with pytest.raises(ValueError, match="already has an adapter"):
        sw.load_policy(peft.get_peft_model(tiny_model(), lora()), lora=lora(r=2))
    prompted = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="add tokens"):
        sw.load_policy(prompted)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("adapter", [None, lora("c_attn", "lm_head", lora_dropout=0.5, fan_in_fan_out=True)])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dropout_is_off(adapter, checkpointing):
    model = tiny_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5).train()
    policy = sw.load_policy(model, precision="fp32", lora=adapter, activation_checkpointing=checkpointing).train()
    batch = sw.sample(policy, [[1, 5, 6]], n=4, max_new_tokens=6, seed=0)
    reference = sw.Learner(policy.reference()).score(batch).log_probs
    batch = batch.with_columns(old_log_probs=batch["rollout_log_probs"], ref_log_probs=reference, advantages=[1.0] * 4)
    metrics = sw.Learner(policy).forward_backward(batch, sw.losses.PPO() + sw.losses.KL("k3"))
    assert [metrics[name] for name in ("ppo/ratio", "kl/loss", "ppo/clip_fraction")] == pytest.approx(
        [1, 0, 0], abs=1e-5
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapter", [None, lora("q_proj", "lm_head")])
def test_fp16_keeps_gradients_that_would_underflow_and_backs_off_on_overflow(adapter):
    policy = sw.load_policy(tiny_model(), precision="fp16", lora=adapter)
    learner, faint = sw.Learner(policy, optimizer=sgd), 1e-5 * sw.losses.SFT()
    assert all(
        weight.dtype == (torch.float32 if weight.requires_grad else torch.float16) for weight in policy.parameters()
    )
    _, want = reference_result(copy.deepcopy(policy).float(), BATCH, faint)
    learner.forward_backward(BATCH, faint)
    assert relative_error(learner.gradients(), want) < 0.01
    policy.zero_grad()
    skipped = [learner.update(BATCH, 20 * sw.losses.SFT())["skipped"] for _ in range(10)]
    assert skipped[0] == 1 and 0 in skipped
