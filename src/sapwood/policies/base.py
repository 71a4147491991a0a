"""What every policy has in common: from a pass's features to scores, and to the loss's gradient."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sapwood.distributed.access import copied, sharding_of
from sapwood.kernels.head import Scores
from sapwood.kernels.upload import upload
from sapwood.models.adapters import has_adapter
from sapwood.models.features import Features
from sapwood.models.prefix import Prefix
from sapwood.models.swaps import Swaps, locked, replaced, swapping
from sapwood.parallel.deferred import due_dtype, frozen_copy
from sapwood.plan import Pass
from sapwood.policies.actions import ActionTokens
from sapwood.policies.scoring import Request, score_pass
from sapwood.rollouts import Rollouts

if TYPE_CHECKING:
    from sapwood.parallel.sharding import Sharding  # FSDP2 takes a second to import

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def vision_tower(model: Any) -> nn.Module | None:
    tower = model.get_encoder(modality="image") if hasattr(model, "get_encoder") else model
    return tower if isinstance(tower, nn.Module) and tower not in (model, getattr(model, "base_model", None)) else None


class Policy(nn.Module):
    """A model, with its precision and layout. `load_policy` makes one."""

    #: How its weights are spread over the ranks, once a learner has done that.
    sharding: Sharding | None = None
    #: What a robot policy's tokens stand for. None for a language policy.
    actions: ActionTokens | None = None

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
    def shares_media(self) -> bool:
        """Whether rows with media can share tokens."""
        return False

    @property
    def has_adapter(self) -> bool:
        return any(map(has_adapter, self.model.modules()))

    def locked(self) -> AbstractContextManager[None]:
        """Keeps other threads from the model for the block."""
        return locked(self.model)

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
    def running(self) -> Iterator[Swaps]:
        """Sets the model up for sapwood's passes, backward ones included, and leaves it as it was found."""
        with swapping(self.model) as swaps, ExitStack() as stack:
            # A caller's autocast would reach the head and the backward pass, which choose their own dtypes.
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            for module in self.model.modules():
                if module.training:  # dropout would make the sampler, the old and the new policy all differ
                    stack.enter_context(replaced(module, "training", False))
            self._set_up(stack)
            for block in self.blocks() if self.activation_checkpointing and torch.is_grad_enabled() else ():
                stack.enter_context(replaced(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
            yield swaps

    def _set_up(self, stack: ExitStack) -> None:
        """A subclass's part of `running`."""

    def forward(self, work: Pass, request: Request, prefix: Prefix | None = None) -> tuple[Tensor | None, Scores]:
        """One pass, inside `running`: its part of the loss, if one is asked for, and its [P] outputs, detached."""
        with self.autocast():
            features = self.features(work, request.batch, prefix)
        return score_pass(features, work, request, self.value_head)

    def send(self, array: np.ndarray) -> Tensor:
        """To the model's device, without waiting for it."""
        return upload(array, self.device)


def require_policy(thing: object, caller: str) -> None:
    if not isinstance(thing, Policy):
        raise ValueError(f"{caller} takes a policy, not a {type(thing).__name__}. Make one with `load_policy`.")
