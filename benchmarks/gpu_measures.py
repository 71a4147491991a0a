"""What `gpu.py` measures. Models are randomly initialised, and batches are generated."""

import copy
import gc
import math
import time
from functools import partial
from importlib.metadata import version

import gpu_baselines as baselines
import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, Qwen3Config
from transformers.utils.import_utils import is_flash_linear_attention_available

import sapwood as sw
from sapwood.kernels.attention import range_attention
from sapwood.kernels.head import Head, Targets, head_loss
from sapwood.kernels.linear import Weight
from sapwood.plan import RangeMask, plan_passes

GIB = 1 << 30
QWEN3 = {"vocab_size": 151_936, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
MODELS = {
    "Qwen3-0.6B": QWEN3 | {"head_dim": 128, "hidden_size": 1024, "intermediate_size": 3072},
    "Qwen3-1.7B": QWEN3 | {"head_dim": 128, "hidden_size": 2048, "intermediate_size": 6144},
}
TINY = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"head_dim": 16, "hidden_size": 32, "intermediate_size": 48}
# Qwen3.5-0.8B's decoder: three layers in four are DeltaNet's.
HYBRID = {"vocab_size": 248_320, "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
TINY_HYBRID = TINY | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the card's name.
PEAKS = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H200": 989, "A100": 312}
# At a rate of 0 a step costs what it always does, and every system meets the same weights.
ADAMW = partial(torch.optim.AdamW, lr=0.0, fused=True)


def workloads(vocabulary, size):
    """About 64 times `size` tokens each, counted row by row."""
    rng = np.random.default_rng(0)

    def text(length):
        return rng.integers(vocabulary, size=length).tolist()

    def row(prompt, response):
        old = [-math.log(vocabulary)] * len(response)
        return {"prompt": prompt, "response": response, "advantages": rng.normal(), "old_log_probs": old}

    turn, prompts, talks = size // 16, [text(size) for _ in range(4)], [text(2 * size) for _ in range(4)]
    return {
        "groups": [row(prompt, text(size)) for prompt in prompts for _ in range(8)],
        "turns": [row(talk[:at], talk[at : at + turn]) for talk in talks for at in range(turn, 2 * size, 2 * turn)],
        "distinct": [row(text(size), text(size)) for _ in range(32)],
    }


def tree_work(model, rows):
    """The tokens in the rows' tree, and the FLOPs of an update that computes each once and nothing in vain."""
    (tree,) = plan_passes(sw.Rollouts.from_rows(rows), np.arange(len(rows)), "tree", 10**9)
    config, weights = model.config, sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * (tree.depth + 1).sum()
    return tree.size, 6.0 * (weights * tree.size + attention + model.lm_head.weight.numel() * len(tree.read()))


def sample_afresh(policy, prompts, **settings):
    """With nothing kept from the last call, as after an update."""
    policy.kept.take()
    return sw.sample(policy, prompts, **settings)


class Bench:
    def __init__(self, device, tiny, peak_tflops):
        self.device, self.tiny, self.on_gpu = device, tiny, device.type == "cuda"
        self.precision, self.dtype = ("bf16", torch.bfloat16) if self.on_gpu else ("fp32", torch.float32)
        self.autocast = partial(torch.autocast, device.type, enabled=self.on_gpu, dtype=torch.bfloat16)
        self.size = 16 if tiny else 1024  # of a prompt, and of a response
        self.results, self.faults = [], []
        name = torch.cuda.get_device_name(device) if self.on_gpu else "cpu"
        self.peak = peak_tflops or next((peak for part, peak in PEAKS.items() if part in name), None)
        a = self.random(8 * self.size, 8 * self.size)
        rate = 2 * len(a) ** 3 / self.time(lambda: a @ a, 20) / 1e12
        versions = {package: version(package) for package in ("torch", "triton", "transformers")}
        self.report("machine", device=name, **versions, product_tflops=rate, peak_tflops=self.peak)

    def random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def report(self, name, **figures):
        self.results.append({"name": name} | figures)
        shown = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
        )
        print(f"{name}:", ", ".join(shown), flush=True)

    def time(self, call, repeats):
        """The mean in seconds, after one call that compiles and allocates."""
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        call()
        wait()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - began) / repeats

    def clear(self):
        """Frees what can be freed, and returns the GiB that stay."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return self.peak_gib()

    def peak_gib(self):
        return torch.cuda.max_memory_allocated() / GIB if self.on_gpu else 0.0

    def models(self):
        for name, shape in ({"tiny": TINY} if self.tiny else MODELS).items():
            torch.manual_seed(0)
            with self.device:
                model = AutoModelForCausalLM.from_config(Qwen3Config(**shape, tie_word_embeddings=True))
            yield name, model.float().eval()

    def head(self):
        """Forward and backward with entropy, as the learner runs it, the weight's half-precision copy included."""
        tokens, width, vocabulary = (16, 8, 64) if self.tiny else (8192, 4096, 151_936)
        hidden, factor = self.random(tokens, width), self.random(vocabulary, width) / width**0.5
        logits = self.random(tokens, vocabulary)

        def three_products(hidden, factor, logits):
            return torch.mm(hidden, factor.T, out=logits) @ factor, logits.T @ hidden

        bare = self.time(partial(three_products, hidden, factor, logits), 5)
        weight = factor.float().requires_grad_()
        weight.grad = torch.zeros_like(weight)
        del factor, logits
        targets = Targets(
            np.arange(tokens), np.random.default_rng(0).integers(vocabulary, size=tokens), np.ones(tokens)
        )

        def loss(part, scores):
            return -(scores["log_probs"] + 0.01 * scores["entropy"]).sum() / tokens

        def fused():
            head = Head(weight, dtype=self.dtype, prepared=Weight(weight, weight.detach().to(self.dtype), True))
            head_loss(hidden.detach().requires_grad_(), head, targets, ["entropy"], loss)[0].backward()

        before = self.clear() - hidden.nbytes * self.on_gpu / GIB
        seconds = self.time(fused, 5)
        extra = self.peak_gib() - before
        figures = {"ms": 1e3 * seconds, "bare_products_ms": 1e3 * bare, "ratio": seconds / bare, "extra_gib": extra}
        self.report("head", **figures, within_target=seconds <= 1.2 * bare and extra < 2)

    def attention(self):
        """Forward and backward on rows that share nothing, where SDPA can do the same work."""
        shape, rows, length = TINY if self.tiny else MODELS["Qwen3-0.6B"], 8, 2 * self.size
        heads = shape["num_attention_heads"], shape["num_key_value_heads"], shape["num_key_value_heads"]
        inputs = [self.random(rows * length, count, shape["head_dim"]).requires_grad_() for count in heads]
        index, upstream = np.arange(rows * length), torch.randn_like(inputs[0])
        mask, scale = RangeMask(index, (index // length + 1) * length, index % length), shape["head_dim"] ** -0.5

        def sdpa():
            by_head = (x.transpose(0, 1)[None] for x in inputs)
            return baselines.row_by_row(None, *by_head, None, row_lengths=[length] * rows, scaling=scale)[0].squeeze(0)

        ours, theirs = (
            self.time(lambda attend=attend: torch.autograd.grad(attend(), inputs, upstream), 10)
            for attend in (lambda: range_attention(*inputs, mask, scale=scale), sdpa)
        )
        self.report("attention", ms=1e3 * ours, sdpa_ms=1e3 * theirs)

    def update(self):
        for name, model in self.models():
            batches = workloads(model.config.vocab_size, self.size)
            ours = self._sapwood(model, batches)
            theirs = [self._baseline(baseline, model, batches) for baseline in (baselines.padded, baselines.packed)]
            for workload, rows in batches.items():
                (seconds, norm, gib), padded, packed = (system[workload] for system in (ours, *theirs))
                tokens, flops = tree_work(model, rows)
                saved, tflops = sum(baselines.length(row) - 1 for row in rows) / tokens, flops / seconds / 1e12
                self.report(
                    f"update {name} {workload}",
                    seconds=seconds,
                    padded_seconds=padded[0],
                    packed_seconds=packed[0],
                    over_packed=packed[0] / seconds,
                    target=max(1.0, 0.85 * saved),
                    tflops=tflops,
                    share_of_peak=self.peak and tflops / self.peak,
                    gib=gib,
                    packed_gib=packed[2],
                )
                if any(not math.isclose(norm, x[1], rel_tol=0.05 if self.on_gpu else 1e-4) for x in (padded, packed)):
                    self.faults.append(f"{name} {workload}: gradient norms of {norm}, {padded[1]} and {packed[1]}.")

    def hybrid(self):
        """An update of Qwen3.5. The packed baseline would let a row's state run on into the next, so it is left out."""
        config = Qwen3_5TextConfig(**TINY_HYBRID if self.tiny else HYBRID, tie_word_embeddings=True)
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(config).float().eval()
        batches = workloads(config.vocab_size, self.size)
        ours, theirs = self._sapwood(model, batches), self._baseline(baselines.padded, model, batches)
        for workload, rows in batches.items():
            (seconds, norm, gib), (padded_seconds, padded_norm, padded_gib) = ours[workload], theirs[workload]
            saved = sum(baselines.length(row) - 1 for row in rows) / tree_work(model, rows)[0]
            self.report(
                f"hybrid {workload}",
                flash_linear_attention=is_flash_linear_attention_available(),
                seconds=seconds,
                padded_seconds=padded_seconds,
                over_padded=padded_seconds / seconds,
                target=max(1.0, 0.8 * saved),
                gib=gib,
                padded_gib=padded_gib,
            )
            if not math.isclose(norm, padded_norm, rel_tol=0.05 if self.on_gpu else 1e-4):
                self.faults.append(f"hybrid {workload}: gradient norms of {norm} and {padded_norm}.")

    def _each(self, update, batches):
        """The seconds, the gradient's norm and the peak GiB of an update on each batch."""
        results = {}
        for workload, rows in batches.items():
            norms = []
            self.clear()
            seconds = self.time(lambda norms=norms, rows=rows: norms.append(update(rows)), 2)
            results[workload] = seconds, norms[0], self.peak_gib()
        return results

    def _sapwood(self, model, batches):
        self.clear()
        learner = sw.Learner(sw.load_policy(model, precision=self.precision, device=self.device), optimizer=ADAMW)
        if learner.policy.layout != "tree":
            self.faults.append(f"{type(model).__name__} is not in the tree, because {learner.policy.layout_reason}.")
        self.report("sapwood", layout=learner.policy.layout, max_tokens=learner.max_tokens)
        return self._each(
            lambda rows: learner.update(sw.Rollouts.from_rows(rows), sw.losses.PPO())["grad_norm"], batches
        )

    def _baseline(self, baseline, model, batches):
        """With the largest passes that fit."""
        self.clear()
        optimizer = ADAMW(model.parameters())
        for rows in (8, 6, 4, 2, 1):
            settings = {"max_tokens": rows * 2 * self.size, "autocast": self.autocast}
            try:
                results = self._each(partial(baselines.update, baseline, model, optimizer, **settings), batches)
            except torch.OutOfMemoryError:
                optimizer.zero_grad()
            else:
                self.report(baseline.__name__, max_tokens=settings["max_tokens"])
                return results
        raise SystemExit(f"The {baseline.__name__} baseline does not fit this GPU.")

    def sampler(self):
        """Eight responses to each of eight prompts, beside `generate` on a half-precision copy of the model."""
        for name, model in self.models():
            prompts, new = torch.randint(model.config.vocab_size, (8, self.size), device=self.device), self.size // 8
            plain = copy.deepcopy(model).to(self.dtype)
            policy = sw.load_policy(model, precision=self.precision, device=self.device)
            settings = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "pad_token_id": 0}
            calls = {
                "": partial(sample_afresh, policy, prompts.tolist(), n=8),
                "generate_": partial(plain.generate, prompts, attention_mask=torch.ones_like(prompts), **settings),
            }
            figures = {}
            for prefix, call in calls.items():
                before = self.clear()
                figures[f"{prefix}tokens_per_second"] = 64 * new / self.time(partial(call, max_new_tokens=new), 1)
                figures[f"{prefix}extra_gib"] = self.peak_gib() - before
            self.report(f"sampler {name}", **figures)

    def step(self):
        """A whole GRPO step of the smaller model, on 16 groups of eight answers whose lengths are uneven.

        A random model draws each token about equally often. So with this share of them as stops, lengths are
        geometric with a mean near half of `size`, and one answer in seven runs to the limit of `size`.
        """
        name, model = next(self.models())
        self.clear()
        vocabulary = model.config.vocab_size
        learner = sw.Learner(sw.load_policy(model, precision=self.precision, device=self.device), optimizer=ADAMW)
        prompts = np.random.default_rng(0).integers(vocabulary, size=(2 if self.tiny else 16, self.size // 4)).tolist()
        sample = partial(sample_afresh, learner.policy, prompts, n=8, stop=range(2 * vocabulary // self.size), seed=0)

        def update(batch):
            rewards = np.random.default_rng(0).random(len(batch))
            learner.update(sw.advantages.grpo(batch.with_columns(reward=rewards)), sw.losses.PPO())

        update(sample(max_new_tokens=4))  # it compiles
        began = time.perf_counter()
        batch = sample(max_new_tokens=self.size)
        sampled = time.perf_counter()
        update(batch)  # both end by waiting for the device
        seconds, lengths = time.perf_counter() - began, batch.lengths
        self.report(
            f"step {name}",
            seconds=seconds,
            sampling_share=(sampled - began) / seconds,
            tokens_per_second=float(lengths.sum()) / seconds,
            mean_length=float(lengths.mean()),
            longest=int(lengths.max()),
            gib=self.peak_gib(),
        )
