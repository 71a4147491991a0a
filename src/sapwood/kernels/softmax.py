"""What a head does to its raw logits before the softmax. V is the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shaping:
    """What happens between the matrix multiplication and the softmax, in this order and in at least fp32."""

    bias: Tensor | None = None  # [V]
    scale: float = 1.0
    soft_cap: float | None = None

    @property
    def acts(self) -> bool:
        """Whether the logits differ from the raw product."""
        return self.bias is not None or self.scale != 1 or self.soft_cap is not None

    def apply(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits, which may overwrite `raw`, and the soft cap's slope."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.bias is not None:
            logits += self.bias
        if self.soft_cap is None:
            return (logits if self.scale == 1 else logits.mul_(self.scale)), None
        slope = 1 - logits.mul_(self.scale / self.soft_cap).tanh_().square()
        return logits.mul_(self.soft_cap), slope
