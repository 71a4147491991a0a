"""Running many episodes at once on one thread.

An episode is a generator that yields each future that it must wait for. Unlike with asyncio, a user's plain function
that it calls finds an ordinary thread, on which signals and `asyncio.run` work, in a notebook too.
"""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from sapwood.agents.requests import Requests

T = TypeVar("T")
#: Yields futures, and returns a `T`.
Job = Generator[Future[Any], None, T]

# How long it may take to notice an agent's request, or that a batch is no longer wanted.
_PATIENCE_SECONDS = 0.02


def result_of(future: Future[T]) -> Job[T]:
    yield future
    return future.result()


def drive(jobs: Sequence[Job[None]], requests: Requests, at_once: int | None = None, *, in_step: bool = True) -> None:
    """Runs the jobs to their ends, each as soon as its own future is done. If one fails, all are closed.

    A sampler that takes requests in batches is called once all jobs wait for it, if they go `in_step`, and else
    whenever it has any.
    """
    unstarted = deque(jobs)
    waiting: dict[Job[None], Future[Any]] = {}  # in the jobs' own order, whichever is the quickest
    ready: SimpleQueue[Job[None]] = SimpleQueue()

    def advance(job: Job[None]) -> None:
        future = next(job, None)
        if future is None:
            waiting.pop(job, None)
        else:
            waiting[job] = future
            future.add_done_callback(lambda future: ready.put(job))

    with ExitStack() as stack:
        for job in jobs:
            stack.enter_context(closing(job))
        stack.callback(lambda: [future.cancel() for future in waiting.values()])
        while unstarted or waiting:
            requests.check_wanted()
            if unstarted and (at_once is None or len(waiting) < at_once):
                advance(unstarted.popleft())
                continue
            if ready.empty():
                requests.flush(waiting.values() if in_step else None)
            job_ready = None
            with suppress(Empty):
                job_ready = ready.get(timeout=_PATIENCE_SECONDS)
            if job_ready is not None:
                advance(job_ready)
