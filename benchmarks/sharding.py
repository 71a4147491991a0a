"""What each rank holds, and how evenly ranks share a skewed batch. It counts bytes and tokens, and times nothing.

for n in 1 2 3 4; do torchrun --nproc-per-node $n benchmarks/sharding.py memory; done
torchrun --nproc-per-node 4 benchmarks/sharding.py balance
"""

import argparse
import re
import threading
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

import sapwood as sw
from sapwood.distributed import all_gather, rank, start, world_size
from sapwood.distributed.access import local
from sapwood.plan import Forest


def own_bytes():
    """The process's anonymous memory, on Linux. Pages mapped from files are the system's cache, shared by all."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(function):
    """The function's result, and the most that the process grew by while it ran."""
    sizes, done = [own_bytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    result = function()
    done.set()
    return result, max(*sizes, own_bytes()) - sizes[0]


def held(tensors):
    """The bytes behind these tensors on this rank, padding included."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def tiny_policy():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return sw.load_policy(LlamaForCausalLM(LlamaConfig(vocab_size=64, **shape)), precision="fp32")


def memory(model):
    sw.Learner(tiny_policy())  # so that imports are not counted
    learner, peak = with_peak(lambda: sw.Learner(sw.load_policy(model, precision="fp32"), optimizer=torch.optim.AdamW))
    learner.forward_backward(sw.Rollouts.from_rows([{"prompt": [1, 2], "response": [3, rank()]}]), sw.losses.SFT())
    weights = list(learner.policy.parameters())
    sizes = {"weights": held(weights), "gradients": held(weight.grad for weight in weights)}
    learner.optim_step()
    sizes["optimiser"] = held(x for state in learner.optimizer.state.values() for x in state.values())
    whole = 16 * sum(weight.numel() for weight in weights)
    ranks = all_gather(sizes | {"peak while loading": peak})
    most = ", ".join(f"{name} {max(one[name] for one in ranks) / 1e6:.0f} MB" for name in ranks[0])
    return f"ranks {world_size()}: {most}; share {max(all_gather(sum(sizes.values()))) / whole:.3f}"


def skewed_batch(seed, groups=64):
    """Groups of 8 under one system prompt. The lengths of prompts and responses are log-normal."""
    random, rows = np.random.default_rng(seed), []
    system = random.integers(64, size=50).tolist()
    for group in range(groups):
        prompt, typical = system + random.integers(64, size=5 + int(random.lognormal(4, 1))).tolist(), random.normal(3)
        for length in random.lognormal(typical, 0.5, size=8):
            rows.append({"prompt": prompt, "response": random.integers(64, size=2 + int(length)), "group": group})
    return rows


def balance(seeds):
    learner, lines = sw.Learner(tiny_policy()), []
    for seed in range(seeds):
        rows = skewed_batch(seed)
        # Rank 0 brings three quarters of the rows, and the last rank the rest.
        batch = sw.Rollouts.from_rows(row for row in rows if rank() == (row["group"] >= 48) * (world_size() - 1))
        learner.forward_backward(batch, sw.losses.SFT())
        tokens = learner.tokens_by_rank
        sequences = [[*row["prompt"], *row["response"][:-1]] for row in rows]
        tree = Forest(list(map(np.array, sequences)), [0] * len(rows)).nodes(0, len(rows))
        lines.append(
            f"seed {seed}: tokens by rank {tokens.astype(int).tolist()}, busiest / mean "
            f"{tokens.max() / tokens.mean():.3f}, computed / tree {tokens.sum() / tree:.3f}"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "balance"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    start()
    report = memory(arguments.model) if arguments.what == "memory" else balance(arguments.seeds)
    if rank() == 0:
        print(report)
