"""Training on rollouts that were made elsewhere."""

import hashlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.config import Config
from sapwood.config.project import Project
from sapwood.data.examples import Example
from sapwood.data.held_out import HeldOut, read_held_out
from sapwood.learner import Learner
from sapwood.policies import Policy
from sapwood.rollouts import Rollouts
from sapwood.tasks.base import Draw
from sapwood.tasks.prompts import Prompts
from sapwood.tasks.text import TextTask


class RolloutFile(TextTask):
    """A step takes `sampling.prompts` of the groups in `data.rollouts`."""

    on_policy = False

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder)
        self._name, self.rollouts = _read(config.data.rollouts, config.project)
        groups = self.rollouts.groups
        group_ends = np.cumsum(np.bincount(groups))
        self._rows_by_group = np.split(np.argsort(groups, kind="stable"), group_ends[:-1])
        content = self.rollouts.fingerprints.tobytes() + repr(self.rollouts.column("reward")).encode()
        self.identity["the content of data.rollouts"] = hashlib.blake2b(content, digest_size=8).hexdigest()

    def check_groups(self) -> None:
        """For an advantage that compares the episodes of a group."""
        episodes = self.rollouts.episodes.max() + 1
        if len(self._rows_by_group) >= episodes and not self.rollouts.has("advantages").all():
            raise ValueError(
                f"{self._name}: no two episodes share a `group`, so `{self.config.algorithm}` has nothing to compare. "
                "Give the samples of one prompt the same `group`, give `advantages`, or use `reinforce++`."
            )

    def load_policy(self) -> Policy:
        policy = super().load_policy()
        try:
            policy.check(self.rollouts)
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        return policy

    def epoch_size(self, policy: Policy) -> int:
        return len(self._rows_by_group)

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        # A group can come round twice in one step, and is then two groups.
        picked = self.pick(self._rows_by_group, draw)
        return Rollouts.concat(self.rollouts[rows].with_columns(group=[group] * len(rows)) for group, rows in picked)


class EvaluatedRolloutFile(RolloutFile, Prompts):
    """Trains as `RolloutFile` does, and evaluates on `data.eval` as `Prompts` does."""

    honours = Prompts.honours - {"sampling.lag", "sampling.routed_experts"}

    def read(self) -> tuple[list[Example], list[HeldOut]]:
        return [], read_held_out(self.config.data, self.config.eval, self.config.project)


def _read(source: Any, project: Project) -> tuple[str, Rollouts]:
    """What to call the rollouts in messages, and the rollouts."""
    if isinstance(source, Rollouts):
        name, rollouts = "`data.rollouts`", source
    elif isinstance(source, str | PathLike):
        name = str(project.path(source, "data.rollouts"))
        rollouts = Rollouts.load(name)
    else:
        raise ValueError(f"`data.rollouts` takes one file, or Rollouts, not {source!r:.60}.")
    if not len(rollouts):
        raise ValueError(f"{name} holds no rows.")
    return name, rollouts
