"""verl knows only accelerators. Named in `VERL_USE_EXTERNAL_MODULES`, this registers the CPU as one."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


def answering(value):
    return lambda *_: value


_MODULE = {name: value for name, value in vars(torch.cpu).items() if not name.startswith("_")}
_MODULE |= dict.fromkeys(("empty_cache", "synchronize", "set_device", "ipc_collect"), answering(None))
_MODULE |= {f"{peak}memory_{kind}": answering(0) for peak in ("", "max_") for kind in ("allocated", "reserved")}
_MODULE |= {"mem_get_info": answering((0, 0)), "get_device_name": answering("CPU")}


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = SimpleNamespace(**_MODULE)
    set_allocator_settings = empty_cache = synchronize = set_device = answering(None)
    is_available = answering(True)
    is_ipc_supported = answering(False)
    current_device = answering("cpu")
    communication_backend_name = answering("gloo")
    nvtx_range = answering(nullcontext())


def init_process_group(backend=None, *arguments, original=torch.distributed.init_process_group, **keywords):
    """verl asks for "cpu:gloo,<device>:<backend>", and torch refuses a device that is named twice."""
    return original("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *arguments, **keywords)


set_platform(Cpu())
torch.distributed.init_process_group = init_process_group
