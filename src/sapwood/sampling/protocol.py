"""What writes the samples: sapwood's own sampler, or another engine in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from sapwood.learner import Learner
    from sapwood.rollouts import Rollouts


@runtime_checkable
class Sampler(Protocol):
    """Under torchrun, every rank has one and makes every call, possibly with no prompts."""

    def update_weights(self, learner: Learner) -> None:
        """Called before the first sample, and before the next whenever the weights have changed."""

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        n: int,
        max_new_tokens: int,
        temperature: float,
        seed: int,
        media: Sequence[Mapping[str, Any] | None] | None,
        stop: Sequence[int],
    ) -> Rollouts:
        """`n` rows a prompt, in order, with `prompt`, `response`, `truncated` and `rollout_log_probs`."""


class OwnSampler:
    """Samples from the learner's very weights."""

    def update_weights(self, learner: Learner) -> None:
        self._policy = learner.policy

    def sample(self, prompts: Sequence[Sequence[int]], **settings: Any) -> Rollouts:
        from sapwood.sampling.builtin import sample

        return sample(self._policy, prompts, **settings)
