"""Tables of settings that refuse unknown keys, and say so by their dotted names."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sapwood.errors import nearest, suggest


class Section(BaseModel):
    """A table of settings, as a frozen pydantic model. Subclass it, with a field for each key, for `Task.Options`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """`prefix` is this table's own dotted name."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = dict.fromkeys(_describe(cls, problem, prefix) for problem in error.errors()[:10])
            raise ValueError("\n".join(problems)) from None

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            key = f"{prefix}.{name}".lstrip(".")
            yield key
            kind = field.annotation
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from kind.dotted_keys(key)


def _describe(section: type[Section], problem: Mapping[str, Any], prefix: str) -> str:
    key = ".".join(str(part) for part in (prefix, *problem["loc"]) if part != "")
    given = f"{problem['input']!r:.60}"
    match problem["type"]:
        case "extra_forbidden":
            return _unknown(key, problem["input"], list(section.dotted_keys(prefix)))
        case "missing":
            return f"`{key}` is missing."
        case "model_type" | "dict_type":
            return f"`{key}` must be a section, [{key}], not {given}."
        case "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"`{key}` cannot be {given}. {suggest(str(problem['input']), choices)}"
        case "value_error":
            return f"`{key}` {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    return f"`{key}` {problem['msg'].removeprefix('Input ')}, not {given}."


def _unknown(key: str, value: Any, known: list[str]) -> str:
    """The message for a key that is not among the `known` dotted keys."""
    table, _, word = key.rpartition(".")
    siblings = {}
    same_word = []
    for other in known:
        other_table, _, other_word = other.rpartition(".")
        if other_table == table:
            siblings[other_word] = other
        if other_word == word:
            same_word.append(other)

    def sibling(cutoff: float) -> str | None:
        close = nearest(word, siblings, cutoff)
        return None if close is None else siblings[close]

    # A right word in the wrong table is as common as a wrong word.
    meant = sibling(0.8) or next(iter(same_word), None) or sibling(0.5)
    # A misspelt table with one key in it is shown with that key, as it was typed after --set.
    inner = f".{next(iter(value))}" if isinstance(value, dict) and len(value) == 1 else ""
    if meant is None:
        return f"Unknown key `{key}{inner}`. {suggest('', siblings.values())}"
    if meant + inner in known:
        meant += inner
    return f"Unknown key `{key}{inner}`. Did you mean `{meant}`?"
