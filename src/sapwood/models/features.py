"""What a model hands to the head."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from sapwood.kernels.head import Head


@dataclass(frozen=True)
class Features:
    """The model's work on one pass, up to its head."""

    hidden: Tensor  # [M, D]; a LoRA on the head adds columns
    sources: np.ndarray  # [P] the row of `hidden` that predicts each of the pass's scored tokens
    head: Head
    logits: Tensor | None = None  # [M, V] what a head with no weight reads instead of `hidden`
    first_id: int = 0  # the token that the head's first logit stands for
    measures: dict[str, Tensor] = field(default_factory=dict)  # of a mixture's routing, for each row of `hidden`

    @property
    def states(self) -> Tensor:
        """What the head reads."""
        return self.hidden if self.logits is None else self.logits
