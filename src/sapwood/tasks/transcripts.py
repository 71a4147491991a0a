"""Who said what in an episode of several turns, for people to read."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from sapwood.agents.episodes import Episode


def add_turns(episode: Episode, rows: Sequence[dict[str, Any]]) -> None:
    """Gives the `rows` of an episode of several turns the column `turns_text`: who said what in each."""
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
