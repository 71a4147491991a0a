"""Continuing prompts through the model's own attention and cache, for models that cannot share."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.head import Head
from sapwood.models.layouts import rope_by_length, rope_switch

if TYPE_CHECKING:
    from sapwood.policies.language import LanguagePolicy


class Continuation:
    """Some text prompts, padded on the left, or one prompt with its media. Use it inside `policy.running()`."""

    def __init__(
        self, policy: LanguagePolicy, prompts: Sequence[np.ndarray], media: Mapping[str, Tensor] | None, head: Head
    ) -> None:
        self._policy, self._media, self._head = policy, media, head
        self._start = max(map(len, prompts))
        self._padding = np.array([self._start - len(prompt) for prompt in prompts])
        self._ids = np.stack([np.pad(prompt, (self._start - len(prompt), 0), "edge") for prompt in prompts])
        self._is_padded = bool(self._padding.any())
        self._takes_positions = "position_ids" in inspect.signature(policy.model.forward).parameters
        self._uses_cache, self._switch = policy.traits.cache != "none", rope_switch(policy.model)
        self._cache: dict[str, Any] = {}
        self._offsets = None

    def start(self) -> Tensor:
        """[prompts, V] the logits that follow each prompt."""
        return self._step(0)

    def advance(self, parents: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Each new row is one of the present ones, its parent, and a token. Returns the logits that follow."""
        if not np.array_equal(parents, np.arange(len(self._ids))):
            for cache in self._cache.values():
                cache.reorder_cache(self._policy.send(parents))
        self._ids, self._padding = np.column_stack([self._ids[parents], tokens]), self._padding[parents]
        return self._step(self._ids.shape[1] - 1)

    def _step(self, first: int) -> Tensor:
        policy = self._policy
        if self._switch is not None and (past := self._ids.shape[1] - self._switch) > 0 and first:
            # The cached keys were made with other angles. LongRoPE switches once, and dynamic RoPE at every token.
            if self._media is not None or "dynamic" in str(rope_by_length(policy.model)):
                self._uses_cache = False
            elif past == 1:
                first, self._cache = 0, {}
        if not self._uses_cache:
            alone = self._media is not None or not policy.traits.side_by_side
            parts = self._ids[:, None] if alone else [self._ids]
            return torch.cat([self._run(policy.media.row_inputs(ids, self._start, self._media)) for ids in parts])
        inputs = policy.media.row_inputs(self._ids[:, first:], self._start, None if first else self._media)
        if self._is_padded:
            positions = np.arange(self._ids.shape[1]) - self._padding[:, None]
            inputs["attention_mask"] = policy.send(positions >= 0).long()
            if self._takes_positions:
                inputs["position_ids"] = policy.send(positions[:, first:].clip(0))
        # Models with multi-axis positions remember how far the last prompt's images moved them.
        memory = vars(policy.model.base_model) if hasattr(policy.model.base_model, "rope_deltas") else {}
        memory["rope_deltas"] = self._offsets
        logits = self._run(inputs | self._cache | {"use_cache": True})
        self._offsets = memory["rope_deltas"]
        return logits

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        rows, length = inputs["input_ids"].shape
        read = np.arange(1, rows + 1) * length - 1
        with self._policy.autocast():
            output = self._policy.run(inputs, None, read)
        self._cache = output.cache if inputs.get("use_cache") else {}
        return self._policy.logits(output, read, self._head)
