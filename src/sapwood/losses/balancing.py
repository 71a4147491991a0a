"""Keeping the experts of a mixture evenly loaded."""

from dataclasses import dataclass

from torch import Tensor

from sapwood.losses.base import Term
from sapwood.losses.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Balancing(Term):
    """The load-balancing loss of a mixture of experts. Add it with a small weight: `PPO() + 0.001 * Balancing()`.

    In each layer it is E · Σ f·p over the E experts, and the layers are averaged. f is an expert's share of the
    choices at all scored tokens of the batch, and p is the probability that the router gives it at one token. It is 1
    when the load is even. Finding f costs a forward pass, unless every row has `routed_experts`.
    """

    needs = ("expert_load",)
    spans_batch = True

    def per_token(self, tokens: Tokens) -> Tensor:
        return tokens.expert_load
