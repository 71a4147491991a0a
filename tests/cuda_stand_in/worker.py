"""A process on the stand-in, which calls the functions that it is sent."""

import gc
import os
import pickle
import traceback
from multiprocessing.connection import Connection

import pytest
import torch
import torch.distributed as dist

from tests.cuda_stand_in import device, patches


def serve(descriptor, rank, size, store_path):
    pipe = Connection(int(descriptor))
    rank, size = int(rank), int(size)
    torch.set_num_threads(1)
    patches.install()
    if size > 1:
        store = dist.FileStore(store_path, size)
        dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size)
    # Under pytest, a failed `assert` in a test module shows its values.
    pytest.main(["-p", "no:terminal", "-p", "no:cacheprovider", "--capture=no"], plugins=[_Server(pipe, size)])


class _Server:
    """A pytest plugin that answers calls in place of collecting tests."""

    def __init__(self, pipe, size):
        self._pipe, self._size = pipe, size

    def pytest_collection(self):
        while True:
            try:
                message = self._pipe.recv_bytes()
            except EOFError:
                os._exit(0)
            self._pipe.send_bytes(self._answer(message))

    def _answer(self, message):
        try:
            return pickle.dumps((None, _call(*pickle.loads(message))))
        except BaseException:  # pytest's own failures are no `Exception`
            return pickle.dumps((traceback.format_exc(), None))
        finally:
            if self._size == 1 and dist.is_initialized():
                dist.destroy_process_group()  # a learner that offloads makes a group of one


def _call(function, memory, capability):
    gc.collect()
    # What earlier calls left in caches is not taken from this one's memory.
    device.counters().total_bytes = device.live_bytes() + memory
    device.reset_peak()
    patches.PROPERTIES.total_memory = memory
    patches.PROPERTIES.major, patches.PROPERTIES.minor = capability
    return function()
