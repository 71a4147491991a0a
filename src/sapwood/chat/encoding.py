"""From an example's text to the policy's tokens."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from sapwood.chat.images import locate_image, open_image, with_image_parts
from sapwood.chat.messages import Messages, as_messages
from sapwood.config.project import Project
from sapwood.config.schema import Data
from sapwood.data.examples import Example, column_images
from sapwood.textfiles import read_text

# Text longer than this, for each token allowed, is over-long without being tokenised.
MAX_BYTES_PER_TOKEN = 64
_PLACEHOLDER = "\ue000reply\ue000"


@dataclass(frozen=True)
class Prompt:
    """What the model is given: token ids, and the processor's tensors if there are images."""

    ids: list[int]
    media: dict[str, Any] | None = None


def utf8_size(text: str, example: Example) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{example.where}: {text[error.start]!r} is half a character, not valid Unicode.") from None


class Encoder:
    """Turns conversations into tokens through the model's chat template, and tokens into text.

    `settings` is the `[data]` section. `tools` are functions that the template describes to the model. A model that
    reads images needs its `processor`. `project` finds the file that `settings.chat_template` names.
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: Data | None = None,
        *,
        processor: Any = None,
        tools: Sequence[Callable[..., Any]] = (),
        project: Project | None = None,
    ) -> None:
        settings = settings or Data()
        self.tokenizer = tokenizer
        self.processor = processor
        self.settings = settings
        self._template_owner = processor or tokenizer
        if settings.chat_template is not None:
            # On the tokenizer itself, so that the export carries it.
            path = (project or Project(Path())).path(settings.chat_template, "data.chat_template")
            self._template_owner.chat_template = read_text(path)
        self.has_template = bool(self._template_owner.chat_template)
        self._template_options = settings.template_options | ({"tools": list(tools)} if tools else {})
        chat_is_implied = settings.system is not None or bool(tools) or (self.has_template and bool(settings.prefill))
        self._text_is_a_message = chat_is_implied if settings.chat is None else settings.chat

    def conversation(self, prompt: str | Messages, example: Example) -> str | Messages:
        """`prompt` with the system message, or as plain text if it is that and stays so."""
        if isinstance(prompt, str):
            if not (self._text_is_a_message or column_images(example, self.settings.images)):
                return prompt if self.settings.system is None else f"{self.settings.system}\n\n{prompt}"
            prompt = as_messages(prompt)
        if not self.has_template:
            raise ValueError(
                f"{example.where}: the model has no chat template. Name a Jinja file with `data.chat_template`, "
                "or give plain text and set `data.chat = false`."
            )
        # Arrow gives every message every key that any has, and templates test whether a key is there.
        prompt = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if self.settings.system is None or prompt[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": self.settings.system}, *prompt]

    def render(self, conversation: str | Messages, example: Example, *, opened: bool = True) -> str:
        """As text. If `opened`, it ends where the model goes on: a last assistant message is left unfinished."""
        if isinstance(conversation, str):
            return conversation
        continues = opened and conversation[-1]["role"] == "assistant"
        try:
            return self._template_owner.apply_chat_template(
                self._with_images(conversation, example)[0],
                tokenize=False,
                add_generation_prompt=opened and not continues,
                continue_final_message=continues,
                **self._template_options,
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{example.where}: the chat template cannot take these messages: {error}") from None

    def prompt(self, conversation: str | Messages, example: Example, text: str | None = None) -> Prompt:
        """The tokens of `text`, by default the opened conversation and the prefill."""
        text = self.render(conversation, example) + self.settings.prefill if text is None else text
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
        text = self.render(conversation, example) + self.settings.prefill if text is None else text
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
            return opening + self.settings.prefill, reply + (self.tokenizer.eos_token or "")
        if isinstance(reply, str):
            reply = [{"role": "assistant", "content": self.settings.prefill + reply}]
        whole = self.render([*before, *reply], example, opened=False)
        prefilled = opening + self.settings.prefill
        given = prefilled if whole.startswith(prefilled) else os.path.commonprefix([opening, whole])  # noqa: RUF071
        # What a template puts after the end token, the model never gets to write.
        return given, whole[len(given) :].rstrip("\n")

    def between_turns(self, before: str | Messages, answer: Messages, example: Example, end: int | None) -> list[int]:
        """The tokens that follow a sampled turn, which closed with the token `end`, up to where the next begins.

        The template is asked what it puts after a stand-in for that turn, so sampled tokens are never encoded again.
        """
        if isinstance(before, str):
            return self.tokens("".join(message["content"] for message in answer) + self.settings.prefill)
        rendered = self.render([*before, {"role": "assistant", "content": _PLACEHOLDER}, *answer], example)
        if _PLACEHOLDER not in rendered:
            raise ValueError("The chat template drops earlier assistant turns, so it cannot serve for several turns.")
        ids = self.tokens(rendered.partition(_PLACEHOLDER)[2] + self.settings.prefill)
        return ids[1:] if ids[:1] == [end] else ids

    def _images(self, conversation: str | Messages, example: Example) -> list[Any]:
        return [] if isinstance(conversation, str) else self._with_images(conversation, example)[1]

    def _with_images(self, messages: Messages, example: Example) -> tuple[Messages, list[Any]]:
        in_parts, images = with_image_parts(messages, column_images(example, self.settings.images), example.where)
        if self.processor is not None:
            return in_parts, images
        if images:
            raise ValueError(
                f'{example.where} has images, but the model reads only text. Set `data.images = ""` to ignore them.'
            )
        return [message | {"content": _joined_text(message["content"])} for message in in_parts], []


def _joined_text(parts: list[dict[str, Any]]) -> str:
    return "".join(part.get("text") or "" for part in parts)
