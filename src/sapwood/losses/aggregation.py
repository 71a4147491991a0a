"""Every way of averaging token losses is one weight per token, fixed from the whole batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Counts:
    """What a loss can be divided by. Rows and episodes with no scored token do not count."""

    tokens: float
    rows: float
    episodes: float
    row_tokens: Tensor  # [N] of each token's row
    episode_tokens: Tensor  # [N]


# What each token's loss is divided by, from the batch's counts and the term's `norm_length`.
DIVISORS: dict[str, Callable[[Counts, float], Tensor | float]] = {
    "token-mean": lambda n, length: n.tokens,
    "token-sum": lambda n, length: 1,
    "seq-mean-token-sum": lambda n, length: n.rows,
    "seq-mean-token-mean": lambda n, length: n.rows * n.row_tokens,
    "seq-mean-token-sum-norm": lambda n, length: n.rows * length,
    "episode-mean-token-mean": lambda n, length: n.episodes * n.episode_tokens,
}


def check_aggregate(aggregate: str, norm_length: float | None) -> None:
    if aggregate not in DIVISORS:
        raise ValueError(f"Unknown aggregate {aggregate!r}. Choose from: {', '.join(DIVISORS)}.")
    if aggregate != "seq-mean-token-sum-norm" and norm_length is not None:
        raise ValueError(f"`norm_length` belongs to the aggregate 'seq-mean-token-sum-norm', not to {aggregate!r}.")
    if aggregate == "seq-mean-token-sum-norm" and not (norm_length and norm_length > 0):
        raise ValueError(
            "The aggregate 'seq-mean-token-sum-norm' needs its constant: pass a positive `norm_length`, "
            "usually the largest allowed response length."
        )


def count(row: Tensor, episode: Tensor) -> Counts:
    """From the row and the episode of each scored token."""
    per_row, per_episode = torch.bincount(row).double(), torch.bincount(episode).double()
    rows, episodes = int(per_row.count_nonzero()), int(per_episode.count_nonzero())
    return Counts(len(row), rows, episodes, per_row[row], per_episode[episode])


def token_weights(aggregate: str, norm_length: float | None, counts: Counts) -> Tensor:
    """[N] float64."""
    return torch.ones_like(counts.row_tokens) / DIVISORS[aggregate](counts, norm_length or 1.0)
