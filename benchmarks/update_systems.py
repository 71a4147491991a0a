"""One token-mean PPO update in each system: batching, forward, backward, clipping and fused AdamW.

Each function loads the model, with fp32 master weights and no activation checkpointing, and returns `update(rows)`.
"""

import os
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import pad_sequence

RATE = 1e-6
PEER_TOKENS = 1024  # in one of a peer's passes


def length(row):
    return len(row["prompt"]) + len(row["response"])


def sapwood(model, precision):
    import sapwood as sw

    policy = sw.load_policy(model, precision=precision, device="cpu")
    learner = sw.Learner(policy, optimizer=partial(torch.optim.AdamW, lr=RATE, fused=True))
    return lambda rows: learner.update(sw.Rollouts.from_rows(rows), sw.losses.PPO())


def trl(model, precision):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    half = precision == "bf16"
    settings = {"beta": 0.0, "num_generations": 4, "per_device_train_batch_size": 16, "activation_checkpointing": False}
    trainer = GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(tempfile.mkdtemp(), report_to="none", use_cpu=True, bf16=half, **settings),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 16}),
    )
    trainer.current_gradient_accumulation_steps = 1
    network = trainer.accelerator.prepare(trainer.model).train()
    optimizer = torch.optim.AdamW(network.parameters(), lr=RATE, fused=True)

    def padded(rows):
        inputs = {"advantages": torch.tensor([row["advantages"] for row in rows])}
        for ours, theirs, side in (("prompt", "prompt", "left"), ("response", "completion", "right")):
            ids = [torch.tensor(row[ours]) for row in rows]
            inputs[f"{theirs}_ids"] = pad_sequence(ids, batch_first=True, padding_side=side)
            inputs[f"{theirs}_mask"] = pad_sequence([*map(torch.ones_like, ids)], batch_first=True, padding_side=side)
        old = pad_sequence([torch.tensor(row["old_log_probs"]) for row in rows], batch_first=True)
        return inputs | {"old_per_token_logps": old}

    def update(rows):
        # TRL's own loop does not sort. This spares it padding.
        rows = sorted(rows, key=lambda row: (len(row["prompt"]), len(row["response"])))
        scored = torch.tensor(sum(len(row["response"]) for row in rows))
        together = min(max(PEER_TOKENS * len(rows) // sum(map(length, rows)), 1), 4)
        for first in range(0, len(rows), together):
            inputs = padded(rows[first : first + together]) | {"num_items_in_batch": scored}
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                loss = trainer.compute_loss(network, inputs)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def let_verl_use_the_cpu():
    """verl knows only accelerators. This registers the CPU as one, with a single rank."""
    sys.modules.setdefault("trl", None)  # verl 0.9.1 cannot build a model beside TRL 1.20
    from verl.plugin.platform import platform_cuda, platform_manager

    memory = dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: 0)
    memory |= {f"max_{name}": call for name, call in memory.items()}
    memory |= {"mem_get_info": lambda *_: (0, 0), "empty_cache": lambda: None}

    @platform_manager.PlatformRegistry.register(platform="cpu")
    class Cpu(platform_cuda.PlatformCUDA):
        device_name = vendor_name = "cpu"
        device_module = SimpleNamespace(**vars(torch.cpu) | memory)
        is_available = staticmethod(lambda: True)
        current_device = staticmethod(lambda: "cpu")
        communication_backend_name = staticmethod(lambda: "gloo")

    platform_manager.set_platform(Cpu())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def verl(model, precision, fused=False):
    let_verl_use_the_cpu()
    from huggingface_hub import snapshot_download
    from verl.trainer.config import CheckpointConfig
    from verl.utils.tensordict_utils import get_tensordict
    from verl.workers import config
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
    from verl.workers.utils.losses import ppo_loss

    packed = {"use_remove_padding": True, "use_fused_kernels": fused}
    engine = FSDPEngineWithLMHead(
        config.HFModelConfig(
            path=snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]),
            load_tokenizer=False,
            enable_gradient_checkpointing=False,
            override_config={"attn_implementation": "sdpa"},
            fused_kernel_options={"impl_backend": "torch"},
            **packed,
        ),
        config.FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision={"param_dtype": precision}),
        config.FSDPOptimizerConfig(lr=RATE, total_training_steps=100, override_optimizer_config={"fused": True}),
        CheckpointConfig(),
    )
    engine.initialize()
    loss = partial(ppo_loss, config=config.ActorConfig(strategy="fsdp2", rollout_n=4, use_dynamic_bsz=True))
    fields = {
        "input_ids": lambda row: row["prompt"] + row["response"],
        "position_ids": lambda row: range(length(row)),
        "prompts": lambda row: row["prompt"],
        "responses": lambda row: row["response"],
        "old_log_probs": lambda row: row["old_log_probs"],
        "advantages": lambda row: [row["advantages"]] * len(row["response"]),
    } | dict.fromkeys(("response_mask", "loss_mask"), lambda row: [1] * len(row["response"]))

    def update(rows):
        tensors = {
            name: torch.nested.as_nested_tensor([torch.tensor(read(row)) for row in rows], layout=torch.jagged)
            for name, read in fields.items()
        }
        settings = {"temperature": 1.0, "global_batch_size": len(rows), "calculate_entropy": False}
        settings |= {"use_dynamic_bsz": True, "max_token_len_per_gpu": max(PEER_TOKENS, *map(length, rows))}
        with engine.train_mode():
            engine.train_batch(get_tensordict(tensors, settings | packed), loss)

    return update


SYSTEMS = {"sapwood": sapwood, "trl": trl, "verl": verl, "verl-fused": partial(verl, fused=True)}
