"""The kinds of value that settings take."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}.")
    return value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(not_a_flag)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(not_a_flag)]
Seconds = Annotated[Positive, Field(le=10**9)]  # the system's timers overflow not far above this
NotNegative = Annotated[float, Field(ge=0), BeforeValidator(not_a_flag)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Items = Annotated[list[Any], BeforeValidator(listed)]
