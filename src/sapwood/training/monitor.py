"""Why a run does not learn, read off its metrics."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class RunFacts:
    """What the monitor must know of a run to read its metrics."""

    steps: int
    max_new_tokens: int
    learns_from_rewards: bool = True
    compares_groups: bool = True
    one_optimizer_step: bool = True  # in each training step
    reweights: bool = False  # whether the loss corrects for a sampler that differs from the learner


@dataclass
class MonitorMemory:
    """The range of the rewards so far, and for how many steps in a row each warning has held. Checkpoints keep it."""

    lowest: float | None = None
    highest: float | None = None
    streaks: dict[str, int] = field(default_factory=dict)


class Monitor:
    """Turns each step's metrics into warnings, but for those whose keys are in `ignore`."""

    def __init__(self, facts: RunFacts, ignore: Collection[str] = (), memory: MonitorMemory | None = None) -> None:
        self._facts = facts
        self._ignore = ignore
        self.memory = memory or MonitorMemory()

    def observe(self, metrics: Metrics) -> dict[str, str]:
        """The warnings that hold after this step."""
        memory = self.memory
        if metrics["reward"] is not None and "rewards/min" in metrics:
            low, high = metrics["rewards/min"], metrics["rewards/max"]
            memory.lowest = low if memory.lowest is None else min(low, memory.lowest)
            memory.highest = high if memory.highest is None else max(high, memory.highest)
        warnings = {}
        for key, (patience, check) in _CHECKS.items():
            message = None if key in self._ignore else check(self, metrics)
            memory.streaks[key] = 0 if message is None else memory.streaks.get(key, 0) + 1
            if message is not None and memory.streaks[key] >= min(patience, self._facts.steps):
                warnings[key] = message
        return warnings

    def _solved(self, metrics: Metrics) -> bool:
        """A policy that has learned its task also has equal rewards and little entropy."""
        lowest, highest = self.memory.lowest, self.memory.highest
        if lowest is None or highest is None or lowest == highest or metrics["reward"] is None:
            return False
        return metrics["reward"] >= lowest + 0.8 * (highest - lowest)

    def _equal_rewards(self, metrics: Metrics) -> str | None:
        all_equal = "rewards/min" in metrics and metrics["rewards/min"] == metrics["rewards/max"]
        flat = metrics.get("rewards/uniform") == 1 if self._facts.compares_groups else all_equal
        if not (self._facts.learns_from_rewards and flat) or self._solved(metrics):
            return None
        which = (
            f"All rewards are equal ({metrics['reward']:g})" if all_equal else "All rewards are equal within each group"
        )
        return (
            f"{which}, so no sample is better than another and there is nothing to learn from. Check the reward on "
            "samples.jsonl; then give partial credit, change the prompts' difficulty, or raise `sampling.n`."
        )

    def _not_finite(self, metrics: Metrics) -> str | None:
        if not (self._facts.learns_from_rewards and (share := metrics.get("rewards/missing"))):
            return None
        return (
            f"{share:.0%} of the rewards are not finite (NaN or inf) or are None, and those samples teach nothing. "
            "Make the reward function return a number for every completion, a low one for those it cannot read."
        )

    def _cut_off(self, metrics: Metrics) -> str | None:
        if (share := metrics.get("sample/truncated", 0)) <= 0.5:
            return None
        return (
            f"Most samples ({share:.0%}) are cut off before their end token. Raise `sampling.max_new_tokens` "
            f"({self._facts.max_new_tokens}) or ask for shorter replies. "
            'If it is meant, set `log.ignore = ["cut-off"]`.'
        )

    def _entropy(self, metrics: Metrics) -> str | None:
        entropy = metrics.get("entropy")
        if not self._facts.learns_from_rewards or entropy is None or entropy > 0.02 or self._solved(metrics):
            return None
        return (
            f"The entropy has collapsed ({entropy:.2g} nats a token), so the model no longer tries anything new. Lower "
            "`optim.lr`, raise `sampling.temperature`, or add a bonus with `terms.entropy.weight = -0.01`."
        )

    def _clipped(self, metrics: Metrics) -> str | None:
        of_policy = [name for name in metrics if name.endswith("/clip_fraction") and not name.startswith("value")]
        shares = [metrics[name] for name in of_policy]
        if max(shares, default=0) <= 0.5:
            return None
        return (
            f"Most tokens ({max(shares):.0%}) are clipped, and give no gradient: the policy has moved too far from the "
            "one that sampled them. Lower `optim.lr`, `update.epochs` or `update.minibatches`."
        )

    def _sampler(self, metrics: Metrics) -> str | None:
        # After a first optimiser step the current policy differs from the sampler by design.
        fallback = metrics.get("sampler/current/abs_diff", 0) if self._facts.one_optimizer_step else 0
        gap = metrics.get("sampler/old/abs_diff", fallback)
        if gap <= 0.1 or self._facts.reweights:
            return None
        return (
            f"The sampler and the learner are apart: their log-probs differ by {gap:.2g} a token. Give the sampler the "
            "current weights and the run's sampling settings, and no others; or add `[correction.reweight]`."
        )

    def _skipped(self, metrics: Metrics) -> str | None:
        if not (metrics.get("skipped") or metrics.get("critic/skipped")):
            return None
        return (
            "A step was skipped, as its gradient was not finite. A few are normal while fp16 finds its loss scale; "
            'otherwise lower `optim.lr`, look for huge rewards, or set `policy.precision = "fp32"`.'
        )


# For how many steps in a row each must hold before it is said.
_CHECKS: dict[str, tuple[int, Callable[[Monitor, Metrics], str | None]]] = {
    "equal-rewards": (3, Monitor._equal_rewards),
    "not-finite": (1, Monitor._not_finite),
    "cut-off": (3, Monitor._cut_off),
    "entropy": (3, Monitor._entropy),
    "clipped": (2, Monitor._clipped),
    "sampler": (1, Monitor._sampler),
    "skipped": (1, Monitor._skipped),
}
