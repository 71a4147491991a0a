"""The entropy of the policy."""

from dataclasses import dataclass

from torch import Tensor

from sapwood.losses.base import Term
from sapwood.losses.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Entropy(Term):
    """The policy's entropy at the row's temperature, over its `sampling_mask` or else the whole vocabulary.

    Subtract it to reward exploration: `PPO() - 0.01 * Entropy()`.
    """

    needs = ("entropy",)

    def per_token(self, tokens: Tokens) -> Tensor:
        return tokens.entropy

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return {"mean": tokens.entropy}
