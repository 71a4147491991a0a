"""One self-contained page about one run or several. It has no script, and everything in it is escaped."""

import statistics
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from sapwood.config.project import Project
from sapwood.runs import charts
from sapwood.runs.charts import Series, chart
from sapwood.runs.results import Run, format_interval
from sapwood.textfiles import read_text, write_lines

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


def write_report(folders: Sequence[Path]) -> Path:
    """Writes report.html into the first folder."""
    runs = [Run(Project(Path()).path(folder, "sapwood report")) for folder in folders]
    write_lines(path := runs[0].folder / "report.html", [render(runs)])
    return path


def render(runs: Sequence[Run]) -> str:
    views = [_view(run) for run in runs]
    if len({view["name"] for view in views}) < len(views):
        views = [view | {"name": str(run.folder)} for view, run in zip(views, runs, strict=True)]

    def series(view: dict[str, Any], name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in view["metrics"] if isinstance(line.get(name), int | float)]

    def curves(name: str, title: str) -> dict[str, Any] | None:
        return chart(title, [Series(series(view, name)) for view in views])

    measure = views[0]["measure"]
    rewards = [Series(series(view, "reward") if measure == "reward" else [], view["intervals"]) for view in views]
    title = "Reward: each step's (line), and held out with its 95% interval (dots)"
    names = sorted({name for view in views for line in view["metrics"] for name in line} - {"step", *_MAIN_CHARTS})
    return _template().render(
        runs=views,
        frame=charts,
        headline=chart(title if measure == "reward" else f"Held-out {measure}", rewards, 380 if runs[1:] else 200),
        main=[drawn for name, title in _MAIN_CHARTS.items() if (drawn := curves(name, title))],
        others=[drawn for name in names if (drawn := curves(name, name))],
    )


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"interval": format_interval, "number": lambda x: "none" if x is None else f"{x:.3f}"}
    return environment.from_string(read_text(Path(__file__).with_name("report.html")))


def _view(run: Run) -> dict[str, Any]:
    record = run.record
    if record is None:
        raise ValueError(f"{run.folder} holds no run: it has no run.json. Name the folder that `sapwood train` wrote.")
    metrics, evals, samples = run.metrics, run.log("evals"), run.log("samples")

    def total(name: str) -> float:
        return sum(line.get(name) or 0 for line in metrics)

    steps = sorted({sample["step"] for sample in samples})
    shown = {steps[round(part * (len(steps) - 1) / (_SAMPLED_STEPS - 1))] for part in range(_SAMPLED_STEPS) if steps}
    before = evals[0] if evals and evals[0]["step"] == 0 else None
    after = evals[-1] if evals and evals[-1]["step"] else None
    rows, computed = total("tokens/rows"), total("tokens/computed")
    return record | {
        "name": run.folder.resolve().name,
        "metrics": metrics,
        "finished": run.summary is not None,
        "before": before,
        "after": after,
        "intervals": [(e["step"], e["reward"], e["low"], e["high"]) for e in evals if e["low"] is not None],
        "compared": list(zip(before["samples"], after["samples"], strict=False)) if before and after else [],
        "samples": [sample for sample in samples if sample["step"] in shown],
        "warnings": run.log("warnings"),
        "phases": {label: total(name) for name, label in _PHASES.items()}
        | {"Evaluation": sum(e["seconds"] for e in evals)},
        "rows": rows,
        "computed": computed,
        "seconds_saved": max(0.0, rows - computed) * _seconds_per_token(metrics),
    }


def _seconds_per_token(metrics: list[dict[str, Any]]) -> float:
    """What one more token costs an update. The mean overstates it, since the optimiser's time is fixed."""
    tokens, seconds = (
        [line[name] for line in metrics[len(metrics) > 1 :]] for name in ("tokens/computed", "time/update")
    )
    if not sum(tokens):
        return 0.0
    mean = sum(seconds) / sum(tokens)
    if len(tokens) < 5 or max(tokens) < 2 * min(tokens):
        return mean
    slope = statistics.linear_regression(tokens, seconds).slope
    return slope if 0 < slope < mean else mean
