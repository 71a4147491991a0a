"""Every way of averaging token losses is one weight per token, fixed from the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def _count(ids: Tensor) -> int:
    return len(ids.unique())


def _mean_of_means(ids: Tensor) -> Tensor:
    return torch.bincount(ids)[ids] * _count(ids)


# What each token's loss is divided by, from its row, its episode and the term's `norm_length`.
_DIVISORS: dict[str, Callable[[Tensor, Tensor, float], Tensor | float]] = {
    "token-mean": lambda row, episode, length: len(row),
    "token-sum": lambda row, episode, length: 1,
    "seq-mean-token-sum": lambda row, episode, length: _count(row),
    "seq-mean-token-mean": lambda row, episode, length: _mean_of_means(row),
    "seq-mean-token-sum-norm": lambda row, episode, length: _count(row) * length,
    "episode-mean-token-mean": lambda row, episode, length: _mean_of_means(episode),
}


def check_aggregate(aggregate: str, norm_length: float | None) -> None:
    if aggregate not in _DIVISORS:
        raise ValueError(f"Unknown aggregate {aggregate!r}. Choose from: {', '.join(_DIVISORS)}.")
    if aggregate != "seq-mean-token-sum-norm" and norm_length is not None:
        raise ValueError(f"`norm_length` belongs to the aggregate 'seq-mean-token-sum-norm', not to {aggregate!r}.")
    if aggregate == "seq-mean-token-sum-norm" and not (norm_length and norm_length > 0):
        raise ValueError(
            "The aggregate 'seq-mean-token-sum-norm' needs its constant: pass a positive `norm_length`, "
            "usually the largest allowed response length."
        )


def token_weights(aggregate: str, norm_length: float | None, row: Tensor, episode: Tensor) -> Tensor:
    """[N] float64 weights for the scored tokens of a whole batch. Rows with none of them do not count."""
    return torch.ones(len(row), dtype=torch.float64) / _DIVISORS[aggregate](row, episode, norm_length or 1.0)
