"""From one chunk of raw logits to scores, and from the scores' gradients back to the logits'.

C positions, V the vocabulary, P targets.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

# Far below the point where exp gives 0, but finite: 0 * -inf would make an entropy NaN.
_FLOOR = -1e4


@dataclass(frozen=True)
class Shaping:
    """What happens between the matrix product and the softmax, in this order and in at least fp32."""

    bias: Tensor | None = None  # [V]
    scale: float = 1.0
    soft_cap: float | None = None

    def apply(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits, which may overwrite `raw`, and the soft cap's slope."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.bias is not None:
            logits += self.bias
        if self.soft_cap is None:
            return (logits if self.scale == 1 else logits.mul_(self.scale)), None
        slope = 1 - logits.mul_(self.scale / self.soft_cap).tanh_().square()
        return logits.mul_(self.soft_cap), slope


class Softmax:
    """It overwrites `raw`. `scores` holds a [P] tensor for `log_probs` and for each other name that is `wanted`:
    `entropy` and `sum_pi_squared`."""

    def __init__(
        self,
        raw: Tensor,  # [C, V]
        shaping: Shaping,
        temperature: Tensor | None,  # [C]; None is 1
        sources: Tensor,  # [P] the position that predicts each target
        ids: Tensor,  # [P]
        wanted: Collection[str],
    ) -> None:
        self._sources, self._ids = sources, ids
        logits, self._slope = shaping.apply(raw)
        logits -= logits.amax(-1, keepdim=True)
        self._chain = logits.new_full((len(logits),), shaping.scale)
        if temperature is not None:
            logits /= temperature.to(logits.dtype)[:, None]
            self._chain /= temperature
        picked = logits[sources, ids]
        self._exp = logits.exp() if "entropy" in wanted else logits.exp_()
        self._total = self._exp.sum(-1)
        self.scores = {"log_probs": picked - self._total.log()[sources]}
        if "entropy" in wanted:
            self._weighted = logits.clamp_(min=_FLOOR).mul_(self._exp)
            self._mean = self._weighted.sum(-1) / self._total
            self.scores["entropy"] = (self._total.log() - self._mean)[sources]
        if "sum_pi_squared" in wanted:
            self.scores["sum_pi_squared"] = (self._exp.square().sum(-1) / self._total.square())[sources]

    def gradient(self, d_log_probs: Tensor, d_entropy: Tensor | None) -> Tensor:
        """[C, V] the gradient of the raw logits. It uses up the buffers, so call it once."""

        def by_position(d_scores: Tensor) -> Tensor:
            return torch.zeros_like(self._total).index_add_(0, self._sources, d_scores) * self._chain / self._total

        # With p the probabilities and z the logits, d log p[y] = onehot(y) - p and d entropy = p * (E[z] - z).
        if d_entropy is None:
            gradient = self._exp.mul_(-by_position(d_log_probs)[:, None])
        else:
            spread = by_position(d_entropy)
            gradient = self._exp.mul_((spread * self._mean - by_position(d_log_probs))[:, None])
            gradient.addcmul_(self._weighted, spread[:, None], value=-1)
        places = self._sources * gradient.shape[1] + self._ids
        gradient.view(-1).index_add_(0, places, d_log_probs * self._chain[self._sources])
        return gradient if self._slope is None else gradient.mul_(self._slope)
