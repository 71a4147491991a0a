"""PPO, SFT and entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.losses.base import Term
from sapwood.losses.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class PPO(Term):
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None

    needs = ("advantages", "old_log_probs")
    vanishes_at_zero_advantage = True

    def per_token(self, tokens: Tokens) -> Tensor:
        advantages, ratio = tokens.advantages, (tokens.log_probs - tokens.old_log_probs).clamp(-20, 20).exp()
        loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - self.clip_low, 1 + self.clip_high))
        if self.dual_clip is None:
            return loss
        return torch.where(advantages < 0, torch.minimum(loss, -advantages * self.dual_clip), loss)

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        advantages, log_ratio = tokens.advantages, tokens.log_probs - tokens.old_log_probs
        ratio = log_ratio.exp()
        clipped = torch.where(advantages > 0, ratio > 1 + self.clip_high, (advantages < 0) & (ratio < 1 - self.clip_low))
        return {"clip_fraction": clipped, "approx_kl": -log_ratio, "ratio": ratio}


@dataclass(frozen=True, kw_only=True)
class SFT(Term):
    def per_token(self, tokens: Tokens) -> Tensor:
        return -tokens.log_probs


@dataclass(frozen=True, kw_only=True)
class Entropy(Term):
    needs = ("entropy",)

    def per_token(self, tokens: Tokens) -> Tensor:
        return tokens.entropy
