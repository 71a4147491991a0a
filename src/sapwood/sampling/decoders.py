"""Next-token logits for a shrinking batch of rows. Row `r` continues prompt `r // n`."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.kernels import gpu
from sapwood.kernels.attention import probabilities
from sapwood.models.attention import TreeAttend
from sapwood.models.continuation import Continuation
from sapwood.models.inputs import Inputs
from sapwood.models.media import media_kinds, naming_row
from sapwood.policies import Policy
from sapwood.policies.memory import cached_numbers_per_token, prefill_tokens
from sapwood.rollouts import Rollouts

# Without gradients a pass keeps only keys and values, so it takes this many times the learner's tokens.
_PREFILL_FACTOR = 4

# Rows decoded together. More are taken in turn, which changes no draw.
_ROWS_AT_ONCE = 512
_CPU_CACHE_BYTES = 4 << 30
# A row's cache doubles, but by no more tokens than this: `prompts_at_once` leaves room only for the responses.
_MOST_GROWTH = 256


class Decoder(Protocol):
    def start(self) -> Tensor:
        """[prompts, V] the logits that follow each prompt."""

    def advance(self, kept: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Keeps these of the rows that were running, gives each its token and returns their next logits."""


def prompts_at_once(policy: Policy, prompts: Rollouts, n: int, max_new_tokens: int) -> int:
    """As many as have room for their keys and values, should every response run to its limit."""
    device = policy.device
    size = (policy.compute_dtype or torch.float32).itemsize if device.type == "cuda" else 4
    tokens = max(map(len, prompts.column("prompt")), default=0) * (n if policy.layout == "rows" else 1)
    needed = cached_numbers_per_token(policy) * size * (tokens + n * max_new_tokens)
    # Of the whole memory, not the free: a sample's rounding should not depend on what else is on the device.
    room = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _CPU_CACHE_BYTES
    return max(1, min(_ROWS_AT_ONCE // n, room // max(needed, 1)))


def decoder_for(policy: Policy, prompts: Rollouts, n: int) -> Decoder:
    shares = (
        policy.layout != "rows"
        and policy.runner.traits.holds
        and not policy.runner.traits.recurrent
        and (policy.runner.media.shares or not media_kinds(prompts).any())
    )
    return (TreeDecoder if shares else RowDecoder)(policy, prompts, n)


class TreeDecoder:
    """Prompts go through the model as one tree. A group's rows then read one copy of their prompt's keys and
    values, and keep only their own new ones."""

    def __init__(self, policy: Policy, prompts: Rollouts, n: int) -> None:
        self._policy, self._prompts, self._n = policy, prompts, n
        self._lengths = np.array([len(prompt) for prompt in prompts.column("prompt")])
        rows = zip(prompts.column("prompt"), prompts.column("media"), strict=True)
        self._next_positions = np.array([policy.runner.media.positions(prompt, media)[0, -1] for prompt, media in rows])
        self._head = policy.runner.head()
        self._rows = np.arange(len(prompts) * n)
        self._step = 0
        self._shared: dict[Any, Tensor] = {}  # [K, prompts, longest, D], right-aligned so that windows line up
        self._own: dict[Any, Tensor] = {}  # [K, rows, capacity, D]
        self._live = np.arange(len(prompts))  # the prompts that are still in `_shared`

    def start(self) -> Tensor:
        policy, longest = self._policy, self._lengths.max()
        order, logits = [], []
        for work in policy.plan(self._prompts, self._live, prefill_tokens(policy), hold=False):
            assert work.mask is not None
            attend = TreeAttend(work.mask, record=True)
            read, back = np.unique(work.sources, return_inverse=True)
            with policy.autocast():
                output = policy.runner.compute(work, self._prompts, attend, read)
            logits.append(policy.runner.logits(output, read, self._head)[policy.send(back)])
            order.append(work.rows)
            paths = np.zeros((len(work.rows), longest), np.int64)
            for path, last in zip(paths, work.sources, strict=True):
                ancestors = np.flatnonzero(work.mask.end[: last + 1] > last)
                path[-len(ancestors) :] = ancestors
            rows, places = policy.send(work.rows), policy.send(paths)
            for name, states in attend.take_states().items():
                states = states.transpose(0, 1).to(self._dtype(states))
                if name not in self._shared:
                    self._shared[name] = states.new_empty(len(states), len(self._live), longest, states.shape[-1])
                self._shared[name][:, rows] = states[:, places]
        return torch.cat(logits)[policy.send(np.concatenate(order).argsort())]

    def advance(self, kept: np.ndarray, tokens: np.ndarray) -> Tensor:
        send = self._policy.send
        if len(kept) < len(self._rows):
            self._rows = self._rows[kept]
            _keep(self._own, send(kept))
            if len(live := np.unique(self._rows // self._n)) < len(self._live):
                _keep(self._shared, send(np.searchsorted(self._live, live)))
                self._live = live
        prompts = self._rows // self._n
        slots = np.searchsorted(self._live, prompts) * self._n + self._rows % self._n
        self._slots = None if len(slots) == len(self._live) * self._n else send(slots)
        longest = self._lengths.max()
        self._padding = send(np.arange(longest) < longest - self._lengths[prompts, None])[:, None]
        inputs = {
            "input_ids": send(tokens[None]),
            "position_ids": send(self._next_positions[None, prompts] + self._step),
        }
        read = np.arange(len(tokens))
        with self._policy.autocast():
            output = self._policy.runner.run(Inputs(inputs), self._attend, read)
        self._step += 1
        return self._policy.runner.logits(output, read, self._head)

    def _dtype(self, states: Tensor) -> torch.dtype:
        return (self._policy.compute_dtype if states.is_cuda else None) or torch.promote_types(
            states.dtype, torch.float32
        )

    def _append(self, name: Any, new: Tensor) -> Tensor:
        new = new.transpose(0, 1).to(self._dtype(new))
        states = self._own.get(name, new[:, :, None][:, :, :0])
        if states.shape[2] == self._step:
            grown = new.new_empty(*new.shape[:2], self._step + min(max(self._step, 8), _MOST_GROWTH), new.shape[2])
            grown[:, :, : self._step] = states
            states = self._own[name] = grown
        states[:, :, self._step] = new
        return states[:, :, : self._step + 1]

    def _with_prompts(self, x: Tensor, shared: Tensor, times: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Each row of `x` [K, rows, G, a] times its own prompt's matrix in `shared` [K, prompts, a, b]."""
        if self._slots is not None:
            x = x.new_zeros(len(x), len(self._live) * self._n, *x.shape[2:]).index_copy_(1, self._slots, x)
        product = times(x.reshape(*shared.shape[:2], -1, x.shape[-1]), shared).view(*x.shape[:3], -1)
        return product if self._slots is None else product.index_select(1, self._slots)

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        keys, values = self._append((layer, "key"), key), self._append((layer, "value"), value)
        with torch.autocast(query.device.type, enabled=False):
            query = query.to(keys.dtype).unflatten(1, (len(keys), -1)).transpose(0, 1)
            with_prompts = self._with_prompts(query, self._shared[layer, "key"].mT, _wide_product)
            scores = torch.cat([with_prompts, _wide_product(query, keys.mT)], -1).mul_(scale)
            if soft_cap is not None:
                scores.div_(soft_cap).tanh_().mul_(soft_cap)
            longest = self._padding.shape[-1]
            scores[..., :longest].masked_fill_(self._padding, -torch.inf)
            if window is not None:
                scores[..., :-window] = -torch.inf
            weights = probabilities(scores, sinks).to(values.dtype)
            output = self._with_prompts(weights[..., :longest], self._shared[layer, "value"], torch.matmul)
            output += weights[..., longest:] @ values
        return output.transpose(0, 1).flatten(1, 2).to(value.dtype)


def _keep(states: dict[Any, Tensor], places: Tensor) -> None:
    """One entry at a time, so that the old cache and the new are never both whole."""
    for name in states:
        states[name] = states[name].index_select(1, places)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """[K, B, m, n] from [K, B, m, D] and [K, B, D, n], never rounded to half precision.

    Some models' scores reach the thousands, where bf16 is off by whole units and fp16 soon overflows.
    """
    wide = torch.promote_types(a.dtype, torch.float32)
    if a.dtype != wide and _widens_products(a):
        return torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=wide).unflatten(0, a.shape[:2])
    return a.to(wide) @ b.to(wide)


def _widens_products(x: Tensor) -> bool:
    """Whether torch gives fp32 results of half-precision factors there, which spares an fp32 copy of the keys."""
    return x.is_cuda and gpu.takes(x)


class RowDecoder:
    """Through the model's own cache, which is filled once for each prompt and then copied for its rows."""

    def __init__(self, policy: Policy, prompts: Rollouts, n: int) -> None:
        self._policy, head = policy, policy.runner.head()
        if policy.runner.traits.cache == "none":
            _warn_of_no_cache(type(policy.model).__name__)
        ids, media, kinds = prompts.column("prompt"), prompts.column("media"), media_kinds(prompts)
        self._prompts = _decoded_together(policy, np.array([len(prompt) for prompt in ids]), kinds > 0)
        self._parts = [
            Continuation(policy.runner, [ids[row] for row in rows], media[rows[0]] if kinds[rows[0]] else None, head)
            for rows in self._prompts
        ]
        self._has_media = [kinds[rows[0]] > 0 for rows in self._prompts]
        # For each running row: the part that has it, and its place there.
        self._part, self._place = np.zeros((2, len(prompts)), np.int64)
        for number, rows in enumerate(self._prompts):
            self._part[rows], self._place[rows] = number, np.arange(len(rows))
        self._part, self._place = self._part.repeat(n), self._place.repeat(n)

    def start(self) -> Tensor:
        logits = []
        for part, rows, has_media in zip(self._parts, self._prompts, self._has_media, strict=True):
            with self._policy.autocast(), naming_row(rows[0]) if has_media else nullcontext():
                logits.append(part.start())
        return torch.cat(logits)[self._policy.send(np.concatenate(self._prompts).argsort())]

    def advance(self, kept: np.ndarray, tokens: np.ndarray) -> Tensor:
        self._part, self._place = self._part[kept], self._place[kept]
        logits = []
        for number in np.unique(self._part):
            rows = np.flatnonzero(self._part == number)
            with self._policy.autocast():
                logits.append(self._parts[number].advance(self._place[rows], tokens[rows]))
            self._place[rows] = np.arange(len(rows))
        return torch.cat(logits)[self._policy.send(self._part.argsort(kind="stable").argsort())]


def _decoded_together(policy: Policy, lengths: np.ndarray, alone: np.ndarray) -> list[np.ndarray]:
    """Sets of prompts that can go through the model side by side, and fit."""
    alike = defaultdict(list)
    for row in np.argsort(-lengths, kind="stable").tolist():
        alike[-1 - row if alone[row] else 0 if policy.runner.traits.cache == "padded" else lengths[row]].append(row)
    parts, budget = [], _PREFILL_FACTOR * prefill_tokens(policy)
    for rows in alike.values():
        while rows:
            count = max(1, budget // lengths[rows[0]])
            parts.append(np.array(rows[:count]))
            rows = rows[count:]
    return parts


@cache
def _warn_of_no_cache(model: str) -> None:
    logging.getLogger("sapwood").warning(
        "The cache of %s does not give the model's own results, so sampling computes each row again for every token. "
        "That is exact, but slow for long responses.",
        model,
    )
