"""The built-in sampler's loop: compute the next logits of all rows, draw their tokens, and end those that stop."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.models.media import MediaReader, media_kinds
from sapwood.models.paged import PagedModel
from sapwood.models.routing import Watch
from sapwood.policies import Policy
from sapwood.rollouts.ids import uniform
from sapwood.sampling.budget import Budget
from sapwood.sampling.cohorts import CohortDecoder
from sapwood.sampling.continuous import ContinuousDecoder
from sapwood.sampling.drawing import draw
from sapwood.sampling.requests import Distribution, Request
from sapwood.sampling.rows import Decoder, Job, Row
from sapwood.sampling.snapshots import StateCache

_NOT_FINITE = "The model's logits are not finite, so there is nothing to sample from. Check its weights."


class Engine:
    """Samples from a policy for as long as its weights stay the same. One thread uses it at a time.

    It does not hold the policy, which may hold it. `add` and `step` are called inside `running`.
    """

    def __init__(self, policy: Policy, budget: Budget) -> None:
        self._cohorts = CohortDecoder(budget)
        self._continuous = None
        # Rows that ask for `routed_experts`. A cancelled one counts until it leaves, as others will reuse its pages.
        self._recording: set[Row] = set()
        traits = policy.traits
        if traits is not None and self.uses_pages(policy):
            with policy.locked():
                model = PagedModel(policy.model, traits, policy.device, policy.compute_dtype)
            states = None
            if traits.recurrent:
                slots, budget = budget.beside_states(traits.state_numbers)
                states = StateCache(slots, policy.device)
            self._continuous = ContinuousDecoder(model, MediaReader(policy.model), budget, states)

    @staticmethod
    def uses_pages(policy: Policy) -> bool:
        traits = policy.traits
        if traits is None or policy.samples_itself:
            return False
        return policy.layout != "rows" and traits.samples_from_pages

    @property
    def cached_bytes(self) -> int:
        if self._continuous is None:
            return 0
        store, states = self._continuous.model.store, self._continuous.states
        return store.capacity * store.bytes_per_page + (0 if states is None else states.store.nbytes)

    @contextmanager
    def running(self, policy: Policy) -> Iterator[None]:
        with torch.no_grad(), policy.running() as swaps:
            if self._continuous is not None:
                self._continuous.model.set_up(swaps)
            yield

    def add(self, policy: Policy, job: Job) -> None:
        request = job.request
        if not len(request.prompts):
            job.finish([])
        elif policy.samples_itself:
            job.finish(_own_responses(policy, request))
        else:
            prompts = policy.laid_out(request.prompts)
            has_media = media_kinds(prompts) > 0
            for row in job.first_rows(prompts):
                group = [row, *row.siblings]
                if self._continuous is None or (has_media[row.prompt_number] and not policy.shares_media):
                    self._cohorts.add(row)
                else:
                    self._continuous.add(row)
                if request.records_routes:
                    self._recording.update(group)

    def step(self, policy: Policy) -> None:
        """One more token for each row that is running."""
        for decoder in self._busy_decoders():
            policy.runner.watch = Watch(["experts"] if self._recording else [])
            with policy.autocast():
                rows, logits = decoder.step(policy.runner)
            groups = [[row, *row.siblings] for row in rows]
            by_distribution: dict[Distribution, list[int]] = defaultdict(list)
            for at, row in enumerate(rows):
                row.siblings = []
                by_distribution[row.job.request.distribution].append(at)
            for distribution, places in by_distribution.items():
                own_logits = logits if len(places) == len(rows) else logits[policy.send(np.array(places))]
                _extend([groups[at] for at in places], own_logits, distribution)
            successors = []
            for at, group in enumerate(groups):
                successors.append([row for row in group if not _ended(row, partial(decoder.routes, at))])
                self._recording -= set(group).difference(successors[-1])
            decoder.advance(successors)

    def _busy_decoders(self) -> list[Decoder]:
        decoders: list[Decoder | None] = [self._continuous, self._cohorts]
        return [decoder for decoder in decoders if decoder is not None and decoder.has_work]


def _extend(groups: list[list[Row]], logits: Tensor, distribution: Distribution) -> None:
    """Gives each row of each group a token from that group's logits."""
    rows = [row for group in groups for row in group]
    # A draw depends on the seed, the row and the place in it, and on nothing else.
    keys = np.array([row.job.request.random_keys[row.number] for row in rows])
    chances = uniform(*keys.T, np.array([len(row.response) for row in rows]))
    drawn = draw(logits, distribution, np.array([len(group) for group in groups]), chances)
    for row, token, log_prob in zip(rows, drawn.tokens.tolist(), drawn.log_probs.tolist(), strict=True):
        row.response.append(token)
        row.log_probs.append(log_prob)
    for row, kept_ids in zip(rows, drawn.kept_ids or (), strict=False):
        row.kept_ids.append(kept_ids)
    for at in np.flatnonzero(np.isnan(drawn.log_probs)):
        rows[at].job.fail(ValueError(_NOT_FINITE))


def _ended(row: Row, routes: Callable[[], np.ndarray]) -> bool:
    """If it has, its job gets it."""
    request = row.job.request
    if row.job.future.done():  # it was cancelled, or has failed
        return True
    stops = request.stops.ends(row.response)
    if not stops and len(row.response) < request.max_new_tokens:
        return False
    columns = {"response": row.response, "rollout_log_probs": row.log_probs, "truncated": not stops}
    if request.records_routes:
        columns["routed_experts"] = routes()
    row.job.answer(row.number, columns | ({"sampling_mask": row.kept_ids} if row.kept_ids else {}))
    return True


def _own_responses(policy: Policy, request: Request) -> list[dict[str, Any]]:
    if request.distribution.is_truncated:
        raise ValueError("This robot policy draws from all its actions, so it takes no `top_k` or `top_p`.")

    def draw_tokens(logits: Tensor, numbers: np.ndarray, places: Any) -> tuple[np.ndarray, np.ndarray]:
        chances = uniform(*request.random_keys[numbers].T, places)
        drawn = draw(logits, request.distribution, np.ones(len(logits), np.int64), chances)
        if np.isnan(drawn.log_probs).any():
            raise ValueError(_NOT_FINITE)
        return drawn.tokens, drawn.log_probs

    prompts, n, length = request.prompts, request.n, request.max_new_tokens
    return policy.sample_responses(prompts, n=n, max_new_tokens=length, draw=draw_tokens)
