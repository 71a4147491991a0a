"""A run's reward functions, called as TRL calls them."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from sapwood import rewards
from sapwood.agents.calling import bind, call_all, name_of, required_keywords
from sapwood.config import Config
from sapwood.config.project import check_options, construct
from sapwood.data.tables import Example, columns_of
from sapwood.errors import suggest

_BUILT_IN = {"exact": rewards.Exact, "regex": rewards.Regex, "math": rewards.Math, "length": rewards.Length}
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class _Function:
    name: str
    weight: float
    call: Callable[..., Any]


class Scorer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._columns: list[str] = []
        self.functions: list[_Function] = []
        weights = config.reward.weights or [1.0] * len(config.reward.functions)
        for entry, weight in zip(config.reward.functions, weights, strict=True):
            options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
            weight = options.pop("weight", weight)
            if not isinstance(weight, int | float) or not math.isfinite(weight):
                raise ValueError(f"`reward.functions`: a `weight` must be a finite number, not {weight!r}.")
            call = self._load(options.pop("name", None), options)
            name = name_of(call).strip("<>")
            if any(function.name == name for function in self.functions):
                name = f"{name}_{len(self.functions) + 1}"
            self.functions.append(_Function(name, weight, call))

    def _load(self, name: Any, options: dict[str, Any]) -> Callable[..., Any]:
        found = self._config.project.load(name, "reward.functions", _BUILT_IN)
        if isinstance(found, type):
            found, options = construct(found, options, "reward.functions"), {}
        if not callable(found):
            raise ValueError(f"`reward.functions` takes functions, or tables with their `name`, not {name!r:.60}.")
        check_options(found, options, "reward.functions")
        return partial(found, **options) if options else found

    def check(self, examples: Sequence[Example]) -> dict[str, str]:
        """Refuses data without a column that a function asks for. Returns warnings."""
        columns = [name for name in columns_of(examples) if name not in (self._config.data.prompt, *_ALWAYS_PASSED)]
        self._columns += [name for name in columns if name not in self._columns]
        warnings = {}
        for function in self.functions:
            asked = required_keywords(function.call)
            if type(function.call) in _BUILT_IN.values() and (column := getattr(function.call, "column", None)):
                asked.append(column)
            for name in (name for name in asked if name not in _ALWAYS_PASSED):
                if name not in columns:
                    raise ValueError(
                        f"The reward `{function.name}` asks for the column `{name}`, which is missing "
                        f"({examples[0].where}). {suggest(name, [*map(str, columns), *_ALWAYS_PASSED[:3]])}"
                    )
                if lacking := [example for example in examples if name not in example.values]:
                    warnings[f"no-{name}"] = (
                        f"The column `{name}` is missing from {len(lacking)} rows, the first at {lacking[0].where}. "
                        f"The reward `{function.name}` gets None for them."
                    )
        return warnings

    def score(
        self, examples: Sequence[Example], completions: list[Any], completion_ids: list[list[int]], step: int
    ) -> list[dict[str, Any]]:
        """For each completion, its `reward` (None if it has none) and the columns that are logged."""
        if not examples or not self.functions:
            return [{} for _ in examples]
        logged: dict[str, list[float]] = {}
        keywords = {name: [example.values.get(name) for example in examples] for name in self._columns} | {
            # A copy, so that a function that appends the completion to its prompt does not change the data.
            "prompts": [copy.deepcopy(example.values[self._config.data.prompt]) for example in examples],
            "completions": completions,
            "completion_ids": completion_ids,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._config.steps),
            "log_metric": lambda name, value: logged.setdefault(f"logged/{name}", []).append(float(value)),
            "log_extra": lambda column, values: None,
        }
        started = time.perf_counter()
        results = call_all((f"The reward `{f.name}`", bind(f.call, keywords)) for f in self.functions)
        parts = [_numbers(f.name, result, len(examples)) for f, result in zip(self.functions, results, strict=True)]
        means = {name: sum(values) / len(values) for name, values in logged.items()} | {
            "time/reward": time.perf_counter() - started
        }
        return [self._combine(values) | means for values in zip(*parts, strict=True)]

    def _combine(self, values: Sequence[float | None]) -> dict[str, Any]:
        pairs = list(zip(self.functions, values, strict=True))
        given = [function.weight * value for function, value in pairs if value is not None]
        parts = {
            f"reward/{f.name}": value if value is not None and math.isfinite(value) else None for f, value in pairs
        }
        return parts | {"reward": sum(given) if given and math.isfinite(sum(given)) else None}


def _numbers(name: str, result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise ValueError(
            f"The reward `{name}` returned {result!r:.60}. It must return a list, one number a completion."
        )
    if len(values) != count:
        raise ValueError(
            f"The reward `{name}` returned a list of length {len(values)} for {count} completions. "
            "It must return one number, or None, for each."
        )
    for value in values:
        if value is not None and (not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0):
            raise ValueError(
                f"The reward `{name}` returned {value!r:.60} for a completion. It must be a number or None."
            )
    return [None if value is None else float(value) for value in values]
