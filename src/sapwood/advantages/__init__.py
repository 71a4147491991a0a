"""Advantage estimators and filters: `Rollouts` in, `Rollouts` out.

Under `torchrun` each works on the union of all ranks' rows, so every rank must make the call.
"""

from sapwood.advantages.declarations import declaration, declares
from sapwood.advantages.filters import clip_b, clip_v, drop_uniform_groups, keep_groups, mask_truncated
from sapwood.advantages.groups import (
    asymre,
    gdpo,
    gigpo,
    gpg,
    grpo,
    opmd,
    opo,
    pass_at_k,
    reinforce,
    reinforce_pp_baseline,
    rloo,
)
from sapwood.advantages.names import NAMED, NEED_GROUPS
from sapwood.advantages.penalty import kl_penalty, mean_kl
from sapwood.advantages.returns import distill, gae, jsd, reinforce_pp, remax, token_baseline, whiten
from sapwood.advantages.union import over_ranks

__all__ = [
    "NAMED",
    "NEED_GROUPS",
    "asymre",
    "clip_b",
    "clip_v",
    "declaration",
    "declares",
    "distill",
    "drop_uniform_groups",
    "gae",
    "gdpo",
    "gigpo",
    "gpg",
    "grpo",
    "jsd",
    "keep_groups",
    "kl_penalty",
    "mask_truncated",
    "mean_kl",
    "opmd",
    "opo",
    "over_ranks",
    "pass_at_k",
    "reinforce",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "remax",
    "rloo",
    "token_baseline",
    "whiten",
]
