"""Running functions on the stand-in. It changes torch for good, so it gets processes of its own."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial, wraps
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import pytest

from tests.cuda_stand_in import build, device

GIB = 2**30
PATIENCE = 300  # seconds; it only ends a hang
# torch asks once, as it is imported, whether it has a device. The library must be there by then.
_PROGRAM = f"""
import ctypes, os, sys
ctypes.CDLL(os.environ["{device.LIBRARY_VARIABLE}"])
from tests.cuda_stand_in.worker import serve
serve(*sys.argv[1:])
"""
_groups = {}


def run(function, *args, ranks=1, memory=80 * GIB, capability=(9, 0)):
    """Calls `function(*args)` on each of `ranks` stand-in devices, and returns a list of the results.

    Each device has `memory` free bytes, and raises `torch.OutOfMemoryError` beyond them. The function must be at the
    top level of a module, and its arguments and result must pickle: bring tensors to the host first. An exception
    fails the test, and a machine on which the stand-in cannot work skips it.
    """
    if reason := build.why_unavailable():
        pytest.skip(reason)
    if ranks not in _groups:
        _groups[ranks] = _Group(ranks)
    group = _groups[ranks]
    try:
        return group.call(pickle.dumps((partial(function, *args), memory, capability)))
    finally:
        # After a failure on one rank, the others may be stuck in a collective.
        if group.is_busy:
            _groups.pop(ranks).close()


def on_stand_in(**settings):
    """Decorates a test so that its body runs on the stand-in. It takes the keywords of `run`."""

    def decorate(test):
        @wraps(test)
        def wrapper(**arguments):
            if device.is_active():
                test(**arguments)
            else:
                run(partial(wrapper, **arguments), **settings)

        return wrapper

    return decorate


class _Group:
    """One process for each rank. They stay alive between calls, as importing takes most of their time."""

    def __init__(self, size):
        environment = os.environ | {
            device.LIBRARY_VARIABLE: str(build.library()),
            "SAPWOOD_GPU_KERNELS": "0",  # Triton cannot compile for this device
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        self._unanswered = []
        for rank in range(size):
            ours, theirs = Pipe()
            arguments = [theirs.fileno(), rank, size, Path(self._folder.name, "store")]
            process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", _PROGRAM, *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                env=environment,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def is_busy(self):
        return bool(self._unanswered)

    def call(self, message):
        self._unanswered = list(self._pipes)
        for pipe in self._pipes:
            pipe.send_bytes(message)
        results = {}
        while self._unanswered:
            ready = wait(self._unanswered, PATIENCE)
            if not ready:
                pytest.fail(f"Ranks {[self._pipes.index(pipe) for pipe in self._unanswered]} of the stand-in hang.")
            for pipe in ready:
                results[pipe] = self._receive(pipe)
        return [results[pipe] for pipe in self._pipes]

    def _receive(self, pipe):
        rank = self._pipes.index(pipe)
        try:
            failure, result = pickle.loads(pipe.recv_bytes())
            self._unanswered.remove(pipe)
        except (EOFError, ConnectionError):
            failure = f"The process ended with status {self._processes[rank].wait()}."
        if failure:
            pytest.fail(f"On rank {rank} of the stand-in:\n{failure}", pytrace=False)
        return result

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._folder.cleanup()


@atexit.register
def _close_all():
    for group in _groups.values():
        group.close()
