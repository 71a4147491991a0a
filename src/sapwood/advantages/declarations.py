"""What an estimator says about itself, so that a trainer can supply it without knowing its name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    #: The columns that the estimator reads, beside the rewards and `group`, `episode` and `step`.
    needs: tuple[str, ...] = ()
    #: Whether it compares the episodes of a group, and so needs several to a group.
    compares_groups: bool = False


def declares(*, needs: tuple[str, ...] = (), compares_groups: bool = False) -> Callable[[Function], Function]:
    """A decorator with which an estimator says which columns it `needs`, and whether it `compares_groups`."""
    if isinstance(needs, str):
        raise ValueError(f"`needs` takes a tuple of column names, such as ({needs!r},).")

    def decorate(function: Function) -> Function:
        function.sapwood_declaration = Declaration(tuple(needs), compares_groups)  # type: ignore[attr-defined]
        return function

    return decorate


def declaration(function: Callable[..., Any]) -> Declaration:
    """What an estimator, or a `partial` of one, `declares`: its `needs`, and whether it `compares_groups`.

    A function that declares nothing needs no column and compares no group.
    """
    if (declared := getattr(function, "sapwood_declaration", None)) is not None:
        return declared
    return declaration(function.func) if isinstance(function, partial) else Declaration()
