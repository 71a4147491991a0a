"""What an export holds, in which type, and who may read it."""

import json
import os

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sapwood as sw
from tests.support.models import VOCABULARY, tiny_model
from tests.support.openvla import openvla, with_tokenizer
from tests.support.robots import robot, small_policy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTERS = {
    "frozen": {},
    "copied": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "only the head copied": {"modules_to_save": ["lm_head"]},
    "only the embedding copied": {"modules_to_save": ["embed_tokens"]},
    "adapted": {"target_modules": ["embed_tokens", "v_proj", "lm_head"]},
    "some rows": {"trainable_token_indices": [VOCABULARY, VOCABULARY + 1]},
}


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | settings)


def resized(base, seed):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_carries_added_tokens(name, tied, tmp_path):
    tiny_model(tie_word_embeddings=tied, num_hidden_layers=1).save_pretrained(base := tmp_path / "base")
    settings = {"precision": "fp32", "layout": "rows"}
    policy = sw.load_policy(resized(base, 1), lora=lora(**ADAPTERS[name]), **settings)
    learner = sw.Learner(policy, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.5))
    ids = [1, VOCABULARY, 5, VOCABULARY + 1]
    learner.update(sw.Rollouts.from_rows([{"prompt": ids[:2], "response": ids[2:]}]), sw.losses.SFT())
    learner.export(tmp_path / "adapter")
    learner.export(tmp_path / "merged", merge=True)
    learner.save(tmp_path / "checkpoint")

    reopened = sw.Learner(sw.load_policy(tmp_path / "adapter", **settings))
    reopened.export(tmp_path / "again")
    models = [
        reopened.policy.model,
        peft.PeftModel.from_pretrained(resized(base, 2), tmp_path / "again"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ]
    for model in models:
        torch.testing.assert_close(*(one(torch.tensor([ids])).logits for one in (model, policy.model)))
    reopened.load(tmp_path / "checkpoint")  # refuses unless the frozen weights are the same, and tied alike


def test_an_adapter_on_the_bases_own_vocabulary_holds_nothing_else(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    sw.Learner(sw.load_policy(tmp_path / "base", lora=lora())).export(tmp_path / "out")
    assert all("lora_" in name for name in load_file(tmp_path / "out" / "adapter_model.safetensors"))


def test_the_only_copy_of_frozen_added_tokens_is_not_rounded(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    policy = sw.load_policy(resized(tmp_path / "base", 1), lora=lora(), precision="fp32")
    sw.Learner(policy).export(tmp_path / "out", dtype="bf16")
    kinds = {("lora_" in name, x.dtype) for name, x in stored(tmp_path / "out").items()}
    assert kinds == {(True, torch.bfloat16), (False, torch.float32)}


def stored(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


POLICIES = {
    "language": lambda folder: sw.load_policy(tiny_model(tie_word_embeddings=True), precision="fp32"),
    "adapter": lambda folder: sw.load_policy(tiny_model(), precision="fp32", lora=lora()),
    "small robot": lambda folder: small_policy(),
    "own module": lambda folder: robot("module", "parallel"),
    "vision robot": lambda folder: robot("llava", "parallel", state=False),
    "openvla": lambda folder: openvla("autoregressive", with_tokenizer(folder / "source")),
}


@pytest.mark.parametrize(("kind", "merge"), [*((kind, False) for kind in POLICIES), ("adapter", True)])
def test_every_kind_of_policy_is_exported_in_the_dtype(kind, merge, tmp_path):
    learner = sw.Learner(POLICIES[kind](tmp_path))
    learner.export(tmp_path / "plain", merge)
    learner.export(tmp_path / "half", merge, dtype="bf16")
    plain, half = stored(tmp_path / "plain"), stored(tmp_path / "half")
    rounded = {name: x.bfloat16() if x.is_floating_point() else x for name, x in plain.items()}
    assert half and {x.dtype for x in plain.values() if x.is_floating_point()} == {torch.float32}
    torch.testing.assert_close(half, rounded, rtol=0, atol=0)
    assert {weight.dtype for weight in learner.policy.parameters()} == {torch.float32}
    if (config := tmp_path / "half" / "config.json").exists():
        assert json.loads(config.read_text())["torch_dtype" if kind == "openvla" else "dtype"] == "bfloat16"
    if kind not in ("adapter", "own module"):  # these two need their owner's model
        assert type(sw.load_policy(tmp_path / "half", precision="fp32")) is type(learner.policy)


def test_a_dtype_that_is_unknown_or_too_narrow_is_refused(tmp_path):
    learner = sw.Learner(sw.load_policy(tiny_model(), precision="fp32"))
    with pytest.raises(ValueError, match="cannot be 'int8'"):
        learner.export(tmp_path / "out", dtype="int8")
    learner.policy.model.lm_head.weight.data[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"`lm_head\.weight` has values that are too large for fp16"):
        learner.export(tmp_path / "out", dtype=torch.float16)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_exported_files_have_the_permissions_of_any_new_file(umask, tmp_path):
    learner = sw.Learner(sw.load_policy(tiny_model(), precision="fp32", lora=lora(), value_head=True))
    earlier = os.umask(umask)
    try:
        for merge in (False, True):  # the second replaces the first
            learner.export(tmp_path / "out", merge)
            assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o666 & ~umask}
    finally:
        os.umask(earlier)
