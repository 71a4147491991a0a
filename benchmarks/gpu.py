"""The GPU tests, and then the GPU benchmarks.

    python benchmarks/gpu.py

It runs from a bare checkout, with no network, and needs only torch, Triton, transformers and pytest. It fails if a
test fails, if a kernel gave way to the portable path, or if a baseline's gradient is not sapwood's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))
os.environ["HF_HUB_OFFLINE"] = "1"

import torch  # noqa: E402

PARTS = ("tests", "head", "attention", "update", "hybrid", "sampler", "step")
NO_TESTS_SELECTED = 5  # pytest's exit status


def run_tests(device: torch.device, tiny: bool) -> bool:
    folder = ROOT / "tests" / "gpu"
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", "--confcutdir", str(folder)]
    command += ["-k", "a_logit_of_minus_infinity"] if tiny else []
    # Most of their time goes to compiling, so on a GPU with room for it the files run side by side.
    roomy = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 60 << 30
    targets = sorted(folder.glob("test_*.py")) if roomy else [folder]
    environment |= {"OMP_NUM_THREADS": "2"} if roomy else {}

    def run(target: Path) -> bool:
        done = subprocess.run([*command, target], env=environment, cwd=ROOT, capture_output=roomy, text=True)
        if roomy:
            print(f"{target.name}\n{done.stdout}{done.stderr}", flush=True)
        return done.returncode == 0 or (roomy and tiny and done.returncode == NO_TESTS_SELECTED)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(run, targets)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and two tests, to try this program itself")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bf16 peak, if it is not a known one")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    began = time.perf_counter()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu --tiny` tries this program without one.")
    device = torch.device(arguments.device, 0) if arguments.device == "cuda" else torch.device("cpu")
    faults = [] if "tests" not in arguments.only or run_tests(device, arguments.tiny) else ["Tests failed."]

    from gpu_measures import Bench

    from sapwood.kernels.dispatch import failed_checks

    bench = Bench(device, arguments.tiny, arguments.peak_tflops)
    for part in PARTS[1:]:
        if part in arguments.only:
            getattr(bench, part)()
    faults += bench.faults + [f"{key} failed its check." for key in failed_checks()]
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=1))
    print(f"\n{time.perf_counter() - began:.0f} s in all.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
