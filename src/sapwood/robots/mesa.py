"""Drawing frames through Mesa in a process that also trains."""

import importlib
from contextlib import suppress


def import_triton_first() -> None:
    """Triton, which torch's optimisers import, crashes the process if Mesa's copy of LLVM was loaded before its own."""
    with suppress(ImportError):
        importlib.import_module("triton")
