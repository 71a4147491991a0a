"""Calling a user's functions, plain or async, with the keywords that they take."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from sapwood.errors import user_code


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


def call_all(calls: Iterable[tuple[str, Callable[[], Any]]]) -> list[Any]:
    """The result of each (description, function). Plain ones run in turn on this thread, async ones all at once."""
    results = []
    pending = {}
    for index, (what, call) in enumerate(calls):
        with user_code(what):
            result = call()
        results.append(result)
        if inspect.isawaitable(result):
            pending[index] = asyncio.run_coroutine_threadsafe(_finish(what, result), _loop())
    for index, future in pending.items():
        results[index] = future.result()
    return results


async def _finish(what: str, result: Awaitable[Any]) -> Any:
    with user_code(what):
        return await result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # One loop for good, since clients bind to the first they meet; on its own thread, since a notebook's is busy.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sapwood-async", daemon=True).start()
    return loop
