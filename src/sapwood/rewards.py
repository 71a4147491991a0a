"""Ready-made rewards.

Each is called as TRL calls a reward function: with `completions`, `completion_ids` and the data's columns as
keywords, each a list with one item for each completion. It returns one number for each, or None where it cannot
judge. Pass one as `train(reward=Exact())`, or name it in a file: `functions = [{ name = "exact", column = "gold" }]`.
"""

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
    """1 if the completion's text equals the answer in `column`, and else 0.

    The column may hold a list of right answers. Space at both ends is ignored, and with `ignore_case` so is case.
    A row with no answer gets None.
    """

    column: str = "answer"
    ignore_case: bool = False

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        pairs = zip(completions, columns[self.column], strict=True)
        return [_equal(text(completion), answer, self.ignore_case) for completion, answer in pairs]


@dataclass(frozen=True)
class Regex:
    """1 if the regular expression `pattern` is found in the completion, and else 0.

    With a `column`, the pattern's first group, or the whole match if it has no group, must also equal the answer in
    that column. A row with no answer then gets None.
    """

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
        group = 1 if re.compile(self.pattern).groups else 0
        found = [None if match is None else match[group] for match in matches]
        return [_equal(part, answer) for part, answer in zip(found, columns[self.column], strict=True)]


@dataclass(frozen=True)
class Math:
    """1 if Math-Verify finds the completion's answer equal to the one in `column`, and else 0.

    So 0.5 is right for 1/2. A row whose stored answer cannot be read gets None. It needs sapwood's extra `math`.
    """

    column: str = "answer"

    def __post_init__(self) -> None:
        require("math_verify", "math", "The reward `math`")

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        from math_verify import parse, verify

        answers = columns[self.column]
        distinct = {str(answer) for answer in answers if answer is not None}
        parsed = {answer: parse(_delimited(answer)) for answer in distinct}
        rewards: list[float | None] = []
        for completion, answer in zip(completions, answers, strict=True):
            gold = parsed.get(str(answer))
            rewards.append(float(verify(gold, parse(text(completion)))) if gold else None)
        return rewards


@dataclass(frozen=True)
class Length:
    """A penalty for length: 0 up to `free` tokens, then falling evenly to -1 at `limit` tokens and beyond."""

    limit: int
    free: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.free < self.limit:
            raise ValueError(f"`free` must be 0 or more and below `limit`, not {self.free} and {self.limit}.")

    def __call__(self, completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float | None]:
        return [max(-1.0, min(0.0, (self.free - len(ids)) / (self.limit - self.free))) for ids in completion_ids]


def _delimited(answer: str) -> str:
    """Math-Verify reads LaTeX only between delimiters, and answers are mostly stored without them."""
    return answer if re.search(r"\$|\n|\\boxed", answer) else f"${answer}$"


def _equal(given: str | None, answer: Any, ignore_case: bool = False) -> float | None:
    def plain(value: Any) -> str:
        return str(value).strip().casefold() if ignore_case else str(value).strip()

    if answer is None:
        return None
    right_answers = answer if isinstance(answer, list) else [answer]
    return float(given is not None and plain(given) in map(plain, right_answers))
