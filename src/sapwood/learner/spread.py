"""Running a batch's passes over all ranks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.distributed.access import sharding_of
from sapwood.distributed.layers import find_decoder
from sapwood.distributed.mesh import mesh_ranks
from sapwood.distributed.ranks import all_gather, rank, together, world_size
from sapwood.distributed.sequence import SequenceParallel
from sapwood.distributed.sharding import Sharding
from sapwood.distributed.union import MEDIA_NAME, Union
from sapwood.learner.balance import deal_rows, needed_lengths
from sapwood.learner.passes import collect
from sapwood.plan import Pass
from sapwood.policies import Policy, Request
from sapwood.policies.patching import replaced

_Loss = Callable[[np.ndarray, Mapping[str, Tensor]], Tensor]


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
        with together():
            passes = list(policy.plan(request.batch, hands[rank() // size], max_tokens * size, hold=False))
            (filler,) = policy.plan(request.batch, fillers[rank() // size], max_tokens * size, hold=False)
            if size > 1 and any(work.mask is None for work in passes):
                raise ValueError(
                    "`sequence_parallel` cannot split rows that go through this model's own attention, as those "
                    "with images do. Use `sequence_parallel=1`."
                )
        # Ranks wait for each other at every layer, so their large passes should fall together.
        passes.sort(key=lambda work: -work.size)
        counts, tokens = zip(*all_gather((len(passes), sum(work.size for work in passes) / size)), strict=True)
        lacking = max(counts) - len(passes) if self.sharding.layers else 0
        shares = [self._share(work, request) for work in passes] + [(filler, False)] * lacking
        outputs = collect(request, self._run(shares, request))
        summed = self.sharding.sum(torch.stack([outputs[name] for name in sorted(outputs)]))
        return dict(zip(sorted(outputs), summed, strict=True)), np.array(tokens)

    def _share(self, work: Pass, request: Request) -> tuple[Pass, bool]:
        """The pass with this rank's part of its team's scored tokens, and whether it has one."""
        if self._team is None:
            return work, True
        units = request.batch.scored_rows[work.scored] if request.whole_rows else work.sources
        _, unit, counts = np.unique(units, return_inverse=True, return_counts=True)
        own = ((np.cumsum(counts) - counts) * self._team.size // len(units))[unit] == self._team.place
        kept = own if own.any() else slice(1)
        return replace(work, scored=work.scored[kept], sources=work.sources[kept]), bool(own.any())

    def _run(self, shares: list[tuple[Pass, bool]], request: Request) -> list[tuple[np.ndarray, dict[str, Tensor]]]:
        policy, done = self._policy, []
        failures: list[Exception] = []

        def guarded(loss: _Loss, counts: bool) -> _Loss:
            def value(index: np.ndarray, outputs: Mapping[str, Tensor]) -> Tensor:
                # Whatever the loss does here, the other ranks need this one to go back through the layers.
                nothing = sum(x[:0].sum() for x in outputs.values())
                try:
                    return (nothing + loss(index, outputs) if counts and not failures else nothing).double()  # type: ignore[union-attr]
                except Exception as error:
                    failures.append(error)
                    return nothing.double()  # type: ignore[union-attr]

            return value

        def compute(work: Pass, counts: bool) -> Tensor | None:
            loss, outputs = policy(work, replace(request, loss=request.loss and guarded(request.loss, counts)))
            if counts:
                done.append((work.scored, outputs))
            return loss

        with torch.set_grad_enabled(request.loss is not None), policy.running(), ExitStack() as stack:
            if (team := self._team) is not None:
                stack.enter_context(replaced(team.decoder, "forward", partial(team.forward, team.decoder.forward)))
            media = bool(request.batch.has(MEDIA_NAME).any())
            self.sharding.run([partial(compute, *share) for share in shares], media)
        with together():
            if failures:
                raise failures[0]
        return done
