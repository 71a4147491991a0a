"""`Softmax` through softmax.cpp: it reads the raw logits as they are, and writes their gradient over them."""

from collections.abc import Collection

import torch
from torch import Tensor

from sapwood.kernels.cpu.library import call, takes
from sapwood.kernels.softmax import Shaping


def suits(raw: Tensor, shaping: Shaping) -> bool:
    return shaping.bias is None and shaping.soft_cap is None and shaping.scale > 0 and takes(raw)


class CpuSoftmax:
    def __init__(
        self,
        raw: Tensor,
        shaping: Shaping,
        temperature: Tensor | None,
        sources: Tensor,
        ids: Tensor,
        wanted: Collection[str],
    ) -> None:
        self._raw, self._sources, self._ids = raw, sources, ids % raw.shape[1]
        self._factor = (shaping.scale / (torch.ones(len(raw)) if temperature is None else temperature)).float()
        sums = self._factor.new_empty(4, len(raw))
        call("softmax_sums", raw.dtype, *raw.shape, raw, self._factor, sums)
        self._top, self._total, weighted, squares = sums
        self._mean, log_total = weighted / self._total, self._total.log()
        picked = (raw[sources, ids] - self._top[sources]) * self._factor[sources]
        self.scores = {"log_probs": picked - log_total[sources]}
        if "entropy" in wanted:
            self.scores["entropy"] = (log_total - self._mean)[sources]
        if "sum_pi_squared" in wanted:
            self.scores["sum_pi_squared"] = (squares / self._total.square())[sources]

    def gradient(self, d_log_probs: Tensor, d_entropy: Tensor | None) -> Tensor:
        raw, sources = self._raw, self._sources
        d_scores = torch.stack([d_log_probs, torch.zeros_like(d_log_probs) if d_entropy is None else d_entropy]).float()
        pull, spread = d_scores.new_zeros(2, len(raw)).index_add_(1, sources, d_scores) * self._factor / self._total
        first = torch.searchsorted(sources, torch.arange(len(raw) + 1))
        rows = self._factor, self._top, spread * self._mean - pull, -spread
        call(
            "softmax_gradient", raw.dtype, *raw.shape, raw, *rows, first, self._ids, d_scores[0] * self._factor[sources]
        )
        return raw
