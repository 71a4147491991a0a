"""Finding the tool calls in a model's turn, and running them."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from sapwood.agents.calling import name_of
from sapwood.chat.messages import Messages

_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def find_calls(text: str) -> list[str]:
    """The JSON text of each call: between `<tool_call>` tags, or the whole turn if it is a bare call."""
    if tagged := _TOOL_CALL.findall(text):
        return tagged
    return [text] if re.match(r'\s*\{\s*"name"', text) else []


async def run_calls(tools: Sequence[Callable[..., Any]], calls: Sequence[str]) -> Messages:
    """A `tool` message for each call, with its result or its error."""
    by_name = {name_of(tool): tool for tool in tools}
    answers = []
    for text in calls:
        try:
            call = json.loads(text)
            if call["name"] not in by_name:
                raise ValueError(f"there is no such tool. Choose from: {', '.join(by_name)}")
            arguments = call.get("arguments", call.get("parameters", {}))
            result = by_name[call["name"]](**arguments)
            if inspect.isawaitable(result):
                result = await result
        except Exception as error:  # a bad call is the model's mistake, and it can learn from the answer
            result = f"{type(error).__name__}: {error}"
        answers.append({"role": "tool", "content": str(result)})
    return answers


def check_tools(tools: Sequence[Callable[..., Any]]) -> None:
    """Refuses a tool whose signature or docstring cannot be turned into a description for the model."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    for tool in tools:
        try:
            get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(
                f"`environment.tools`: the model cannot be told about `{name_of(tool)}`: {error}"
            ) from None
