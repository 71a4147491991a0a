"""The GPU tests and the GPU benchmarks, the most telling first.

    python benchmarks/gpu.py --json figures.jsonl

It runs from a bare checkout, with no network. Each part has a process of its own, so one that fails or hangs does not
end the others, and each figure is saved as it comes. It fails if a part fails, if a kernel gave way to the portable
path, or if a baseline's gradient is not sapwood's.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATHS = [str(ROOT / "src"), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
sys.path[:0] = PATHS
# A process that has started CUDA cannot be forked, and the last of these lets torch count GPUs without starting it.
os.environ |= {"PYTHONPATH": os.pathsep.join(PATHS), "HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

PARTS = ("tests", "step", "sampler", "update", "lora", "attention", "head", "mixture", "hybrid", "learning")
NO_TESTS_SELECTED = 5  # pytest's exit status


def run_tests(arguments: argparse.Namespace) -> bool:
    folder, on_gpu = ROOT / "tests" / "gpu", arguments.device == "cuda"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--confcutdir", str(folder), *(["-k", "a_logit_of_minus_infinity"] if arguments.tiny else [])]

    def run(target: Path) -> bool:
        done = subprocess.run([*command, target], env=environment, cwd=ROOT, capture_output=True, text=True)
        print(f"{target.name}\n{done.stdout}{done.stderr}", flush=True)
        return done.returncode == 0 or (arguments.tiny and done.returncode == NO_TESTS_SELECTED)

    # Most of their time on a GPU goes to compiling, so there the files run side by side.
    with ThreadPoolExecutor(arguments.jobs) as pool:
        return all(list(pool.map(run, sorted(folder.glob("test_*.py")) if on_gpu else [folder])))


def measure(part: str, arguments: argparse.Namespace) -> None:
    import gpu_measures
    from gpu_bench import Bench

    bench = Bench(arguments)
    getattr(gpu_measures, part)(bench)
    sys.exit("\n".join(bench.all_faults()) or None)


def run_alone(part: str, arguments: argparse.Namespace) -> bool:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_measures"])  # so that torch and transformers are imported once
    process = context.Process(target=measure, args=(part, arguments))
    process.start()
    process.join(arguments.timeout)
    if process.is_alive():
        print(f"{part} has run for {arguments.timeout} s, and is stopped.", flush=True)
        process.kill()
        process.join()
    return process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and two tests, to try this program itself")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts, in this order")
    parser.add_argument("--models", nargs="+", help="only the models whose names hold one of these words")
    parser.add_argument("--no-baselines", dest="baselines", action="store_false", help="time sapwood alone")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="add the kernels that take sapwood's time to it")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add each figure to it, as a line of JSON")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bf16 peak, if it is not a known one")
    parser.add_argument("--timeout", type=int, default=600, help="the seconds that one benchmark may take")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="files of tests at once; lower it under 80 GB")
    arguments = parser.parse_args()
    failed = []
    for part in arguments.only:
        began = time.perf_counter()
        passed = run_tests(arguments) if part == "tests" else run_alone(part, arguments)
        failed += [] if passed else [part]
        print(f"{part} {'took' if passed else 'FAILED after'} {time.perf_counter() - began:.0f} s.\n", flush=True)
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
