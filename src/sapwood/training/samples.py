"""The few episodes of a step that samples.jsonl keeps."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from sapwood.advantages.episodes import Episodes
from sapwood.rollouts import Rollouts
from sapwood.tasks.outcomes import sample_of

_SHOWN = ("prompt_text", "response_text", "turns_text", "truncated", "advantages", "mask", "group")


def kept_samples(collected: Rollouts, prepared: Rollouts, count: int) -> list[dict[str, Any]]:
    """`count` of this rank's episodes, a group at a time, so that they can be compared.

    They come from the `prepared` batch, with their advantages, or from all that was `collected` if none was kept.
    """
    batch = prepared if len(prepared) else collected
    if not count or not batch.has("response_text").any():
        return []
    batch = batch[np.flatnonzero(batch.has("response_text"))]
    return list(islice(_samples(batch, count), count))


def _samples(batch: Rollouts, count: int) -> Iterator[dict[str, Any]]:
    episodes = Episodes(batch, "the trainer")
    rows_of = np.split(episodes.row_order, np.cumsum(episodes.sizes)[:-1])
    columns = {name: batch.column(name) for name in batch.columns if name in _SHOWN or name.startswith("reward")}
    groups: dict[int, list[list[dict[str, Any]]]] = {}
    for places in rows_of:
        episode = [{name: column[place] for name, column in columns.items()} for place in places]
        groups.setdefault(batch.groups[places[0]], []).append(episode)
    # A group whose samples all did equally well shows nothing of what the step learned.
    for group in sorted(groups.values(), key=lambda group: len({rows[-1].get("reward") for rows in group}) == 1):
        group.sort(key=lambda rows: -(_advantage(rows) or 0))
        # Evenly from the best to the worst.
        for place in np.linspace(0, len(group) - 1, min(count, len(group))).round().astype(int):
            rows = group[place]
            about = {"group": rows[0].get("group"), "prompt": rows[0].get("prompt_text") or ""}
            yield about | asdict(sample_of(rows)) | {"advantage": _advantage(rows)}


def _advantage(rows: list[dict[str, Any]]) -> float | None:
    """The mean over the episode's scored tokens."""
    values: list[np.ndarray] = []
    for row in rows:
        if (own := row.get("advantages")) is not None:
            mask = row.get("mask")
            values.append(np.atleast_1d(own) if mask is None else np.broadcast_to(own, mask.shape)[mask])
    joined = np.concatenate(values) if values else np.empty(0)
    return float(joined.mean()) if len(joined) else None
