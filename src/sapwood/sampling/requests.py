"""What every sampler is asked, checked once, and the rows that it answers with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from sapwood.distributed import rank
from sapwood.policies import Policy
from sapwood.rollouts import Rollouts
from sapwood.rollouts.ids import fresh_ids
from sapwood.rollouts.sampling_mask import MAX_KEPT
from sapwood.sampling.stops import Stop, Stops


@dataclass(frozen=True)
class Distribution:
    """From logits to what a token is drawn from: the temperature, then top-k, then top-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"`temperature` must be a finite number, 0 or more, not {self.temperature}.")
        if not (isinstance(self.top_k, Integral) and 0 <= self.top_k <= MAX_KEPT):
            raise ValueError(f"`top_k` must be a whole number up to {MAX_KEPT}, or 0 for none, not {self.top_k!r}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, not {self.top_p}.")

    @property
    def is_truncated(self) -> bool:
        """Whether its rows need a `sampling_mask`. Greedy ones are not trained on."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)

    @property
    def most_kept(self) -> int:
        """The most tokens that a truncated distribution has."""
        return self.top_k or MAX_KEPT


@dataclass(frozen=True, eq=False)
class Request:
    """`n` responses to each prompt. Row `r` of the answer continues prompt `r // n`."""

    #: With their media. Each has one placeholder as its response, so that the planner reads its last position.
    prompts: Rollouts
    n: int
    max_new_tokens: int
    distribution: Distribution
    stops: Stops
    #: [rows, 2] each row's seed, and its number among the samples of that seed. Its draws depend on nothing else.
    random_keys: np.ndarray
    #: Whether its rows carry `routed_experts`.
    records_routes: bool = False

    @classmethod
    def checked(
        cls,
        policy: Policy,
        prompts: Iterable[Sequence[int]],
        *,
        n: int = 1,
        max_new_tokens: int,
        temperature: float = 1.0,
        seed: int | Sequence[int] | None = None,
        media: Sequence[Mapping[str, Any] | None] | None = None,
        stop: Stop | Iterable[Stop] | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        routed_experts: bool = False,
    ) -> Request:
        """From the arguments of `sample`. It reads no weight, so the policy may be in the middle of an update."""
        for name, count in {"n": n, "max_new_tokens": max_new_tokens}.items():
            if not isinstance(count, Integral) or count < 1:
                raise ValueError(f"`{name}` must be a whole number, 1 or more, not {count!r}.")
        distribution = Distribution(temperature, top_k, top_p)
        if routed_experts and (obstacle := policy.mixture.obstacle):
            raise ValueError(
                f"`routed_experts` cannot be recorded for {type(policy.model).__name__}, because {obstacle}."
            )
        stops = Stops(stop, policy.end_tokens(), policy.tokenizer)
        batch = Rollouts.from_rows({"prompt": prompt, "response": [0]} for prompt in prompts)
        if media is not None:
            batch = batch.with_columns(media=media)
        policy.check_prompts(batch, max_new_tokens)
        keys = _random_keys(seed, len(batch), n)
        return cls(batch, int(n), int(max_new_tokens), distribution, stops, keys, bool(routed_experts))

    def answered(self, rows: Sequence[Mapping[str, Any]]) -> Rollouts:
        """The sampled columns of each row, such as `response`, with those that come from the request."""
        prompts, media = self.prompts.column("prompt"), self.prompts.column("media")
        groups, whole = fresh_ids(len(prompts)), []
        for number, row in enumerate(rows):
            at = number // self.n
            added = {"prompt": prompts[at], "group": groups[at], "temperature": self.distribution.temperature}
            if media[at] is not None:
                added["media"] = media[at]
            whole.append({**row, **added})
        return Rollouts.from_rows(whole)


def _random_keys(seed: Any, prompts: int, n: int) -> np.ndarray:
    if seed is None:
        seed = torch.randint(2**62, ())
    rows = np.arange(prompts * n, dtype=np.uint64)
    if not np.ndim(seed):
        # Ranks that pass the same seed and prompts still draw different samples.
        return np.column_stack([np.full_like(rows, int(seed) % 2**64), rows + np.uint64(rank() << 40)])
    if len(seed) != prompts:
        raise ValueError(f"`seed` lists {len(seed)} seeds for {prompts} prompts. Pass one number, or one for each.")
    seeds = np.array([int(each) % 2**64 for each in seed], np.uint64)
    return np.column_stack([seeds.repeat(n), rows % np.uint64(n)])
