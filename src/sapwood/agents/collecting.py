"""From examples to scored rows: encode, sample the episodes, and score them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.agents.environments import Environment
from sapwood.agents.episodes import Episode, Opening, run_episodes
from sapwood.agents.scoring import Scorer
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Messages
from sapwood.config.schema import Sampling
from sapwood.data.examples import Example
from sapwood.rollouts import Rollouts

#: The episodes of one example.
Group = list[Episode]
Row = dict[str, Any]


@dataclass(frozen=True)
class SamplingRequest:
    """How to sample a batch of episodes. `seed` gives the seed of each turn, from the turn's number."""

    n: int
    temperature: float
    seed: Callable[[int], int]


class EpisodeCollector:
    """Samples and scores episodes. It holds no model and talks to no other rank, so it can run beside an update.

    `settings` is the `[sampling]` section, and `context` the number of tokens that the model can take.
    """

    def __init__(
        self, encoder: Encoder, environment: Environment, scorer: Scorer, settings: Sampling, context: int
    ) -> None:
        self.encoder = encoder
        self._environment = environment
        self._scorer = scorer
        self._max_new_tokens = settings.max_new_tokens
        self._longest_prompt = context - settings.max_new_tokens
        if self._longest_prompt < 1:
            raise ValueError(
                f"`sampling.max_new_tokens` is {settings.max_new_tokens}, which leaves no room for a prompt: "
                f"the limit is the model's context of {context} tokens."
            )
        #: The limit for an episode's first prompt. Later turns may fill the context.
        self.max_prompt_tokens = min(self._longest_prompt, encoder.settings.max_prompt_tokens or context)
        self._stop = [self._stop_token(stop) for stop in settings.stop]

    def conversation(self, example: Example) -> str | Messages:
        return self.encoder.conversation(self._given_prompt(example), example)

    def fits(self, example: Example) -> bool:
        """Whether the prompt's text is short enough. What its images add shows only when it is sampled."""
        return self.encoder.fits(self.conversation(example), example, self.max_prompt_tokens)

    def sample(
        self, examples: Sequence[Example], sample: Callable[..., Rollouts], request: SamplingRequest
    ) -> list[Group]:
        """Each example's episodes, or none if its images make it too long. `sample` is a `Sampler`'s method."""

        def sample_turn(prompts: Sequence[Prompt], n: int, turn: int) -> Rollouts:
            media = [prompt.media for prompt in prompts]
            rows = sample(
                [prompt.ids for prompt in prompts],
                n=n,
                max_new_tokens=self._max_new_tokens,
                temperature=request.temperature,
                seed=request.seed(turn),
                media=media if any(media) else None,
                stop=self._stop,
            )
            _check_samples(rows, prompts, n)
            return rows

        openings = {}
        for index, example in enumerate(examples):
            conversation = self.conversation(example)
            prompt = self.encoder.prompt(conversation, example)
            if len(prompt.ids) <= self.max_prompt_tokens:
                openings[index] = Opening(example, conversation, prompt)
        n = request.n
        episodes = run_episodes(
            list(openings.values()), n, sample_turn, self.encoder, self._environment, self._longest_prompt
        )
        groups = {index: episodes[place * n : (place + 1) * n] for place, index in enumerate(openings)}
        return [groups.get(index, []) for index in range(len(examples))]

    def score(self, groups: Sequence[Group], temperature: float, step: int = 0) -> list[list[Row]]:
        """Each episode as a row of `Rollouts`, with its rewards. Each reward function is called once, on all."""
        episodes = [episode for group in groups for episode in group]
        scores = iter(
            self._scorer.score(
                [episode.opening.example for episode in episodes],
                [self._completion(episode) for episode in episodes],
                [list(episode.response) for episode in episodes],
                step,
            )
        )
        return [[self._row(episode, temperature) | next(scores) for episode in group] for group in groups]

    def _given_prompt(self, example: Example) -> str | Messages:
        return example.values[self.encoder.settings.prompt]

    def _completion(self, episode: Episode) -> str | Messages:
        """As in TRL: text for a prompt of text, and messages for one of messages. Several turns are always messages."""
        if isinstance(self._given_prompt(episode.opening.example), str) and self._environment.max_turns == 1:
            return episode.messages[0]["content"]
        return [dict(message) for message in episode.messages]

    def _row(self, episode: Episode, temperature: float) -> Row:
        prompt = episode.opening.prompt
        row: Row = {
            "prompt": prompt.ids,
            "response": episode.response,
            "mask": episode.mask,
            "rollout_log_probs": episode.log_probs,
            "temperature": temperature,
            "truncated": episode.truncated,
            "prompt_text": self.encoder.text(prompt.ids),
            "response_text": episode.transcript,
        }
        if self._environment.max_turns > 1:
            row["sample/turns"] = sum(message["role"] == "assistant" for message in episode.messages)
        if prompt.media is not None:
            row["media"] = prompt.media
        return row

    def _stop_token(self, stop: Any) -> int:
        ids = self.encoder.tokens(stop) if isinstance(stop, str) else [stop]
        if len(ids) != 1 or type(ids[0]) is not int:
            raise ValueError(f"`sampling.stop` takes single tokens, as text or ids, and {stop!r} is not one.")
        return ids[0]


def _check_samples(rows: Any, prompts: Sequence[Prompt], n: int) -> None:
    asked = [prompt.ids for prompt in prompts for _ in range(n)]
    if not isinstance(rows, Rollouts) or rows["prompt"] != asked or not rows.lengths.all():
        raise ValueError(
            f"`sampling.sampler` returned {rows!r:.80} for {len(prompts)} prompts. It must return Rollouts "
            f"with {n} rows a prompt, in order, each with the prompt as given and a response of some tokens."
        )
