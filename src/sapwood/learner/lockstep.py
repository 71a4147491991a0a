"""One order of forward and backward passes that suits every rank.

FSDP2 gathers each layer from all ranks, so all must go forward together, and back together. An ordinary pass goes
forward and at once back. A held prefix goes forward, and back only after the passes that build on it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from sapwood.plan import Pass


@dataclass(frozen=True)
class Turn:
    """Forward, the turns `inside`, and back. With no `work`, the rank only keeps the others company."""

    work: Pass | None = None
    inside: list[Turn] = field(default_factory=list)
    #: Passes of rows that end within the held prefix. They need only the head, and so no other rank.
    free: list[Pass] = field(default_factory=list)

    def outline(self) -> Turn:
        return Turn(None, [turn.outline() for turn in self.inside])


def turns_of(passes: Iterable[Pass]) -> list[Turn]:
    """Largest first: ranks wait for each other at every layer, so their large passes should fall together."""
    turns = []
    for work in sorted(passes, key=lambda work: -work.size):
        children = list(work.children)
        inside = turns_of(child for child in children if len(child.ids)) or [Turn()] * bool(children)
        turns.append(Turn(work, inside, [child for child in children if not len(child.ids)]))
    return turns


def in_step(ranks: list[list[Turn]], own: int) -> list[Turn]:
    """Rank `own`'s turns, ordered and filled up so that every rank's have the same outline."""
    holds = [[turn for turn in turns if turn.inside] for turns in ranks]
    plain = [[turn for turn in turns if not turn.inside] for turns in ranks]
    ordered = []
    for at in range(max(map(len, holds))):
        room = max(len(held[at].inside) for held in holds if at < len(held))
        inside = []
        for held, rest in zip(holds, plain, strict=True):
            # A rank that has nothing to hold gets on with its ordinary passes meanwhile.
            inside.append(held[at].inside if at < len(held) else [rest.pop(0) for _ in rest[:room]])
        turn = holds[own][at] if at < len(holds[own]) else Turn()
        ordered.append(Turn(turn.work, in_step(inside, own), turn.free))
    return ordered + plain[own] + [Turn()] * (max(map(len, plain)) - len(plain[own]))
