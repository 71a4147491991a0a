"""Tables of settings that refuse unknown keys, and say so by their dotted names."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sapwood.errors import nearest, suggest


class Section(BaseModel):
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
            yield (key := f"{prefix}.{name}".lstrip("."))
            if isinstance(kind := field.annotation, type) and issubclass(kind, Section):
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
    table, _, word = key.rpartition(".")
    beside = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == table}
    # A right word in the wrong table is as common as a wrong word.
    elsewhere = [other for other in known if other.rpartition(".")[2] == word]
    found = beside.get(nearest(word, beside, 0.8) or "") or next(iter(elsewhere), None)
    found = found or beside.get(nearest(word, beside, 0.5) or "")
    inner = f".{next(iter(value))}" if isinstance(value, dict) and len(value) == 1 else ""
    if found is None:
        return f"Unknown key `{key}{inner}`. {suggest('', beside.values())}"
    return f"Unknown key `{key}{inner}`. Did you mean `{found}{inner if found + inner in known else ''}`?"
