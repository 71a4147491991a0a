"""The estimators by name, for configuration files: sapwood's own names, and verl's and Trinity-RFT's."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

from sapwood.advantages import groups, returns
from sapwood.advantages.declarations import declaration
from sapwood.rollouts import Rollouts

NAMED: Mapping[str, Callable[..., Rollouts]] = MappingProxyType(
    {
        "grpo": groups.grpo,
        "dr_grpo": partial(groups.grpo, normalize=False),
        "rec": partial(groups.grpo, normalize=False, unbiased=False),
        "step_wise_grpo": groups.grpo,
        "rloo": groups.rloo,
        "opmd": groups.opmd,
        "asymre": groups.asymre,
        "opo": groups.opo,
        "gpg": groups.gpg,
        "pass_at_k": groups.pass_at_k,
        "grpo_passk": groups.pass_at_k,
        "reinforce_pp_baseline": groups.reinforce_pp_baseline,
        "reinforce_plus_plus_baseline": groups.reinforce_pp_baseline,
        "gdpo": groups.gdpo,
        "gigpo": groups.gigpo,
        "token_baseline": returns.token_baseline,
        "tir_optimal_token_baseline": returns.token_baseline,
        "optimal_token_baseline": partial(returns.token_baseline, count_masked=True),
        "reinforce": groups.reinforce,
        "gae": returns.gae,
        "reinforce_pp": returns.reinforce_pp,
        "reinforce_plus_plus": returns.reinforce_pp,
        "remax": returns.remax,
        "distill": returns.distill,
        "on_policy_distill": returns.distill,
        "jsd": returns.jsd,
    }
)

#: The names of those that compare episodes, and so need several to a group.
NEED_GROUPS = frozenset(name for name, function in NAMED.items() if declaration(function).compares_groups)
