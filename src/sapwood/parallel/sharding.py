"""FSDP2 over a policy, arranged so that ranks with unlike work still make the same collectives.

Each decoder layer is a unit of its own, gathered in the compute dtype for each pass. All else (embeddings, heads,
vision towers) is the root unit: gathered once for all passes, in the masters' dtype, and reduced once after them.
So it does not matter which of those parts a rank's rows reach.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from sapwood.distributed.access import Module, free_bytes, whole
from sapwood.distributed.ranks import agree, all_gather, join, rank, together
from sapwood.parallel.deferred import due_dtype, stop_waiting
from sapwood.parallel.layers import Slot, separable_layers, slots
from sapwood.parallel.mesh import device_mesh
from sapwood.parallel.steps import Step


class _Stopped(Exception):
    """Another rank's pass has failed."""


class _Root(nn.Module):
    """FSDP2 acts around a `forward`. This one calls what it is given, so the policy's own class stays as it is."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Sharding:
    """Shards `policy` in place over `ranks` ([replicas, shards]), from rank 0's weights, as `policy.sharding`."""

    def __init__(
        self, policy: nn.Module, ranks: list[list[int]], device: torch.device, dtype: torch.dtype | None, offload: bool
    ) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # FSDP2 and NCCL work on the current one
        if not dist.is_initialized():
            join(store=dist.HashStore(), rank=0, world_size=1)
        agree(**{name: (list(p.shape), p.requires_grad) for name, p in policy.named_parameters()})
        if scalars := [name for name, p in policy.named_parameters() if not p.ndim]:
            raise ValueError(f"FSDP2 cannot shard `{scalars[0]}`, which has no dimension. Give it the shape [1].")
        self.ranks, self.device, self.offload = ranks, device, offload
        #: Whether `gathered` goes layer by layer, in step with the other ranks. None: only if the weights do not fit.
        self.lockstep: bool | None = None
        self.layers: list[Any] = separable_layers(policy)
        self._policy, self._dtype, self._inside = policy, dtype, False
        self._root: Any = _Root(policy)  # FSDP2 gives it, and the layers, more methods
        self._midway = False
        settings: dict[str, Any] = {
            "mesh": device_mesh(device.type, ranks),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        }
        # Inputs are not cast: the residual stream and the rotations stay as precise as in one process.
        precision = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
        stop_waiting(policy)
        before = {module: _Bare(module) for module in policy.modules()}
        for layer in self.layers:
            self._from_first_rank(list(slots(layer)))
            layer.register_forward_hook(_reach_all_weights)
            for norm in layer.modules() if dtype and device.type == "cpu" else ():
                if isinstance(norm, nn.LayerNorm) and norm.weight is not None:
                    norm.register_forward_pre_hook(_as_its_weight)
            fully_shard(layer, mp_policy=precision, reshard_after_forward=True, **settings)
        self._from_first_rank(self._outside_layers())
        for buffer in policy.buffers():
            buffer.data = self._broadcast(buffer)
        root: Any = fully_shard(self._root, reshard_after_forward=False, **settings)
        units: list[Any] = [root, *self.layers]
        for unit in units:
            # The objective divides by the whole batch's counts already.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        with torch.no_grad():
            root(lambda: None)  # FSDP2 takes the first unit that runs for the root
        root.reshard()
        vars(policy)["sharding"] = self
        self._bare = [bare.note_changes() for bare in before.values()]

    def _outside_layers(self) -> list[Slot]:
        inside = {id(p) for layer in self.layers for p in layer.parameters()}
        return [slot for slot in slots(self._policy) if id(slot[2]) not in inside]

    def _from_first_rank(self, places: list[Slot]) -> None:
        """Ranks with different seeds draw different adapters and heads."""
        distinct = {id(p): p for _, _, p in places}
        made = {key: nn.Parameter(self._broadcast(p), p.requires_grad) for key, p in distinct.items()}
        for holder, name, parameter in places:
            holder[name] = made[id(parameter)]

    def _broadcast(self, tensor: Tensor) -> Tensor:
        # A copy, as a policy and its reference share their frozen weights.
        tensor = whole(tensor).to(self.device, due_dtype(tensor), copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
        return tensor

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU."""
        values = values.to(self.device)
        dist.all_reduce(values)
        return values.cpu()

    def over_shards(self, number: float) -> float:
        """The sum over one replica's ranks. All replicas take part, so that none can decide differently."""
        return float(self.sum(torch.tensor(number, dtype=torch.float64))) / len(self.ranks)

    def run(self, steps: Iterable[Step], media: bool) -> None:
        """Takes each step, and adds the gradient of the loss that it gives, if any. An error is raised on all ranks.

        If there are `layers`, all ranks must go forward and back through them in the same order. `media` is
        whether any rank's rows have some.
        """
        if self._inside:
            raise ValueError("The learner cannot run inside `gathered(policy)`. Call it after that block.")
        if self._midway:
            raise ValueError("An earlier call failed amid FSDP2's collectives. Start again from a checkpoint.")
        steps = list(steps)
        root, failure, self._midway = self._root, None, True
        with ExitStack() as stack:
            stack.callback(root.reshard)
            root.set_requires_gradient_sync(False, recurse=False)
            root.set_reshard_after_backward(False, recurse=False)
            root(lambda: None)
            if torch.is_grad_enabled() and media and self.layers:
                stack.enter_context(self.layers[0].register_forward_pre_hook(_track, prepend=True, with_kwargs=True))
            for number, (compute, forward) in enumerate(steps, 1):
                for layer in self.layers:
                    # Replicas, which the slow network separates, add up only once, if the last pass is sure to come.
                    layer.set_requires_all_reduce(number == len(steps) or self.offload or media)
                careful = partial(self._attempt, compute) if media or not self.layers else compute
                loss = root(careful) if forward else compute()
                if isinstance(loss, Exception):
                    failure = loss
                    break
                if loss is not None and loss.requires_grad:
                    loss.backward()
            if torch.is_grad_enabled():
                _fill_gradients(p for _, _, p in self._outside_layers())
                root.set_requires_gradient_sync(True, recurse=False)
                # FSDP2 reduces at the end of a backward pass, and this one is empty.
                root(lambda: torch.zeros((), device=self.device, requires_grad=True).clone()).backward()
        self._midway = False
        with together():
            if failure is not None and not isinstance(failure, _Stopped):
                raise failure

    def _attempt(self, compute: Callable[[], Tensor | None]) -> Tensor | Exception | None:
        """Some media are found to be wrong only by the tower. All ranks hear of that before the first layer."""
        heard = False

        def listen(layer: nn.Module, inputs: Any) -> None:
            nonlocal heard
            heard = True
            if any(all_gather(False)):
                raise _Stopped

        with ExitStack() as stack:
            for layer in self.layers[:1]:
                stack.enter_context(layer.register_forward_pre_hook(listen, prepend=True))
            try:
                return compute()
            except Exception as error:
                if heard and not isinstance(error, _Stopped):
                    raise  # the others are among the layers, and only the end of this process frees them
                if self.layers and not heard:
                    all_gather(True)
                return error

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self._inside:
            yield
            return
        lockstep = bool(self.layers) and any(all_gather(not self._fits() if self.lockstep is None else self.lockstep))
        with torch.no_grad(), together(), ExitStack() as stack:
            self._inside = True
            stack.callback(setattr, self, "_inside", False)
            stack.callback(self._root.reshard)
            self._root(lambda: None)
            if lockstep:
                stack.enter_context(self._in_lockstep())
            for layer in () if lockstep else self.layers:
                layer.set_reshard_after_forward(False)
                stack.callback(layer.set_reshard_after_forward, True)
                layer.unshard()
                stack.callback(layer.reshard)
            yield

    def _fits(self) -> bool:
        if self.device.type != "cuda":
            return True
        needed = sum(p.numel() * (self._dtype or p.dtype).itemsize for p in self._policy.parameters())
        return 2 * needed <= free_bytes(self.device)  # as much again for keys and values

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Each call of the decoder is announced. A rank that has finished lends its shards until all have."""
        owed: list[Any] = []  # the layers that the current round has still to gather

        def anyone_calls(calling: bool) -> bool:
            for layer in owed:
                layer.unshard()
                layer.reshard()
            owed[:] = self.layers
            return bool(self.sum(torch.tensor(int(calling))))

        def enter(layer: nn.Module, inputs: Any) -> None:
            if layer is self.layers[0]:
                anyone_calls(True)
            owed.remove(layer)

        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
            try:
                yield
            finally:
                for layer in self.layers:
                    layer.reshard()  # one that failed midway is still whole
                while anyone_calls(False):
                    pass

    def copied(self, make: Callable[[], Module]) -> Module:
        with self._undone():
            copy = make()
        Sharding(copy, self.ranks, self.device, self._dtype, self.offload)
        return copy

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with ExitStack() as stack:
            for bare in self._bare:
                stack.enter_context(bare.restored())
            yield

    @contextmanager
    def unsharded(self, host: bool) -> Iterator[None]:
        copies = {}
        for parameter in self._policy.parameters():
            full = whole(parameter)
            full = full.to(("meta" if rank() else "cpu") if host else self.device, copy=True)
            copies[id(parameter)] = nn.Parameter(full, parameter.requires_grad)
        with ExitStack() as stack:
            for holder, name, shard in list(slots(self._policy)):
                holder[name] = copies[id(shard)]
                stack.callback(holder.__setitem__, name, shard)
            with self._undone():
                yield


class _Bare:
    """What sharding adds to a module, so that it can be taken off for a while: a class, attributes and hooks."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._class = module, type(module)
        self._names, self._hooks = set(vars(module)), self._hook_ids()

    def _hook_ids(self) -> set[int]:
        return {key for hooks in vars(self._module).values() if isinstance(hooks, OrderedDict) for key in hooks}

    def note_changes(self) -> _Bare:
        self._names, self._hooks = set(vars(self._module)) - self._names, self._hook_ids() - self._hooks
        return self

    @contextmanager
    def restored(self) -> Iterator[None]:
        attributes, sharded_class = vars(self._module), type(self._module)
        taken = {name: attributes.pop(name) for name in self._names}
        for name, hooks in list(attributes.items()):
            if isinstance(hooks, OrderedDict) and not self._hooks.isdisjoint(hooks):
                taken[name] = hooks
                attributes[name] = OrderedDict(item for item in hooks.items() if item[0] not in self._hooks)
        self._module.__class__ = self._class
        try:
            yield
        finally:
            self._module.__class__ = sharded_class
            attributes.update(taken)


def _fill_gradients(parameters: Iterable[Tensor]) -> None:
    """FSDP2 reduces only the gradients that exist, and ranks that differ in those would send unlike buffers."""
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = parameter.new_zeros(parameter.shape)


def _reach_all_weights(layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and output._base is not None:
        output = output.clone()  # a view would lose its hooks, and FSDP2's, if the model then changed it in place
    # An expert that no token chose gets no gradient. The zeros wait for the way back, to exist for one layer at a time.
    hidden, parameters = output if isinstance(output, Tensor) else output[0], list(layer.parameters())
    if hidden.requires_grad:
        hidden.register_hook(lambda _: _fill_gradients(parameters))
    return output


def _track(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A rank with an image goes back through all layers to reach the tower, so a rank with none must as well."""

    def tracked(hidden: Tensor) -> Tensor:
        return hidden if hidden.requires_grad else hidden.detach().requires_grad_()

    if args:
        return (tracked(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": tracked(kwargs["hidden_states"])}


def _as_its_weight(norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    # On a CPU, layer_norm refuses fp32 states with half-precision weights.
    return inputs[0].to(norm.weight.dtype)  # type: ignore[arg-type]
