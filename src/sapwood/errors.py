"""Telling users what went wrong in their own terms."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType


class RowError(ValueError):
    """A fault in some rows of a batch. The message is its parts in order: text, and row numbers as integers.

    The numbers stay apart from the text, so that on several ranks each can be named as its own rank knows it.
    """

    def __str__(self) -> str:
        return "".join(map(str, self.args))


@contextmanager
def renaming_rows(name: Callable[[int], int | str]) -> Iterator[None]:
    """A `RowError` in the block leaves it with `name(row)` in place of each row number."""
    try:
        yield
    except RowError as error:
        error.args = tuple(name(int(part)) if isinstance(part, Integral) else part for part in error.args)
        raise


class UserCodeError(ValueError):
    """The user's own function raised. Its exception is the `__cause__`."""


@contextmanager
def user_code(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # running a model's program can exit, which must not pass for success
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


def printable(value: object) -> str:
    """As text for a message. Control characters in it, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(value))


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    word = word[:200].lower()
    close = difflib.get_close_matches(word, by_lower_case, 5, cutoff)
    # difflib undervalues two swapped letters, the commonest slip: `gpro` is `grpo`, not `gspo`.
    close.sort(key=lambda choice: sorted(choice) != sorted(word))
    return by_lower_case[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    choices = list(choices)
    if (found := nearest(word, choices)) is not None:
        return f"Did you mean `{printable(found)}`?"
    listed = ", ".join(f"`{printable(choice[:60])}`" for choice in choices[:40])
    return f"Choose from: {listed}{', ...' * (len(choices) > 40)}." if choices else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with one of sapwood's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{purpose} needs the package `{error.name}`. Install sapwood's extra `{extra}`: pip install '.[{extra}]'"
        ) from None
