"""The arguments of `VLLM`, checked."""

import math
import re
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from sapwood.errors import suggest
from sapwood.sampling.vllm.connection import Connection

_TRANSFERS = ("auto", "adapter", "stream", "folder")
_GPU_NAME = re.compile(r"\d+|(GPU|MIG)-[\w/-]+")
_ADDRESS_FLAG = re.compile(r"--(host|port|uds)(=.*)?")


@dataclass(frozen=True)
class Settings:
    urls: list[str]
    shared: bool
    devices: list[int | str] | None
    tensor_parallel: int
    command: str
    args: list[str]
    transfer: str
    folder: Path | None
    timeout: float
    retries: int
    context: int
    lag: int

    def __post_init__(self) -> None:
        for name, least in {"tensor_parallel": 1, "retries": 0, "context": 0, "lag": 0}.items():
            if not isinstance(value := getattr(self, name), Integral) or value < least:
                raise ValueError(f"vLLM's `{name}` must be a whole number, {least} or more, not {value!r}.")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"vLLM's `timeout` must be a number of seconds above 0, not {self.timeout!r}.")
        if self.transfer not in _TRANSFERS:
            raise ValueError(f"vLLM's `transfer` cannot be {self.transfer!r}. {suggest(self.transfer, _TRANSFERS)}")
        if self.urls:
            self._check_running()
        else:
            self._check_started()

    def connections(self) -> list[Connection]:
        return [Connection(url, self.timeout, self.retries) for url in self.urls]

    def check_lag(self, is_shared: bool) -> None:
        if self.lag and is_shared:
            raise ValueError(
                f"A `lag` of {self.lag} needs vLLM on `devices` of its own: on the learner's, it sleeps while the "
                "learner steps. Set `sampling.vllm.devices` to other GPUs, or `sampling.lag` to 0."
            )

    def _check_running(self) -> None:
        given = {
            "devices": self.devices is not None,
            "tensor_parallel": self.tensor_parallel != 1,
            "command": self.command != "vllm",
            "args": bool(self.args),
        }
        if name := next((name for name in given if given[name]), None):
            raise ValueError(f"vLLM's `{name}` is for servers that sapwood starts. Leave out either it or `url`.")
        if len({connection.url.rstrip("/") for connection in self.connections()}) < len(self.urls):
            raise ValueError(f"vLLM's `url` lists a server twice: {self.urls}.")
        self.check_lag(self.shared)

    def _check_started(self) -> None:
        if self.shared:
            raise ValueError("vLLM's `shared` goes with `url`. For servers that sapwood starts, `devices` tells that.")
        if self.devices is not None:
            names = [str(device) for device in self.devices]
            if not names or len(set(names)) < len(names) or not all(map(_GPU_NAME.fullmatch, names)):
                raise ValueError(f"vLLM's `devices` must list GPUs once each, such as [2, 3], not {self.devices}.")
        if flag := next(filter(_ADDRESS_FLAG.fullmatch, self.args), None):
            raise ValueError(f"vLLM's `args` cannot hold {flag}: sapwood's own servers listen on loopback only.")
