"""Tasks whose replies are already written: demonstrations, and pairs of a better and a worse reply."""

from pathlib import Path
from typing import Any

from sapwood.chat.encoding import MAX_BYTES_PER_TOKEN, Encoder, check_messages, prompt_of, utf8_size
from sapwood.chat.images import Messages
from sapwood.config import Config
from sapwood.data.tables import Example, read_splits, require_column
from sapwood.distributed import together
from sapwood.learner import Learner
from sapwood.policies import Policy
from sapwood.rollouts import Rollouts
from sapwood.tasks.base import Draw, Outcome
from sapwood.tasks.text import EVAL_CHUNK, TextTask

#: What comes before a reply, and the reply.
Turn = tuple[str | Messages, str | Messages]


class Written(TextTask):
    on_policy = False

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder)
        self.train, self.held_out = read_splits(config, lambda example: self.turns(example)[0][0])
        for key, examples in (("data.train", self.train), ("data.eval", self.held_out)):
            for example in examples:
                self.turns(example)
            self.remember(key, examples)
        self.held_out = self.held_out[: config.eval.limit]
        if config.reward.functions:
            self.warnings["unused-reward"] = f"`reward.functions` is not used: `{config.algorithm}` samples nothing."

    def turns(self, example: Example) -> list[Turn]:
        """One for each row that the example makes."""
        raise NotImplementedError

    def judge(self, log_probs: list[float], tokens: int) -> float:
        """The held-out measure, from the summed log-prob of each of an example's rows."""
        raise NotImplementedError

    def load_policy(self) -> Policy:
        policy = super().load_policy()
        self.encoder = Encoder(self.config, policy)
        self.train, self.held_out = (
            self.fitting(examples, self._fits, self.config.data.max_prompt_tokens or self.encoder.context, key)
            for key, examples in (("data.train", self.train), ("data.eval", self.held_out))
        )
        return policy

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        with together():
            rows = [row | {"group": group} for group, e in self.pick(self.train, draw) for row in self.rows(e)]
        return Rollouts.from_rows(rows)

    def evaluate(self, learner: Learner, step: int) -> list[Outcome]:
        outcomes = []
        for first in range(0, len(self.held_out), EVAL_CHUNK):
            with together():
                groups = [self.rows(example) for example in self.share(self.held_out[first : first + EVAL_CHUNK])]
            scores = iter(learner.score(Rollouts.from_rows(row for rows in groups for row in rows)).log_probs)
            for rows in groups:
                value = self.judge([float(next(scores).sum()) for _ in rows], sum(len(row["response"]) for row in rows))
                outcomes.append(Outcome(value, prompt=rows[0]["prompt_text"], response=rows[0]["response_text"]))
        return outcomes

    def rows(self, example: Example) -> list[dict[str, Any]]:
        rows = []
        for before, given, written in self._texts(example):
            prompt = self.encoder.prompt(before, example, given)
            rows.append(
                {"prompt": prompt.ids, "response": self.encoder.tokens(written), "media": prompt.media}
                | {"prompt_text": self.encoder.text(prompt.ids), "response_text": written}
            )
        return rows

    def _texts(self, example: Example) -> list[tuple[str | Messages, str, str]]:
        turns = [(self.encoder.conversation(before, example), reply) for before, reply in self.turns(example)]
        return [(before, *self.encoder.reply(before, reply, example)) for before, reply in turns]

    def _fits(self, example: Example) -> bool:
        for before, given, written in self._texts(example):
            if utf8_size(written, example) > MAX_BYTES_PER_TOKEN * self.encoder.context:
                return False
            room = self.encoder.context - len(self.encoder.tokens(written))
            if not self.encoder.fits(before, example, min(room, self.config.data.max_prompt_tokens or room), given):
                return False
        return True


def _reply(example: Example, column: str, why: str = "") -> Any:
    value = require_column(example, column, why)
    check_messages(value, example, column)
    return value


class Chats(Written):
    """Each assistant turn is a row of its own, as the model would have met it. The tree shares their history."""

    measure = "log-prob per token"

    def turns(self, example: Example) -> list[Turn]:
        prompt: Any = []
        if example.values.get("messages") is not None:
            reply = _reply(example, "messages")
        else:
            reply = _reply(example, "completion", " Give `messages`, or `prompt` and `completion`.")
            prompt = prompt_of(example, self.config)
        if isinstance(reply, str) and prompt:
            return [(prompt, reply)]
        whole = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        turns: list[Turn] = []
        for message in reply if isinstance(reply, list) else ():
            if message["role"] == "assistant" and whole:
                turns.append((list(whole), [message]))
            whole.append(message)
        if not turns:
            raise ValueError(f"{example.where}: there is no `assistant` message, after a prompt, to learn from.")
        return turns

    def judge(self, log_probs: list[float], tokens: int) -> float:
        return sum(log_probs) / max(1, tokens)


class Pairs(Written):
    measure = "share of pairs with the chosen reply likelier"

    def turns(self, example: Example) -> list[Turn]:
        chosen, rejected = _reply(example, "chosen"), _reply(example, "rejected")
        if isinstance(chosen, list) and isinstance(rejected, list) and chosen[:-1] and chosen[:-1] == rejected[:-1]:
            return [(chosen[:-1], chosen[-1:]), (rejected[:-1], rejected[-1:])]  # each holds the prompt too
        prompt = prompt_of(example, self.config)
        if any(isinstance(reply, list) and len(reply) > 1 for reply in (chosen, rejected)):
            raise ValueError(f"{example.where}: `chosen` and `rejected` may differ only in their last message.")
        if isinstance(prompt, str) and isinstance(chosen, list):
            prompt = [{"role": "user", "content": prompt}]
        return [(prompt, chosen), (prompt, rejected)]

    def rows(self, example: Example) -> list[dict[str, Any]]:
        chosen, rejected = super().rows(example)
        return [chosen | {"chosen": True}, rejected | {"chosen": False}]

    def judge(self, log_probs: list[float], tokens: int) -> float:
        return float(log_probs[0] > log_probs[1])
