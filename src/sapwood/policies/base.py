"""What every policy has in common: from a pass's features to scores, and to the loss's gradient."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sapwood.distributed.access import copied, sharding_of
from sapwood.kernels.head import Head, Scores, Targets, head_loss, head_scores
from sapwood.kernels.upload import upload
from sapwood.models.prefix import Prefix
from sapwood.models.swaps import replaced
from sapwood.parallel.deferred import due_dtype, frozen_copy
from sapwood.plan import Pass
from sapwood.rollouts import Rollouts

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Features:
    """The model's work on one pass, up to its head."""

    hidden: Tensor  # [M, D]; a LoRA on the head adds columns
    sources: np.ndarray  # [P] the row of `hidden` that predicts each of the pass's scored tokens
    head: Head
    logits: Tensor | None = None  # [M, V] what a head with no weight reads instead of `hidden`
    first_id: int = 0  # the token that the head's first logit stands for


@dataclass(frozen=True)
class Request:
    """What the learner wants from the passes over one batch."""

    batch: Rollouts
    ids: np.ndarray  # [N] the batch's scored tokens
    temperature: np.ndarray  # [N]
    outputs: Collection[str]  # of `log_probs`, `entropy`, `sum_pi_squared` and `new_values`
    loss: Callable[[np.ndarray, Mapping[str, Tensor]], Tensor] | None = None  # of the scored tokens at some places
    whole_rows: bool = False  # whether `loss` must see all of a row's tokens at once

    @classmethod
    def over(cls, batch: Rollouts, outputs: Collection[str], **settings: Any) -> Request:
        ids = np.concatenate([np.zeros(0, np.int64), *batch.column("response")])[batch.mask]
        temperature = np.array(batch.column("temperature", 1.0))[batch.scored_rows]
        return cls(batch, ids, temperature, outputs, **settings)


def vision_tower(model: Any) -> nn.Module | None:
    tower = model.get_encoder(modality="image") if hasattr(model, "get_encoder") else model
    return tower if isinstance(tower, nn.Module) and tower not in (model, getattr(model, "base_model", None)) else None


class Policy(nn.Module):
    """A model, with its precision and layout. `load_policy` makes one."""

    def __init__(
        self,
        model: Any,
        *,
        layout: str,
        precision: str,
        tokenizer: Any = None,
        processor: Any = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.layout = layout
        self.layout_reason = "it suits this kind of policy"
        self.precision = precision
        self.tokenizer = tokenizer
        self.processor = processor
        self.activation_checkpointing = activation_checkpointing
        self.value_head: nn.Linear | None = None

    def check(self, batch: Rollouts) -> None:
        """Raises ValueError, naming the row, if the model cannot take the batch."""
        raise NotImplementedError

    def plan(self, batch: Rollouts, rows: np.ndarray, max_tokens: int, hold: bool) -> Sequence[Pass]:
        """Passes that score these rows. Only with `hold` may a pass have children."""
        raise NotImplementedError

    def features(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Features:
        raise NotImplementedError

    def hold(self, work: Pass, batch: Rollouts, prefix: Prefix | None) -> Prefix:
        """Computes a pass that has children."""
        raise NotImplementedError

    def export(self, folder: Path, weights: dict[str, Tensor], merge: bool = False) -> None:
        """Writes a folder that `load_policy` reads. `weights` is this module's whole `state_dict`.

        A model with an adapter gives that alone, unless it is to `merge` it into the weights.
        """
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        # Offloaded weights lie on the host between passes.
        return sharding.device if (sharding := sharding_of(self)) else next(self.parameters()).device

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype of matrix products, or None if they run in the weights' own."""
        return None if self.precision == "fp32" else DTYPES[self.precision]

    def trainable(self) -> list[tuple[str, nn.Parameter]]:
        """The weights that learn, under the model's own names. A tied weight stands once."""
        return [(name.removeprefix("model."), p) for name, p in self.named_parameters() if p.requires_grad]

    def reference(self) -> Self:
        """A frozen copy of the policy as it is now. Frozen weights, such as the base under a LoRA, are shared."""
        kept: dict[int, Any] = {id(part): part for part in (self.tokenizer, self.processor)}
        # Autocast would round these for every product, so rounding them once changes no result.
        products = (module for block in self.blocks() for module in block.modules() if type(module) is nn.Linear)
        rounded = {id(module.weight) for module in products if due_dtype(module.weight) == torch.float32}
        for weight in self.parameters():
            dtype = self.compute_dtype if id(weight) in rounded else None
            if weight.requires_grad:
                kept[id(weight)] = frozen_copy(weight, dtype or due_dtype(weight))
            else:
                kept[id(weight)] = weight
        return copied(self, lambda: copy.deepcopy(self, kept))

    def blocks(self, vision: bool = True) -> list[nn.Module]:
        """The repeated layers: the units of activation checkpointing and of sharding.

        Those of a `vision` tower run as often as a pass has images, and the others exactly once.
        """
        names = {name for module in self.model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
        names.add("GradientCheckpointingLayer")
        blocks, covered = [], set() if vision else set(self.vision_modules())
        for layers in self.model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                if layer not in covered and any(kind.__name__ in names for kind in type(layer).__mro__):
                    blocks.append(layer)
                    covered.update(layer.modules())
        return blocks

    def vision_modules(self) -> list[nn.Module]:
        tower = vision_tower(self.model)
        return [] if tower is None else list(tower.modules())

    def autocast(self) -> torch.autocast:
        # Its cache would add up the gradients of a weight's copy in half precision.
        return torch.autocast(self.device.type, self.compute_dtype, self.precision != "fp32", cache_enabled=False)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Sets the model up for sapwood's passes, backward ones included, and leaves it as it was found."""
        with ExitStack() as stack:
            # A caller's autocast would reach the head and the backward pass, which choose their own dtypes.
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            for module in self.model.modules():
                if module.training:  # dropout would make the sampler, the old and the new policy all differ
                    stack.enter_context(replaced(module, "training", False))
            self._set_up(stack)
            for block in self.blocks() if self.activation_checkpointing and torch.is_grad_enabled() else ():
                stack.enter_context(replaced(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
            yield

    def _set_up(self, stack: ExitStack) -> None:
        """A subclass's part of `running`."""

    def forward(self, work: Pass, request: Request, prefix: Prefix | None = None) -> tuple[Tensor | None, Scores]:
        """One pass, inside `running`: its part of the loss, if one is asked for, and its [P] outputs, detached."""
        with self.autocast():
            features = self.features(work, request.batch, prefix)
        outputs = {}
        if "new_values" in request.outputs and self.value_head is not None:
            states = features.hidden[self.send(features.sources), : self.value_head.in_features]
            outputs["new_values"] = self.value_head(states.to(self.value_head.weight.dtype))[:, 0]
        loss = None
        if set(request.outputs) - {"new_values"}:
            loss, scores = self._through_head(features, work.scored, request, outputs.get("new_values"))
            outputs |= scores
        if loss is None and request.loss is not None:
            loss = request.loss(work.scored, outputs)
        return loss, {name: output.detach() for name, output in outputs.items()}

    def _through_head(
        self, features: Features, scored: np.ndarray, request: Request, values: Tensor | None
    ) -> tuple[Tensor | None, Scores]:
        # The head computes each distinct (position, temperature) once, and takes its targets in that order.
        temperature = request.temperature[scored]
        order = np.lexsort((temperature, features.sources))
        sources, temperature = features.sources[order], temperature[order]
        is_new = np.append(True, (sources[1:] != sources[:-1]) | (temperature[1:] != temperature[:-1]))
        targets = Targets(is_new.cumsum() - 1, request.ids[scored[order]] - features.first_id, temperature[is_new])
        states = features.hidden if features.logits is None else features.logits
        states = states.index_select(0, self.send(sources[is_new]))

        loss, objective = None, request.loss
        if objective is None or request.whole_rows:
            scores = head_scores(states, features.head, targets, request.outputs)
        else:
            values = None if values is None else values[self.send(order)]
            leaf = None if values is None else values.detach().requires_grad_()

            def chunk_loss(part: slice, scores: Scores) -> Tensor:
                return objective(scored[order[part]], scores if leaf is None else scores | {"new_values": leaf[part]})

            loss, scores = head_loss(states, features.head, targets, request.outputs, chunk_loss)
            if values is not None and leaf is not None and leaf.grad is not None:
                loss = loss + ((values - leaf.detach()) * leaf.grad).sum()
        back = self.send(order.argsort())
        return loss, {name: score[back] for name, score in scores.items()}

    def send(self, array: np.ndarray) -> Tensor:
        """To the model's device, without waiting for it."""
        return upload(array, self.device)
