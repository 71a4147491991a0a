"""Timing on a GPU, and keeping the figures."""

import gc
import json
import math
import statistics
import time
import warnings
from functools import cached_property, partial
from importlib.metadata import version

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from sapwood.kernels.dispatch import failed_checks

GIB = 1 << 30
# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the card's name.
PEAKS = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H200": 989, "A100": 312}
KERNELS_SHOWN = 32


class Bench:
    """`arguments` are those of `gpu.py`."""

    def __init__(self, arguments):
        self.arguments, self.tiny, self.on_gpu = arguments, arguments.tiny, arguments.device == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise SystemExit("torch sees no GPU. `--device cpu --tiny` tries this program without one.")
        self.device = torch.device("cuda", 0) if self.on_gpu else torch.device("cpu")
        self.precision, self.dtype = ("bf16", torch.bfloat16) if self.on_gpu else ("fp32", torch.float32)
        self.autocast = partial(torch.autocast, self.device.type, enabled=self.on_gpu, dtype=torch.bfloat16)
        self.size = 16 if self.tiny else 1024  # of a prompt, and of a response
        self.faults = []
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "cpu"
        self.peak = arguments.peak_tflops or next((peak for part, peak in PEAKS.items() if part in name), None)
        self.machine = {"device": name} | {package: version(package) for package in ("torch", "triton", "transformers")}
        # A card that is being slowed down shows here, and all of its figures are then worthless.
        square = self.random(8 * self.size, 8 * self.size)
        self.machine["product_tflops"] = round(
            2 * len(square) ** 3 / self.time_queued(lambda: square @ square, 10) / 1e12
        )
        print(*(f"{name} {value}" for name, value in self.machine.items()), sep=", ", flush=True)

    @cached_property
    def bytes_per_second(self):
        """Of a large copy, counting what it reads and what it writes."""
        source = self.random(self.size, self.size, self.size)
        return 2 * source.nbytes / self.time_queued(partial(torch.empty_like(source).copy_, source), 5)

    def random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def chosen(self, names):
        """Those of the models that were asked for."""
        words = self.arguments.models
        names = [name for name in names if not words or any(word in name for word in words)]
        return names[:1] if self.tiny else names

    def report(self, name, **figures):
        shown = (f"{key} {x:.4g}" if isinstance(x, float) else f"{key} {x}" for key, x in figures.items())
        print(f"{name}:", ", ".join(shown), flush=True)
        if self.arguments.json:
            with self.arguments.json.open("a") as file:
                print(json.dumps({"name": name} | figures | self.machine), file=file)

    def compare_norms(self, what, ours, theirs):
        if not math.isclose(ours, theirs, rel_tol=0.05 if self.on_gpu else 1e-4):
            self.faults.append(f"{what}: the gradient's norm is {theirs}, and sapwood's {ours}.")

    def all_faults(self):
        return self.faults + [f"{key} failed its check." for key in failed_checks()]

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def time_once(self, call):
        self.wait()
        began = time.perf_counter()
        call()
        self.wait()
        return time.perf_counter() - began

    def time(self, call, repeats):
        """The median in seconds, after one call that compiles and allocates."""
        call()
        return statistics.median(self.time_once(call) for _ in range(repeats))

    def time_queued(self, call, repeats):
        """For calls so short that starting one on an idle GPU would count."""
        return self.time(lambda: [call() is None for _ in range(repeats)], 3) / repeats

    def kernel_times(self, call):
        """The call's seconds, and the milliseconds of each launch by its kernel's name."""
        warnings.filterwarnings("ignore", "Warning: Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            seconds = self.time_once(call)
        times = {}
        for event in profiler.profiler.kineto_results.events():  # `key_averages` would take longer than the call
            if event.device_type() == DeviceType.CUDA:
                times.setdefault(event.name(), []).append(event.duration_ns() / 1e6)
        return seconds, times

    def profile(self, name, call):
        """Makes one more call, if `--profile` asks for it."""
        if not (self.arguments.profile and self.on_gpu):
            return
        seconds, totals = self.kernel_times(call)
        busy, launches = sum(map(sum, totals.values())), sum(map(len, totals.values()))
        with self.arguments.profile.open("a") as file:
            print(f"\n{name}: {1e3 * seconds:.0f} ms, with {busy:.0f} ms in {launches} kernels", file=file)
            for kernel, times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:KERNELS_SHOWN]:
                kernel = kernel.replace("at::native::", "").replace("(anonymous namespace)::", "")
                print(f"{sum(times):9.1f} ms {len(times):6} x {kernel:.150}", file=file)

    def clear(self):
        """Frees what can be freed, and returns the GiB that stay."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return self.peak_gib()

    def peak_gib(self):
        return torch.cuda.max_memory_allocated() / GIB if self.on_gpu else 0.0
