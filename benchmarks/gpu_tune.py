"""Times the attention kernels with other tiles, and prints the fastest as entries for `kernels/gpu/tiles.py`.

    python benchmarks/gpu_tune.py --widths 64 128 256

A tile's time is the sum over three trees: groups, turns and long answers. Candidates are compiled side by side first.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product

import gpu  # noqa: F401  # it sets the paths and the environment
import torch
from gpu_bench import Bench
from gpu_workloads import whole_tree, workloads
from triton.runtime.errors import OutOfResources

from sapwood.kernels.gpu import attention_tiles
from sapwood.kernels.gpu.attention import triton_attention
from sapwood.kernels.gpu.tiles import Tile
from sapwood.kernels.portable.attention import AttentionSettings

HEADS = 16, 4, 4
# (the program's own side, the visited side, warps). A group of four warps multiplies 64 rows.
SHAPES = [(128, 128, 8), (128, 64, 8), (128, 32, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (64, 32, 4), (64, 64, 8)]
STAGES = 3, 5
KERNELS = "forward", "backward_queries", "backward_keys"


def candidates(kernel):
    for (own, visited, warps), stages in product(SHAPES, STAGES):
        yield Tile(visited, own, warps, stages) if kernel == "backward_keys" else Tile(own, visited, warps, stages)


@cache
def masks(size):
    batches = workloads(1 << 20, size)
    return [whole_tree(batches[name]).mask for name in ("groups", "turns", "long")]


def run(width, kernel, tile, mask):
    device = torch.device("cuda", 0)
    tiles = attention_tiles(device, torch.bfloat16, width)._replace(**{kernel: tile})
    inputs = [torch.randn(len(mask.end), n, width, dtype=torch.bfloat16, device=device).requires_grad_() for n in HEADS]
    output = triton_attention(*inputs, mask, AttentionSettings(width**-0.5), dtype=torch.bfloat16, tiles=tiles)
    if kernel != "forward":
        output.backward(torch.randn_like(output))


def fits(candidate):
    try:
        run(*candidate, masks(16)[0])
    except OutOfResources:
        return False
    return True


def milliseconds(bench, width, kernel, tile):
    """On each of the trees."""
    _, times = bench.kernel_times(lambda: [run(width, kernel, tile, mask) for mask in masks(1024) for _ in range(3)])
    return [statistics.median(times[kernel][at : at + 3]) for at in range(0, len(times[kernel]), 3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256], help="of an attention head")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache, and time nothing")
    arguments = parser.parse_args(namespace=argparse.Namespace(device="cuda", tiny=False, peak_tflops=None))
    wanted = [(width, kernel, tile) for width in arguments.widths for kernel in KERNELS for tile in candidates(kernel)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        fitting = [one for one, does_fit in zip(wanted, pool.map(fits, wanted), strict=True) if does_fit]
    if arguments.compile_only:
        return
    timed = partial(milliseconds, Bench(arguments))
    for width in arguments.widths:
        best = []
        for kernel in KERNELS:
            times = {tile: timed(width, kernel, tile) for *which, tile in fitting if which == [width, kernel]}
            ranked = sorted(times, key=lambda tile: sum(times[tile]))
            for tile in ranked:
                print(f"{width:4} {kernel:17} {tuple(tile)!s:18}", *(f"{ms:7.3f}" for ms in times[tile]), "ms")
            best.append(f"Tile{tuple(ranked[0])}")
        print(f"    {width}: Tiles({', '.join(best)}),", flush=True)


if __name__ == "__main__":
    main()
