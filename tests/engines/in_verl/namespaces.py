"""A network namespace that has nothing but loopback. Ray reaches for outside addresses, so it starts only in one."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextmanager
def loopback_only():
    """Gives the words that run a command in a new namespace. If none can be made, the test is skipped."""
    name = f"sapwood-{os.getpid()}"
    settings = Path("/etc/netns", name)
    with ExitStack() as stack:
        try:
            ip("netns", "add", name)
            stack.callback(_remove, name)
            ip("-n", name, "link", "set", "lo", "up")
            settings.mkdir(parents=True)
            stack.callback(shutil.rmtree, settings)
            (settings / "resolv.conf").write_text("nameserver 127.0.0.1\n")
            links = [link["ifname"] for link in json.loads(ip("netns", "exec", name, "ip", "-json", "link"))]
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"No network namespace can be made here, so Ray is not started: {error}")
        if links != ["lo"]:
            pytest.skip(f"A new network namespace has the links {links}, so Ray is not started.")
        yield ["ip", "netns", "exec", name]


def _remove(name):
    """Only the test's own processes can be in it. Ray leaves some behind if its driver is killed."""
    for process in ip("netns", "pids", name).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    ip("netns", "delete", name)
