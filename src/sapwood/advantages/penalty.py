"""The KL from the reference policy as a cost in the reward."""

import numpy as np

from sapwood.advantages.episodes import Episodes
from sapwood.advantages.union import over_columns
from sapwood.losses.columns import Columns
from sapwood.losses.kl import estimate
from sapwood.losses.settings import check_range
from sapwood.rollouts import Rollouts


def _kl(batch: Rollouts, estimator: str, cap: float | None, who: str) -> np.ndarray:
    check_range(0, strict=True, optional=True, cap=cap)
    tokens = Columns(batch).tokens(who)
    return estimate(estimator, tokens.old_log_probs - tokens.ref_log_probs, cap).numpy()


@over_columns("old_log_probs", "ref_log_probs")
def kl_penalty(batch: Rollouts, coefficient: float, estimator: str = "k1", *, cap: float | None = None) -> Rollouts:
    """Takes each token's KL, of `old_log_probs` from `ref_log_probs`, off `token_rewards`. Call it before an estimator.

    The episode's total comes off the `reward` of its last row too, for the estimators that read that.
    """
    check_range(strict=True, coefficient=coefficient)
    episodes = Episodes(batch, "kl_penalty")
    costs = coefficient * _kl(batch, estimator, cap, "kl_penalty")
    batch = batch.with_columns(token_rewards=episodes.known_rows(episodes.token_rewards - costs))
    if "reward" not in batch.columns:
        return batch
    rewards = episodes.numbers("reward")
    rewards[episodes.last_row] -= episodes.total(costs)
    return batch.with_columns(reward=[None if np.isnan(reward) else reward for reward in rewards])


@over_columns("old_log_probs", "ref_log_probs")
def mean_kl(batch: Rollouts, estimator: str = "k1", *, cap: float | None = None) -> float:
    """The mean over rows of their tokens' mean KL, which is what `losses.AdaptiveKL` is told."""
    counts = batch.scored_counts
    total = (_kl(batch, estimator, cap, "mean_kl") / counts[batch.scored_rows]).sum()
    return float(total / max(1, np.count_nonzero(counts)))
