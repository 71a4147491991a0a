"""Why a run does not learn, read off its metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood.config import Config

Metrics = Mapping[str, Any]


@dataclass
class Watch:
    """`lowest`, `highest` and `streaks` are its memory, which checkpoints keep."""

    config: Config
    learns_from_rewards: bool
    compares_groups: bool
    lowest: float | None = None
    highest: float | None = None
    streaks: dict[str, int] = field(default_factory=dict)

    def observe(self, metrics: Metrics) -> dict[str, str]:
        """The warnings that hold after this step."""
        if metrics["reward"] is not None and "rewards/min" in metrics:
            self.lowest = min(metrics["rewards/min"], math.inf if self.lowest is None else self.lowest)
            self.highest = max(metrics["rewards/max"], -math.inf if self.highest is None else self.highest)
        warnings = {}
        for key, (patience, check) in _CHECKS.items():
            message = None if key in self.config.log.ignore else check(self, metrics)
            self.streaks[key] = 0 if message is None else self.streaks.get(key, 0) + 1
            if message is not None and self.streaks[key] >= min(patience, self.config.steps):
                warnings[key] = message
        return warnings

    def _solved(self, metrics: Metrics) -> bool:
        """A policy that has learned its task also has equal rewards and little entropy."""
        if self.lowest is None or self.highest is None or self.lowest == self.highest or metrics["reward"] is None:
            return False
        return metrics["reward"] >= self.lowest + 0.8 * (self.highest - self.lowest)

    def _equal_rewards(self, metrics: Metrics) -> str | None:
        all_equal = "rewards/min" in metrics and metrics["rewards/min"] == metrics["rewards/max"]
        flat = metrics.get("rewards/uniform") == 1 if self.compares_groups else all_equal
        if not (self.learns_from_rewards and flat) or self._solved(metrics):
            return None
        which = (
            f"All rewards are equal ({metrics['reward']:g})" if all_equal else "All rewards are equal within each group"
        )
        return (
            f"{which}, so no sample is better than another and there is nothing to learn from. Check the reward on "
            "samples.jsonl; then give partial credit, change the prompts' difficulty, or raise `sampling.n`."
        )

    def _not_finite(self, metrics: Metrics) -> str | None:
        if not (self.learns_from_rewards and (share := metrics.get("rewards/missing"))):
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
            f"({self.config.sampling.max_new_tokens}) or ask for shorter replies. "
            'If it is meant, set `log.ignore = ["cut-off"]`.'
        )

    def _entropy(self, metrics: Metrics) -> str | None:
        entropy = metrics.get("entropy")
        if not self.learns_from_rewards or entropy is None or entropy > 0.02 or self._solved(metrics):
            return None
        return (
            f"The entropy has collapsed ({entropy:.2g} nats a token), so the model no longer tries anything new. Lower "
            "`optim.lr`, raise `sampling.temperature`, or add a bonus with `terms.entropy.weight = -0.01`."
        )

    def _clipped(self, metrics: Metrics) -> str | None:
        shares = [value for name, value in metrics.items() if name.endswith("/clip_fraction") and name[:5] != "value"]
        if max(shares, default=0) <= 0.5:
            return None
        return (
            f"Most tokens ({max(shares):.0%}) are clipped, and give no gradient: the policy has moved too far from the "
            "one that sampled them. Lower `optim.lr`, `update.epochs` or `update.minibatches`."
        )

    def _sampler(self, metrics: Metrics) -> str | None:
        one_step = self.config.update.epochs == self.config.update.minibatches == 1
        gap = metrics.get("sampler/old/abs_diff", metrics.get("sampler/current/abs_diff", 0) if one_step else 0)
        if gap <= 0.1 or self.config.correction.reweight is not None:
            return None
        return (
            f"The sampler and the learner are apart: their log-probs differ by {gap:.2g} a token. Give the sampler the "
            "current weights and the same temperature, with no top-p or top-k; or add `[correction.reweight]`."
        )

    def _skipped(self, metrics: Metrics) -> str | None:
        if not metrics.get("skipped"):
            return None
        return (
            "A step was skipped, as its gradient was not finite. A few are normal while fp16 finds its loss scale; "
            'otherwise lower `optim.lr`, look for huge rewards, or set `policy.precision = "fp32"`.'
        )


# For how many steps in a row each must hold before it is said.
_CHECKS: dict[str, tuple[int, Callable[[Watch, Metrics], str | None]]] = {
    "equal-rewards": (3, Watch._equal_rewards),
    "not-finite": (1, Watch._not_finite),
    "cut-off": (3, Watch._cut_off),
    "entropy": (3, Watch._entropy),
    "clipped": (2, Watch._clipped),
    "sampler": (1, Watch._sampler),
    "skipped": (1, Watch._skipped),
}
