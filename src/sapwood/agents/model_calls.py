"""An agent's calls of the model. Each becomes one row, whatever the agent has done to its history."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from sapwood.agents.episodes import Episode, Row, Stretch
from sapwood.agents.openai_api import RUNS_SETTINGS, ApiError, ChatRequest, Completion
from sapwood.agents.requests import Requests, TurnSettings
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Message, text_of, thought_of
from sapwood.chat.tools import check_tool_use
from sapwood.data.examples import Example


@dataclass
class Prompter:
    """From requests to tokens, for rows of up to `context` tokens."""

    encoder: Encoder
    context: int
    _checked_tools: set[str] = field(default_factory=set)

    def encode(self, chat: ChatRequest) -> tuple[Encoder, Prompt]:
        """The encoder that reads the reply, and the prompt."""
        limit = min(self.context - 1, self.encoder.settings.max_prompt_tokens or self.context)
        example = Example({"chat_template_kwargs": chat.template_options}, "The request")
        try:
            encoder = self.encoder.with_tools(chat.tools)
            messages = chat.conversation()
            if any(encoder.holds_image_token(thought_of(one) + text_of(one["content"])) for one in messages):
                raise ValueError("A message's text holds the model's image token, which stands for no image there.")
            if encoder.tools and repr(encoder.tools) not in self._checked_tools:
                encoder.warnings.update(check_tool_use(encoder, messages))
                self._checked_tools.add(repr(encoder.tools))
            text = encoder.render(messages, example, new_turn=not chat.continue_final_message)
            fits = encoder.fits(messages, example, limit, text)
            prompt = encoder.prompt(messages, example, text) if fits else None
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        if prompt is None or len(prompt.ids) > limit:
            raise ApiError(400, f"The prompt is over the limit of {limit} tokens.", "context_length_exceeded")
        # With "none", a server shows the tools all the same, and only reads no calls.
        return encoder if chat.tool_choice == "auto" else encoder.with_tools(()), prompt


class ModelCalls:
    """Answers one episode's requests, on the server's thread. `seed` takes a call's number."""

    def __init__(
        self, prompter: Prompter, requests: Requests, settings: TurnSettings, seed: Callable[[int], int]
    ) -> None:
        self._prompter = prompter
        self._requests = requests
        self._settings = settings
        self._seed = seed
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._has_ended = False
        self._asked: list[Future[list[Row]]] = []
        self._answered: dict[int, tuple[Stretch, Message]] = {}
        #: What the sampler raised, if it failed. That is no fault of the agent's, and ends the run.
        self.sampler_error: Exception | None = None

    async def complete(self, chat: ChatRequest) -> Completion:
        encoder, prompt = self._prompter.encode(chat)
        self._warn_of_own_settings(chat, encoder)
        number = next(self._numbers)
        seed = self._seed(number)
        try:
            with self._lock:
                if self._has_ended:
                    raise asyncio.CancelledError
                self._asked.append(asked := self._requests.submit([prompt], 1, seed, self._settings_for(chat, prompt)))
            (sampled,) = await asyncio.wrap_future(asked)
        except Exception as error:
            self.sampler_error = error
            raise ApiError(500, f"The sampler failed: {error}") from None

        reply = encoder.read(
            prompt.ids, sampled["response"], chat.conversation() if chat.continue_final_message else ""
        )
        stretch = Stretch(prompt, sampled)
        stretch.transcript.append(("assistant", reply.text))
        message = _as_answered(reply.message, chat, seed)
        with self._lock:
            self._answered[number] = (stretch, message)
        return Completion(message, stretch.truncated, len(prompt.ids), len(stretch.response))

    def close(self) -> None:
        """Withdraws the calls that are still being sampled."""
        with self._lock:
            self._has_ended = True
        for future in self._asked:
            future.cancel()

    def fill(self, episode: Episode) -> None:
        """With the answered calls, in the order in which they were made."""
        with self._lock:
            answered = [self._answered[number] for number in sorted(self._answered)]
        episode.stretches = [stretch for stretch, _ in answered]
        episode.messages = [message for _, message in answered]

    def _settings_for(self, chat: ChatRequest, prompt: Prompt) -> TurnSettings:
        room = self._prompter.context - len(prompt.ids)
        limits = (self._settings.max_new_tokens, chat.max_tokens, chat.max_completion_tokens, room)
        shortest = min(limit for limit in limits if limit is not None)
        return replace(self._settings, max_new_tokens=shortest, stop=(*self._settings.stop, *chat.stop_strings))

    def _warn_of_own_settings(self, chat: ChatRequest, encoder: Encoder) -> None:
        for name in RUNS_SETTINGS:
            if name in (chat.model_extra or ()):
                encoder.warnings[f"agent-{name}"] = (
                    f"The agent asks for its own `{name}`, which has no effect: it is trained on what the run's "
                    "`[sampling]` settings give."
                )


def _as_answered(message: Message, chat: ChatRequest, seed: int) -> Message:
    """As OpenAI answers: the text ends before a stop string, and calls have ids."""
    message = dict(message)
    for stop, key in itertools.product(chat.stop_strings, message.keys() & {"content", "reasoning_content"}):
        message[key] = message[key].partition(stop)[0]
    if calls := message.get("tool_calls"):
        # Some templates show ids to the model, so they must not be left to chance. Mistral's demand nine characters.
        calls = calls if chat.parallel_tool_calls else calls[:1]
        message["tool_calls"] = [call | {"id": f"{(seed * 16 + n) % 16**9:09x}"} for n, call in enumerate(calls)]
    return message
