"""From logits to tokens. R rows of logits, and T tokens drawn from them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.table import DRAW
from sapwood.kernels.upload import upload
from sapwood.sampling.requests import Distribution


@dataclass(frozen=True)
class Drawn:
    tokens: np.ndarray  # [T]
    log_probs: np.ndarray  # [T] NaN where the logits are not finite
    kept_ids: list[np.ndarray] | None = None  # [T] the ids that could have been drawn, if the distribution is truncated


def draw(logits: Tensor, distribution: Distribution, counts: np.ndarray, chances: np.ndarray) -> Drawn:
    """`counts[r]` tokens from row r, each by its number in [0, 1) among the `chances`. It waits for the device once."""
    rows = np.repeat(np.arange(len(counts)), counts)
    if distribution.temperature == 0:
        top, tokens = logits.max(-1)
        certain = top.double() - top.double()  # a log-prob of 0, unless the logits are not finite
        tokens_and_log_probs = _to_host(tokens[:, None], certain[:, None])[rows]
    elif not distribution.is_truncated:
        tokens, log_probs = DRAW(logits, distribution.temperature, counts, chances)
        tokens_and_log_probs = _to_host(tokens[:, None], log_probs[:, None])
    else:
        kept_logits, ids = _truncated(logits, distribution)
        places, log_probs = DRAW(kept_logits, distribution.temperature, counts, chances)
        kept = ids.where(kept_logits > -torch.inf, -1)[upload(rows, logits.device)]
        fetched = _to_host(kept.gather(1, places[:, None]), log_probs[:, None], kept)
        kept_ids = [row[row >= 0].astype(np.int32) for row in fetched[:, 2:]]
        return Drawn(fetched[:, 0].astype(np.int64), fetched[:, 1], kept_ids)
    return Drawn(tokens_and_log_probs[:, 0].astype(np.int64), tokens_and_log_probs[:, 1])


def _truncated(logits: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
    """The largest logits, with -inf for those that are cut off, and their ids. Both are [R, most kept]."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest, ids = logits.topk(min(distribution.most_kept, logits.shape[-1]))
    if distribution.top_p == 1:
        return largest, ids
    # Top-p is a share of what top-k has left.
    top, temperature = largest[:, :1], distribution.temperature
    candidates = largest if distribution.top_k else logits
    total = ((candidates - top) / temperature).exp_().sum(-1, keepdim=True)
    probabilities = ((largest - top) / temperature).exp_().double() / total
    mass_before = probabilities.cumsum(-1) - probabilities
    return largest.masked_fill(mass_before >= distribution.top_p, -torch.inf), ids


def _to_host(*columns: Tensor) -> np.ndarray:
    """Side by side in one transfer. float64 holds any token's id."""
    return torch.cat([column.double() for column in columns], 1).cpu().numpy()
