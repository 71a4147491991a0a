"""The usual task: prompts from data, samples from the policy, rewards from functions."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.agents.environments import Environment
from sapwood.agents.episodes import Episode, play
from sapwood.chat.encoding import Encoder, Prompt, prompt_of
from sapwood.config import Config
from sapwood.data.tables import Example, columns_of, prompt_key, read_splits
from sapwood.distributed import all_gather, rank, together
from sapwood.learner import Learner
from sapwood.policies import Policy
from sapwood.rollouts import Rollouts
from sapwood.sampling.protocol import OwnSampler, Sampler
from sapwood.tasks.base import Draw, Outcome
from sapwood.tasks.scoring import Scorer
from sapwood.tasks.text import EVAL_CHUNK, TextTask


class Prompts(TextTask):
    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder)
        self.scorer, self.environment, self._sampler = Scorer(config), Environment(config), _load_sampler(config)
        if not self.scorer.functions and config.teacher.model is None:
            raise ValueError('`reward.functions` is missing. Name one under [reward]: functions = ["rewards.py:name"].')
        if not self.scorer.functions:
            self.measure = "teacher's less policy's log-prob, per token"
        self.train, self.held_out = self.read()
        for key, examples in (("data.train", self.train), ("data.eval", self.held_out)):
            for example in examples:
                prompt_of(example, config)
            if examples:
                self.warnings |= self.scorer.check(examples)
                self.environment.check(columns_of(examples))
            self.remember(key, examples)
        self.held_out = self.held_out[: config.eval.limit]
        self._warn_of_leaks()
        self._weights_at: int | None = None

    def read(self) -> tuple[list[Example], list[Example]]:
        return read_splits(self.config, lambda example: prompt_of(example, self.config))

    def _warn_of_leaks(self) -> None:
        def key(example: Example) -> str:
            return prompt_key(self.config, example, example.values[self.config.data.prompt])

        trained = set(map(key, self.train if self.config.data.eval is not None else ()))
        if leaked := sum(key(example) in trained for example in self.held_out):
            self.warnings["leak"] = (
                f"{leaked} of {len(self.held_out)} prompts in `data.eval` are in `data.train` too, so they are not "
                "held out. Remove them from one, or leave `data.eval` out to have a share held out."
            )

    def load_policy(self) -> Policy:
        policy, config = super().load_policy(), self.config
        encoder = self.encoder = Encoder(config, policy, self.environment.tools)
        self._room = encoder.context - config.sampling.max_new_tokens
        if self._room < 1:
            raise ValueError(
                f"`sampling.max_new_tokens` is {config.sampling.max_new_tokens}, which leaves no room for a prompt: "
                f"the limit is the model's context of {encoder.context} tokens."
            )
        limit = self._limit = min(self._room, config.data.max_prompt_tokens or self._room)
        self._stop = [self._stop_token(stop) for stop in config.sampling.stop]
        self.train, self.held_out = (
            self.fitting(
                examples, lambda example: encoder.fits(self._conversation(example), example, limit), limit, key
            )
            for key, examples in (("data.train", self.train), ("data.eval", self.held_out))
        )
        first = self._conversation(self.train[0]) if self.train else None
        if isinstance(first, str) and encoder.has_template and config.data.chat is None:
            self.warnings["plain-text"] = (
                "The prompts are plain text, so the model's chat template is not applied. Set `data.chat = true` to "
                "send each as a user's message, as an instruction-tuned model expects, or `false` to keep them so."
            )
        return policy

    def rehearse(self, learner: Learner) -> None:
        self._scored(learner, self.share((self.train or self.held_out)[:2]), 2, 0, "rehearsal")

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        picked, n = self.pick(self.train, draw), self.config.sampling.n
        examples = [example for _, example in picked]
        groups = self._scored(learner, examples, n, draw.step - 1, "train", draw.index)
        extras: list[dict[str, Any]] = [{"group": group} for group, _ in picked]
        if self.config.advantage.name == "remax":
            greedy = self._scored(learner, examples, 1, draw.step - 1, "greedy", temperature=0)
            for extra, rows in zip(extras, greedy, strict=True):
                extra["reward_baseline"] = rows[0]["reward"] if rows else None
        return Rollouts.from_rows(row | extra for extra, rows in zip(extras, groups, strict=True) for row in rows)

    def evaluate(self, learner: Learner, step: int) -> list[Outcome]:
        outcomes = []
        for first in range(0, len(self.held_out), EVAL_CHUNK):
            # The same seed at every step: what differs between evaluations is the weights, not the luck.
            examples = self.share(self.held_out[first : first + EVAL_CHUNK])
            groups = self._scored(learner, examples, self.config.eval.n, step, "eval", first)
            if not self.scorer.functions:
                self._reward_by_teacher(learner, [row for rows in groups for row in rows])
            for rows in filter(None, groups):
                rewards = [row["reward"] for row in rows if row["reward"] is not None]
                reward = fmean(rewards) if rewards else None
                outcomes.append(Outcome(reward, prompt=rows[0]["prompt_text"], response=rows[0]["response_text"]))
        return outcomes

    def _reward_by_teacher(self, learner: Learner, rows: list[dict[str, Any]]) -> None:
        assert self.teacher is not None
        batch = Rollouts.from_rows(rows)
        scores = zip(self.teacher.score(batch).log_probs, learner.score(batch).log_probs, strict=True)
        for row, (teachers, own) in zip(rows, scores, strict=True):
            row["reward"] = float((teachers - own).sum()) / max(1, sum(row["mask"]))

    def _scored(
        self,
        learner: Learner,
        examples: Sequence[Example],
        n: int,
        steps_done: int,
        *seed: int | str,
        temperature: float | None = None,
    ) -> list[list[dict[str, Any]]]:
        """The rows of each example, or none if its images make it too long."""
        temperature = self.config.sampling.temperature if temperature is None else temperature
        if self._weights_at != steps_done:
            self._sampler.update_weights(learner)
            self._weights_at = steps_done

        def sample(prompts: Sequence[Prompt], n: int, turn: int) -> Rollouts:
            return self._sample(prompts, n, temperature, self.seed(*seed, turn, rank()))

        with together():
            conversations = [self._conversation(example) for example in examples]
            starts = [(e, c, self.encoder.prompt(c, e)) for e, c in zip(examples, conversations, strict=True)]
        fit = [len(prompt.ids) <= self._limit for _, _, prompt in starts]
        self._count_too_long([example.where for example, fits in zip(examples, fit, strict=True) if not fits])
        starts = [start for start, fits in zip(starts, fit, strict=True) if fits]
        episodes = play(starts, n, sample, self.encoder, self.environment, self._room)
        with together():
            scores = self.scorer.score(
                [episode.example for episode in episodes],
                [self._completion(episode) for episode in episodes],
                [list(episode.response) for episode in episodes],
                steps_done,
            )
        rows = (self._row(episode, temperature) | score for episode, score in zip(episodes, scores, strict=True))
        return [[next(rows) for _ in range(n * fits)] for fits in fit]

    def _count_too_long(self, places: list[str]) -> None:
        for where in (where for part in all_gather(places) for where in part):
            self.warnings[f"too-long:{where}"] = (
                f"{where}: with its images the prompt is too long, over {self._limit} tokens, and is left out."
            )

    def _sample(self, prompts: Sequence[Prompt], n: int, temperature: float, seed: int) -> Rollouts:
        media = [prompt.media for prompt in prompts]
        rows = self._sampler.sample(
            [prompt.ids for prompt in prompts],
            n=n,
            max_new_tokens=self.config.sampling.max_new_tokens,
            temperature=temperature,
            seed=seed,
            media=media if any(media) else None,
            stop=self._stop,
        )
        with together():
            asked = [prompt.ids for prompt in prompts for _ in range(n)]
            if not isinstance(rows, Rollouts) or rows["prompt"] != asked or not rows.lengths.all():
                raise ValueError(
                    f"`sampling.sampler` returned {rows!r:.80} for {len(prompts)} prompts. It must return Rollouts "
                    f"with {n} rows a prompt, in order, each with the prompt as given and a response of some tokens."
                )
        return rows

    def _conversation(self, example: Example) -> Any:
        return self.encoder.conversation(example.values[self.config.data.prompt], example)

    def _completion(self, episode: Episode) -> Any:
        """As in TRL: text for a prompt of text, and messages for one of messages. Several turns are always messages."""
        is_text = isinstance(episode.example.values[self.config.data.prompt], str) and self.environment.max_turns == 1
        return episode.messages[0]["content"] if is_text else [dict(message) for message in episode.messages]

    def _row(self, episode: Episode, temperature: float) -> dict[str, Any]:
        row = {
            "prompt": episode.prompt.ids,
            "response": episode.response,
            "mask": episode.mask,
            "rollout_log_probs": episode.log_probs,
            "temperature": temperature,
            "truncated": episode.truncated,
            "prompt_text": self.encoder.text(episode.prompt.ids),
            "response_text": episode.transcript,
        }
        if self.environment.max_turns > 1:
            row["sample/turns"] = sum(message["role"] == "assistant" for message in episode.messages)
        return row if episode.prompt.media is None else row | {"media": episode.prompt.media}

    def _stop_token(self, stop: Any) -> int:
        ids = self.encoder.tokens(stop) if isinstance(stop, str) else [stop]
        if len(ids) != 1 or type(ids[0]) is not int:
            raise ValueError(f"`sampling.stop` takes single tokens, as text or ids, and {stop!r} is not one.")
        return ids[0]


def _load_sampler(config: Config) -> Sampler:
    sampler = config.project.load(config.sampling.sampler or OwnSampler, "sampling.sampler")
    sampler = sampler() if isinstance(sampler, type) else sampler
    if not isinstance(sampler, Sampler):
        raise ValueError(
            f"`sampling.sampler` must have the methods `sample` and `update_weights`; {sampler!r} lacks one."
        )
    return sampler
