"""A sapwood loss inside verl's own FSDP2 engine, on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist

import sapwood as sw
from sapwood import losses
from tests.support.models import random_rows, reference_result, relative_error, tiny_model


@pytest.fixture
def engine_and_model(tmp_path):
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    model = tiny_model()
    model.save_pretrained(tmp_path)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    described = {"load_tokenizer": False, "override_config": {"attn_implementation": "sdpa"}}
    engine = FSDPEngineWithLMHead(
        config.HFModelConfig(path=str(tmp_path), use_remove_padding=True, **described),
        config.FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision={"param_dtype": "fp32"}),
        config.FSDPOptimizerConfig(total_training_steps=1),
        CheckpointConfig(),
    )
    engine.initialize()
    yield engine, model
    dist.destroy_process_group()


def test_the_engine_gives_the_reference_gradient(engine_and_model):
    from verl.utils.tensordict_utils import get_tensordict

    engine, model = engine_and_model
    rows = [row for row in random_rows(0, 12) if any(row["mask"])]
    for row in rows:
        row["advantages"] = (torch.zeros(len(row["mask"])) + torch.tensor(row["advantages"])).tolist()
        row["ids"] = row["prompt"] + row["response"]
        row["positions"] = list(range(len(row["ids"])))
    keys = {"input_ids": "ids", "position_ids": "positions", "prompts": "prompt", "responses": "response"}
    keys |= {"response_mask": "mask", "loss_mask": "mask", "ref_log_prob": "ref_log_probs"}
    keys |= {"old_log_probs": "old_log_probs", "advantages": "advantages"}
    data = get_tensordict(
        {
            key: torch.nested.nested_tensor([torch.tensor(row[name]) for row in rows], layout=torch.jagged)
            for key, name in keys.items()
        },
        {"temperature": 0.7, "global_batch_size": len(rows), "calculate_entropy": True, "use_fused_kernels": False}
        | {"use_dynamic_bsz": True, "max_token_len_per_gpu": max(len(row["ids"]) for row in rows)},
    )
    loss = losses.PPO(dual_clip=3.0) - 0.1 * losses.Entropy() + 0.1 * losses.KL(aggregate="seq-mean-token-mean")
    policy = sw.load_policy(copy.deepcopy(model), precision="fp32")
    want, gradients = reference_result(policy, sw.Rollouts.from_verl(data), loss, skip_zero_advantage=False)

    with engine.train_mode():
        output = engine.forward_backward_batch(data, sw.integrations.verl.loss_function(loss))
        got = {name: parameter.grad.full_tensor() for name, parameter in engine.module.named_parameters()}
    assert len(output["loss"]) > 1
    assert sum(output["loss"]) == pytest.approx(want["loss"], rel=1e-4)
    assert relative_error(got, gradients) < 1e-4
    for theirs, ours in [("actor/pg_loss", "ppo/loss"), ("actor/pg_clipfrac", "ppo/clip_fraction")]:
        assert output["metrics"][theirs].aggregate() == pytest.approx(want[ours], rel=1e-4)
