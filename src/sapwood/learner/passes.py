"""What one rank does in each step of its schedule."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from sapwood.learner.schedule import Node
from sapwood.models.prefix import Prefix
from sapwood.parallel.sequence import SequenceParallel
from sapwood.parallel.steps import Step
from sapwood.plan import Pass, RangeMask
from sapwood.policies import Policy, Request


class PassRunner:
    """Turns a schedule into steps, and keeps their results. Padding computes the row numbered `padding_row`."""

    def __init__(
        self, policy: Policy, request: Request, padding_row: int, sequence_parallel: SequenceParallel | None
    ) -> None:
        self._policy = policy
        self._request = replace(request, loss_errors=[])
        self._padding_row = padding_row
        self._sequence_parallel = sequence_parallel
        self._held: list[Prefix] = []  # the prefixes whose backward pass is still to come, padding included
        self._prefixes: list[Prefix | None] = [None]  # the last is what a pass now builds on
        #: For each pass, the [P] places of its scored tokens and their [P] outputs, still on the device.
        self.results: list[tuple[np.ndarray, dict[str, Tensor]]] = []

    def steps(self, schedule: Iterable[Node]) -> Iterator[Step]:
        for node in schedule:
            # This ends a lone process's work early. A sharded policy lists all steps first, and takes them all.
            if self._request.loss_errors:
                return
            if not node.holds:
                yield Step(partial(self._score, node.work), forward=True)
                continue
            yield Step(partial(self._hold, node.work), forward=True)
            for work in node.head_only:
                yield Step(partial(self._score, work), forward=False)
            yield from self.steps(node.children)
            yield Step(self._release, forward=False)

    def raise_loss_error(self) -> None:
        if self._request.loss_errors:
            raise self._request.loss_errors.pop()

    def _score(self, work: Pass | None) -> Tensor | None:
        """One pass up to its loss, which it returns."""
        if work is None:
            return self._score_as_padding(self._padding_pass, None)
        own = self._own_targets(work)
        if not len(own.scored):
            return self._score_as_padding(_with_targets(work, slice(1)), self._prefixes[-1])
        loss, outputs = self._policy(own, self._request, self._prefixes[-1])
        self.results.append((own.scored, outputs))
        return loss

    def _score_as_padding(self, work: Pass, prefix: Prefix | None) -> Tensor | None:
        loss, _ = self._policy(work, replace(self._request, is_padding=True), prefix)
        return loss

    def _own_targets(self, work: Pass) -> Pass:
        """The ranks that compute a pass together each take a part of its scored tokens through the head."""
        group = self._sequence_parallel
        if group is None:
            return work
        # [P] what must stay on one rank: a row's tokens, or else those that one position predicts.
        units = self._request.batch.scored_rows[work.scored] if self._request.whole_rows else work.sources
        _, unit_of_token, sizes = np.unique(units, return_inverse=True, return_counts=True)
        tokens_before = np.cumsum(sizes) - sizes
        rank_of_unit = tokens_before * group.size // len(units)
        return _with_targets(work, rank_of_unit[unit_of_token] == group.rank)

    def _hold(self, work: Pass | None) -> None:
        """The forward pass of a prefix. The passes inside padding go on building on the prefix before it."""
        batch, before = self._request.batch, self._prefixes[-1]
        if work is None:
            self._held.append(self._policy.hold(_first_token(self._padding_pass), batch, None))
            self._prefixes.append(before)
        else:
            self._held.append(self._policy.hold(work, batch, before))
            self._prefixes.append(self._held[-1])

    def _release(self) -> None:
        """The backward pass of the prefix that was held last."""
        self._prefixes.pop()
        held = self._held.pop()
        held.reach("hidden")  # the backward pass must start at the last layer, even if no pass has read it
        held.backward()

    @cached_property
    def _padding_pass(self) -> Pass:
        (work,) = self._policy.plan(self._request.batch, np.array([self._padding_row]), 1, hold=False)
        return work


def _with_targets(work: Pass, kept: np.ndarray | slice) -> Pass:
    return replace(work, scored=work.scored[kept], sources=work.sources[kept])


def _first_token(work: Pass) -> Pass:
    zero = np.zeros(1, np.int64)
    mask = RangeMask(zero, zero + 1, zero)
    return Pass(work.ids[:1], depth=zero, owner=work.owner[:1], mask=mask, rows=zero[:0], scored=zero[:0], sources=zero)
