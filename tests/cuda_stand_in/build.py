"""Compiling device.cpp, once for each source, compiler and build of torch."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = shlex.split(os.environ.get("CXX") or "c++")


def why_unavailable():
    """The reason that the stand-in cannot work here, or None."""
    if sys.platform != "linux":
        return "The CUDA stand-in is built only on Linux."
    if torch.version.cuda or torch.version.hip or torch.version.xpu:
        return "The CUDA stand-in needs a CPU build of torch, and this one has a device of its own."
    if shutil.which(COMPILER[0]) is None:
        return f"The CUDA stand-in needs a C++ compiler, and there is no `{COMPILER[0]}`."
    return None


@cache
def library():
    """The path of the compiled library."""
    home = Path(torch.__file__).parent
    options = ["-std=c++20", "-shared", "-fPIC", "-isystem", str(home / "include")]
    options += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-ltorch_cpu", "-lc10"]
    compiler_version = subprocess.run([*COMPILER, "--version"], capture_output=True, check=True).stdout
    key = (SOURCE.read_bytes(), COMPILER, compiler_version, options, torch.__version__, torch.version.git_version)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sapwood"
    target = folder / f"cuda-stand-in-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # It gets its name only when it is whole, as other test runs may be looking for it.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / target.name
            result = subprocess.run([*COMPILER, SOURCE, "-o", built, *options], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{SOURCE.name} does not compile:\n{result.stderr}")
            built.replace(target)
    return target
