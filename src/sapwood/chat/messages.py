"""Conversations as users write them, and the check that they are well formed."""

from typing import Any

from sapwood.data.examples import Example, require_column
from sapwood.errors import nearest, suggest

Messages = list[dict[str, Any]]

_ROLES = {"system", "developer", "user", "assistant", "tool"}


def prompt_of(example: Example, column: str) -> Any:
    """The example's prompt: text or messages."""
    value = require_column(example, column, " Name the column of prompts with `data.prompt`.")
    check_messages(value, example, column)
    return value


def as_messages(prompt: str | Messages) -> Messages:
    """Plain text becomes a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_messages(value: Any, example: Example, column: str) -> None:
    """Refuses what is neither text nor a conversation."""
    if isinstance(value, str):
        return
    if not (isinstance(value, list) and all(map(_is_message, value))):
        raise ValueError(
            f'{example.where}: `{column}` must be text or a list of {{"role": ..., "content": ...}}, not {value!r:.80}.'
        )
    # Templates pass any role through, so a slip would train on a conversation that the model never meets.
    for role in {message["role"] for message in value} - _ROLES:
        if not role.isascii() or not role.strip() or nearest(role, _ROLES, 0.75):
            raise ValueError(f"{example.where}: `{column}` has the role {role!r:.40}. {suggest(role, sorted(_ROLES))}")


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if content is None:
        return bool(message.get("tool_calls"))
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(part, dict) for part in content))
