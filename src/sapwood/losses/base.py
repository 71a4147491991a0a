"""Loss terms, and the sums that `+`, `-` and `*` make of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from torch import Tensor

from sapwood.losses.aggregation import check_aggregate
from sapwood.losses.tokens import Tokens


class Loss:
    """A weighted sum of terms."""

    @property
    def terms(self) -> tuple[tuple[float, Term], ...]:
        raise NotImplementedError

    def __add__(self, other: Loss) -> Loss:
        return Sum(self.terms + other.terms) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: Any) -> Loss:
        return self if other == 0 else NotImplemented  # the built-in `sum` starts from 0

    def __sub__(self, other: Loss) -> Loss:
        return self + -other if isinstance(other, Loss) else NotImplemented

    def __neg__(self) -> Loss:
        return self * -1.0

    def __mul__(self, factor: float) -> Loss:
        if not isinstance(factor, Real):
            return NotImplemented
        if not math.isfinite(factor):
            raise ValueError(f"A loss can only be multiplied by a finite number, not {factor}.")
        return Sum(tuple((coefficient * float(factor), term) for coefficient, term in self.terms))

    __rmul__ = __mul__


@dataclass(frozen=True)
class Sum(Loss):
    parts: tuple[tuple[float, Term], ...]

    @property
    def terms(self) -> tuple[tuple[float, Term], ...]:
        return self.parts


@dataclass(frozen=True, kw_only=True)
class Term(Loss):
    """One objective. A subclass writes `per_token` and declares what it reads; the learner does the rest."""

    aggregate: str = "token-mean"
    norm_length: float | None = None

    def __post_init__(self) -> None:
        check_aggregate(self.aggregate, self.norm_length)

    @property
    def terms(self) -> tuple[tuple[float, Term], ...]:
        return ((1.0, self),)

    @property
    def name(self) -> str:
        """The prefix of this term's metrics."""
        return type(self).__name__.lower()

    @property
    def needs(self) -> tuple[str, ...]:
        """The columns that it reads, and `entropy` or `new_values` if it reads those from the model."""
        return ()

    @property
    def scope(self) -> Literal["token", "row"]:
        """Whether `per_token` reads each token alone, or reduces over rows. Anything wider goes in `prepare`."""
        return "token"

    @property
    def vanishes_at_zero_advantage(self) -> bool:
        """Whether a row whose advantages are all 0 adds nothing to the loss, so that it need not be computed."""
        return False

    def covers(self, tokens: Tokens) -> Tensor | None:
        """[N] bool, from the data alone: the tokens that the term applies to and averages over. None is all."""
        return None

    def prepare(self, tokens: Tokens) -> dict[str, Tensor]:
        """Extra [N] constants for `per_token` and `metrics`, from the whole batch over all ranks.

        Reading `tokens.log_probs` here makes the learner score the batch first, without gradient.
        """
        return {}

    def per_token(self, tokens: Tokens) -> Tensor:
        """[N] the loss of each token, before aggregation."""
        raise NotImplementedError(f"{type(self).__name__} must define `per_token`.")

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        """From all computed tokens of the batch at once: [N] statistics, which are averaged, or single numbers."""
        return {}
