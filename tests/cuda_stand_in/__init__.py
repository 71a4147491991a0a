"""A stand-in `cuda` device, on which tests run the CUDA branches. It is no GPU: see README.md."""

from tests.cuda_stand_in.device import live_bytes, measure
from tests.cuda_stand_in.processes import GIB, on_stand_in, run

__all__ = ["GIB", "live_bytes", "measure", "on_stand_in", "run"]
