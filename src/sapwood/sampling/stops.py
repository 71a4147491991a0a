"""Where a response ends."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

#: A token's id, or a string.
Stop = int | str

# Some tokenizers drop the space before a text's first word, and a character may be cut in its bytes.
_CONTEXT_TOKENS = 4
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


class Stops:
    """A response ends with one of the `tokens`, or with the token that completes one of the `strings`.

    Strings are looked for in the response's own text, special tokens included, and never in the prompt.
    """

    def __init__(self, stop: Stop | Iterable[Stop] | None, end_tokens: Iterable[int], tokenizer: Any) -> None:
        given = _as_list(stop)
        if not all(isinstance(one, Integral) or (isinstance(one, str) and one) for one in given):
            raise ValueError(f"`stop` takes single token ids, and strings that are not empty, not {stop!r:.80}.")
        self.tokens = frozenset([*end_tokens, *(int(one) for one in given if not isinstance(one, str))])
        self.strings = tuple(one for one in given if isinstance(one, str))
        if self.strings and tokenizer is None:
            raise ValueError(
                f"`stop` holds the string {self.strings[0]!r}, but the policy has no tokenizer. Pass token ids, or set "
                "`policy.tokenizer`."
            )
        self._tokenizer = tokenizer
        # Every token has at least one byte.
        self._lookback = max((len(string.encode()) for string in self.strings), default=0) + _CONTEXT_TOKENS

    def ends(self, response: Sequence[int]) -> bool:
        """Whether the response ends with its last token. It must not have ended before."""
        if response[-1] in self.tokens:
            return True
        if not self.strings or not self._holds_string(response[-self._lookback :]):
            return False
        # The last few tokens alone may start with half a character, which reads as another.
        return self._holds_string(response)

    def end_among_last(self, response: Sequence[int], count: int) -> int | None:
        """The length at which one of its last `count` tokens ends the response. It must not have ended before."""
        text = self._text(response[1 - count - self._lookback :]) if self.strings else ""
        # Half a character can make the bytes before it unreadable too, and so hide a string that was whole before.
        may_hold_string = _UNREADABLE in text or any(string in text for string in self.strings)
        if self.tokens.isdisjoint(response[-count:]) and not may_hold_string:
            return None
        lengths = range(len(response) - count + 1, len(response) + 1)
        return next((length for length in lengths if self.ends(response[:length])), None)

    def end_of(self, response: Sequence[int]) -> int | None:
        """The length at which the response ends, if it does."""
        end = next((length for length, token in enumerate(response, 1) if token in self.tokens), None)
        response = response[:end]
        if not self.strings or not self._holds_string(response):
            return end
        # Trying each length would decode a long response thousands of times.
        return bisect_left(range(len(response)), True, key=lambda length: self._holds_string(response[:length]))

    def _holds_string(self, ids: Sequence[int]) -> bool:
        text = self._text(ids)
        return any(string in text for string in self.strings)

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _as_list(stop: Any) -> list[Any]:
    if isinstance(stop, np.ndarray | Tensor):
        stop = stop.tolist()
    if stop is None:
        return []
    return list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
