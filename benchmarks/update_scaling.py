"""How planning and the update grow with the batch."""

import time
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from update_workloads import build

import sapwood as sw
from sapwood.plan import plan_passes


def best_seconds(call):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def plan(rows):
    batch = sw.Rollouts.from_rows(rows)
    return lambda: list(plan_passes(batch[:], np.arange(len(batch)), "tree", 16384, hold=True))


def update(learner, rows):
    learner.update(sw.Rollouts.from_rows(rows), sw.losses.PPO())


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for count, size in [(1000, 500), (10000, 50), (40000, 12)]:
        prompts = rng.integers(50000, size=(count // 8, size + 1))
        rows = [{"prompt": p, "response": rng.integers(50000, size=size)} for p in prompts for _ in range(8)]
        print(f"planning {count * (2 * size + 1):,} tokens in {count:,} rows: {best_seconds(plan(rows)):.2f} s")

    # The model is small, so that any cost which grows faster than the batch would show.
    config = LlamaConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    policy = sw.load_policy(AutoModelForCausalLM.from_config(config), device="cpu")
    learner = sw.Learner(policy, optimizer=partial(torch.optim.AdamW, lr=1e-6, fused=True))
    for copies in (1, 10, 100):
        rows = [row for seed in range(copies) for row in build("groups", seed, config.vocab_size)]
        print(f"updating on {len(rows):,} rows: {best_seconds(partial(update, learner, rows)):.3f} s")
