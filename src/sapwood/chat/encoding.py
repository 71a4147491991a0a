"""From an example's text to the policy's tokens."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from sapwood.chat.images import Messages, locate_image, open_image, with_image_parts
from sapwood.config import Config
from sapwood.data.tables import Example, column_images, require_column
from sapwood.errors import nearest, suggest
from sapwood.textfiles import read_text

# Text longer than this, for each token allowed, is over-long without being tokenised.
MAX_BYTES_PER_TOKEN = 64
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_PLACEHOLDER = "\ue000reply\ue000"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    media: dict[str, Any] | None = None


def _is_content(content: Any) -> bool:
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(part, dict) for part in content))


def check_messages(value: Any, example: Example, column: str) -> None:
    """Text, or a conversation."""
    is_chat = isinstance(value, list) and all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (_is_content(message.get("content")) or (message.get("content") is None and message.get("tool_calls")))
        for message in value
    )
    if not (is_chat or isinstance(value, str)):
        raise ValueError(
            f'{example.where}: `{column}` must be text or a list of {{"role": ..., "content": ...}}, not {value!r:.80}.'
        )
    # Templates pass any role through, so a slip would train on a conversation that the model never meets.
    for role in {message["role"] for message in value} - _ROLES if is_chat else ():
        if not role.isascii() or not role.strip() or nearest(role, _ROLES, 0.75):
            raise ValueError(f"{example.where}: `{column}` has the role {role!r:.40}. {suggest(role, sorted(_ROLES))}")


def prompt_of(example: Example, config: Config) -> Any:
    value = require_column(example, config.data.prompt, " Name the column of prompts with `data.prompt`.")
    check_messages(value, example, config.data.prompt)
    return value


def utf8_size(text: str, example: Example) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{example.where}: {text[error.start]!r} is half a character, not valid Unicode.") from None


def context_length(policy: Any) -> int:
    return getattr(policy.model.config.get_text_config(), "max_position_embeddings", None) or 2**20


class Encoder:
    def __init__(self, config: Config, policy: Any, tools: Sequence[Callable[..., Any]] = ()) -> None:
        if policy.tokenizer is None:
            raise ValueError("`model` came without a tokenizer. Save one in its folder, or name one with `tokenizer`.")
        self.config, self.data, self.tokenizer = config, config.data, policy.tokenizer
        self.processor = getattr(policy, "processor", None)
        self.context = context_length(policy)
        self._templater = self.processor or self.tokenizer
        if self.data.chat_template is not None:
            # On the tokenizer itself, so that the export carries it.
            path = config.project.path(self.data.chat_template, "data.chat_template")
            self._templater.chat_template = read_text(path)
        self.has_template = bool(self._templater.chat_template)
        self._options = self.data.template_options | ({"tools": list(tools)} if tools else {})
        implied = self.data.system is not None or bool(tools) or (self.has_template and bool(self.data.prefill))
        self.wraps_text = implied if self.data.chat is None else self.data.chat

    def conversation(self, prompt: str | Messages, example: Example) -> str | Messages:
        """`prompt` with the system message, or as plain text if it is that and stays so."""
        if isinstance(prompt, str):
            if not (self.wraps_text or column_images(self.config, example)):
                return prompt if self.data.system is None else f"{self.data.system}\n\n{prompt}"
            prompt = [{"role": "user", "content": prompt}]
        if not self.has_template:
            raise ValueError(
                f"{example.where}: the model has no chat template. Name a Jinja file with `data.chat_template`, "
                "or give plain text and set `data.chat = false`."
            )
        # Arrow gives every message every key that any has, and templates test whether a key is there.
        prompt = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if self.data.system is None or prompt[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": self.data.system}, *prompt]

    def render(self, conversation: str | Messages, example: Example, *, opened: bool = True) -> str:
        """As text. If `opened`, it ends where the model goes on: a last assistant message is left unfinished."""
        if isinstance(conversation, str):
            return conversation
        continues = opened and conversation[-1]["role"] == "assistant"
        try:
            return self._templater.apply_chat_template(
                self._with_images(conversation, example)[0],
                tokenize=False,
                add_generation_prompt=opened and not continues,
                continue_final_message=continues,
                **self._options,
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{example.where}: the chat template cannot take these messages: {error}") from None

    def prompt(self, conversation: str | Messages, example: Example, text: str | None = None) -> Prompt:
        """The tokens of `text`, by default the opened conversation and the prefill."""
        text = self.render(conversation, example) + self.data.prefill if text is None else text
        if images := self._images(conversation, example):
            assert self.processor is not None
            opened = [open_image(image, example) for image in images]
            inputs = dict(self.processor(text=[text], images=[opened], return_tensors="pt", add_special_tokens=False))
            inputs.pop("attention_mask", None)
            return Prompt(inputs.pop("input_ids")[0].tolist(), inputs)
        # A chat template writes its own special tokens, as does a user who has applied one already.
        is_raw = isinstance(conversation, str) and not text.startswith(self.tokenizer.bos_token or "\0")
        ids = self.tokenizer(text, add_special_tokens=is_raw, verbose=False)["input_ids"]
        if not ids:
            raise ValueError(f"{example.where}: the prompt has no tokens.")
        return Prompt(ids)

    def fits(self, conversation: str | Messages, example: Example, limit: int, text: str | None = None) -> bool:
        """Whether the text is within `limit` tokens. Images are only looked for: processing them all takes long."""
        text = self.render(conversation, example) + self.data.prefill if text is None else text
        size = utf8_size(text, example)
        if size > MAX_BYTES_PER_TOKEN * limit:
            return False
        if images := self._images(conversation, example):
            for image in images:
                locate_image(image, example)
            return len(self.tokens(text)) <= limit
        # A token is a byte or more, and few are added, so most prompts need no tokenising here.
        return size + 8 <= limit or len(self.prompt(conversation, example, text).ids) <= limit

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def reply(self, before: str | Messages, reply: str | Messages, example: Example) -> tuple[str, str]:
        """A written reply, as the text that the model is given and the text that it should write."""
        opening = self.render(before, example)
        if isinstance(before, str):
            if not isinstance(reply, str):
                raise ValueError(f"{example.where}: a reply of messages needs a prompt of messages.")
            return opening + self.data.prefill, reply + (self.tokenizer.eos_token or "")
        if isinstance(reply, str):
            reply = [{"role": "assistant", "content": self.data.prefill + reply}]
        whole = self.render([*before, *reply], example, opened=False)
        prefilled = opening + self.data.prefill
        given = prefilled if whole.startswith(prefilled) else os.path.commonprefix([opening, whole])  # noqa: RUF071
        # What a template puts after the end token, the model never gets to write.
        return given, whole[len(given) :].rstrip("\n")

    def between_turns(self, before: str | Messages, answer: Messages, example: Example, end: int | None) -> list[int]:
        """The tokens that follow a sampled turn, which closed with the token `end`, up to where the next begins.

        The template is asked what it puts after a stand-in for that turn, so sampled tokens are never encoded again.
        """
        if isinstance(before, str):
            return self.tokens("".join(message["content"] for message in answer) + self.data.prefill)
        rendered = self.render([*before, {"role": "assistant", "content": _PLACEHOLDER}, *answer], example)
        if _PLACEHOLDER not in rendered:
            raise ValueError("The chat template drops earlier assistant turns, so it cannot serve for several turns.")
        ids = self.tokens(rendered.partition(_PLACEHOLDER)[2] + self.data.prefill)
        return ids[1:] if ids[:1] == [end] else ids

    def _images(self, conversation: str | Messages, example: Example) -> list[Any]:
        return [] if isinstance(conversation, str) else self._with_images(conversation, example)[1]

    def _with_images(self, messages: Messages, example: Example) -> tuple[Messages, list[Any]]:
        in_parts, images = with_image_parts(messages, column_images(self.config, example), example.where)
        if self.processor is not None:
            return in_parts, images
        if images:
            raise ValueError(
                f'{example.where} has images, but the model reads only text. Set `data.images = ""` to ignore them.'
            )
        return [m | {"content": "".join(part.get("text") or "" for part in m["content"])} for m in in_parts], []
