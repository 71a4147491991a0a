"""Calling a user's functions, plain or async, with the keywords that they take."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

from sapwood.errors import UserCodeError, user_code

T = TypeVar("T")


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", None) or type(function).__name__.lower()


def required_keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def bind(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
    """`function` with those of `keywords` that it takes. What a `partial` has fixed already stays."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    fixed = function.keywords if isinstance(function, partial) else ()
    taken = {name: value for name, value in keywords.items() if (takes_all or name in parameters) and name not in fixed}
    return partial(function, **taken)


def is_async(function: Any) -> bool:
    """Whether it is an `async` function, or an object whose `__call__` is one."""
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def call_all(calls: Iterable[tuple[str, Callable[[], Any]]]) -> list[Any]:
    """The result of each (description, function). Plain ones run in turn on this thread, async ones all at once."""
    caller = Caller()
    futures = []
    for what, function in calls:
        futures.append(future := caller.start(what, function))
        if future.done():
            future.result()  # an error ends it before the next function begins
    return [future.result() for future in futures]


class TimedOut(ValueError):
    """A user's function did not return in time."""


class Caller:
    """Starts users' functions. Async ones all run at once.

    With no `threads`, plain ones run on the calling thread, one at a time, so that they may use signals. Otherwise up
    to that many run at once. `timeout` is in seconds, and cannot reach a function on the calling thread.
    """

    def __init__(self, threads: int = 0, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._free_threads = asyncio.Semaphore(threads) if threads else None
        self._one_at_a_time = threading.Lock()  # with `sampling.lag`, several batches are under way

    def start(self, what: str, function: Callable[[], Any]) -> Future[Any]:
        """The future of its result. It fails with `TimedOut`, or with a `UserCodeError` that names it as `what`."""
        if self._free_threads is not None and not is_async(function):
            return asyncio.run_coroutine_threadsafe(self._on_a_thread(what, function), _loop())
        future: Future[Any] = Future()
        try:
            with self._one_at_a_time:
                result = _called(what, function)
        except UserCodeError as error:
            future.set_exception(error)
            return future
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(self._in_time(what, _awaited(what, result)), _loop())
        future.set_result(result)
        return future

    async def _on_a_thread(self, what: str, function: Callable[[], Any]) -> Any:
        async def call() -> Any:
            result = await asyncio.wrap_future(on_new_thread(partial(_called, what, function), "sapwood-call"))
            return await _awaited(what, result) if inspect.isawaitable(result) else result

        assert self._free_threads is not None
        async with self._free_threads:  # a thread that is late cannot be ended, so it gives up its place
            return await self._in_time(what, call())

    async def _in_time(self, what: str, call: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(call)
        try:
            # Unlike `wait_for`, this does not wait for a late function to heed its cancellation.
            await asyncio.wait([task], timeout=self._timeout)
            if not task.done():
                raise TimedOut(f"{what} did not return within {self._timeout:g} seconds.")
            return task.result()
        finally:
            task.cancel()


def on_new_thread(function: Callable[[], T], name: str) -> Future[T]:
    """Unlike an executor's, the thread does not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def _called(what: str, function: Callable[[], Any]) -> Any:
    with user_code(what):
        return function()


async def _awaited(what: str, result: Awaitable[Any]) -> Any:
    with user_code(what):
        return await result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # One loop for good, since clients bind to the first they meet; on its own thread, since a notebook's is busy.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sapwood-async", daemon=True).start()
    return loop
