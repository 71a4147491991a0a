"""Sampling episodes of one turn or several. An episode is one row, with the environment's text masked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sapwood.agents.environments import Environment, Responder
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Messages, as_messages
from sapwood.data.examples import Example
from sapwood.rollouts import Rollouts
from sapwood.rollouts.media import extend_media

#: Takes the prompts, the number of samples for each and the turn's number. Gives the samples, in order.
SampleTurn = Callable[[Sequence[Prompt], int, int], Rollouts]


@dataclass(frozen=True)
class Opening:
    """What comes before an episode's first turn."""

    example: Example
    conversation: str | Messages
    prompt: Prompt


@dataclass
class Episode:
    """What has followed an opening so far, as tokens and as messages."""

    opening: Opening
    response: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # True where the policy wrote the token
    log_probs: list[float] | None = field(default_factory=list)  # None if the sampler gives none
    messages: Messages = field(default_factory=list)
    truncated: bool = False
    responder: Responder | None = None  # made when the first answer is needed

    def extend(self, ids: list[int], log_probs: list[float] | None, *, sampled: bool) -> None:
        self.response += ids
        self.mask += [sampled] * len(ids)
        self.log_probs = None if self.log_probs is None or log_probs is None else self.log_probs + log_probs

    def next_prompt(self) -> Prompt:
        """All that the model has seen and written."""
        first = self.opening.prompt
        media = None if first.media is None else extend_media(first.media, self.response)
        return Prompt(first.ids + self.response, media)

    @property
    def transcript(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]["content"]
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)


def run_episodes(
    openings: Sequence[Opening],
    n: int,
    sample: SampleTurn,
    encoder: Encoder,
    environment: Environment,
    longest_prompt: int,
) -> list[Episode]:
    """`n` episodes from each opening. One ends when nothing answers, or its turns or the model's context run out."""
    episodes = [Episode(opening) for opening in openings for _ in range(n)]
    _add_turns(episodes, sample([opening.prompt for opening in openings], n, 0), encoder)
    running = episodes
    for turn in range(1, environment.max_turns):
        running = _add_answers(running, encoder, environment, longest_prompt)
        if not running:
            break
        _add_turns(running, sample([episode.next_prompt() for episode in running], 1, turn), encoder)
    return episodes


def _add_turns(episodes: list[Episode], samples: Rollouts, encoder: Encoder) -> None:
    for episode, row in zip(episodes, samples, strict=True):
        episode.extend(row["response"], row.get("rollout_log_probs"), sampled=True)
        episode.messages.append({"role": "assistant", "content": encoder.text(row["response"])})
        episode.truncated = bool(row.get("truncated"))


def _add_answers(
    episodes: list[Episode], encoder: Encoder, environment: Environment, longest_prompt: int
) -> list[Episode]:
    """Adds the environment's answer to each episode, and returns those that go on."""
    questions = []
    for episode in episodes:
        if episode.responder is None:
            episode.responder = environment.begin(episode.opening.example)
        questions.append((episode.responder, as_messages(episode.opening.conversation) + episode.messages))

    going_on = []
    for episode, answer in zip(episodes, environment.answer(questions), strict=True):
        if not answer:
            continue
        opening = episode.opening
        before_turn = opening.conversation
        if not isinstance(before_turn, str):
            before_turn = before_turn + episode.messages[:-1]
        end_token = None if episode.truncated else episode.response[-1]
        ids = encoder.between_turns(before_turn, answer, opening.example, end_token)
        if len(opening.prompt.ids) + len(episode.response) + len(ids) > longest_prompt:
            episode.truncated = True
            continue
        episode.extend(ids, [0.0] * len(ids), sampled=False)
        episode.messages += answer
        going_on.append(episode)
    return going_on
