"""Putting scores back into SimpleVLA-RL's padded layout: B episodes of T calls, each of K action tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.rollouts.batch import Rollouts


def pad_trajectories(batch: Rollouts, scores: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Lays one tensor for each row of `batch` out as [B, T * K], like SimpleVLA-RL's `old_log_probs`.

    `batch` comes from `Rollouts.from_trajectories`, and `shape` is that of the `responses` it was made from. The
    result is 0 after an episode's end.
    """
    if len(scores) != len(batch) or not batch.has("trajectory").all():
        raise ValueError("Pass rows made by `Rollouts.from_trajectories`, and one tensor of scores for each.")
    if len(shape) != 3:
        raise ValueError(f"`shape` must be that of `responses`, [episodes, calls, tokens], not {list(shape)}.")
    episodes, calls, width = shape
    padded = scores[0].new_zeros(tuple(shape)) if len(scores) else torch.zeros(tuple(shape))
    for episode, call, values in zip(batch.column("trajectory"), batch.column("step"), scores, strict=True):
        if episode >= episodes or call >= calls or len(values) != width:
            raise ValueError(f"Episode {episode}, call {call}, of {len(values)} tokens is outside {list(shape)}.")
        padded[episode, call] = values
    return padded.flatten(1)
