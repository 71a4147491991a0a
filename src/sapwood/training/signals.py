"""Stopping between steps, when asked to."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    """The run was told to stop. The message says whether it has saved."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received, or 0. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling(note, signal.SIGINT, signal.SIGTERM):
        yield lambda: received[0] if received else 0


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM raises, as Ctrl-C does, so that what the block has started is closed."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number, "Terminated.")

    with _handling(stop, signal.SIGTERM):
        yield


@contextmanager
def _handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    process = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() == process:
            handler(number, frame)
        else:  # a forked child inherits the handler, and a pool in a reward ends its workers with SIGTERM
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)
