"""A causal transformers model as a policy."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from sapwood.kernels.head import Head
from sapwood.kernels.softmax import Shaping
from sapwood.plan import Pass, plan_passes
from sapwood.policies.attention import IMPLEMENTATION, Attend, TreeAttend
from sapwood.policies.base import Features, Policy
from sapwood.policies.fused import FusedLayers
from sapwood.policies.heads import head_form
from sapwood.policies.patching import replaced
from sapwood.policies.prefix import Prefix
from sapwood.rollouts import Rollouts

VALUE_HEAD_FILE = "value_head.safetensors"


class LanguagePolicy(Policy):
    def __init__(self, model: Any, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.head_form = head_form(model)
        self.fused = FusedLayers(model)

    def check(self, batch: Rollouts) -> None:
        inputs = self.model.get_input_embeddings().num_embeddings
        rows = zip(batch.column("prompt"), batch.column("response"), batch.split(batch.mask), strict=True)
        for index, (prompt, response, mask) in enumerate(rows):
            for name, ids, size in (
                ("prompt", prompt, inputs),
                ("response", response, inputs),
                ("response", response[mask], self.head_form.vocabulary),
            ):
                if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                    bad = ids[(ids < 0) | (ids >= size)][0]
                    raise ValueError(f"Row {index}: `{name}` holds token {bad}, outside the vocabulary of {size}.")
        if (has_media := batch.has("media")).any():
            raise ValueError(f"Row {has_media.argmax()} has `media`, but this model reads only text.")

    def plan(self, batch: Rollouts, rows: np.ndarray, max_tokens: int, hold: bool) -> list[Pass]:
        return plan_passes(batch, rows, self.layout, max_tokens, hold=hold and self.head_form.fusable)

    def features(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Features:
        attend = None if work.mask is None else TreeAttend(work.mask, prefix)
        if not self.head_form.fusable:
            read = work.read()
            hidden, logits = self.run(self._inputs(work), attend, read)
            return Features(hidden[self.send(read)], np.searchsorted(read, work.sources), Head(), logits)
        if prefix is not None and not len(work.ids):
            return Features(prefix["hidden"], work.sources, self.head())
        hidden, _ = self.run(self._inputs(work), attend, work.read())
        return Features(hidden if prefix is None else prefix.extend("hidden", hidden), work.sources, self.head())

    def hold(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Prefix:
        assert work.mask is not None
        attend = TreeAttend(work.mask, prefix, record=True)
        with self.autocast():
            hidden, _ = self.run(self._inputs(work), attend, work.read())
        return Prefix(attend.take_states() | {"hidden": hidden if prefix is None else prefix.extend("hidden", hidden)})

    def head(self) -> Head:
        if not self.head_form.fusable:
            return Head()
        layer, form = self.model.get_output_embeddings(), self.head_form
        weight, bias = layer.weight, layer.bias
        if form.vocabulary < len(weight):
            weight, bias = weight[: form.vocabulary], None if bias is None else bias[: form.vocabulary]
        return Head(weight, Shaping(bias, form.scale, form.soft_cap), self.compute_dtype)

    def run(self, inputs: dict[str, Any], attend: Attend | None, read: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """The model's whole forward call, but for its output layer.

        Returns that layer's [N, D] input, which is right at the positions to be `read`, and, if the head cannot be
        fused, the model's own logits at those positions.
        """
        layer, seen = self.model.get_output_embeddings(), []
        own_forward, places = layer.forward, self.send(read)

        def intercept(hidden: Tensor) -> Tensor:
            seen.append(hidden.flatten(0, -2))
            if self.head_form.fusable:
                return hidden.new_zeros(*hidden.shape[:-2], 0, layer.out_features)
            return own_forward(seen[0][places][None])

        extra = {} if attend is None else {"sapwood_attend": attend}
        with replaced(layer, "forward", intercept), self.fused.reading(places):
            logits = self.model(**inputs, **extra, use_cache=False).logits
        return seen[0], None if self.head_form.fusable else logits[0]

    def _inputs(self, work: Pass) -> dict[str, Any]:
        if work.mask is None:
            return {"input_ids": self.send(work.ids).view(len(work.rows), -1)}
        return {"input_ids": self.send(work.ids)[None], "position_ids": self.send(work.depth)[None]}

    def _set_up(self, stack: ExitStack) -> None:
        if self.layout != "rows":
            config = self.model.config.get_text_config()
            stack.enter_context(replaced(config, "_attn_implementation_internal", IMPLEMENTATION))
            stack.enter_context(self.fused.installed(self.compute_dtype, self.activation_checkpointing))

    def export(self, folder: Path, weights: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}

        self.model.save_pretrained(folder, state_dict=part("model."))
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        if self.value_head is not None:
            save_file(part("value_head."), folder / VALUE_HEAD_FILE)
