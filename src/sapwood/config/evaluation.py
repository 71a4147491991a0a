"""The settings of evaluations, and of the checkpoints and the export that a run keeps."""

from typing import Annotated

from pydantic import Field

from sapwood.config.section import Section
from sapwood.config.values import Count, Fraction, NotNegative, Whole


class Eval(Section):
    every: Whole = 0
    share: Fraction = 0.1
    limit: Whole = 1000
    n: Annotated[Count, Field(le=1024)] = 1
    temperature: NotNegative | None = None


class Checkpoint(Section):
    every: Whole = 100
    keep: Count = 2


class Export(Section):
    merge: bool = False
