"""From examples to scored rows: sample the episodes, and score them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sapwood.agents.driving import Job, drive, result_of
from sapwood.agents.environments import Environment
from sapwood.agents.episodes import Episode, Group, Row
from sapwood.agents.requests import Requests, TurnSettings
from sapwood.agents.scoring import Scorer
from sapwood.agents.tools import TOOL_COUNTS
from sapwood.agents.turns import Opening, Turns
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Messages
from sapwood.config.schema import Sampling
from sapwood.data.examples import Example


@dataclass(frozen=True)
class SamplingRequest:
    """How to sample a batch of episodes. Temperature 0 is greedy.

    `seed` takes a turn's number, and for a single episode also its example's place in the batch and its own number.
    """

    n: int
    temperature: float
    seed: Callable[..., int]
    #: `max_new_tokens`, `top_k` and `top_p`, where they are not those of `[sampling]`.
    changes: Mapping[str, Any] = field(default_factory=dict)


class Collector:
    """Samples and scores episodes. It holds no model and talks to no other rank, so it can run beside an update.

    `settings` is the `[sampling]` section, and `context` the number of tokens that the model can take.
    """

    def __init__(self, encoder: Encoder, scorer: Scorer, settings: Sampling, context: int) -> None:
        self.encoder = encoder
        self._scorer = scorer
        self._settings = TurnSettings.of(settings, encoder)
        self._context = context
        longest_prompt = context - settings.max_new_tokens
        if longest_prompt < 1:
            raise ValueError(
                f"`sampling.max_new_tokens` is {settings.max_new_tokens}, which leaves no room for a prompt: "
                f"the limit is the model's context of {context} tokens."
            )
        #: The limit for an episode's first prompt. Later turns may fill the context.
        self.max_prompt_tokens = min(longest_prompt, encoder.settings.max_prompt_tokens or context)

    def sample(self, examples: Sequence[Example], requests: Requests, request: SamplingRequest) -> list[Group]:
        """Each example's `n` episodes, in a fixed order."""
        raise NotImplementedError

    def conversation(self, example: Example) -> str | Messages:
        """The example's prompt, for those that have one."""
        return self.encoder.conversation(self._given_prompt(example), example)

    def review(self, episodes: Sequence[Episode]) -> tuple[dict[str, int], dict[str, str]]:
        """What happened in the episodes: counts to log, and warnings by their keys."""
        raise NotImplementedError

    def score(self, groups: Sequence[Group], temperature: float, step: int = 0) -> list[list[Row]]:
        """The rows of each group, with their episode's rewards. Each reward function is called once, on all."""
        episodes = [episode for group in groups for episode in group if episode.stretches]
        scores = iter(self._scores(episodes, step))
        rows: list[list[Row]] = [[] for _ in groups]
        for own, group in zip(rows, groups, strict=True):
            for number, episode in enumerate(group):
                if episode.stretches:
                    own += self._rows(episode, number, next(scores) | {"temperature": temperature})
        return rows

    def _rows(self, episode: Episode, number: int, shared: Row) -> list[Row]:
        rows = [stretch.row(self.encoder) | shared for stretch in episode.stretches]
        if self._has_turns:
            turns = sum(message["role"] == "assistant" for message in episode.messages)
            for step, row in enumerate(rows):
                row |= {"episode": number, "step": step, "sample/turns": turns}
        return rows

    def _given_prompt(self, example: Example) -> str | Messages:
        return example.values[self.encoder.settings.prompt]

    def _context_of(self, requests: Requests) -> int:
        """The most tokens in a row that both the model and the sampler take."""
        return min(self._context, requests.context or self._context)

    def _turn_settings(self, request: SamplingRequest) -> TurnSettings:
        settings = replace(self._settings, temperature=request.temperature, **request.changes)
        return settings.greedy() if request.temperature == 0 else settings

    @property
    def _has_turns(self) -> bool:
        return True

    def _scores(self, episodes: Sequence[Episode], step: int) -> list[Row]:
        raise NotImplementedError


class EpisodeCollector(Collector):
    """Episodes that start from an example's prompt, and that an `environment` may carry on."""

    def __init__(
        self, encoder: Encoder, environment: Environment, scorer: Scorer, settings: Sampling, context: int
    ) -> None:
        super().__init__(encoder, scorer, settings, context)
        self._environment = environment

    def fits(self, example: Example) -> bool:
        """Whether the prompt's text is short enough. What images and an environment add shows when it is sampled."""
        return self.encoder.fits(self.conversation(example), example, self.max_prompt_tokens)

    def sample(self, examples: Sequence[Example], requests: Requests, request: SamplingRequest) -> list[Group]:
        settings, n = self._turn_settings(request), request.n
        openings = {place: self._opening(example) for place, example in enumerate(examples)}
        openings = {place: one for place, one in openings.items() if len(one.prompt.ids) <= self.max_prompt_tokens}
        first_turns: Future[list[Row]] | None = None
        # One request is cheaper, and makes the same batches every time. But a slow turn in it holds up the others.
        if openings and not self._environment.has_steps and not (self._has_turns and requests.is_concurrent):
            prompts = [opening.prompt for opening in openings.values()]
            first_turns = requests.submit(prompts, n, request.seed(0), settings)

        def sample_turn(row: int, place: int, number: int, turn: int, prompt: Prompt) -> Job[Row]:
            if turn == 0 and first_turns is not None:
                return (yield from result_of(first_turns))[row]
            seed = request.seed(turn, place, number)
            return (yield from result_of(requests.submit([prompt], 1, seed, settings)))[0]

        groups = [[Episode(example) for _ in range(n)] for example in examples]
        longest_prompt = self._context_of(requests) - settings.max_new_tokens
        turns = Turns(self.encoder, self._environment, self.max_prompt_tokens, longest_prompt)
        jobs: list[Job[None]] = []
        for place, opening in openings.items():
            for number, episode in enumerate(groups[place]):
                jobs.append(turns.play(episode, opening, partial(sample_turn, len(jobs), place, number)))
        drive(jobs, requests, self._environment.concurrency)
        return groups

    def review(self, episodes: Sequence[Episode]) -> tuple[dict[str, int], dict[str, str]]:
        added = "its first observation" if self._environment.has_steps else "its images"
        warnings = {
            f"too-long:{where}": f"{where}: with {added} the prompt is too long, over "
            f"{self.max_prompt_tokens} tokens, and is left out."
            for where in (episode.example.where for episode in episodes if not episode.stretches)
        }
        if not self._environment.tools.functions:
            return {}, warnings
        counts = {name: sum(episode.counts[name] for episode in episodes) for name in TOOL_COUNTS}
        if counts["tools/failed"] > counts["tools/calls"] / 2:
            problem = next(episode.problem for episode in episodes if episode.problem)
            warnings["tools"] = (
                f"Most tool calls failed ({counts['tools/failed']} of {counts['tools/calls']}). Check the tools, and "
                f"the calls in samples.jsonl. One was answered with: {problem:.300}"
            )
        return counts, warnings

    @property
    def _has_turns(self) -> bool:
        return self._environment.max_turns > 1

    def _scores(self, episodes: Sequence[Episode], step: int) -> list[Row]:
        return self._scorer.score(
            [episode.example for episode in episodes],
            [self._completion(episode) for episode in episodes],
            [episode.completion_ids for episode in episodes],
            step,
            sampled_ids=[episode.sampled_ids for episode in episodes],
            from_environment=_summed_rewards(episodes) if self._environment.has_steps else None,
            encoder=self.encoder,
        )

    def _opening(self, example: Example) -> Opening:
        conversation = self.conversation(example)
        return Opening(conversation, self.encoder.prompt(conversation, example))

    def _completion(self, episode: Episode) -> str | Messages:
        """As in TRL: text for a prompt of text, and messages for one of messages. Several turns are always messages."""
        if isinstance(self._given_prompt(episode.example), str) and not self._has_turns:
            return episode.messages[0]["content"]
        return [dict(message) for message in episode.messages]


def _summed_rewards(episodes: Sequence[Episode]) -> list[float | None]:
    """An empty sum is 0, or stalling would never lose. It is None only if the environment is seen to give none."""
    gives_none = any(one.has_stepped for one in episodes) and all(one.reward is None for one in episodes)
    return [None if gives_none else episode.reward or 0.0 for episode in episodes]
