"""The settings of evaluations, and of the checkpoints and the export that a run keeps."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool, StrictStr

from sapwood.config.section import Section
from sapwood.config.values import Count, Fraction, NotNegative, Positive, Whole, not_a_flag

#: The name of the held-out set, where there is only one and the settings give it none.
ONLY_SET = "eval"

_Samples = Annotated[Count, Field(le=1024)]


class _Sampled(Section):
    """Keys of `[sampling]` that an evaluation may set otherwise."""

    temperature: NotNegative | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1024), BeforeValidator(not_a_flag)] | None = None
    max_new_tokens: Count | None = None


class EvalSet(_Sampled):
    """What differs for one held-out set."""

    n: _Samples | None = None
    split: str | None = None
    subset: str | None = None


class Eval(_Sampled):
    every: Whole = 0
    share: Fraction = 0.1
    limit: Whole = 1000
    n: _Samples = 1
    pass_threshold: Annotated[float, BeforeValidator(not_a_flag)] = 1.0
    sets: dict[str, EvalSet] = Field(default_factory=dict)

    # Facts about how the run was started, which no file can set.
    _is_alone: bool = PrivateAttr(False)
    _takes_first_rows: bool = PrivateAttr(False)

    @property
    def is_alone(self) -> bool:
        """Whether nothing is trained, so that no training data is needed."""
        return self._is_alone

    @property
    def takes_first_rows(self) -> bool:
        """Whether all files are one set, of which `limit` takes the first rows. Runs of sapwood 0.1.0 began so."""
        return self._takes_first_rows

    def alone(self) -> Self:
        copy = self.model_copy()
        copy._is_alone = True
        return copy

    def as_begun(self, record: dict[str, Any]) -> Self:
        """For going on with the run of this `record`, whose evaluations must stay on the same examples."""
        copy = self.model_copy()
        copy._takes_first_rows = record.get("eval_takes_first_rows", True)
        return copy

    def sampling_of(self, name: str) -> dict[str, Any]:
        """The keys of `[sampling]` that the set `name` replaces, `n` among them."""
        keys = {"n", *_Sampled.model_fields}
        own = self.sets.get(name, EvalSet())
        given = self.model_dump(include=keys, exclude_none=True) | own.model_dump(include=keys, exclude_none=True)
        return given | {"top_k": 0} if given.get("top_k") == -1 else given  # which is how vLLM writes none

    def keys_for_sampling(self) -> list[str]:
        """The dotted keys that are set, of those that only mean something where text is sampled."""
        keys = [f"eval.{key}" for key in ("top_p", "top_k", "max_new_tokens") if getattr(self, key) is not None]
        for name, own in self.sets.items():
            keys += [
                f"eval.sets.{name}.{key}" for key in own.model_dump(exclude={"split", "subset"}, exclude_none=True)
            ]
        return keys


def _flag_or_name(value: Any) -> Any:
    if not isinstance(value, bool | str) or value == "":
        raise ValueError(f"must be true, false or the name of a held-out set, not {value!r:.60}.")
    return value


class Checkpoint(Section):
    every: Whole = 100
    keep: Count = 2
    best: Annotated[StrictBool | StrictStr, BeforeValidator(_flag_or_name)] = False


class Export(Section):
    merge: bool = False
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
