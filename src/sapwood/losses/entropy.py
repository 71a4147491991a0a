"""The entropy of the policy."""

from dataclasses import dataclass

from torch import Tensor

from sapwood.losses.base import Term
from sapwood.losses.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Entropy(Term):
    """The policy's entropy, over the whole vocabulary and at the row's temperature.

    Subtract it to reward exploration: `PPO() - 0.01 * Entropy()`.
    """

    needs = ("entropy",)

    def per_token(self, tokens: Tokens) -> Tensor:
        return tokens.entropy

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return {"mean": tokens.entropy}
