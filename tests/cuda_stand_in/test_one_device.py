"""sapwood's CUDA branches in one process."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import sapwood as sw
from tests.cuda_stand_in import on_stand_in, run
from tests.support.models import (
    assert_matches_reference,
    random_rows,
    reference_result,
    relative_error,
    tiny_learner,
    tiny_model,
    tree_nodes,
)
from tests.support.trainer import train

LOSS = sw.losses.PPO() + 0.1 * sw.losses.KL() + 0.01 * sw.losses.Entropy()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, fused=True)


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)


def forest(seed=1):
    return sw.Rollouts.from_rows(random_rows(seed, 12, 30))


def defaults():
    policy = sw.load_policy(tiny_model())
    return {p.device.type for p in policy.parameters()}, policy.precision, policy.layout


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "bf16"), ((7, 5), "fp32")])
def test_a_policy_takes_the_device_and_the_precision_that_it_has(capability, precision):
    assert run(defaults, capability=capability) == [({"cuda"}, precision, "tree")]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@on_stand_in()
def test_samples_carry_the_log_probs_that_the_learner_gives_them(precision, tolerance):
    learner = tiny_learner(precision=precision)
    batch = sw.sample(learner.policy, [[3, 4, 5], [6] * 9], n=3, max_new_tokens=8, temperature=0.8, seed=0)
    assert len(batch) == 6
    for scored, sampled in zip(learner.score(batch).log_probs, batch["rollout_log_probs"], strict=True):
        assert scored.tolist() == pytest.approx(sampled, abs=tolerance)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"layout": "packed"}),
        ("llama", {"layout": "rows"}),
        ("llama", {"lora": lora()}),
        ("qwen3", {"activation_checkpointing": True}),
        ("qwen3_moe", {}),
    ],
    ids=["tree", "packed", "rows", "lora", "checkpointing", "experts"],
)
@on_stand_in()
def test_fp32_gives_the_reference_gradient(family, options):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in family else {}
    policy = sw.load_policy(tiny_model(family, **experts), precision="fp32", **options)
    assert policy.device.type == "cuda"
    assert_matches_reference(sw.Learner(policy, max_tokens=64), forest(), LOSS)


@pytest.mark.parametrize("checkpointing", [False, True])
@on_stand_in()
def test_a_prefix_that_is_held_over_passes_is_computed_once(checkpointing):
    rows = [{"prompt": list(range(30)), "response": [n, 5, 6, 7, 8, n], "advantages": n - 2.5} for n in range(8)]
    policy = sw.load_policy(tiny_model(), precision="fp32", activation_checkpointing=checkpointing)
    learner = sw.Learner(policy, max_tokens=48)
    metrics = assert_matches_reference(learner, sw.Rollouts.from_rows(rows), sw.losses.SFT())
    assert learner.max_tokens < metrics["tokens/computed"] <= tree_nodes(rows)


@pytest.mark.parametrize("max_tokens", [64, 4096])
@on_stand_in()
def test_bf16_is_as_close_to_the_fp32_gradient_as_autocast(max_tokens):
    model, batch, loss = tiny_model().cuda(), forest(), sw.losses.SFT()
    learner = tiny_learner(copy.deepcopy(model), precision="bf16", max_tokens=max_tokens)
    _, exact = reference_result(learner.policy, batch, loss)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        value, _ = sw.reference.loss(model, batch, loss)
    value.backward()
    plain = {name: parameter.grad for name, parameter in model.named_parameters()}
    learner.forward_backward(batch, loss)
    assert 0 < relative_error(learner.gradients(), exact) <= 1.5 * relative_error(plain, exact)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on_stand_in()
def test_a_checkpoint_goes_on_to_the_same_weights(precision, tmp_path):
    first, second = (tiny_learner(tiny_model(seed=seed), precision=precision, optimizer=adamw) for seed in (0, 1))
    first.update(forest(1), LOSS)
    first.save(tmp_path / "checkpoint", extra={"step": 1})
    assert second.load(tmp_path / "checkpoint") == {"step": 1}
    assert second.update(forest(2), LOSS, minibatches=2) == first.update(forest(2), LOSS, minibatches=2)
    torch.testing.assert_close(dict(second.policy.trainable()), dict(first.policy.trainable()), rtol=0, atol=0)


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
@on_stand_in()
def test_an_export_scores_on_the_host_as_the_learner_does(adapter, tmp_path):
    learner = sw.Learner(sw.load_policy(tiny_model(), precision="fp32", lora=adapter), optimizer=adamw)
    learner.update(forest(), LOSS)
    learner.export(tmp_path / "model", merge=adapter is not None)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(torch.tensor([[3, 4, 5]])).logits
    (scored,) = learner.score(sw.Rollouts.from_rows([{"prompt": [3], "response": [4, 5]}])).log_probs
    assert scored.tolist() == pytest.approx(logits[0].log_softmax(-1)[[0, 1], [4, 5]].tolist(), abs=1e-4)


@on_stand_in()
def test_the_trainer_runs_and_resumes(tmp_path):
    settings = {"policy.precision": "auto", "kl.coefficient": 0.1, "checkpoint.every": 1}
    train(tmp_path, steps=1, **settings)
    finished = train(tmp_path, steps=2, resume=True, **settings)
    assert (finished.policy.device.type, finished.policy.precision) == ("cuda", "bf16")
    assert [line["step"] for line in finished.metrics] == [1, 2]
    assert all(line["grad_norm"] > 0 for line in finished.metrics)
