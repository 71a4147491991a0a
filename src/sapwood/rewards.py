"""Ready-made rewards. Each is called as TRL calls a reward function, and gives one number a completion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.errors import require

__all__ = ["Exact", "Length", "Math", "Regex", "text"]


def text(completion: str | Sequence[dict[str, Any]]) -> str:
    """A completion's text: itself, or the last assistant message in it."""
    if isinstance(completion, str):
        return completion
    return next(message["content"] for message in reversed(completion) if message["role"] == "assistant")


@dataclass(frozen=True)
class Exact:
    """1 if the completion is the value of `column`, or one of a list of them, ignoring space at both ends."""

    column: str = "answer"
    ignore_case: bool = False

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        pairs = zip(completions, columns[self.column], strict=True)
        return [_equal(text(completion), answer, self.ignore_case) for completion, answer in pairs]


@dataclass(frozen=True)
class Regex:
    """1 if `pattern` is found. With a `column`, its first group (or the whole match) must also equal that."""

    pattern: str
    column: str | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"`pattern` is not a regular expression: {error}.") from None

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        matches = [re.search(self.pattern, text(completion)) for completion in completions]
        if self.column is None:
            return [float(match is not None) for match in matches]
        found = [match and match[min(1, match.re.groups)] for match in matches]
        return [_equal(part, answer) for part, answer in zip(found, columns[self.column], strict=True)]


@dataclass(frozen=True)
class Math:
    """1 if Math-Verify finds the completion's answer equal to `column`. None where it cannot read the column."""

    column: str = "answer"

    def __post_init__(self) -> None:
        require("math_verify", "math", "The reward `math`")

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        from math_verify import parse, verify

        # It reads LaTeX only between delimiters, and answers are mostly stored without them.
        written = {str(answer) for answer in columns[self.column] if answer is not None}
        parsed = {answer: parse(answer if re.search(r"\$|\n|\\boxed", answer) else f"${answer}$") for answer in written}
        return [
            float(verify(gold, parse(text(completion)))) if (gold := parsed.get(str(answer))) else None
            for completion, answer in zip(completions, columns[self.column], strict=True)
        ]


@dataclass(frozen=True)
class Length:
    """0 up to `free` tokens, then falling evenly to -1 at `limit`."""

    limit: int
    free: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.free < self.limit:
            raise ValueError(f"`free` must be 0 or more and below `limit`, not {self.free} and {self.limit}.")

    def __call__(self, completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float | None]:
        return [max(-1.0, min(0.0, (self.free - len(ids)) / (self.limit - self.free))) for ids in completion_ids]


def _equal(given: str | None, answer: Any, ignore_case: bool = False) -> float | None:
    def plain(value: Any) -> str:
        return str(value).strip().casefold() if ignore_case else str(value).strip()

    if answer is None:
        return None
    return float(given is not None and plain(given) in map(plain, answer if isinstance(answer, list) else [answer]))
