"""The stand-in as seen from inside its process: what it has counted, and what it says of itself."""

import ctypes
import gc
import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

#: Holds the library's path, and is set only in a process that runs on the stand-in.
LIBRARY_VARIABLE = "SAPWOOD_CUDA_STAND_IN"


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("total_bytes", "live_bytes", "peak_bytes", "operations", "waits")]


@dataclass
class Usage:
    """What a block of code took. Bytes are those of tensors, over what was live when the block began."""

    peak_bytes: int = 0
    kept_bytes: int = 0
    operations: int = 0
    #: How often the host would have waited for a GPU: blocking copies, `.item()`, `nonzero` and the like.
    waits: int = 0


def is_active():
    return LIBRARY_VARIABLE in os.environ


@cache
def library():
    return ctypes.CDLL(os.environ[LIBRARY_VARIABLE])


@cache
def counters():
    return Counters.in_dll(library(), "counters")


def live_bytes():
    """The bytes of all tensors that are on the device now."""
    return counters().live_bytes


def reset_peak():
    counters().peak_bytes = live_bytes()


@contextmanager
def measure():
    """Gives a `Usage`, which is filled in when the block ends. Blocks must not be nested."""
    gc.collect()  # or earlier garbage, freed inside the block, would hide some of what it took
    reset_peak()
    usage = Usage()
    before = Counters.from_buffer_copy(counters())
    yield usage
    after = counters()
    usage.peak_bytes = after.peak_bytes - before.live_bytes
    usage.kept_bytes = after.live_bytes - before.live_bytes
    usage.operations = after.operations - before.operations
    usage.waits = after.waits - before.waits
