"""What sharding adds to a module, so that it can be taken off for a while: a class, attributes and hooks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Snapshot:
    """A module before it was sharded."""

    module: nn.Module
    module_class: type
    attributes: set[str]
    hooks: set[int]

    @classmethod
    def of(cls, module: nn.Module) -> Snapshot:
        hooks = {key for value in vars(module).values() if isinstance(value, OrderedDict) for key in value}
        return cls(module, type(module), set(vars(module)), hooks)


class Changes:
    """What a module has gained since a snapshot."""

    def __init__(self, before: Snapshot) -> None:
        now = Snapshot.of(before.module)
        self._module = before.module
        self._plain_class = before.module_class
        self._attributes = now.attributes - before.attributes
        self._hooks = now.hooks - before.hooks

    @contextmanager
    def undone(self) -> Iterator[None]:
        attributes, sharded_class = vars(self._module), type(self._module)
        taken = {name: attributes.pop(name) for name in self._attributes}
        for name, hooks in list(attributes.items()):
            if isinstance(hooks, OrderedDict) and not self._hooks.isdisjoint(hooks):
                taken[name] = hooks
                attributes[name] = OrderedDict(item for item in hooks.items() if item[0] not in self._hooks)
        self._module.__class__ = self._plain_class
        try:
            yield
        finally:
            self._module.__class__ = sharded_class
            attributes.update(taken)
