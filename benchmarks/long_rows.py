"""What cutting into pieces costs and saves, on a random Llama and Qwen3.5: `python benchmarks/long_rows.py`.

Memory is the peak of the bytes in live tensors during one `forward_backward`, beyond weights and gradients.
"""

import time

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import sapwood as sw

PASS, VOCABULARY = 512, 1024
SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
RANDOM = np.random.default_rng(0)


class PeakBytes(TorchDispatchMode):
    """Follows every storage that an operation returns, but for those of the `known` tensors."""

    def __init__(self, known):
        super().__init__()
        self.peak = 0
        self._sizes = {StorageWeakRef(x.untyped_storage()): 0 for x in known}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self._sizes.setdefault(StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def tokens(count):
    return RANDOM.integers(VOCABULARY, size=count).tolist()


def conversation(turns):
    """The history keeps a shorter form of each reply, as when reasoning is stripped."""
    history = []
    for _ in range(turns):
        history = history + tokens(50)
        yield {"prompt": history, "response": tokens(50)}
        history = history + tokens(25)


def replies(length):
    prompt = tokens(length)
    return [{"prompt": prompt, "response": tokens(4)} for _ in range(64)]


def measure(policy, rows, max_tokens):
    learner, batch, loss = sw.Learner(policy, max_tokens=max_tokens), sw.Rollouts.from_rows(rows), sw.losses.SFT()
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        metrics = learner.forward_backward(batch, loss)
        seconds.append(time.perf_counter() - start)
    with PeakBytes([x for weight in policy.parameters() for x in (weight, weight.grad)]) as memory:
        learner.forward_backward(batch, loss)
    return metrics["tokens/computed"], min(seconds), memory.peak / 1e6


def random_policy(family, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, num_hidden_layers=4, head_dim=64, **SHAPE, **settings)
    return sw.load_policy(AutoModelForCausalLM.from_config(config), precision="fp32", device="cpu")


def main():
    llama, hybrid = random_policy("llama"), random_policy("qwen3_5_text", **DELTA)
    long_row = [{"prompt": tokens(64), "response": tokens(12 * PASS - 63)}]
    batches = {
        "One row of 12 passes": (llama, long_row),
        "The same row in Qwen3.5": (hybrid, long_row),
        "40 turns with a rewritten history": (llama, list(conversation(40))),
        "64 short replies to a prompt of 400": (llama, replies(400)),
        "64 short replies to a prompt of 520": (llama, replies(520)),
    }
    print("| Batch | Tokens in the tree | Tokens computed | Seconds whole | In passes | MB whole | In passes |")
    print("|---|---|---|---|---|---|---|")
    for name, (policy, rows) in batches.items():
        (tree, *whole), (computed, *cut) = (measure(policy, rows, max_tokens) for max_tokens in (10**6, PASS))
        figures = f"{whole[0]:.2f} | {cut[0]:.2f} | {whole[1]:.0f} | {cut[1]:.0f}"
        print(f"| {name} | {tree:,.0f} | {computed:,.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
