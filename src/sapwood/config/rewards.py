"""The settings of the rewards."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from sapwood.config.section import Section
from sapwood.config.values import Items, Seconds, Whole, listed, not_a_flag


class Reward(Section):
    functions: Items = Field(default_factory=list)
    weights: Annotated[list[float], BeforeValidator(listed)] | None = None
    shuffle: bool = False
    threads: Annotated[Whole, Field(le=4096)] = 0
    timeout: Seconds | None = None
    timeout_score: Annotated[float, BeforeValidator(not_a_flag)] | None = None

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(f"has {len(self.weights)} `reward.weights` for {len(self.functions)} `reward.functions`.")
        return self

    @model_validator(mode="after")
    def _timeout_score_is_used(self) -> Self:
        if self.timeout_score is not None and self.timeout is None:
            raise ValueError("has a `reward.timeout_score`, which needs a `reward.timeout`.")
        return self
