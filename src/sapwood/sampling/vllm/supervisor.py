"""`python supervisor.py OWNER COMMAND...` runs the command for as long as the process OWNER, its parent, lives.

A run that is killed cannot stop its servers, which would hold their GPUs for good. This is run as a script, and
imports nothing of sapwood's.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 15


def supervise(owner: int, command: list[str]) -> int:
    stop_requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: stop_requests.append(number))
    # In a group of its own, which its workers inherit.
    server = subprocess.Popen(command, process_group=0)
    while server.poll() is None and os.getppid() == owner and not stop_requests:
        time.sleep(_POLL_SECONDS)
    with suppress(subprocess.TimeoutExpired):
        server.terminate()
        server.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status  # as a shell tells a signal


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))
