"""What a report's tables show of a run: its held-out sets, its samples and its time."""

import statistics
from itertools import groupby
from typing import Any

from sapwood.config.evaluation import ONLY_SET

Line = dict[str, Any]
Lines = list[Line]

_SAMPLED_STEPS = 4
# What the lines of sapwood 0.1.0 lack.
_BLANK_SAMPLE: Line = {
    "set": ONLY_SET,
    "group": None,
    "advantage": None,
    "functions": {},
    "reward_notes": {},
    "turns": [],
    "truncated": False,
    "problem": None,
}


def sets_of(evaluation: Line | None) -> dict[str, Line]:
    """The figures of each set. Those of sapwood 0.1.0 are of one set, and do not say so."""
    if evaluation is None:
        return {}
    return evaluation.get("sets") or {ONLY_SET: {name: evaluation[name] for name in ("reward", "low", "high", "n")}}


def set_rows(before: Line | None, after: Line | None) -> Lines:
    """A row for each set, and under it one for each reward function."""
    rows = []
    earlier, later = sets_of(before), sets_of(after)
    for name in later or earlier:
        pair = (earlier.get(name), later.get(name))
        rows.append(_figures_row(name, *pair) | {"is_set": True})
        functions = [(figures or {}).get("functions", {}) for figures in pair]
        for function in functions[1] | functions[0]:
            rows.append(_figures_row(function, *(own.get(function) for own in functions)) | {"is_set": False})
    return rows


def _figures_row(name: str, before: Line | None, after: Line | None) -> Line:
    last = after or before or {}
    passes = [(key, (before or {}).get(key) if after else None, last[key]) for key in last if key.startswith("pass@")]
    shares = {"cut off": last.get("truncated"), "with no reward": last.get("unscored")}
    remarks = [f"{share:.0%} {words}" for words, share in shares.items() if share]
    return {"name": name, "before": before, "after": after, "passes": passes, "remarks": ", ".join(remarks)}


def compared_samples(before: Line | None, after: Line | None) -> Lines:
    """Held-out prompts, each with what was written for it in these evaluations."""
    prompts: dict[tuple[str, str], Line] = {}
    for label, evaluation in {"Before": before, "After": after}.items():
        for sample in (_BLANK_SAMPLE | sample for sample in (evaluation or {}).get("samples", ())):
            if sample["response"] or sample["problem"]:
                entry = {"set": sample["set"], "prompt": sample["prompt"], "samples": {}}
                prompts.setdefault((sample["set"], sample["prompt"]), entry)["samples"].setdefault(label, sample)
    return list(prompts.values())


def sampled_groups(samples: Lines) -> Lines:
    """The groups that were kept of the first step, the last, and some evenly between."""
    steps = sorted({sample["step"] for sample in samples})
    places = (round(part * (len(steps) - 1) / (_SAMPLED_STEPS - 1)) for part in range(_SAMPLED_STEPS))
    shown_steps = {steps[place] for place in places} if steps else set()
    shown = (_BLANK_SAMPLE | sample for sample in samples if sample["step"] in shown_steps)
    # An agent may open each episode of a group with another prompt.
    groups = groupby(shown, key=lambda sample: (sample["step"], sample["group"], sample["prompt"]))
    return [{"step": step, "prompt": prompt, "samples": list(own)} for (step, _, prompt), own in groups]


def step_phases(metrics: Lines, prompts_per_draw: int) -> dict[str, float]:
    """The seconds that all steps together spent on each phase."""

    def total(name: str) -> float:
        return sum(line.get(name) or 0 for line in metrics)

    def on_rewards(line: Line) -> float:
        draws = max(1, round(line["groups/collected"] / prompts_per_draw))  # `time/reward` is that of one draw
        return min(draws * (line.get("time/reward") or 0), line["time/collect"])

    rewards = sum(map(on_rewards, metrics))
    return {
        "Collecting samples": total("time/collect") - rewards,
        "Reward functions": rewards,
        "Scoring and advantages": total("time/prepare"),
        "Update": total("time/update"),
    }


def seconds_per_token(metrics: Lines) -> float:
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
