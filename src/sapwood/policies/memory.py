"""How many tokens fit in one pass."""

from sapwood.policies.base import Policy

# On a CPU, matrix products gain nothing from more, and the activations stay small beside the optimiser's state.
_CPU_TOKENS = 2048


def default_max_tokens(policy: Policy) -> int:
    return _CPU_TOKENS
