"""Sampling episodes of one turn or several. An episode is one row, with the environment's text masked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.agents.environments import Environment
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.images import Messages
from sapwood.data.tables import Example
from sapwood.distributed import all_gather, together
from sapwood.rollouts import Rollouts

#: From prompts, samples a prompt and the turn's number to samples.
Sample = Callable[[Sequence[Prompt], int, int], Rollouts]


@dataclass
class Episode:
    example: Example
    conversation: str | Messages  # before the first turn
    prompt: Prompt
    response: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    log_probs: list[float] | None = field(default_factory=list)
    messages: Messages = field(default_factory=list)  # from the first turn on
    truncated: bool = False
    respond: Callable[[Messages], Any] | None = None

    def extend(self, ids: list[int], log_probs: list[float] | None, *, sampled: bool) -> None:
        self.response += ids
        self.mask += [sampled] * len(ids)
        self.log_probs = None if self.log_probs is None or log_probs is None else self.log_probs + log_probs

    @property
    def transcript(self) -> str:
        return "\n".join(
            m["content"] if len(self.messages) == 1 else f"{m['role']}: {m['content']}" for m in self.messages
        )


def play(
    starts: Sequence[tuple[Example, str | Messages, Prompt]],
    n: int,
    sample: Sample,
    encoder: Encoder,
    environment: Environment,
    longest_prompt: int,
) -> list[Episode]:
    """`n` episodes from each start. One ends when nothing answers, or its turns or the model's context run out."""
    episodes = running = [Episode(*start) for start in starts for _ in range(n)]
    for turn in range(environment.max_turns):
        if turn == 0:
            rows = sample([prompt for _, _, prompt in starts], n, turn)
        elif any(all_gather(bool(running))):
            rows = sample([Prompt(e.prompt.ids + e.response, _media(e)) for e in running], 1, turn)
        else:
            break
        for episode, row in zip(running, rows, strict=True):
            episode.extend(row["response"], row.get("rollout_log_probs"), sampled=True)
            episode.messages.append({"role": "assistant", "content": encoder.text(row["response"])})
            episode.truncated = bool(row.get("truncated"))
        if turn + 1 < environment.max_turns:
            with together():
                running = _answered(running, encoder, environment, longest_prompt)
    return episodes


def _answered(running: list[Episode], encoder: Encoder, environment: Environment, longest_prompt: int) -> list[Episode]:
    asked = []
    for episode in running:
        episode.respond = episode.respond or environment.begin(episode.example)
        start = episode.conversation
        opening = [{"role": "user", "content": start}] if isinstance(start, str) else start
        asked.append((episode.respond, opening + episode.messages))
    going_on = []
    for episode, answer in zip(running, environment.answer(asked), strict=True):
        if not answer:
            continue
        start, end = episode.conversation, None if episode.truncated else episode.response[-1]
        before = start if isinstance(start, str) else start + episode.messages[:-1]
        ids = encoder.between_turns(before, answer, episode.example, end)
        if len(episode.prompt.ids) + len(episode.response) + len(ids) > longest_prompt:
            episode.truncated = True
            continue
        episode.extend(ids, [0.0] * len(ids), sampled=False)
        episode.messages += answer
        going_on.append(episode)
    return going_on


def _media(episode: Episode) -> dict[str, Any] | None:
    """The prompt's media, with the tensors that have a value per token extended over the text since."""
    if episode.prompt.media is None:
        return None
    media = dict(episode.prompt.media)
    for name, tensor in media.items():
        if name.endswith("token_type_ids"):
            media[name] = tensor.new_zeros(1, tensor.shape[1] + len(episode.response))
            media[name][:, : tensor.shape[1]] = tensor
    return media
