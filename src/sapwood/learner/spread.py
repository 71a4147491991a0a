"""Running a batch's passes over all ranks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.distributed.access import sharding_of
from sapwood.distributed.ranks import all_gather, rank, together, world_size
from sapwood.distributed.union import MEDIA_NAME, Union
from sapwood.learner.balance import deal_rows, needed_lengths
from sapwood.learner.lockstep import Turn, in_step, turns_of
from sapwood.learner.passes import collect
from sapwood.models.prefix import Prefix
from sapwood.models.swaps import replaced
from sapwood.parallel.layers import find_decoder
from sapwood.parallel.mesh import mesh_ranks
from sapwood.parallel.sequence import SequenceParallel
from sapwood.parallel.sharding import Sharding, Step
from sapwood.plan import Pass, RangeMask
from sapwood.policies import Policy, Request


class Spread:
    """Shards the policy, unless it is already. A team is the ranks that compute one pass together."""

    def __init__(self, policy: Policy, mesh: Any, offload: bool, team_size: int) -> None:
        ranks, decoder = mesh_ranks(mesh), find_decoder(policy)[0]
        if team_size > 1 and (policy.layout == "rows" or decoder is None):
            raise ValueError(
                "`sequence_parallel` needs a transformers decoder whose tokens meet only in sapwood's attention, "
                f"which is one in the layout 'tree' or 'packed'. This policy's is {policy.layout!r}."
            )
        self.sharding = sharding_of(policy) or Sharding(policy, ranks, policy.device, policy.compute_dtype, offload)
        if (mesh is not None and ranks != self.sharding.ranks) or (offload and not self.sharding.offload):
            raise ValueError(
                "An earlier learner has sharded this policy in another way. Give `mesh` and `offload` to the first."
            )
        self._policy, self._team_size = policy, team_size
        self._team = SequenceParallel(decoder, team_size, self.sharding.device) if decoder and team_size > 1 else None
        if (fused := getattr(policy, "fused", None)) is not None:
            fused.in_place = False  # FSDP2 must see each gradient arrive

    def run(
        self, union: Union, request: Request, rows: np.ndarray, max_tokens: int
    ) -> tuple[dict[str, Tensor], np.ndarray]:
        """As `run_passes`, with the outputs of all ranks' rows, and the tokens that each rank computed."""
        if not len(rows):
            return collect(request, []), np.zeros(world_size())
        policy, size = self._policy, self._team_size
        hands = deal_rows(request.batch, rows, world_size() // size, policy.layout == "tree")
        # A rank that is short of passes repeats a short row, for nothing: the others need its shards.
        fillers = [hand if len(hand) else rows for hand in hands]
        fillers = [among[[needed_lengths(request.batch, among).argmin()]] for among in fillers]
        wanted = [np.union1d(hands[other // size], fillers[other // size]) for other in range(world_size())]
        request = replace(request, batch=union.with_media(request.batch, wanted, self.sharding.device))
        media = bool(request.batch.has(MEDIA_NAME).any())
        # A rank that has nothing to hold holds one token of its filler, which must then fit in a tree.
        hold = bool(self.sharding.layers) and (not media or getattr(getattr(policy, "media", None), "shares", False))
        with together():
            passes = list(policy.plan(request.batch, hands[rank() // size], max_tokens * size, hold=hold))
            (filler,) = policy.plan(request.batch, fillers[rank() // size], max_tokens * size, hold=False)
            if size > 1 and any(work.mask is None for work in passes):
                raise ValueError(
                    "`sequence_parallel` cannot split rows that go through this model's own attention, as those "
                    "with images do. Use `sequence_parallel=1`."
                )
        turns, computed = turns_of(passes), sum(work.size for work in passes) / size
        outlines, tokens = zip(*all_gather(([turn.outline() for turn in turns], computed)), strict=True)
        if self.sharding.layers:
            turns = in_step([*outlines[: rank()], turns, *outlines[rank() + 1 :]], rank())
        steps = _Steps(policy, request, filler, self._team)
        with torch.set_grad_enabled(request.loss is not None), policy.running(), ExitStack() as stack:
            if (team := self._team) is not None:
                stack.enter_context(replaced(team.decoder, "forward", partial(team.forward, team.decoder.forward)))
            self.sharding.run(list(steps.of(turns)), media)
        with together():
            if steps.failure is not None:
                raise steps.failure
        outputs = collect(request, steps.done)
        summed = self.sharding.sum(torch.stack([outputs[name] for name in sorted(outputs)]))
        return dict(zip(sorted(outputs), summed, strict=True)), np.array(tokens)


class _Steps:
    """What this rank does in each of its turns over one batch."""

    def __init__(self, policy: Policy, request: Request, filler: Pass, team: SequenceParallel | None) -> None:
        self._policy, self._request, self._filler, self._team = policy, request, filler, team
        self._held: list[Prefix] = []
        self._prefixes: list[Prefix | None] = [None]  # the last is what a pass now builds on
        self.done: list[tuple[np.ndarray, dict[str, Tensor]]] = []
        self.failure: Exception | None = None  # of the loss

    def of(self, turns: list[Turn]) -> Iterator[Step]:
        for turn in turns:
            yield Step(partial(self._hold if turn.inside else self._pass, turn.work), forward=True)
            yield from (Step(partial(self._pass, work), forward=False) for work in turn.free)
            if turn.inside:
                yield from self.of(turn.inside)
                yield Step(self._release, forward=False)

    def _pass(self, work: Pass | None) -> Tensor | None:
        share, counts = (self._filler, False) if work is None else self._share(work)
        request = replace(self._request, loss=self._request.loss and partial(self._loss, counts))
        loss, outputs = self._policy(share, request, self._prefixes[-1] if work else None)
        if counts:
            self.done.append((share.scored, outputs))
        return loss

    def _share(self, work: Pass) -> tuple[Pass, bool]:
        """The pass with this rank's part of its team's scored tokens, and whether it has one."""
        if self._team is None:
            return work, True
        units = self._request.batch.scored_rows[work.scored] if self._request.whole_rows else work.sources
        _, unit, counts = np.unique(units, return_inverse=True, return_counts=True)
        own = ((np.cumsum(counts) - counts) * self._team.size // len(units))[unit] == self._team.place
        kept = own if own.any() else slice(1)
        return replace(work, scored=work.scored[kept], sources=work.sources[kept]), bool(own.any())

    def _loss(self, counts: bool, index: np.ndarray, outputs: Mapping[str, Tensor]) -> Tensor:
        # Whatever the loss does here, the other ranks need this one to go back through the layers.
        total = torch.cat([x[:0].double() for x in outputs.values()]).sum()
        try:
            if counts and self.failure is None and self._request.loss is not None:
                total = total + self._request.loss(index, outputs)
        except Exception as error:
            self.failure = error
        return total

    def _hold(self, work: Pass | None) -> None:
        filler, zero = self._filler, np.zeros(1, np.int64)
        token = Pass(filler.ids[:1], zero, filler.owner[:1], RangeMask(zero, zero + 1, zero), zero[:0], zero[:0], zero)
        self._held.append(self._policy.hold(work or token, self._request.batch, self._prefixes[-1] if work else None))
        self._prefixes.append(self._held[-1] if work else self._prefixes[-1])

    def _release(self) -> None:
        held, _ = self._held.pop(), self._prefixes.pop()
        held.reach("hidden")  # the way back must start at the last layer
        held.backward()
