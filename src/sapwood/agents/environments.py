"""What answers the model between its turns: a user's environment, or tools."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sapwood.agents.calling import bind, call_all, name_of, required_keywords
from sapwood.chat.images import Messages
from sapwood.config import Config
from sapwood.data.tables import Example
from sapwood.errors import suggest, user_code

_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class Environment:
    def __init__(self, config: Config) -> None:
        settings, load = config.environment, config.project.load
        self._function = load(settings.function, "environment.function")
        self.tools = [load(tool, "environment.tools") for tool in settings.tools]
        for given in (*self.tools, *([] if self._function is None else [self._function])):
            if not callable(given):
                raise ValueError(f"`environment` takes functions and classes, not {given!r:.60}.")
        self.max_turns = settings.max_turns if self._function or self.tools else 1
        if self.tools:
            _check_tools(self.tools)

    def check(self, columns: Sequence[str]) -> None:
        for name in required_keywords(self._function) if self._function else ():
            if name not in (*columns, "messages"):
                raise ValueError(
                    f"The environment `{name_of(self._function)}` asks for the column `{name}`, which is missing. "
                    + suggest(name, [*columns, "messages"])
                )

    def begin(self, example: Example) -> Callable[[Messages], Any]:
        """What answers one episode: a function of the conversation so far."""
        function = self._function
        if function is None:
            return lambda messages: None
        if not isinstance(function, type):
            return lambda messages: bind(function, example.values | {"messages": messages})()
        with user_code(f"The environment `{name_of(function)}`"):
            return bind(function, copy.deepcopy(example.values))()

    def answer(self, episodes: Sequence[tuple[Callable[[Messages], Any], Messages]]) -> list[Messages]:
        """The messages that follow each conversation, or none where it is over. Tool calls go to the tools."""
        what = f"The environment `{name_of(self._function)}`"
        calls = []
        for respond, messages in episodes:
            requests = self._requests(messages[-1]["content"])
            call = partial(self._use_tools, requests) if requests else partial(respond, copy.deepcopy(messages))
            calls.append((what, call))
        return [_as_messages(answer, what) for answer in call_all(calls)]

    def _requests(self, text: str) -> list[str]:
        if not self.tools:
            return []
        return _TOOL_CALL.findall(text) or ([text] if re.match(r'\s*\{\s*"name"', text) else [])

    async def _use_tools(self, requests: list[str]) -> Messages:
        tools, answers = {name_of(tool): tool for tool in self.tools}, []
        for request in requests:
            try:
                call = json.loads(request)
                if call["name"] not in tools:
                    raise ValueError(f"there is no such tool. Choose from: {', '.join(tools)}")
                result = tools[call["name"]](**call.get("arguments", call.get("parameters", {})))
                result = await result if inspect.isawaitable(result) else result
            except Exception as error:  # a bad call is the model's mistake, and it can learn from the answer
                result = f"{type(error).__name__}: {error}"
            answers.append({"role": "tool", "content": str(result)})
        return answers


def _check_tools(tools: list[Callable[..., Any]]) -> None:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    for tool in tools:
        try:
            get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(
                f"`environment.tools`: the model cannot be told about `{name_of(tool)}`: {error}"
            ) from None


def _as_messages(answer: Any, what: str) -> Messages:
    if answer is None or isinstance(answer, str):
        return [] if answer is None else [{"role": "user", "content": answer}]
    messages = answer if isinstance(answer, list) else [answer]
    if not all(isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in messages):
        raise ValueError(f"{what} returned {answer!r:.80}. It must return text, messages, or None to end the episode.")
    return messages
