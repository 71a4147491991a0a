"""A transformers vision-language model as a robot policy. R rows of K action tokens."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from sapwood.kernels.head import Head
from sapwood.kernels.upload import upload
from sapwood.models.media import PER_TOKEN
from sapwood.models.prefix import Prefix
from sapwood.plan import Pass, RangeMask
from sapwood.policies.actions import ActionTokens
from sapwood.policies.base import Features
from sapwood.policies.language import LanguagePolicy
from sapwood.policies.memory import prefill_tokens
from sapwood.robots.drawing import Draw, check_action_ids, draw_chunks, responses
from sapwood.rollouts import Rollouts

STATE_FILE = "state_projection.safetensors"


class VisionPolicy(LanguagePolicy):
    """With autoregressive decoding, a language policy whose responses are actions: calls that see the same share."""

    def __init__(self, model: Any, actions: ActionTokens, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.actions = actions
        if actions.ids.stop > self.traits.head.vocabulary:
            raise ValueError(
                f"The action ids end at {actions.ids[-1]}, outside the vocabulary of {self.traits.head.vocabulary}."
            )

    def end_tokens(self) -> list[int]:
        return []  # an action has a fixed number of tokens

    def export(self, folder: Path, weights: dict[str, Tensor], merge: bool = False) -> None:
        super().export(folder, weights, merge)
        self.actions.save(folder)


class ChunkPolicy(VisionPolicy):
    """Parallel decoding, laid out as in OpenVLA-OFT.

    A row is its prompt, with the state's token after the last image, then a zero embedding for each action token,
    then a stop token. All of them see each other, so rows share nothing and are packed end to end. Each action token
    is read from the position before its own, through the head's action rows alone.
    """

    def __init__(self, model: Any, actions: ActionTokens, *, layout: str, **settings: Any) -> None:
        if layout == "tree":
            raise ValueError("With parallel decoding attention is bidirectional, so there is no 'tree'. Use 'packed'.")
        # The load-time checks compare causal passes, which only a plain language policy makes.
        causal = LanguagePolicy(model, layout="packed", **settings)
        if causal.media.tokens and not causal.media.shares:
            raise ValueError(
                f"The images of {type(model).__name__} cannot be packed, which parallel decoding needs. Use "
                "decoding='autoregressive', or wrap the model in a module that lays out its own inputs."
            )
        if not causal.end_tokens():
            raise ValueError("Parallel decoding ends each row with a stop token. Set the model's `eos_token_id`.")
        super().__init__(model, actions, layout="packed", traits=causal.traits, **settings)
        self.layout, self.layout_reason = "rows" if layout == "rows" else "packed", "its attention is bidirectional"
        self._stop = causal.end_tokens()[0]
        self._blank = min(set(range(4)) - set(self.media.tokens.values()))  # any id that is no placeholder
        self.state_projection = (
            None if actions.state_dim is None else _projection(model, actions.state_dim, self.device)
        )

    def check(self, batch: Rollouts) -> None:
        check_action_ids(batch, self.actions)
        self._check_inputs(batch)

    def _check_inputs(self, batch: Rollouts) -> None:
        size = self.actions.state_dim
        for index, media in enumerate(batch.column("media", {})):
            shape = list(media["proprio"].shape) if "proprio" in media else None
            if shape != (size and [1, size]):
                found = f"`proprio` of shape {shape}" if shape else "no `proprio`"
                raise ValueError(
                    f"Row {index}: `media` has {found}, but the policy's `state_dim` is {size}. "
                    "Pass `ActionTokens(state_dim=P)` and a state of shape [1, P], or neither."
                )
        super().check(self._laid_out(batch))

    def plan(self, batch: Rollouts, rows: np.ndarray, max_tokens: int, hold: bool) -> Sequence[Pass]:
        laid = self._laid_out(batch)
        starts = np.array([len(prompt) for prompt in laid.column("prompt")], dtype=np.int64)
        parts: list[list[int]] = []
        room = 0
        for row, size in zip(rows.tolist(), (starts + laid.lengths)[rows].tolist(), strict=True):
            if size > room:
                parts.append([])
                room = 0 if self.layout == "rows" else max_tokens
            parts[-1].append(row)
            room -= size
        return [_packed(laid, np.array(part), starts) for part in parts]

    def features(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Features:
        features, ids = super().features(work, batch, None), self.actions.ids
        logits = None if features.logits is None else features.logits[:, ids.start : ids.stop]
        return replace(features, logits=logits, first_id=ids.start)

    def head(self) -> Head:
        head, own = super().head(), slice(self.actions.ids.start, self.actions.ids.stop)
        if head.weight is None:
            return head
        bias = head.shaping.bias
        return Head(head.weight[own], replace(head.shaping, bias=None if bias is None else bias[own]), head.dtype)

    def inputs(self, work: Pass, batch: Rollouts) -> dict[str, Any]:
        laid = self._laid_out(batch)
        inputs = super().inputs(work, laid)
        if "input_ids" in inputs:
            inputs["inputs_embeds"] = self.model.get_input_embeddings()(inputs.pop("input_ids"))
        rows, owner = np.unique(work.owner, return_inverse=True)
        after = work.depth - np.array([len(prompt) for prompt in laid[rows].column("prompt")])[owner]
        is_action = (after >= 0) & (after < batch.lengths[work.owner])
        embeddings = inputs["inputs_embeds"].masked_fill(self.send(is_action)[:, None], 0)
        if self.state_projection is not None:
            slots = np.array([self._state_slot(prompt) for prompt in batch[rows].column("prompt")])
            places = np.flatnonzero(work.depth == slots[owner])
            states = torch.cat([media["proprio"] for media in batch[rows].column("media")])
            states = upload(states, embeddings.device)[self.send(owner[places])]
            tokens = self.state_projection(states.to(self.state_projection.weight.dtype))
            embeddings = embeddings.index_copy(1, self.send(places), tokens.to(embeddings.dtype)[None])
        return inputs | {"inputs_embeds": embeddings}

    def sample_responses(self, batch: Rollouts, *, n: int, max_new_tokens: int, draw: Draw) -> list[dict[str, Any]]:
        batch = batch.with_columns(response=[[self._blank] * max_new_tokens] * len(batch))
        self._check_inputs(batch)
        rows = []
        for work in self.plan(batch, np.arange(len(batch)), prefill_tokens(self), hold=False):
            with self.autocast():
                features = self.features(work, batch, None)
            states = features.hidden if features.logits is None else features.logits
            logits = features.head.logits(states[self.send(features.sources)]).unflatten(0, (len(work.rows), -1))
            rows += responses(*draw_chunks(logits, (work.rows[:, None] * n + np.arange(n)).ravel(), draw, self.actions))
        return rows

    def export(self, folder: Path, weights: dict[str, Tensor], merge: bool = False) -> None:
        super().export(folder, weights, merge)
        if self.state_projection is not None:
            save_file({name: weights[f"state_projection.{name}"] for name in ("weight", "bias")}, folder / STATE_FILE)

    def _state_slot(self, prompt: np.ndarray) -> int:
        """After the last placeholder, or else after the first token."""
        return int(np.flatnonzero(np.isin(prompt, list(self.media.tokens.values()))).max(initial=0)) + 1

    def _laid_out(self, batch: Rollouts) -> Rollouts:
        """The batch as the model reads it, with blanks where `inputs` puts other embeddings. It scores the same."""
        known = _LAID_OUT.setdefault(batch, {})
        if (key := (self._stop, self.actions.state_dim, *self.media.tokens.values())) not in known:
            rows = []
            for prompt, media, mask in zip(
                batch.column("prompt"), batch.column("media", {}), batch.split(batch.mask), strict=True
            ):
                if self.state_projection is not None:
                    prompt = np.insert(prompt, self._state_slot(prompt), self._blank)
                    media = {name: x for name, x in media.items() if name not in ("proprio", *PER_TOKEN)}
                response = np.append(np.full(len(mask), self._blank), self._stop)
                rows.append({"prompt": prompt, "response": response, "mask": np.append(mask, False), "media": media})
            known[key] = Rollouts.from_rows(rows)
        return known[key]


_LAID_OUT: WeakKeyDictionary[Rollouts, dict[tuple[int | None, ...], Rollouts]] = WeakKeyDictionary()


def _packed(laid: Rollouts, rows: np.ndarray, prompt_lengths: np.ndarray) -> Pass:
    own = laid[rows]
    sizes = prompt_lengths[rows] + own.lengths
    firsts = np.cumsum(sizes) - sizes
    start = np.repeat(firsts, sizes)
    depth = np.arange(len(start)) - start
    ends = np.cumsum(laid.scored_counts)[rows]
    return Pass(
        ids=np.concatenate(
            [ids for row in zip(own.column("prompt"), own.column("response"), strict=True) for ids in row]
        ),
        depth=depth,
        owner=np.repeat(rows, sizes),
        mask=RangeMask(start, np.repeat(firsts + sizes, sizes), depth),
        rows=rows,
        scored=np.arange(len(own.scored_rows)) + (ends - np.cumsum(own.scored_counts))[own.scored_rows],
        sources=(firsts + prompt_lengths[rows] - 1)[own.scored_rows] + own.scored_positions,
    )


def _projection(model: Any, size: int, device: torch.device) -> nn.Linear:
    """It starts the same on every rank, and learns unless the whole model is frozen."""
    embedding = model.get_input_embeddings().weight
    layer = nn.utils.skip_init(
        nn.Linear, size, embedding.shape[1], dtype=torch.promote_types(embedding.dtype, torch.float32)
    )
    nn.init.normal_(layer.weight, std=0.02, generator=torch.Generator().manual_seed(0))
    nn.init.zeros_(layer.bias)
    return layer.to(device).requires_grad_(any(p.requires_grad for p in model.parameters()))
