"""Training on rollouts that were made elsewhere."""

import hashlib
from os import PathLike
from pathlib import Path

import numpy as np

from sapwood.config import Config
from sapwood.data.tables import Example, read_examples
from sapwood.learner import Learner
from sapwood.policies import Policy
from sapwood.rollouts import Rollouts
from sapwood.tasks.base import Draw, Outcome
from sapwood.tasks.prompts import Prompts
from sapwood.tasks.text import TextTask


class _HeldOutPrompts(Prompts):
    def read(self) -> tuple[list[Example], list[Example]]:
        return [], read_examples(self.config, self.config.data.eval, "data.eval", self.config.data.eval_split)


class Recorded(TextTask):
    """A step takes `sampling.prompts` of the file's groups. `data.eval` and a reward give a held-out evaluation."""

    on_policy = False

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder)
        source, self._name = config.data.rollouts, "`data.rollouts`"
        if not isinstance(source, Rollouts | str | PathLike):
            raise ValueError(f"`data.rollouts` takes one file, or Rollouts, not {source!r:.60}.")
        if not isinstance(source, Rollouts):
            self._name = str(config.project.path(source, "data.rollouts"))
            source = Rollouts.load(self._name)
        if not len(source):
            raise ValueError(f"{self._name} holds no rows.")
        self.rollouts = source
        order = np.argsort(source.groups, kind="stable")
        self._groups = np.split(order, np.cumsum(np.bincount(source.groups))[:-1])
        content = source.fingerprints.tobytes() + repr(source.column("reward")).encode()
        self.identity["the content of data.rollouts"] = hashlib.blake2b(content, digest_size=8).hexdigest()
        self._evaluator = None if config.data.eval is None else _HeldOutPrompts(config, folder)
        if self._evaluator is not None:
            self.warnings, self.identity = self._evaluator.warnings, self.identity | self._evaluator.identity

    def check_groups(self) -> None:
        """For an advantage that compares the episodes of a group."""
        rollouts = self.rollouts
        if len(self._groups) > rollouts.episodes.max() and not rollouts.has("advantages").all():
            raise ValueError(
                f"{self._name}: no two episodes share a `group`, so `{self.config.algorithm}` has nothing to compare. "
                "Give the samples of one prompt the same `group`, give `advantages`, or use `reinforce++`."
            )

    def load_policy(self) -> Policy:
        if self._evaluator is not None:
            self._evaluator.config = self.config
        policy = super().load_policy() if self._evaluator is None else self._evaluator.load_policy()
        try:
            policy.check(self.rollouts)
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        return policy

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        # A group can come round twice in one step, and is then two groups.
        picked = self.pick(self._groups, draw)
        return Rollouts.concat(self.rollouts[rows].with_columns(group=[group] * len(rows)) for group, rows in picked)

    def evaluate(self, learner: Learner, step: int) -> list[Outcome]:
        if self._evaluator is None:
            return []
        self._evaluator.teacher = self.teacher
        return self._evaluator.evaluate(learner, step)
