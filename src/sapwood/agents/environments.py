"""What answers the model between its turns: a user's environment, or tools."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sapwood.agents.calling import bind, call_all, name_of, required_keywords
from sapwood.agents.tools import check_tools, find_calls, run_calls
from sapwood.chat.messages import Messages
from sapwood.data.examples import Example
from sapwood.errors import suggest, user_code

#: What answers one episode: a function of the conversation so far.
Responder = Callable[[Messages], Any]


class Environment:
    """A turn that calls `tools` is answered by them, and any other by `function`. With neither, episodes have one turn.

    `function` takes `messages` and any of the example's columns by name. A class is instead made once for each
    episode, from the columns, and then called with the messages. Either returns text, messages, or None to end.
    """

    def __init__(
        self, function: Callable[..., Any] | None = None, tools: Sequence[Callable[..., Any]] = (), max_turns: int = 4
    ) -> None:
        for given in tools if function is None else (*tools, function):
            if not callable(given):
                raise ValueError(f"`environment` takes functions and classes, not {given!r:.60}.")
        if tools:
            check_tools(tools)
        self._function = function
        self.tools = list(tools)
        self.max_turns = max_turns if function or tools else 1

    def check(self, columns: Sequence[str]) -> None:
        """Refuses data without a column that the function asks for."""
        for name in required_keywords(self._function) if self._function else ():
            if name not in (*columns, "messages"):
                raise ValueError(
                    f"The environment `{name_of(self._function)}` asks for the column `{name}`, which is missing. "
                    + suggest(name, [*columns, "messages"])
                )

    def begin(self, example: Example) -> Responder:
        """Starts one episode."""
        function = self._function
        if function is None:
            return lambda messages: None
        if not isinstance(function, type):
            return lambda messages: bind(function, example.values | {"messages": messages})()
        with user_code(f"The environment `{name_of(function)}`"):
            return bind(function, copy.deepcopy(example.values))()

    def answer(self, episodes: Sequence[tuple[Responder, Messages]]) -> list[Messages]:
        """The messages that follow each conversation, or none where it is over."""
        what = f"The environment `{name_of(self._function)}`"
        calls: list[tuple[str, Callable[[], Any]]] = []
        for responder, messages in episodes:
            if self.tools and (tool_calls := find_calls(messages[-1]["content"])):
                calls.append((what, partial(run_calls, self.tools, tool_calls)))
            else:
                calls.append((what, partial(responder, copy.deepcopy(messages))))
        return [_answer_as_messages(answer, what) for answer in call_all(calls)]


def _answer_as_messages(answer: Any, what: str) -> Messages:
    if answer is None:
        return []
    if isinstance(answer, str):
        return [{"role": "user", "content": answer}]
    messages = answer if isinstance(answer, list) else [answer]
    for message in messages:
        if not (isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)):
            raise ValueError(
                f"{what} returned {answer!r:.80}. It must return text, messages, or None to end the episode."
            )
    return messages
