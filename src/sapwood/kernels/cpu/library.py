"""Building the C++ kernels, and calling them with tensors."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC"]
_SUFFIXES = {torch.float32: "f32", torch.bfloat16: "bf16"}


@cache
def library() -> ctypes.CDLL | None:
    if os.environ.get("SAPWOOD_CPU_KERNELS") == "0":
        return None
    try:
        return ctypes.CDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger("sapwood").warning(
            "sapwood's CPU kernels need a C++ compiler with OpenMP, so slower PyTorch code runs instead (%s).", error
        )
        return None


def _built() -> Path:
    compiler = [os.environ.get("CXX", "c++"), *_FLAGS]
    # The predefined macros name the compiler and the instruction sets: machines may share a home folder.
    macros = subprocess.run([*compiler, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True, check=True).stdout
    code = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]pp")))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sapwood"
    target = folder / f"cpu-{hashlib.sha256(macros + code).hexdigest()[:16]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # ranks may build at the same time
            built, sources = Path(scratch) / target.name, sorted(_SOURCES.glob("*.cpp"))
            subprocess.run([*compiler, "-shared", "-o", built, *sources], capture_output=True, check=True)
            built.replace(target)
    return target


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels are there, and can read these tensors."""
    return all(x.is_cpu and x.dtype in _SUFFIXES and x.numel() for x in tensors) and library() is not None


def has(name: str, dtype: torch.dtype) -> bool:
    """Some kernels are built only for some processors."""
    return hasattr(library(), f"{name}_{_SUFFIXES[dtype]}")


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    """Runs the kernel's variant for `dtype`. It also gets torch's number of threads, as its first argument."""
    halves = (x.dtype for x in arguments if isinstance(x, Tensor) and x.element_size() == 2)
    assert all(half == dtype for half in halves)  # read as fp32, it would end at half its supposed size
    _kernel(f"{name}_{_SUFFIXES[dtype]}")(*map(_as_c, (torch.get_num_threads(), *arguments)))


@cache
def _kernel(symbol: str) -> Callable[..., None]:
    loaded = library()
    assert loaded is not None
    return ctypes.CFUNCTYPE(None).in_dll(loaded, symbol)


def _as_c(argument: Tensor | int | float | None) -> ctypes.c_void_p | ctypes.c_int64 | ctypes.c_float | None:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return None
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)
