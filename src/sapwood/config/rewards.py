"""The settings of the rewards."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from sapwood.config.section import Section
from sapwood.config.values import Items, listed


class Reward(Section):
    functions: Items = Field(default_factory=list)
    weights: Annotated[list[float], BeforeValidator(listed)] | None = None
    shuffle: bool = False

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(f"has {len(self.weights)} `reward.weights` for {len(self.functions)} `reward.functions`.")
        return self
