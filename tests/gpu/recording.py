"""What stands in for a CUDA graph on a CPU.

It keeps each operation with the very tensors that it was given, and replays those. So a tensor that has been replaced
since, or a number that came from the host, is as stale as it would be in a graph. A wait or an upload is an error.
"""

from functools import partial, wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

NEEDS_THE_HOST = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select", "lift_fresh"}


def capture(function, device):
    with Recording() as recording:
        function()
    for tensor, before in reversed(recording.overwritten):  # a capture runs nothing
        tensor.copy_(before)

    def replay():
        with torch.autocast("cpu", enabled=False):
            for call in recording.calls:
                call()

    return replay


def as_one_kernel(function):
    """For what a recording cannot see into. As it is recorded it runs only if it has a result to give."""

    @wraps(function)
    def call(*arguments, **settings):
        recording = _get_current_dispatch_mode()
        if not isinstance(recording, Recording):
            return function(*arguments, **settings)
        with _disable_current_modes():
            result = None if "grid" in settings else function(*arguments, **settings)
        recording.calls.append(partial(_again, function, arguments, settings, result))
        return result

    return call


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, arguments=(), settings=None):
        name, settings, schema = function.overloadpacket.__name__, settings or {}, function._schema
        if name in NEEDS_THE_HOST and (name != "lift_fresh" or arguments[0].ndim):
            raise RuntimeError(f"{name} is not permitted during a capture")
        if function.is_view or torch.Tag.inplace_view in function.tags or "empty" in name:
            return function(*arguments, **settings)
        given = dict(zip((argument.name for argument in schema.arguments), arguments, strict=False)) | settings
        written = [given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = function(*arguments, **settings)
        self.calls.append(partial(_again, function, arguments, settings, None if written else result))
        return result


def _again(function, arguments, settings, results):
    new_results = function(*arguments, **settings)
    if results is not None:
        for old, new in zip(tree_leaves(results), tree_leaves(new_results), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
