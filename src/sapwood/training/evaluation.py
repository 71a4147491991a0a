"""A run's evaluations: when they are due, what is kept of them, which was best, and the summary."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from transformers import set_seed

from sapwood.config import Config
from sapwood.distributed import all_gather, rank
from sapwood.errors import suggest
from sapwood.learner import Learner
from sapwood.runs.folder import Folder
from sapwood.runs.intervals import format_interval
from sapwood.runs.tables import sets_of
from sapwood.tasks import Outcome, Task
from sapwood.training.display import Display
from sapwood.training.figures import grouped, summarise

_DETAILS = ("step", "samples", "seconds", "best")
# If a judge has failed on many prompts, the mean of the rest can be high by chance.
_LEAST_SHARE_SCORED = 0.9


@dataclass(frozen=True)
class Measured:
    """The `outcomes` of all ranks after `step` steps, and the `seconds` that they took."""

    step: int
    outcomes: list[Outcome]
    seconds: float


class Evaluations:
    """Every rank makes every call."""

    def __init__(self, config: Config, task: Task, folder: Folder, display: Display) -> None:
        self._config = config
        self._task = task
        self._folder = folder
        self._display = display
        self._lines: dict[int, dict[str, Any]] = {}

    def resume(self, lines: Sequence[dict[str, Any]]) -> None:
        """Goes on from these lines of evals.jsonl."""
        self._lines = {line["step"]: line | {"sets": sets_of(line)} for line in lines}

    def is_due(self, step: int, last_step: int) -> bool:
        """Before the first step, after the last, and every `eval.every`."""
        every = self._config.eval.every
        return step not in self._lines and (step in (0, last_step) or (every > 0 and step % every == 0))

    def measure(self, learner: Learner, step: int) -> Measured:
        """Runs users' code, and changes neither the weights nor the logs."""
        set_seed(self._task.seed("evaluate", rank()))
        began = time.perf_counter()
        with self._display.busy("Evaluating"):
            of_ranks = all_gather(list(self._task.evaluate(learner, step)))
        # Ranks take items in turn, so this is the order of the data.
        outcomes = [one for turn in itertools.zip_longest(*of_ranks) for one in turn if one is not None]
        return Measured(step, outcomes, time.perf_counter() - began)

    def record(self, measured: Measured, save: Callable[[], None] | None = None) -> dict[str, Any] | None:
        """Logs and shows it, and calls `save` if it is the best. Returns its figures, or None if it had no items."""
        step, config = measured.step, self._config
        if not measured.outcomes:
            if save is not None and config.checkpoint.best:
                raise ValueError("`checkpoint.best` needs something held out, and this run evaluates on nothing.")
            return None
        figures = summarise(measured.outcomes, config.eval.pass_threshold)
        sets = grouped(measured.outcomes, lambda outcome: outcome.set)
        if isinstance(name := config.checkpoint.best, str) and name not in sets:
            raise ValueError(f"`checkpoint.best`: there is no held-out set `{name}`. {suggest(name, sets)}")
        line = {"step": step, **figures, "samples": _shown(sets, config.log.samples), "seconds": measured.seconds}
        if save is not None and step > 0 and self._is_best(figures):
            save()  # first, so that the log never names a checkpoint that a kill has kept from being written
            line["best"] = True
        self._folder.write_eval_samples(step, _every_sample(sets))
        self._folder.append(evals=[line])
        self._lines[step] = line
        if line.get("best"):
            self._folder.prune(config.checkpoint.keep)
        self._show(step, figures, is_alone=save is None)
        return figures

    def finish(self, step: int, seconds: float, warnings: Sequence[str], trained: bool = True) -> None:
        """Writes summary.json and the report."""
        before = _without_details(self._lines.get(0)) if trained else None
        after = _without_details(self._lines.get(step))
        measure = self._task.measure
        summary: dict[str, Any] = {"before": before, "after": after, "measure": measure, "steps": step}
        summary |= {"seconds": seconds, "warnings": list(warnings)}
        if (best := self._best()) is not None:
            place = self._folder.checkpoint(best["step"]).relative_to(self._folder.path)
            summary["best"] = {"step": best["step"], "checkpoint": place.as_posix(), **(_without_details(best) or {})}
        self._folder.finish(summary)
        if before and after and before["n"] and after["n"]:
            self._display.say(f"Held-out {measure} went from {before['reward']:.3f} to {after['reward']:.3f}.", "bold")
        if best is not None:
            self._display.say(f"The best checkpoint is {self._folder.checkpoint(best['step'])}.")

    def _best(self) -> dict[str, Any] | None:
        step = self._folder.best_step()
        return None if step is None else self._lines[step]

    def _is_best(self, figures: Mapping[str, Any]) -> bool:
        """Of equals, the earlier stays."""
        if not self._config.checkpoint.best or (score := self._score(figures)) is None:
            return False
        counts = [self._judged(line).get("n", 0) for line in self._lines.values()]
        if self._judged(figures)["n"] < _LEAST_SHARE_SCORED * max(counts, default=0):
            return False
        best = self._best()
        return best is None or (highest := self._score(best)) is None or score > highest

    def _score(self, figures: Mapping[str, Any]) -> float | None:
        return self._judged(figures).get("reward")

    def _judged(self, figures: Mapping[str, Any]) -> Mapping[str, Any]:
        """The figures that `checkpoint.best` goes by."""
        name = self._config.checkpoint.best
        return figures if name is True else figures["sets"].get(name, {})

    def _show(self, step: int, figures: Mapping[str, Any], is_alone: bool) -> None:
        self._display.log(step, dict(_flat(figures)), "eval/")
        when = f" after step {step}" if step else "" if is_alone else " before"
        self._display.say(f"Held-out {self._task.measure}{when}: {format_interval(dict(figures))}", "bold")
        has_several = len(figures["sets"]) > 1
        for name, own in figures["sets"].items():
            if has_several or _passes(own):
                self._display.say(f"  {name}: {format_interval(own)}{_passes(own)}")
            functions = own.get("functions", {})
            for function, its_own in functions.items() if len(functions) > 1 else ():
                self._display.say(f"    {function}: {format_interval(its_own)}{_passes(its_own)}")


def _passes(figures: Mapping[str, Any]) -> str:
    return "".join(f", {name} {value:.3f}" for name, value in figures.items() if name.startswith("pass@"))


def _flat(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The figures by the names that TensorBoard and W&B get."""
    for name, value in figures.items():
        if name == "functions":
            yield from ((f"{prefix}reward/{function}", own["reward"]) for function, own in value.items())
        elif name == "sets":
            for set_name, own in value.items() if len(value) > 1 else ():
                yield from _flat(own, f"{set_name}/")
        else:
            yield prefix + name, value


def _shown(sets: Mapping[str, list[Outcome]], count: int) -> list[dict[str, Any]]:
    """The first few items of each set, with their first sample, for the report."""
    shown = [outcome for own in sets.values() for outcome in own[:count] if outcome.prompt or outcome.response]
    return [
        {"set": one.set, "category": one.category, "prompt": one.prompt, **asdict(one.attempts[0])} for one in shown
    ]


def _every_sample(sets: Mapping[str, list[Outcome]]) -> Iterator[dict[str, Any]]:
    for name, outcomes in sets.items():
        for item, outcome in enumerate(outcomes):
            about = {"set": name, "item": item, "where": outcome.where, "category": outcome.category}
            for number, sample in enumerate(outcome.attempts):
                yield about | {"sample": number, "prompt": outcome.prompt} | asdict(sample)


def _without_details(line: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if line is None else {key: value for key, value in line.items() if key not in _DETAILS}
