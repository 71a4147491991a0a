"""The order of a rank's forward and backward passes.

An ordinary pass goes forward and at once backward. A held prefix goes forward, and backward only after the passes
that build on it. FSDP2 gathers each layer from all ranks, so on a sharded policy all ranks must go forward together
and backward together: their schedules are padded until they have one shape.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from sapwood.plan import Pass


@dataclass(frozen=True)
class Node:
    """A forward pass, then its `children`, then its backward pass."""

    #: None is padding: the rank computes something of no weight, because the others need its shards.
    work: Pass | None = None
    children: list[Node] = field(default_factory=list)
    #: Passes of rows that end within the held prefix. They need only the head, and so no other rank.
    head_only: list[Pass] = field(default_factory=list)

    @classmethod
    def of(cls, work: Pass) -> Node:
        children = [cls.of(child) for child in work.children if len(child.ids)]
        head_only = [child for child in work.children if not len(child.ids)]
        return cls(work, children, head_only)

    @property
    def holds(self) -> bool:
        return bool(self.children or self.head_only)

    def shape(self) -> Node:
        """What other ranks need to know of it."""
        return Node(None, [child.shape() for child in self.children])


def largest_first(nodes: Iterable[Node]) -> list[Node]:
    """Ranks wait for each other at every layer, so their large passes should fall together."""
    ordered = []
    for node in sorted(nodes, key=lambda node: -node.work.size if node.work else 0):
        children = largest_first(node.children)
        if node.holds and not children:
            children = [Node()]  # other ranks see only the shape, and must know that this one holds
        ordered.append(replace(node, children=children))
    return ordered


def aligned(schedules: list[list[Node]], rank: int) -> list[Node]:
    """The schedule of `rank`, ordered and padded so that it comes out in the same shape on every rank."""
    holding = [[node for node in nodes if node.children] for nodes in schedules]
    ordinary = [[node for node in nodes if not node.children] for nodes in schedules]
    result = []
    for place in range(max(map(len, holding))):
        most_children = max(len(nodes[place].children) for nodes in holding if place < len(nodes))
        children_by_rank = []
        for nodes, remaining in zip(holding, ordinary, strict=True):
            if place < len(nodes):
                children_by_rank.append(nodes[place].children)
            else:
                # A rank that has nothing to hold gets on with its ordinary passes meanwhile.
                children_by_rank.append(remaining[:most_children])
                del remaining[:most_children]
        node = holding[rank][place] if place < len(holding[rank]) else Node()
        result.append(replace(node, children=aligned(children_by_rank, rank)))
    padding = [Node()] * (max(map(len, ordinary)) - len(ordinary[rank]))
    return result + ordinary[rank] + padding
