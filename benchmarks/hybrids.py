"""Times one PPO update of a random Qwen3.5 on the CPU: in sapwood, in an earlier sapwood and in padded transformers.

    python benchmarks/hybrids.py --before c623163    # a git revision, or a folder that holds src/sapwood

Each system runs in a process of its own. The target is a speed-up over every other system of 80% of the tokens saved
(the rows' tokens over their tree's), and at least 1. It exits non-zero if a workload misses that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from update import ALLOCATOR
from update_workloads import SHAPES, build

# Qwen3.5-0.8B at half its width and two thirds of its depth, with the workloads' vocabulary: 110M weights.
QWEN3_5 = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SHARE_OF_SAVING = 0.8
RATE = 1e-6
PADDED_TOKENS = 1024  # in one pass of transformers, as the peers of update.py get


def random_model():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **QWEN3_5), dtype=torch.float32)


def sapwood(precision):
    import torch

    import sapwood as sw

    policy = sw.load_policy(random_model(), precision=precision, device="cpu")
    learner = sw.Learner(policy, optimizer=partial(torch.optim.AdamW, lr=RATE, fused=True))
    return lambda rows: learner.update(sw.Rollouts.from_rows(rows), sw.losses.PPO())


def padded(precision):
    """Rows are sorted by length and padded on the right. Logits are computed only where a token is scored."""
    import torch

    model = random_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def loss_of(rows):
        ids = [torch.tensor(row["prompt"] + row["response"]) for row in rows]
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            hidden = model.model(torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), use_cache=False)[0]
            scored = [x[len(row["prompt"]) - 1 : length(row) - 1] for x, row in zip(hidden, rows, strict=True)]
            logits = model.lm_head(torch.cat(scored))
        targets = torch.tensor([token for row in rows for token in row["response"]])
        old = torch.tensor([value for row in rows for value in row["old_log_probs"]])
        advantages = torch.tensor([row["advantages"] for row in rows for _ in row["response"]])
        ratio = (-torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none") - old).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()

    def update(rows):
        waiting, count = sorted(rows, key=length, reverse=True), sum(len(row["response"]) for row in rows)
        while waiting:
            together = max(1, PADDED_TOKENS // length(waiting[0]))
            (loss_of(waiting[:together]) / count).backward()
            waiting = waiting[together:]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def length(row):
    return len(row["prompt"]) + len(row["response"])


def tokens_saved(workload):
    tokens = sum(prompt + response for _, _, prompt, response in SHAPES[workload])
    return tokens / (tokens - sum(common for _, common, _, _ in SHAPES[workload]))


def measure(args, system):
    import torch

    precision = args.precision or ("bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32")
    update = (padded if system == "padded" else sapwood)(precision)
    update(build("distinct"))  # it builds the optimiser's state and the kernels, and grows the heap
    seconds = {}
    for workload in args.workloads:
        times = []
        for _ in range(args.repeats):
            rows, start = build(workload), time.perf_counter()
            update(rows)
            times.append(time.perf_counter() - start)
        seconds[workload] = min(times)
    print(json.dumps({"precision": precision, "seconds": seconds}))


def source_of(before, scratch):
    """The folder to import the earlier sapwood from."""
    if (Path(before) / "src" / "sapwood").is_dir():
        return Path(before).resolve() / "src"
    archive = subprocess.run(["git", "archive", before, "src"], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        sys.exit(f"{before} is neither a folder that holds src/sapwood nor a git revision.")
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return Path(scratch) / "src"


def run(system, environment):
    command = [sys.executable, *sys.argv, "--one", system]
    child = subprocess.run(command, env=os.environ | ALLOCATOR["time"] | environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{system} failed:\n{child.stderr[-2000:]}")
    result = json.loads(child.stdout.splitlines()[-1])
    times = "   ".join(f"{workload} {seconds:.2f} s" for workload, seconds in result["seconds"].items())
    print(f"{system:8} {result['precision']}   {times}", flush=True)
    return result["seconds"]


def compare(args):
    with tempfile.TemporaryDirectory() as scratch:
        others = {"before": {"PYTHONPATH": str(source_of(args.before, scratch))}} if args.before else {}
        ours = run("sapwood", {})
        theirs = {system: run(system, environment) for system, environment in (others | {"padded": {}}).items()}
    missed = False
    for workload in args.workloads:
        speed_ups = {system: seconds[workload] / ours[workload] for system, seconds in theirs.items()}
        target = max(1, SHARE_OF_SAVING * tokens_saved(workload))
        is_met = min(speed_ups.values()) >= target
        missed |= not is_met
        figures = ", ".join(f"{speed_up:.2f} times {system}" for system, speed_up in speed_ups.items())
        verdict = "met" if is_met else "MISSED"
        print(f"{workload:9} tokens saved {tokens_saved(workload):.2f}: {figures}; target {target:.2f} {verdict}")
    sys.exit(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", help="an earlier sapwood to compare with")
    parser.add_argument("--workloads", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 if the CPU has it")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.one:
        measure(parsed, parsed.one)
    else:
        compare(parsed)
