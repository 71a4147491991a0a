"""What is logged about rollouts and evaluations. Every number is over all ranks."""

import itertools
import math
import random
import sys
from collections.abc import Sequence
from dataclasses import asdict
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np
import torch

from sapwood.advantages.episodes import Episodes
from sapwood.advantages.union import over_ranks
from sapwood.distributed import all_gather
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts
from sapwood.tasks import Outcome

_Z = NormalDist().inv_cdf(0.975)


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
        kinds = np.unique(np.unique(np.column_stack([groups, rewards]), axis=0)[:, 0], return_counts=True)[1]
        metrics |= {"reward": rewards.mean(), "rewards/std": rewards.std(), "rewards/uniform": (kinds == 1).mean()}
        metrics |= {"rewards/min": rewards.min(), "rewards/max": rewards.max()}
    return {name: float(value) for name, value in metrics.items()}


@over_ranks
def shuffle_rewards(batch: Rollouts, seed: int) -> Rollouts:
    """The control: every episode gets the reward of one drawn at random, so that rewards say nothing."""
    episodes = Episodes(batch, "reward.shuffle")
    rewards = random.Random(seed).sample(episodes.rewards.tolist(), len(episodes.rewards))
    return batch.with_columns(reward=[rewards[episode] for episode in episodes.of_row])


def count_groups(batch: Rollouts) -> int:
    return sum(all_gather(len(np.unique(batch.groups))))


def count_tokens(batch: Rollouts) -> int:
    """What a learner that takes each row alone would compute, padding aside."""
    return sum(all_gather(sum(map(len, batch.column("prompt"))) + int(batch.lengths.sum())))


def exact_entropy(learner: Learner, batch: Rollouts) -> float | None:
    own = sum(float(row.sum()) for row in learner.score(batch, entropy=True).entropy or ()), int(batch.mask.sum())
    total, count = map(sum, zip(*all_gather(own), strict=True))
    return total / count if count else None


def samples(batch: Rollouts, count: int) -> list[dict[str, Any]]:
    """A few of this rank's rows, spread over its groups."""
    rows = np.flatnonzero(batch.has("response_text"))
    rows = rows[np.linspace(0, len(rows), min(count, len(rows)), endpoint=False, dtype=int)]
    columns = {"prompt": batch.column("prompt_text", ""), "response": batch.column("response_text")}
    return [
        {name: values[row] for name, values in (columns | {"reward": batch.column("reward")}).items()} for row in rows
    ]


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


def summarise(own: Sequence[Outcome], shown: int) -> dict[str, Any] | None:
    """An evaluation's mean and interval, overall and by category, with a few of its items. None if it has none."""
    outcomes = [outcome for part in all_gather(own) for outcome in part]
    if not outcomes:
        return None
    summary = interval([outcome.reward for outcome in outcomes])
    if categories := sorted({outcome.category for outcome in outcomes if outcome.category is not None}):
        summary["categories"] = {c: interval([o.reward for o in outcomes if o.category == c]) for c in categories}
    return summary | {
        "samples": [asdict(outcome) for outcome in outcomes[:shown] if outcome.response or outcome.prompt]
    }


def interval(rewards: Sequence[float | None]) -> dict[str, Any]:
    """The mean with its 95% interval: Wilson's for rewards of 0 and 1, and else Student's."""
    known = [float(reward) for reward in rewards if reward is not None and math.isfinite(reward)]
    n = len(known)
    if not n:
        return {"reward": None, "low": None, "high": None, "n": 0}
    mean = fmean(known)
    if set(known) <= {0.0, 1.0}:
        shrink = 1 + _Z**2 / n
        centre = (mean + _Z**2 / (2 * n)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
        return {
            "reward": mean,
            "low": max(0.0, min(mean, centre - half)),
            "high": min(1.0, max(mean, centre + half)),
            "n": n,
        }
    if n == 1:
        return {"reward": mean, "low": None, "high": None, "n": 1}
    half = _student(n - 1) * stdev(known) / math.sqrt(n)
    return {"reward": mean, "low": mean - half, "high": mean + half, "n": n}


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t: tabulated, then from Fisher's expansion, which is within 0.3%."""
    if freedom < 6:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
