"""What the trainer asks of a task."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from sapwood.config import Config, Section

if TYPE_CHECKING:
    from sapwood.learner import Learner
    from sapwood.policies import Policy
    from sapwood.rollouts import Rollouts

T = TypeVar("T")


@dataclass(frozen=True)
class Draw:
    """One request for `sampling.prompts` groups, over all ranks. A step makes several when it refills."""

    step: int  # from 1
    index: int  # from 0, over the whole run


@dataclass(frozen=True)
class Outcome:
    """The result on one held-out item. The summary also gives the mean of each `category`."""

    reward: float | None
    category: str | None = None
    prompt: str = ""
    response: str = ""


class Task:
    """The trainer calls `load_policy`, `warm_up`, `rehearse`, `evaluate`, `collect` each step, `evaluate`, `finish`.

    Under torchrun every rank makes every call and works on its `share`. A task keeps no random state: it takes
    all randomness from `seed`, so that a resumed run draws what the unbroken one would have.
    """

    #: The keys of the `[task]` section, beside `name`.
    Options: ClassVar[type[Section]] = Section
    #: What `evaluate` measures, in words.
    measure = "reward"
    #: Whether the policy being trained writes the rollouts.
    on_policy = True

    def __init__(self, config: Config, folder: Path) -> None:
        """Check settings and read data here, before the model loads. The run's `folder` may not exist yet."""
        self.config, self.folder = config, folder
        self.options: Any = self.Options.parse(config.task.options, "task")
        #: Things that the user should know, by a short key. The trainer shows each once and keeps it in the report.
        self.warnings: dict[str, str] = {}
        #: JSON values that a resumed run must find unchanged, such as a digest of the data.
        self.identity: dict[str, Any] = {}
        #: Set by the trainer, if the run has a teacher.
        self.teacher: Learner | None = None

    def load_policy(self) -> Policy:
        from sapwood.loading import load_policy

        if self.config.model is None:
            raise ValueError('`model` is missing. Name a hub model or a folder: model = "...".')
        options = self.config.policy_options()
        with self.config.project.model(self.config.model, "model") as source:
            return load_policy(source, **options)

    def warm_up(self, policy: Policy) -> None:
        """Training that comes before the first evaluation, with a `Learner` of the task's own."""

    def rehearse(self, learner: Learner) -> None:
        """A small trial, so that a mistake shows before anything long begins."""

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        """This rank's rollouts, with `reward` and `group`.

        Columns with a slash in their name are logged as means. `prompt_text` and `response_text` are shown as samples.
        """
        raise NotImplementedError

    def evaluate(self, learner: Learner, step: int) -> list[Outcome]:
        """This rank's share of the held-out items, after `step` steps."""
        return []

    def finish(self, learner: Learner) -> None:
        """Writes anything else that belongs in the run's folder."""

    def seed(self, *keys: int | str) -> int:
        """A 32-bit seed that depends only on the run's seed and `keys`."""
        return int.from_bytes(hashlib.blake2b(repr((self.config.seed, *keys)).encode(), digest_size=4).digest())

    def pick(self, items: Sequence[T], draw: Draw) -> list[tuple[int, T]]:
        """This rank's share of a draw from `items`, which are shuffled anew for each epoch, with their group ids."""
        count = self.config.sampling.prompts
        places = self.share(range(draw.index * count, (draw.index + 1) * count))
        order = {epoch: _shuffled(len(items), self.seed("order", epoch)) for epoch in {p // len(items) for p in places}}
        return [(place, items[order[place // len(items)][place % len(items)]]) for place in places]

    @staticmethod
    def share(items: Sequence[T]) -> Sequence[T]:
        """This rank's part of `items`, possibly none."""
        from sapwood.distributed import rank, world_size

        return items[rank() :: world_size()]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
