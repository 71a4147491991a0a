"""Copies of a model's functions that call other functions than their own.

A layer calls the functions of its Python module. Replacing one there would reach every model of the family in the
process, so the layer gets a copy of its own `forward` which finds another function under that name.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import getclosurevars, unwrap
from types import CellType, FunctionType
from typing import Any

from torch import nn

#: From a function to the one that takes its place.
Replace = Callable[[Callable[..., Any]], Callable[..., Any]]


def with_globals(function: Any, changes: dict[str, Any]) -> FunctionType | None:
    """A copy of the function, with its decorators, in which these global names mean something else."""
    if not isinstance(function, FunctionType):
        return None
    names, closure = function.__globals__, function.__closure__
    if (wrapped := vars(function).get("__wrapped__")) is None:
        names = names | changes
    else:
        changed = with_globals(wrapped, changes)
        if changed is None or closure is None:
            return None
        closure = tuple(CellType(changed) if cell == CellType(wrapped) else cell for cell in closure)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_calls_replaced(function: Any, replacements: Mapping[str, Replace]) -> FunctionType | None:
    """A copy that calls the replacements, itself or through its module's other functions. None if it calls none."""
    function = plain_function(function)
    changes: dict[str, Any] = {}
    for name, called in _called(function).items():
        if name in replacements:
            changes[name] = replacements[name](called)
        elif calls_any(called, frozenset(replacements)):
            changes[name] = with_calls_replaced(called, replacements) or called
    return with_globals(function, changes) if changes else None


@lru_cache(maxsize=1024)
def calls_any(function: Any, names: frozenset[str]) -> bool:
    """Whether it calls a function of one of these names, itself or through its module's other functions."""
    waiting, seen = [function], set()
    while waiting:
        for name, called in _called(plain_function(waiting.pop())).items():
            if name in names:
                return True
            if name not in seen:
                seen.add(name)
                waiting.append(called)
    return False


def _called(function: Any) -> dict[str, Any]:
    """The functions of its own module that it names."""
    inner = unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    named = {name: inner.__globals__.get(name) for name in inner.__code__.co_names}
    return {name: x for name, x in named.items() if _module_of(x) == inner.__module__}


def _module_of(thing: Any) -> str | None:
    function = plain_function(thing)
    return function.__module__ if isinstance(function, FunctionType) else None


def plain_function(thing: Any) -> Any:
    """Where the `kernels` package is installed, transformers wraps some functions in modules."""
    if isinstance(thing, nn.Module):
        return getclosurevars(type(thing).forward).nonlocals.get("func")
    return thing
