"""What a learner's checkpoint holds, and whether it fits the learner that loads it."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood.checkpoint import storage
from sapwood.distributed.access import local, sharding_of
from sapwood.distributed.ranks import agree, all_gather, rank, together
from sapwood.policies import Policy

# How an optimiser computes suits the machine that it runs on, and is no part of its state.
_IMPLEMENTATION = ("fused", "foreach", "capturable")


@dataclass(frozen=True)
class TrainingState:
    policy: Policy
    optimizer: Optimizer | None
    scheduler: LRScheduler | None

    def save(self, folder: Path, counters: dict[str, Any], extra: Mapping[str, Any] | None) -> None:
        """`counters` and `extra` are JSON."""
        agree(call="save", folder=folder.name)
        weights, base = self._weights()
        tensors: dict[str, Tensor] = {}
        device = self.policy.device
        random = all_gather(
            {"cpu": torch.get_rng_state()}
            | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})
        )
        trees = {
            "weights": weights,
            "gradients": {name: p.grad for name, p in self.policy.trainable() if p.grad is not None},
            "optimizer": self.optimizer and self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "random": random,
        }
        state = {"counters": counters, "kinds": self._kinds(), "base": self._fingerprints(base)}
        with together():
            state |= {name: _encode(tree, name, tensors) for name, tree in trees.items()}
            try:
                state["extra"] = json.loads(json.dumps(dict(extra or {})))
            except (TypeError, ValueError) as error:
                raise ValueError(f"`extra` must be a dict that JSON can hold: {error}.") from None
        storage.write(folder, tensors, state)

    def load(self, folder: Path) -> dict[str, Any]:
        """Returns the stored state. If the checkpoint is damaged or does not fit, nothing changes."""
        saved = storage.Checkpoint(folder)
        state, (weights, base) = saved.state, self._weights()
        shapes = _decode(state["weights"], lambda name: list(saved.describe(name)[0]))
        _compare(folder, "the shape of `{}`", shapes, {name: list(x.shape) for name, x in weights.items()})
        _compare(folder, "the checksum of the frozen weight `{}`", state["base"], self._fingerprints(base))
        if self.optimizer is not None:
            _compare(folder, "{}", state["kinds"], self._kinds())

        targets = {f"weights/{name}": x for name, x in weights.items()}

        def blank(name: str, parameter: Tensor | None = None) -> Tensor:
            shape, dtype = saved.describe(name)
            if parameter is None or not shape:
                targets[name] = torch.empty(shape, dtype=dtype)
            elif shape == parameter.shape:
                targets[name] = torch.empty_like(parameter, dtype=dtype)
            else:  # such as Adafactor's statistics of rows and columns
                targets[name] = parameter.new_zeros(shape, dtype=dtype)
            return targets[name]

        def like(parameter: Tensor) -> Callable[[str], Tensor]:
            return lambda name: blank(name, parameter)

        gradients = dict(state["gradients"]["dict"])
        for name, parameter in self.policy.trainable():
            parameter.grad = _decode(gradients.get(name), like(parameter))
        random = _decode(state["random"][rank() : rank() + 1], blank)
        if self.optimizer is not None:
            self.optimizer.state.clear()  # which makes room for the new
            stored, parameters = dict(state["optimizer"]["dict"]), self._optimized()
            moments = {at: _decode(tree, like(parameters[at])) for at, tree in stored["state"]["dict"]}
            groups = _decode(stored["param_groups"], blank)
        schedule = _decode(state["scheduler"], blank)
        saved.read(targets)

        if self.optimizer is not None:
            for group, own in zip(groups, self.optimizer.param_groups, strict=True):
                group |= {name: own[name] for name in _IMPLEMENTATION if name in own}
            self.optimizer.load_state_dict({"state": moments, "param_groups": groups})
        if self.scheduler is not None:
            self.scheduler.load_state_dict(schedule)
        for own in random:
            torch.set_rng_state(own["cpu"])
            if "cuda" in own and self.policy.device.type == "cuda":
                torch.cuda.set_rng_state(own["cuda"], self.policy.device)
        return state

    def _weights(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What is stored, and the frozen base under an adapter, which is not: it is hundreds of times as large."""
        kept = {id(x) for x in self.policy.state_dict(keep_vars=True).values()}
        named = dict(self.policy.named_parameters()) | {n: x for n, x in self.policy.named_buffers() if id(x) in kept}
        adapted = any(getattr(module, "peft_config", None) for module in self.policy.modules())
        base: dict[str, Tensor] = {n: p for n, p in self.policy.named_parameters() if adapted and not p.requires_grad}
        return {name: x.detach() for name, x in named.items() if name not in base}, base

    def _fingerprints(self, weights: dict[str, Tensor]) -> dict[str, int]:
        # A sum of bit patterns is exact, so it is the same however the weight is sharded.
        sums = [int(local(x).detach().bfloat16().view(torch.int16).sum(dtype=torch.int64)) for x in weights.values()]
        if (sharding := sharding_of(self.policy)) is not None and sums:
            sums = (sharding.sum(torch.tensor(sums)) // len(sharding.ranks)).tolist()
        return dict(zip(weights, sums, strict=True))

    def _optimized(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]] if self.optimizer else []

    def _kinds(self) -> dict[str, Any]:
        names = {id(p): name for name, p in self.policy.trainable()}
        kinds = {"the optimiser": self.optimizer, "the scheduler": self.scheduler}
        return (
            {what: part and type(part).__name__ for what, part in kinds.items()}
            | {
                "the sizes of the optimiser's groups": [
                    len(g["params"]) for g in getattr(self.optimizer, "param_groups", ())
                ]
            }
            | {f"the optimiser's weight {at}": names.get(id(p)) for at, p in enumerate(self._optimized())}
        )


def _compare(folder: Path, what: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in {**saved, **own}:
        if saved.get(name) != own.get(name):
            there, here = (side.get(name) or "absent" for side in (saved, own))
            raise ValueError(
                f"The checkpoint {folder} does not fit this learner: {what.format(name)} is {there} there, and {here} "
                "here. Nothing was loaded. Make the policy and the learner as they were when it was saved."
            )


def _encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON that keeps tuples, counters and keys that are not strings. Tensors go into `tensors`, by their path."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach()
        return {"tensor": path}
    if isinstance(value, Mapping):
        # A scheduler's functions are part of the program, and stay as the program makes them.
        items = [[key, _encode(x, f"{path}/{key}", tensors)] for key, x in value.items() if not callable(x)]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [_encode(x, f"{path}/{at}", tensors) for at, x in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError(
        f"`{path}` is a {type(value).__name__}, which cannot be saved without pickling. "
        "Keep state in tensors, numbers, strings, lists and dicts."
    )


def _decode(value: Any, tensor: Callable[[str], Any]) -> Any:
    match value:
        case {"tensor": name}:
            return tensor(name)
        case {"dict": items}:
            return {key: _decode(x, tensor) for key, x in items}
        case {"counter": items}:
            return Counter(dict(items))
        case {"tuple": items}:
            return tuple(_decode(items, tensor))
        case list():
            return [_decode(x, tensor) for x in value]
    return value
