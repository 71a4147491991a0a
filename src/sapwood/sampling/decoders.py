"""Next-token logits for a shrinking batch of rows. Row `r` continues prompt `r // n`."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.kernels.attention import probabilities
from sapwood.policies.attention import TreeAttend
from sapwood.policies.language import LanguagePolicy
from sapwood.policies.memory import default_max_tokens
from sapwood.rollouts import Rollouts


class Decoder(Protocol):
    def start(self) -> Tensor:
        """[prompts, V] the logits that follow each prompt."""

    def advance(self, kept: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Keeps these of the rows that were running, gives each its token and returns their next logits."""


class TreeDecoder:
    """Prompts go through the model as one tree. A group's rows then read one copy of their prompt's keys and
    values, and keep only their own new ones."""

    def __init__(self, policy: LanguagePolicy, prompts: Rollouts, n: int) -> None:
        self._policy, self._prompts, self._n = policy, prompts, n
        self._lengths = np.array([len(prompt) for prompt in prompts.column("prompt")])
        self._rows = np.arange(len(prompts) * n)
        self._step = 0
        self._shared: dict[Any, Tensor] = {}  # [K, prompts, longest, D], right-aligned so that windows line up
        self._own: dict[Any, Tensor] = {}  # [K, rows, capacity, D]
        self._live = np.arange(len(prompts))  # the prompts that are still in `_shared`

    def start(self) -> Tensor:
        policy, longest = self._policy, self._lengths.max()
        order, logits = [], []
        for work in policy.plan(self._prompts, self._live, default_max_tokens(policy), hold=False):
            assert work.mask is not None
            attend = TreeAttend(work.mask, record=True)
            logits.append(self._logits(work.ids, work.depth, attend, work.sources))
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
            self._own = {name: states.index_select(1, send(kept)) for name, states in self._own.items()}
            if len(live := np.unique(self._rows // self._n)) < len(self._live):
                places, self._live = send(np.searchsorted(self._live, live)), live
                self._shared = {name: states.index_select(1, places) for name, states in self._shared.items()}
        prompts = self._rows // self._n
        slots = np.searchsorted(self._live, prompts) * self._n + self._rows % self._n
        self._slots = None if len(slots) == len(self._live) * self._n else send(slots)
        longest = self._lengths.max()
        self._padding = send(np.arange(longest) < longest - self._lengths[prompts, None])[:, None]
        logits = self._logits(tokens, self._lengths[prompts] + self._step, self._attend, np.arange(len(tokens)))
        self._step += 1
        return logits

    def _dtype(self, states: Tensor) -> torch.dtype:
        return (self._policy.compute_dtype if states.is_cuda else None) or torch.promote_types(
            states.dtype, torch.float32
        )

    def _logits(self, ids: np.ndarray, depth: np.ndarray, attend: Any, read: np.ndarray) -> Tensor:
        policy = self._policy
        inputs = {"input_ids": policy.send(ids)[None], "position_ids": policy.send(depth)[None]}
        read, back = np.unique(read, return_inverse=True)
        with policy.autocast():
            hidden, logits = policy.run(inputs, attend, read)
        return policy.head().logits(hidden[policy.send(read)] if logits is None else logits)[policy.send(back)]

    def _append(self, name: Any, new: Tensor) -> Tensor:
        new = new.transpose(0, 1).to(self._dtype(new))
        states = self._own.get(name, new[:, :, None][:, :, :0])
        if states.shape[2] == self._step:
            states = self._own[name] = nn.functional.pad(states, (0, 0, 0, max(self._step, 8)))
        states[:, :, self._step] = new
        return states[:, :, : self._step + 1]

    def _with_prompts(self, x: Tensor, shared: Tensor) -> Tensor:
        """Each row of `x` [K, rows, G, a] times its own prompt's matrix in `shared` [K, prompts, a, b]."""
        if self._slots is not None:
            x = x.new_zeros(len(x), len(self._live) * self._n, *x.shape[2:]).index_copy_(1, self._slots, x)
        product = (x.reshape(*shared.shape[:2], -1, x.shape[-1]) @ shared).view(*x.shape[:3], -1)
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
            query = (query * scale).to(keys.dtype).unflatten(1, (len(keys), -1)).transpose(0, 1)
            scores = torch.cat([self._with_prompts(query, self._shared[layer, "key"].mT), query @ keys.mT], -1)
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
            if soft_cap is not None:
                scores.div_(soft_cap).tanh_().mul_(soft_cap)
            longest = self._padding.shape[-1]
            scores[..., :longest].masked_fill_(self._padding, -torch.inf)
            if window is not None:
                scores[..., :-window] = -torch.inf
            weights = probabilities(scores, sinks).to(values.dtype)
            output = self._with_prompts(weights[..., :longest], self._shared[layer, "value"])
            output += weights[..., longest:] @ values
        return output.transpose(0, 1).flatten(1, 2).to(value.dtype)


class RowDecoder:
    """For models that cannot share: every row goes through the model whole, for every token."""

    def __init__(self, policy: LanguagePolicy, prompts: Rollouts, n: int) -> None:
        self._policy, self._n = policy, n
        self._prompts = prompts.column("prompt")
        self._rows = [prompt for prompt in self._prompts for _ in range(n)]

    def start(self) -> Tensor:
        return self._logits(self._prompts)

    def advance(self, kept: np.ndarray, tokens: np.ndarray) -> Tensor:
        self._rows = [np.append(self._rows[row], token) for row, token in zip(kept, tokens, strict=True)]
        return self._logits(self._rows)

    def _logits(self, rows: Sequence[np.ndarray]) -> Tensor:
        policy = self._policy
        with policy.autocast():
            return torch.stack([policy.model(policy.send(row)[None], use_cache=False).logits[0, -1] for row in rows])
