"""Makes a function of one batch into a function of all ranks' batches together."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, TypeVar, cast

from sapwood.distributed import world_size
from sapwood.distributed.union import Union
from sapwood.rollouts import Rollouts

P = ParamSpec("P")
T = TypeVar("T")

_PLACE = "_place_in_union"
# Set while a function works on the union, so that those it calls do not gather it again.
_gathered = ContextVar("gathered", default=False)


def over_ranks(function: Callable[Concatenate[Rollouts, P], T]) -> Callable[Concatenate[Rollouts, P], T]:
    """Runs `function` on the union of all ranks' rows, so every rank must make the call.

    If it returns rows (changed, dropped or repeated), each rank gets back those that it brought, with their media.
    """

    @functools.wraps(function)
    def on_union(batch: Rollouts, *args: P.args, **kwargs: P.kwargs) -> T:
        if not isinstance(batch, Rollouts):
            raise ValueError(f"`{function.__name__}` takes `Rollouts`, not a {type(batch).__name__}.")
        if world_size() == 1 or _gathered.get():
            return function(batch, *args, **kwargs)
        union = Union(batch)
        token = _gathered.set(True)
        try:
            with union.naming_own_rows():
                result = function(union.batch.with_columns(**{_PLACE: range(len(union.batch))}), *args, **kwargs)
        finally:
            _gathered.reset(token)
        return cast(T, _own_rows(result, batch, union.own)) if isinstance(result, Rollouts) else result

    return cast(Callable[Concatenate[Rollouts, P], T], on_union)


def _own_rows(result: Rollouts, batch: Rollouts, own: slice) -> Rollouts:
    rows = result[[index for index, place in enumerate(result.column(_PLACE)) if own.start <= place < own.stop]]
    if "media" in batch.columns:
        media = batch.column("media")
        rows = rows.with_columns(media=[media[place - own.start] for place in rows.column(_PLACE)])
    return rows.select(*(name for name in rows.columns if name != _PLACE))
