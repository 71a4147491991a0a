"""Scoring completions with reward functions, which are called as TRL calls them."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sapwood import rewards
from sapwood.agents.calling import bind, call_all, name_of, required_keywords
from sapwood.config.project import Project, check_options, construct
from sapwood.config.schema import Reward
from sapwood.data.examples import Example, columns_of
from sapwood.errors import suggest

_BUILT_IN = {"exact": rewards.Exact, "regex": rewards.Regex, "math": rewards.Math, "length": rewards.Length}
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "sampled_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    call: Callable[..., Any]

    @property
    def required_columns(self) -> list[str]:
        names = required_keywords(self.call)
        if type(self.call) in _BUILT_IN.values() and (column := getattr(self.call, "column", None)):
            names.append(column)
        return [name for name in names if name not in _ALWAYS_PASSED]


def load_rewards(settings: Reward, project: Project | None = None) -> list[RewardFunction]:
    """The functions that the `[reward]` section names, each under a name of its own."""
    project = project or Project(Path())
    functions: list[RewardFunction] = []
    weights = settings.weights or [1.0] * len(settings.functions)
    for entry, default_weight in zip(settings.functions, weights, strict=True):
        options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        weight = options.pop("weight", default_weight)
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise ValueError(f"`reward.functions`: a `weight` must be a finite number, not {weight!r}.")
        call = _load(options.pop("name", None), options, project)
        name = name_of(call).strip("<>")
        if any(function.name == name for function in functions):
            name = f"{name}_{len(functions) + 1}"
        functions.append(RewardFunction(name, weight, call))
    return functions


def _load(name: Any, options: dict[str, Any], project: Project) -> Callable[..., Any]:
    found = project.load(name, "reward.functions", _BUILT_IN)
    if isinstance(found, type):
        found = construct(found, options, "reward.functions")
        options = {}
    if not callable(found):
        raise ValueError(f"`reward.functions` takes functions, or tables with their `name`, not {name!r:.60}.")
    check_options(found, options, "reward.functions")
    return partial(found, **options) if options else found


class Scorer:
    """Gives each completion the weighted sum of `functions`.

    They get the examples' columns as keywords. Those named in `columns` are passed even where no example of a batch
    has them, as None. `max_steps` is what they read as `trainer_state.max_steps`.
    """

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        *,
        prompt_column: str = "prompt",
        columns: Iterable[str] = (),
        max_steps: int = 0,
    ) -> None:
        self.functions = list(functions)
        self._prompt_column = prompt_column
        self._columns = list(columns)
        self._max_steps = max_steps

    def check(self, examples: Sequence[Example]) -> dict[str, str]:
        """Refuses data without a column that a function asks for. Returns warnings."""
        columns = self._passed(columns_of(examples))
        warnings = {}
        for function in self.functions:
            for name in function.required_columns:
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
        self,
        examples: Sequence[Example],
        completions: list[Any],
        completion_ids: list[list[int]],
        step: int = 0,
        *,
        sampled_ids: list[list[int]] | None = None,
        from_environment: list[float | None] | None = None,
    ) -> list[dict[str, Any]]:
        """For each completion, its `reward` (None if it has none) and the columns that are logged.

        `sampled_ids` are the `completion_ids` without an environment's tokens. Rewards `from_environment` count as one
        more function's.
        """
        functions = list(self.functions)
        if from_environment is not None:
            functions.append(RewardFunction("environment", 1.0, lambda: from_environment))
        if not examples or not functions:
            return [{} for _ in examples]
        logged: dict[str, list[float]] = {}
        columns = self._passed([*self._columns, *columns_of(examples)])
        keywords: dict[str, Any] = {name: [example.values.get(name) for example in examples] for name in columns}
        keywords |= {
            # A copy, so that a function that appends the completion to its prompt does not change the data.
            "prompts": [copy.deepcopy(example.values.get(self._prompt_column)) for example in examples],
            "completions": completions,
            "completion_ids": completion_ids,
            "sampled_ids": completion_ids if sampled_ids is None else sampled_ids,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._max_steps),
            "log_metric": lambda name, value: logged.setdefault(f"logged/{name}", []).append(float(value)),
            "log_extra": lambda column, values: None,
        }
        began = time.perf_counter()
        results = call_all((f"The reward `{f.name}`", bind(f.call, keywords)) for f in functions)
        by_function = [
            _numbers(function.name, result, len(examples)) for function, result in zip(functions, results, strict=True)
        ]
        shared = {name: sum(values) / len(values) for name, values in logged.items()}
        shared["time/reward"] = time.perf_counter() - began
        return [_combine(functions, values) | shared for values in zip(*by_function, strict=True)]

    def _passed(self, columns: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(columns) if name not in (self._prompt_column, *_ALWAYS_PASSED)]


def _combine(functions: Sequence[RewardFunction], values: Sequence[float | None]) -> dict[str, Any]:
    """One completion's columns, from each function's value. A function that gives None is left out of the sum."""
    columns = {}
    weighted = []
    for function, value in zip(functions, values, strict=True):
        columns[f"reward/{function.name}"] = if_finite(value)
        if value is not None:
            weighted.append(function.weight * value)
    columns["reward"] = if_finite(sum(weighted)) if weighted else None
    return columns


def if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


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
