"""Quantised checkpoints, QLoRA and 8-bit AdamW."""

import json
from functools import partial

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import sapwood as sw
from sapwood.config import Config
from sapwood.training.learners import Learners
from sapwood.training.optimizers import build_optimizer
from tests.support.models import assert_matches_reference, random_rows, reference_result, relative_error, tiny_model

BATCH = sw.Rollouts.from_rows(random_rows(1, 6))
LORA = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored_as(folder, model, quantisation, encode):
    """Saves the model with the tensors that `encode` gives for each weight. It also rounds the weight to match."""
    model.save_pretrained(folder)
    tensors = {key: x for name, weight in model.state_dict().items() for key, x in encode(name, weight).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return model


def as_fp8(name, weight):
    if not name.endswith("proj.weight"):
        return {name: weight}
    scales = (1 + torch.rand(len(weight) // 16, weight.shape[1] // 16)) / 256
    by_weight = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (weight / by_weight).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * by_weight)
    return {name: codes, f"{name}_scale_inv": scales}


def as_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(-5, -2, codes.shape[:-1])
    weight.copy_((E2M1[codes.long()] * 2.0 ** exponents[..., None]).flatten(2).mT)
    return {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": (exponents + 127).byte()}


def fp8_model(folder):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 16]}
    return stored_as(folder, tiny_model("qwen3"), settings, as_fp8)


def mxfp4_model(folder):
    model = tiny_model("gpt_oss", intermediate_size=64, num_local_experts=4, num_experts_per_tok=2)
    return stored_as(folder, model, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, as_mxfp4)


@pytest.mark.parametrize(("make", "name"), [(fp8_model, "FP8"), (mxfp4_model, "MXFP4")])
def test_a_checkpoint_is_dequantised_trained_and_exported_as_a_plain_one(make, name, tmp_path, caplog):
    want = make(tmp_path / "stored").state_dict()
    policy = sw.load_policy(tmp_path / "stored", precision="fp32")
    assert f"stored in {name}" in caplog.text
    torch.testing.assert_close(policy.model.state_dict(), want, rtol=0, atol=0)
    assert len(policy.trainable()) == len(want)
    learner = sw.Learner(policy, optimizer=partial(torch.optim.SGD, lr=0.1))
    assert_matches_reference(learner, BATCH, sw.losses.SFT())
    learner.optim_step()
    learner.export(tmp_path / "export")
    assert "quantization_config" not in (tmp_path / "export" / "config.json").read_text()
    for weights in (load_file(tmp_path / "export" / "model.safetensors"), dict(learner.weights())):
        torch.testing.assert_close(weights, policy.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "not-invented-yet"])
def test_other_methods_are_refused_by_name(method, tmp_path):
    stored_as(tmp_path, tiny_model(), {"quant_method": method}, lambda name, weight: {name: weight})
    with pytest.raises(ValueError, match=f"quantised with {method}"):
        sw.load_policy(tmp_path)


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qlora_has_the_gradient_of_lora_on_the_rounded_weights(folder, precision):
    from bitsandbytes.functional import dequantize_4bit

    policy = sw.load_policy(folder, precision=precision, lora=LORA, quantize="nf4")
    assert policy.layout == "tree", policy.layout_reason
    plain = sw.load_policy(folder, precision="fp32", lora=LORA)
    for name, weight in policy.named_parameters():
        is_quantised = "proj.base_layer" in name
        assert (weight.dtype == torch.uint8) == is_quantised
        plain.get_parameter(name).data.copy_(dequantize_4bit(weight, weight.quant_state) if is_quantised else weight)
    sw.sample(policy, [[3, 4]], n=2, max_new_tokens=2)
    learner = sw.Learner(policy, max_tokens=8)
    learner.forward_backward(BATCH, sw.losses.SFT())
    _, want = reference_result(plain, BATCH, sw.losses.SFT())
    assert relative_error(learner.gradients(), want) <= (1e-4 if precision == "fp32" else 0.1)


def test_what_a_quantised_model_cannot_do_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="own weights cannot learn"):
        sw.load_policy(folder, quantize="nf4")
    with pytest.raises(ValueError, match="needs a hub name or a folder"):
        sw.load_policy(AutoModelForCausalLM.from_pretrained(folder), lora=LORA, quantize="nf4")
    policy = sw.load_policy(folder, precision="fp32", lora=LORA, quantize="nf4")
    with pytest.raises(ValueError, match="cannot be sharded or offloaded"):
        sw.Learner(policy, offload=True)
    with pytest.raises(ValueError, match="Export the adapter alone"):
        sw.Learner(policy).export(tmp_path / "merged", merge=True)
    with pytest.raises(ValueError, match="give its weights to an engine"):
        list(sw.Learner(policy).weights())


@pytest.mark.parametrize("policy", [{}, {"quantize": "nf4"}], ids=["full", "qlora"])
def test_the_keys_give_a_learner_that_goes_on_from_its_checkpoint_exactly(folder, tmp_path, policy):
    settings = {"optim": {"quantize": "8bit", "lr": 1e-2}, "policy": {"precision": "fp32"} | policy}
    config = Config(**settings, lora={"r": 64} if policy else None)

    def make():
        optimizer = build_optimizer(config.optim, config.project)
        return Learners(config, optimizer, sw.load_policy(folder, **config.policy_options()), critic=None).policy

    first, second = make(), make()
    before = first.update(BATCH, sw.losses.SFT())["loss"]
    assert torch.uint8 in {state["state1"].dtype for state in first.optimizer.state.values()}
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert first.update(BATCH, sw.losses.SFT())["loss"] == second.update(BATCH, sw.losses.SFT())["loss"] < before
    torch.testing.assert_close(dict(second.policy.trainable()), dict(first.policy.trainable()), rtol=0, atol=0)
    first.export(tmp_path / "export")
    again = sw.Learner(sw.load_policy(tmp_path / "export", precision="fp32", **policy))
    torch.testing.assert_close(again.score(BATCH).log_probs, first.score(BATCH).log_probs)
