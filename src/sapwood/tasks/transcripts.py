"""From scored episodes to what people read: who said what, and how each attempt at a held-out prompt went."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from statistics import fmean

from sapwood.agents.episodes import Episode, Group, Row
from sapwood.data.held_out import HeldOut
from sapwood.tasks.outcomes import Outcome, Sample, sample_of


def outcome_of(example: HeldOut, group: Group, rows: Sequence[Row]) -> Outcome:
    samples = [
        sample_of(own) if own else Sample("", None, problem=episode.problem or "The prompt is too long.")
        for episode, own in _with_rows(group, rows)
    ]
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return Outcome(
        fmean(rewards) if rewards else None,
        prompt=rows[0]["prompt_text"] if rows else "",
        response=samples[0].response,
        set=example.set,
        samples=samples,
        where=example.where,
    )


def add_turns(group: Group, rows: Sequence[Row]) -> None:
    """Gives the `rows` of each episode of several turns the column `turns_text`: who said what in each."""
    for episode, own in _with_rows(group, rows):
        _add_turns(episode, own)


def _with_rows(group: Group, rows: Sequence[Row]) -> Iterator[tuple[Episode, list[Row]]]:
    remaining = iter(rows)
    return ((episode, list(islice(remaining, len(episode.stretches)))) for episode in group)


def _add_turns(episode: Episode, rows: Sequence[Row]) -> None:
    if sum(len(stretch.transcript) for stretch in episode.stretches) < 2:
        return
    seen = rows[0]["prompt_text"]
    for stretch, row in zip(episode.stretches, rows, strict=True):
        row["turns_text"] = [{"role": role, "text": text} for role, text in stretch.transcript]
        if row is not rows[0]:
            row["turns_text"].insert(0, _next_prompt(seen, row["prompt_text"]))
        seen = row["prompt_text"] + row["response_text"]


def _next_prompt(seen: str, prompt: str) -> dict[str, str]:
    """Only what is new, if the prompt goes on from all that was `seen`. Else its lines from the first that differs."""
    if prompt.startswith(seen):
        return {"role": "added", "text": prompt.removeprefix(seen)}
    lines = zip(seen.splitlines(keepends=True), prompt.splitlines(keepends=True), strict=False)
    same = "".join(line for line, _ in takewhile(lambda pair: pair[0] == pair[1], lines))
    return {"role": "rewritten", "text": prompt.removeprefix(same) or prompt}
