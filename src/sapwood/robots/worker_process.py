"""What runs in the workers' processes.

One fresh interpreter, the launcher, imports what the scenes need and then forks each worker. So the imports are paid
for once, and a dead worker is replaced at once. The trainer itself cannot fork: its CUDA and OpenGL contexts would
not survive that. `multiprocessing` is not used to start it, as that would run the user's script again.
"""

import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from sapwood.robots.scenes import Scene, SceneError
from sapwood.robots.simulators import LocalSimulator


def launch(control: Connection) -> None:
    """Starts and ends workers as it is told. When the trainer has gone, however it went, it ends them all."""
    workers: set[int] = set()
    try:
        scenes = _receive_scenes(control)
        while True:
            command, worker = control.recv()
            if command == "start":
                worker = _fork(scenes, control)
                workers.add(worker)
                control.send(worker)
            else:
                workers.remove(worker)
                control.send(_end(worker))
    except (EOFError, OSError):
        pass
    finally:
        for worker in workers:
            _end(worker)


def _receive_scenes(control: Connection) -> dict[str, Scene]:
    pickled = control.recv_bytes()
    try:
        scenes = pickle.loads(pickled)
    except Exception:
        control.send(traceback.format_exc())
        raise SystemExit(1) from None
    control.send(None)
    return scenes


def _fork(scenes: dict[str, Scene], control: Connection) -> int:
    with Connection(recv_handle(control)) as connection:
        if worker := os.fork():
            with suppress(OSError):  # it has died already
                os.setpgid(worker, worker)  # so that what its simulator starts ends with it
            return worker
        status = 1
        try:
            control.close()
            np.random.seed()  # or every worker would draw the same noise
            _work(scenes, connection)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)  # it must never return into the launcher's loop


def _end(worker: int) -> int:
    """Returns its exit code, which is minus the signal's number if one ended it."""
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _work(scenes: dict[str, Scene], connection: Connection) -> None:
    """It keeps one environment at a time, however many scenes there are."""
    simulator = None
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while (request := connection.recv()) is not None:
            if isinstance(request, np.ndarray):
                assert simulator is not None
                simulator.advance(request)
            else:
                task, start = request
                if simulator is None or simulator.task != task:
                    _close(simulator)
                    simulator = LocalSimulator(scenes[task], [])
                simulator.begin(task, start)
            try:
                connection.send(simulator.answer())
            except SceneError as error:
                connection.send(error)
    _close(simulator)


def _close(simulator: LocalSimulator | None) -> None:
    if simulator is not None:
        simulator.close()


if __name__ == "__main__":
    launch(Connection(int(sys.argv[1])))
