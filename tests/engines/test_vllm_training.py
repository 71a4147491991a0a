"""The recipe `lookup` learns through a real server that sapwood starts."""

import json
import subprocess
import sys

import pytest

from sapwood.training import Run
from tests.engines.vllm_servers import SEEDED, SHIM, STREAMING, installed


@pytest.mark.parametrize("lag", [0, 1])
def test_lookup_learns(lag, tmp_path):
    settings = {
        "sampling.sampler": "vllm",
        "sampling.lag": lag,
        "sampling.vllm.command": str(SHIM),
        "sampling.vllm.args": SEEDED + STREAMING,
    }
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    with installed():
        subprocess.run([sys.executable, "-m", "sapwood", "train", "lookup", "--out", tmp_path, *flags], check=True)
    summary = Run(tmp_path).summary
    assert summary["after"]["low"] > summary["before"]["high"]
    assert summary["after"]["reward"] > 0.8
