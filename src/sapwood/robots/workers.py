"""Simulators in processes of their own, as the collector sees them."""

import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import numpy as np

from sapwood.config.project import MODULE_PREFIX
from sapwood.errors import require
from sapwood.robots.scenes import Scene, SceneError
from sapwood.robots.simulators import Failure, Progress

_IMPORT_SECONDS = 600.0
_CLOSING_SECONDS = 5.0


class WorkerPool:
    """`count` workers, each of which runs one episode at a time, of any scene. They start when first needed."""

    def __init__(self, scenes: Mapping[str, Scene], count: int, timeout: float) -> None:
        if not hasattr(os, "fork"):
            raise ValueError("`workers` needs a system that can fork, such as Linux. Leave it at 0.")
        self._launcher = _Launcher(_pickled(scenes))
        self.workers = [Worker(self._launcher, timeout) for _ in range(count)]
        weakref.finalize(self, _close, self.workers, self._launcher)

    def close(self) -> None:
        _close(self.workers, self._launcher)


class Worker:
    """A `Simulator` whose process is replaced if it raises, dies, or takes over `timeout` seconds for an answer."""

    def __init__(self, launcher: "_Launcher", timeout: float) -> None:
        self.task: str | None = None
        self._launcher, self._timeout = launcher, timeout
        self._connection: Connection | None = None
        self._process = 0
        self._deadline: float | None = None  # set while an answer is due

    def begin(self, task: str, start: int) -> None:
        # It may have died while it was idle, or owe an answer to a collection that was interrupted.
        if self._connection is not None and (self._deadline is not None or self._connection.poll()):
            self.end()
        if self._connection is None:
            self._process, self._connection = self._launcher.start_worker()
        self.task = task
        self._send((task, start))

    def advance(self, actions: np.ndarray) -> None:
        self._send(actions)

    def answer(self) -> Progress | Failure:
        assert self._connection is not None and self._deadline is not None
        try:
            if not self._connection.poll(max(0.0, self._deadline - time.monotonic())):
                self.end()
                return Failure(f"its simulator gave no answer within the `timeout` of {self._timeout:g} s")
            answer = self._connection.recv()
        except (EOFError, OSError):
            return Failure(_cause_of_death(self.end()))
        self._deadline = None
        if isinstance(answer, SceneError):
            raise answer
        if isinstance(answer, Failure):
            self.end()  # a simulator's native code may be in any state by now
        return answer

    def ask_to_close(self) -> None:
        if self._connection is not None and self._deadline is None:
            with suppress(OSError):
                self._connection.send(None)

    def end(self, patience: float = 0.0) -> int | None:
        """Ends its process, after waiting up to `patience` seconds for it to go. Returns its exit code, if known."""
        if self._connection is None:
            return None
        with self._connection:
            self._connection.poll(patience if self._deadline is None else 0.0)
            self.task = self._connection = self._deadline = None
            return self._launcher.end_worker(self._process)

    def _send(self, request: Any) -> None:
        assert self._connection is not None
        self._deadline = time.monotonic() + self._timeout
        with suppress(OSError):  # `answer` finds that it has died
            self._connection.send(request)


class _Launcher:
    """The process that forks the workers. It too is replaced if it dies."""

    def __init__(self, pickled_scenes: bytes) -> None:
        self._pickled_scenes = pickled_scenes
        self._process: subprocess.Popen | None = None
        self._control: Connection
        self._workers: set[int] = set()  # those of the present process

    def start_worker(self) -> tuple[int, Connection]:
        """Its process id, and the connection to it."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = self._start()
        ours, theirs = Pipe()
        with theirs:
            self._control.send(("start", None))
            send_handle(self._control, theirs.fileno(), self._process.pid)
            worker = self._control.recv()
        self._workers.add(worker)
        return worker, ours

    def end_worker(self, worker: int) -> int | None:
        """A worker whose launcher has died is left to see that its connection is closed."""
        if worker in self._workers:
            self._workers.remove(worker)
            with suppress(EOFError, OSError):
                self._control.send(("end", worker))
                return self._control.recv()
        return None

    def close(self) -> None:
        if self._process is not None:
            self._control.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
            self._process.kill()
            self._process.wait()
        self._process = None
        self._workers.clear()

    def _start(self) -> subprocess.Popen:
        self._control, theirs = Pipe()
        paths = [os.path.abspath(path) for path in sys.path]
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sapwood.robots.worker_process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # after Ctrl-C the trainer needs its workers to finish the step
            )
        try:
            self._control.send_bytes(self._pickled_scenes)
            problem = self._control.recv() if self._control.poll(_IMPORT_SECONDS) else "Its imports never ended."
        except (EOFError, OSError):
            problem = "Its process ended."
        if problem is not None:
            self.close()
            raise ValueError(f"A worker cannot load the scenes. {problem}")
        return process


def _pickled(scenes: Mapping[str, Scene]) -> bytes:
    """With their lambdas, and with the code of files that a configuration names, which a worker cannot import."""
    cloudpickle = require("cloudpickle", "robots", "`workers`")
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(dict(scenes))
        except Exception as error:
            raise ValueError(
                f"The scenes cannot be sent to the workers ({error}). Their functions must not hold an open "
                "environment, file or lock: let `make` build all that it needs."
            ) from error


def _close(workers: list[Worker], launcher: _Launcher) -> None:
    for worker in workers:
        worker.ask_to_close()
    deadline = time.monotonic() + _CLOSING_SECONDS
    for worker in workers:
        worker.end(patience=max(0.0, deadline - time.monotonic()))
    launcher.close()


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code is None:
        return "its worker died"
    if exit_code < 0:
        return f"its worker died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"its worker exited with code {exit_code}"
