"""A causal transformers model, with or without a vision tower, as a policy."""

import copy
import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor, nn

from sapwood.kernels.head import Head
from sapwood.models.adapters import has_adapter, merged, save_adapter
from sapwood.models.attention import IMPLEMENTATION, Attend, TreeAttend
from sapwood.models.examination import examine
from sapwood.models.fused import FusedLayers
from sapwood.models.heads import fused_head, head_input, hooks_act
from sapwood.models.layouts import check_layout, choose_layout
from sapwood.models.media import MediaReader, blaming, media_kinds
from sapwood.models.prefix import Prefix
from sapwood.models.swaps import replaced
from sapwood.models.traits import HeadForm, Traits
from sapwood.plan import Pass, plan_passes
from sapwood.policies.base import Features, Policy
from sapwood.rollouts import Rollouts

VALUE_HEAD_FILE = "value_head.safetensors"
# A checkpoint's configuration may ask for outputs that cost memory, or for a tuple.
_OUTPUTS = {"output_router_logits": False, "output_attentions": False, "return_dict": True}
_CACHE_NAMES = {"cache", "past_key_values", "cache_params"}  # by the model and the version of transformers


@dataclass(frozen=True)
class Output:
    """Of one forward call over N tokens, some of which are read."""

    hidden: Tensor  # [N, D] the head's input, right where it is read
    logits: Tensor | None  # [read, V] the model's own, if the head is not fused
    cache: dict[str, Any]  # the model's own, as an argument for the next call


class LanguagePolicy(Policy):
    """`traits`, from another copy of the same model, spares this one the load-time checks."""

    def __init__(self, model: Any, *, layout: str, traits: Traits | None = None, **settings: Any) -> None:
        check_layout(layout)
        super().__init__(model, layout=layout, **settings)
        config = model.config.get_text_config()
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self.longest_row = _learned_positions(model)
        self.media = MediaReader(model)
        self.fused = FusedLayers(model)
        self._own_attention: list[tuple[Any, str]] = []
        ropes = (module for module in model.modules() if "original_max_seq_len" in vars(module))
        self._dynamic_ropes = [rope for rope in ropes if "dynamic" in str(vars(rope).get("rope_type"))]
        self.traits: Traits = traits or examine(self, sharing=layout != "rows")
        self.layout, self.layout_reason = choose_layout(model, layout, self.traits.obstacle)
        if getattr(config, "output_router_logits", False):
            logging.getLogger("sapwood").warning(
                "The model's configuration sets `output_router_logits`, but sapwood never adds a balancing loss."
            )

    @property
    def shares_media(self) -> bool:
        return self.media.shares

    def check(self, batch: Rollouts) -> None:
        if self.model.get_input_embeddings().weight.shape[0] != self.vocabulary:
            raise ValueError("The model's vocabulary was resized after `load_policy`. Resize it first.")
        if (head := self.traits.head).path == "fused" and hooks_act(self.model.get_output_embeddings()):
            self.traits = replace(self.traits, head=HeadForm("own", head.vocabulary, head.width))
        self.media.check(batch)
        # Some models' placeholders lie beyond their embeddings.
        beyond = [token for token in self.media.tokens.values() if token >= self.vocabulary]
        rows = zip(batch.column("prompt"), batch.column("response"), batch.split(batch.mask), strict=True)
        for index, (prompt, response, mask) in enumerate(rows):
            for name, ids, size in (
                ("prompt", prompt[~np.isin(prompt, beyond)] if beyond else prompt, self.vocabulary),
                ("response", response, self.vocabulary),
                ("response", response[mask], self.traits.head.vocabulary),
            ):
                if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                    bad = ids[(ids < 0) | (ids >= size)][0]
                    raise ValueError(f"Row {index}: `{name}` holds token {bad}, outside the vocabulary of {size}.")
            if self.longest_row is not None and len(prompt) + len(response) > self.longest_row:
                raise ValueError(
                    f"Row {index}: `prompt` and `response` have {len(prompt) + len(response)} tokens, but the model "
                    f"has only {self.longest_row} positions."
                )

    def plan(self, batch: Rollouts, rows: np.ndarray, max_tokens: int, hold: bool) -> Sequence[Pass]:
        kinds, in_rows = media_kinds(batch), self.layout == "rows"
        alone = kinds[rows] > 0 if in_rows or not self.media.shares else np.zeros(len(rows), bool)
        if in_rows and not self.traits.side_by_side:
            max_tokens = 1
        hold = hold and self.traits.holds and self.traits.head.path == "fused"
        passes = plan_passes(batch, rows[~alone], self.layout, max_tokens, hold=hold, kinds=kinds)
        return [*passes, *plan_passes(batch, rows[alone], "rows", 1)] if alone.any() else passes

    def features(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Features:
        if prefix is not None and not len(work.ids):
            return Features(prefix["hidden"], work.sources, self.head())
        read = work.read()
        output = self.compute(work, batch, None if work.mask is None else TreeAttend(work.mask, prefix), read)
        if output.logits is not None:
            return Features(output.hidden[self.send(read)], np.searchsorted(read, work.sources), Head(), output.logits)
        hidden = output.hidden if prefix is None else prefix.extend("hidden", output.hidden)
        return Features(hidden, work.sources, self.head())

    def hold(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Prefix:
        assert work.mask is not None
        attend = TreeAttend(work.mask, prefix, record=True)
        with self.autocast():
            hidden = self.compute(work, batch, attend, work.read()).hidden
        return Prefix(attend.take_states() | {"hidden": hidden}, prefix)

    def head(self) -> Head:
        if self.traits.head.path != "fused":
            return Head()
        return self.fused.head(fused_head(self.model.get_output_embeddings(), self.traits.head, self.compute_dtype))

    def logits(self, output: Output, read: np.ndarray, head: Head | None = None) -> Tensor:
        """[read, V] without gradient."""
        return (head or self.head()).logits(output.hidden[self.send(read)] if output.logits is None else output.logits)

    def compute(self, work: Pass, batch: Rollouts, attend: Attend | None, read: np.ndarray) -> Output:
        """One pass's tokens through the model."""
        takes_media = work.mask is None and media_kinds(batch)[work.rows].any()
        with blaming(work.rows[0]) if takes_media else nullcontext():
            return self.run(self.inputs(work, batch), attend, read)

    def inputs(self, work: Pass, batch: Rollouts) -> dict[str, Any]:
        if work.mask is not None:
            return self.media.tree_inputs(work, batch)
        first = batch[work.rows[:1]]
        ids = work.ids.reshape(len(work.rows), -1)
        return self.media.row_inputs(ids, len(first.column("prompt")[0]), first.column("media")[0])

    def run(
        self, inputs: dict[str, Any], attend: Attend | None, read: np.ndarray, implementation: str = IMPLEMENTATION
    ) -> Output:
        """The model's whole forward call, but for its output layer. With no `attend`, its own attention runs."""
        path, layer, places = self.traits.head.path, self.model.get_output_embeddings(), self.send(read)
        seen: list[Tensor] = []

        def intercept(hidden: Tensor) -> Tensor:
            seen.append(hidden.flatten(0, -2))
            if path == "fused":
                return hidden.new_zeros(*hidden.shape[:-2], 0, layer.out_features)
            return own_forward(seen[0][places][None])

        # This outlasts the call, for activation checkpointing's way back. `running` undoes it.
        for config, own in self._own_attention:
            vars(config)["_attn_implementation_internal"] = own if attend is None else implementation
        with ExitStack() as stack:
            arguments = {"use_cache": False} | stack.enter_context(self.media.feeding(inputs))
            if path != "whole":
                own_forward = layer.forward
                stack.enter_context(replaced(layer, "forward", intercept))
            if attend is not None:
                arguments["sapwood_attend"] = attend
                stack.enter_context(self.fused.reading(places) if self.traits.fused else nullcontext())
            for rope in self._dynamic_ropes:
                _forget_lengths(rope, stack)
            result = self.model(**arguments)
        cache = {name: result[name] for name in _CACHE_NAMES & result.keys() if arguments["use_cache"]}
        if path == "whole":
            logits = result.logits.flatten(0, -2)
            return Output(logits, logits[places], cache)
        if path == "own":
            return Output(seen[0], result.logits[0], cache)
        return Output(head_input(layer, seen[0]), None, cache)

    def text_configs(self) -> list[Any]:
        """The configurations that the model's parts read, but for the vision tower's."""

        def configs(modules: Iterable[nn.Module]) -> dict[int, Any]:
            found = (vars(module).get("config") for module in modules)
            return {id(config): config for config in found if hasattr(config, "_attn_implementation")}

        visual = configs(self.vision_modules())
        return [config for key, config in configs(self.model.modules()).items() if key not in visual]

    def end_tokens(self) -> list[int]:
        """The tokens that end a response. Nothing else is ever taken from a checkpoint's generation settings."""
        sources = self.tokenizer, self.model.config.get_text_config(), getattr(self.model, "generation_config", None)
        given = (getattr(source, "eos_token_id", None) for source in sources)
        return [int(token) for tokens in given if tokens is not None for token in np.atleast_1d(tokens)]

    def _set_up(self, stack: ExitStack) -> None:
        configs = self.text_configs()
        stack.enter_context(replaced(self, "_own_attention", [(c, c._attn_implementation) for c in configs]))
        for config, own in self._own_attention:
            stack.enter_context(replaced(config, "_attn_implementation_internal", own))
            for name, value in _OUTPUTS.items():
                for stored in {name, f"_{name}"} & vars(config).keys():
                    stack.enter_context(replaced(config, stored, value))
        if hasattr(self.model.base_model, "rope_deltas"):
            stack.enter_context(replaced(self.model.base_model, "rope_deltas", None))
        if self.traits.fused:
            self.fused.in_place = self.sharding is None
            stack.enter_context(self.fused.installed(self.activation_checkpointing))

    def export(self, folder: Path, weights: dict[str, Tensor], merge: bool = False) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}

        if not has_adapter(self.model):
            self.model.save_pretrained(folder, state_dict=part("model."))
            if self.model.dtype.itemsize < 4 and any(weight.requires_grad for weight in self.model.parameters()):
                # transformers goes by the first weight. If that is frozen, it would load what was learned rounded.
                config = copy.deepcopy(self.model.config)
                for one in (config, *(getattr(config, name) for name in config.sub_configs)):
                    if one is not None:
                        one.dtype = "float32"
                config.save_pretrained(folder)
        elif merge:
            merged(self.model, part("model.")).save_pretrained(folder)
        else:
            save_adapter(self.model, part("model."), folder)
        for companion in (self.tokenizer, self.processor):
            if companion is not None:
                companion.save_pretrained(folder)
        if self.value_head is not None:
            save_file(part("value_head."), folder / VALUE_HEAD_FILE)


def _learned_positions(model: Any) -> int | None:
    """The length of the model's table of positions, if it has one. Some keep two spare entries in it."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    tables = (module for name, module in model.named_modules() if "pos" in name or name.endswith("wpe"))
    sizes = {table.num_embeddings for table in tables if isinstance(table, nn.Embedding)}
    return limit if limit and not hasattr(config, "rope_parameters") and sizes & {limit, limit + 2} else None


def _forget_lengths(rope: nn.Module, stack: ExitStack) -> None:
    """Dynamic RoPE keeps the frequencies of the longest row so far, and would give them to shorter ones."""
    stack.enter_context(replaced(rope, "_buffers", dict(rope._buffers)))
    kinds = vars(rope)["rope_type"]
    for prefix in [""] if isinstance(kinds, str) else [f"{layer_type}_" for layer_type in kinds]:
        original = getattr(rope, f"{prefix}original_inv_freq")
        rope._buffers[f"{prefix}inv_freq"] = original
        stack.enter_context(replaced(rope, f"{prefix}max_seq_len_cached", rope.original_max_seq_len))
