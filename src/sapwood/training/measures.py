"""What is logged about rollouts. Every number is over all ranks."""

import itertools
import math
import random
import sys
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from sapwood.advantages.episodes import Episodes
from sapwood.advantages.union import over_ranks
from sapwood.distributed import all_gather
from sapwood.rollouts import Rollouts


@over_ranks
def describe(batch: Rollouts) -> dict[str, Any]:
    """The rewards, lengths and logged columns of what was collected. Means count each episode once."""
    episodes = Episodes(batch, "the trainer")
    count = len(episodes.sizes)
    metrics: dict[str, Any] = {"reward": None, "episodes": count, "tokens/sampled": int(batch.mask.sum())}
    if not count:
        return metrics
    metrics["sample/length"] = metrics["tokens/sampled"] / count
    if {"reward", "token_rewards"} & set(batch.columns):
        metrics |= _describe_rewards(episodes.rewards, batch.groups[episodes.last_row])
    for name in batch.columns:
        if name == "truncated" or "/" in name:
            column = batch.column(name)
            values = [float(column[row]) for row in episodes.last_row if _is_number(column[row])]
            if values:
                metrics["sample/truncated" if name == "truncated" else name] = fmean(values)
    log_probs = batch.flat("rollout_log_probs")[batch.mask]
    if not np.isnan(log_probs).all():
        metrics["entropy"] = -float(np.nanmean(log_probs))  # an unbiased estimate, and free
    return metrics


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and not np.ndim(value) and math.isfinite(value)


def _describe_rewards(rewards: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    known = ~np.isnan(rewards)
    metrics = {"rewards/missing": float(1 - known.mean())}
    if known.any():
        rewards, groups = rewards[known], groups[known]
        distinct_pairs = np.unique(np.column_stack([groups, rewards]), axis=0)
        _, distinct_per_group = np.unique(distinct_pairs[:, 0], return_counts=True)
        metrics |= {
            "reward": rewards.mean(),
            "rewards/std": rewards.std(),
            "rewards/uniform": (distinct_per_group == 1).mean(),
            "rewards/min": rewards.min(),
            "rewards/max": rewards.max(),
        }
    return {name: float(value) for name, value in metrics.items()}


@over_ranks
def shuffle_rewards(batch: Rollouts, seed: int) -> Rollouts:
    """The control: every episode gets the reward of one drawn at random, so that rewards say nothing."""
    episodes = Episodes(batch, "reward.shuffle")
    rewards = random.Random(seed).sample(episodes.rewards.tolist(), len(episodes.rewards))
    return batch.with_columns(reward=[rewards[episode] for episode in episodes.of_row])


def lag(batch: Rollouts, steps_done: int) -> dict[str, float]:
    """By how many steps the weights that began each row are behind the learner's."""
    versions = [version for own in all_gather(batch.column("policy_version")) for version in own if version is not None]
    return {"lag/mean": steps_done - fmean(versions), "lag/max": steps_done - min(versions)} if versions else {}


def summed(totals: Mapping[str, float]) -> dict[str, float]:
    of_ranks = all_gather(dict(totals))
    names = sorted({name for own in of_ranks for name in own})
    return {name: sum(own.get(name, 0) for own in of_ranks) for name in names}


def count_groups(batch: Rollouts) -> int:
    return sum(all_gather(len(np.unique(batch.groups))))


def count_tokens(batch: Rollouts) -> int:
    """What a learner that takes each row alone would compute, padding aside."""
    prompt_tokens = sum(map(len, batch.column("prompt")))
    return sum(all_gather(prompt_tokens + int(batch.lengths.sum())))


def costs(metrics: dict[str, Any], row_tokens: int, times: Sequence[float], device: torch.device) -> dict[str, float]:
    """`times` holds when the step began, and when each of its phases ended."""
    collect, prepare, update = (max(end - start, 1e-9) for start, end in itertools.pairwise(times))
    return {
        "tokens/rows": row_tokens,
        "time/collect": collect,
        "time/prepare": prepare,
        "time/update": update,
        "time/step": times[-1] - times[0],
        "speed/sampled_tokens_per_second": metrics["tokens/sampled"] / collect,
        "speed/trained_tokens_per_second": row_tokens / update,
        "memory/peak_gib": _peak_memory_gib(device),
    }


def _peak_memory_gib(device: torch.device) -> float:
    """Of the fullest rank: its GPU's tensors, or on a CPU its process."""
    peak = 0
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    elif sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(all_gather(peak)) / 2**30
