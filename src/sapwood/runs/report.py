"""One self-contained page about one run or several. It has no script, and everything in it is escaped."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from sapwood.runs import charts
from sapwood.runs.charts import Series, chart
from sapwood.runs.intervals import format_interval
from sapwood.textfiles import read_text

_MAIN_CHARTS = {
    "loss": "Loss",
    "entropy": "Entropy (nats a token)",
    "grad_norm": "Gradient norm",
    "sample/length": "Response length (tokens)",
    "rewards/uniform": "Groups with equal rewards",
    "time/step": "Seconds a step",
}
_PHASES = {"time/collect": "Sampling and rewards", "time/prepare": "Advantages", "time/update": "Updates"}
_SAMPLED_STEPS = 4


Lines = list[dict[str, Any]]


@dataclass(frozen=True)
class RunContents:
    """What a report shows of a run's folder."""

    folder: Path
    record: dict[str, Any]
    finished: bool
    metrics: Lines
    evals: Lines
    samples: Lines
    warnings: Lines


def render(runs: Sequence[RunContents]) -> str:
    views = [_view(run) for run in runs]
    if len({view["name"] for view in views}) < len(views):
        views = [view | {"name": str(run.folder)} for view, run in zip(views, runs, strict=True)]
    logged = {name for run in runs for line in run.metrics for name in line}
    other_names = sorted(logged - {"step", *_MAIN_CHARTS})
    return _template().render(
        runs=views,
        frame=charts,
        headline=_headline_chart(runs),
        main=_metric_charts(runs, _MAIN_CHARTS),
        others=_metric_charts(runs, {name: name for name in other_names}),
    )


def _points(run: RunContents, name: str) -> list[tuple[float, float]]:
    return [(line["step"], line[name]) for line in run.metrics if isinstance(line.get(name), int | float)]


def _metric_charts(runs: Sequence[RunContents], titles: dict[str, str]) -> list[dict[str, Any]]:
    drawn = [chart(title, [Series(_points(run, name)) for run in runs]) for name, title in titles.items()]
    return [one for one in drawn if one is not None]


def _headline_chart(runs: Sequence[RunContents]) -> dict[str, Any] | None:
    """The held-out measure, and beside it each step's reward if that is the same thing."""
    measure = runs[0].record["measure"]
    series = []
    for run in runs:
        bounded = [line for line in run.evals if line["low"] is not None]
        intervals = [(line["step"], line["reward"], line["low"], line["high"]) for line in bounded]
        series.append(Series(_points(run, "reward") if measure == "reward" else [], intervals))
    title = f"Held-out {measure}"
    if measure == "reward":
        title = "Reward: each step's (line), and held out with its 95% interval (dots)"
    return chart(title, series, height=380 if len(runs) > 1 else 200)


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"interval": format_interval, "number": lambda x: "none" if x is None else f"{x:.3f}"}
    return environment.from_string(read_text(Path(__file__).with_name("report.html")))


def _view(run: RunContents) -> dict[str, Any]:
    """What the template reads of one run."""
    metrics, evals = run.metrics, run.evals

    def total(name: str) -> float:
        return sum(line.get(name) or 0 for line in metrics)

    before = evals[0] if evals and evals[0]["step"] == 0 else None
    after = evals[-1] if evals and evals[-1]["step"] else None
    phases = {label: total(name) for name, label in _PHASES.items()}
    phases["Evaluation"] = sum(line["seconds"] for line in evals)
    rows = total("tokens/rows")
    computed = total("tokens/computed")  # with the scoring passes, which `rows` leaves out: savings are a lower bound
    return run.record | {
        "name": run.folder.resolve().name,
        "metrics": metrics,
        "finished": run.finished,
        "before": before,
        "after": after,
        "compared": list(zip(before["samples"], after["samples"], strict=False)) if before and after else [],
        "samples": _from_a_few_steps(run.samples),
        "warnings": run.warnings,
        "phases": phases,
        "rows": rows,
        "computed": computed,
        "seconds_saved": max(0.0, rows - computed) * _seconds_per_token(metrics),
    }


def _from_a_few_steps(samples: Lines) -> Lines:
    """The samples of the first step, the last, and some evenly between."""
    steps = sorted({sample["step"] for sample in samples})
    if not steps:
        return []
    places = (round(part * (len(steps) - 1) / (_SAMPLED_STEPS - 1)) for part in range(_SAMPLED_STEPS))
    shown = {steps[place] for place in places}
    return [sample for sample in samples if sample["step"] in shown]


def _seconds_per_token(metrics: Lines) -> float:
    """What one more token costs to score or train on. The mean overstates it, since the optimiser's time is fixed."""
    lines = metrics[1:] or metrics  # the first step also pays for warming up
    tokens = [line["tokens/computed"] for line in lines]
    seconds = [line["time/prepare"] + line["time/update"] for line in lines]
    if not sum(tokens):
        return 0.0
    mean = sum(seconds) / sum(tokens)
    if len(tokens) < 5 or max(tokens) < 2 * min(tokens):
        return mean
    slope = statistics.linear_regression(tokens, seconds).slope
    return slope if 0 < slope < mean else mean
