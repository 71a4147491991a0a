"""Real vLLM servers on this machine's CPU, started as a user would start them."""

import os
import tempfile
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from sapwood.sampling.vllm.launch import Launched
from tests.engines.environments import program

#: Stands in for the `vllm` program.
SHIM = Path(__file__).parent / "vllm_shim" / "vllm"
FOR_RL = ["--dtype", "float32", "--logprobs-mode", "processed_logprobs"]
SEEDED = ["--no-enable-chunked-prefill"]
STREAMING = ["--weight-transfer-config", '{"backend": "gloo"}']


@contextmanager
def installed():
    """Tells the shim where vLLM is."""
    with mock.patch.dict(os.environ, SAPWOOD_ENGINES=str(program("vllm", "vllm").parents[2])):
        yield


@contextmanager
def serving(model, *flags):
    """Gives the address."""
    with installed(), tempfile.TemporaryDirectory() as logs, ExitStack() as stack:
        server = Launched([str(SHIM), "serve", str(model), *flags], [], False, Path(logs) / "log", stack)
        server.wait_until_ready(timeout=600)
        try:
            yield server.url
        finally:
            print(server.explain())  # pytest shows it if a test has failed


def metric(url, name):
    """One of the server's own counters."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"vllm:{name}{{"))
