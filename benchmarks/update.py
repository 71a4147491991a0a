"""Times one PPO update on the CPU in sapwood, TRL, verl and sapwood as verl's engine, each in a process of its own.

make peers && PYTHONPATH=.peers python benchmarks/update.py
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial

from update_workloads import SHAPES, build

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For time, glibc keeps what is freed, as page faults are dear on virtual machines. For memory it returns it at
# once, so that the peak resident size is the peak of what is live. Every system gets the same.
ALLOCATOR = {
    "time": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_TOP_PAD_": str(2**28)},
    "memory": {"MALLOC_MMAP_THRESHOLD_": str(2**20)},
    "default": {},
}


def seconds_of(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def peak_flops(precision):
    """The best rate of a large square product, through torch's library or sapwood's kernel."""
    import torch

    from sapwood.kernels.products import product

    square = torch.randn(2048, 2048).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    out = torch.empty_like(square)
    ways = (partial(multiply, square, square, out=out) for multiply in (torch.mm, product))
    return 2 * 2048**3 / min(seconds_of(way) for way in ways for _ in range(10))


def needed_flops(rows):
    """Of the products that the rows' tree cannot do without, forward and backward. Nothing recomputed counts."""
    import numpy as np
    from transformers import AutoConfig

    from sapwood import Rollouts
    from sapwood.plan import plan_passes

    config = AutoConfig.from_pretrained(MODEL)
    (tree,) = plan_passes(Rollouts.from_rows(rows), np.arange(len(rows)), "tree", 10**9)
    layers, width, read = config.num_hidden_layers, config.hidden_size, len(tree.read())
    heads = config.num_attention_heads + config.num_key_value_heads
    projections = tree.size * layers * 2 * width * heads * config.head_dim
    mlps = (tree.size * (layers - 1) + read) * 3 * width * config.intermediate_size
    attention = int((tree.depth + 1).sum()) * layers * 2 * config.num_attention_heads * config.head_dim
    return 6 * (projections + mlps + attention + read * width * config.vocab_size)


def measure(args, workload, system):
    import torch
    from update_systems import SYSTEMS

    precision = args.precision or ("bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32")
    update = SYSTEMS[system](MODEL, precision)
    seeds = range(1 + args.repeats)
    batches = [build(workload, seed, shorten=8) if args.new_shapes else build(workload) for seed in seeds]
    times, peaks = [], []
    update(batches[0])  # it builds the optimiser's state
    for rows in batches[1:]:
        times.append(seconds_of(update, rows))
        if system == "sapwood" and not args.memory:  # at once, as a shared machine's speed wanders
            peaks.append(peak_flops(precision))
    result = {"precision": precision, "s": statistics.median(times)}
    result["GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if peaks:
        rate = statistics.median(needed_flops(rows) / s for rows, s in zip(batches[1:], times, strict=True))
        result |= {"GFLOP/s": rate / 1e9, "peak GFLOP/s": statistics.median(peaks) / 1e9}
    print(json.dumps(result))


def compare(args):
    figure = "GiB" if args.memory else "s"
    environment = os.environ | ALLOCATOR["memory" if args.memory else args.allocator]
    for workload in args.workloads:
        costs = {}
        for system in args.systems:
            command = [sys.executable, *sys.argv, "--one", workload, system]
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode:
                sys.exit(f"{system} failed on {workload}:\n{child.stderr[-2000:]}")
            result = json.loads(child.stdout.splitlines()[-1])
            costs[system] = result[figure]
            line = f"{workload:9} {system:15} {result['precision']} {result[figure]:7.2f} {figure}"
            if system == "sapwood" and not args.memory:
                rate, peak = result["GFLOP/s"], result["peak GFLOP/s"]
                line += f"   {rate:.0f} of {peak:.0f} GFLOP/s, {rate / peak:.0%}"
            print(line, flush=True)
        ours, in_verl = costs.pop("sapwood", None), costs.pop("sapwood-in-verl", None)
        if ours and in_verl:  # the share of the speed-up over verl that is kept, as verl's own time cancels
            print(f"{workload:9} sapwood / sapwood-in-verl: {ours / in_verl:.2f}", flush=True)
        if ours and costs:
            print(f"{workload:9} best peer / sapwood: {min(costs.values()) / ours:.2f}", flush=True)


if __name__ == "__main__":
    systems = ["sapwood", "sapwood-in-verl", "trl", "verl", "verl-fused"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", nargs="+", default=systems, choices=systems)
    parser.add_argument("--workloads", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 if the CPU has it")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="compare peak memory instead of time")
    parser.add_argument("--new-shapes", action="store_true", help="give every update a batch of another shape")
    parser.add_argument("--allocator", default="time", choices=["time", "default"], help="glibc's settings")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.one:
        measure(parsed, *parsed.one)
    else:
        compare(parsed)
