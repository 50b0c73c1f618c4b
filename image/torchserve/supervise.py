#!/usr/bin/env python
"""Runs a container's command through bash, and then lasts as long as the server that it started.

`torchserve --start` returns at once, so TorchServe's own image idles for ever after its command,
even when the server has died, and does not pass a stop signal on.
"""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from stoker.system import adopt_orphans

PID_FILE = Path(tempfile.gettempdir(), ".model_server.pid")
SIGNALS = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}
LOOK_S = 0.5


def supervise(script: str) -> int:
    """The container's exit status: the server's if that failed, and else the script's."""
    adopt_orphans()
    PID_FILE.unlink(missing_ok=True)  # A restarted container keeps its files, and reuses pids.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    shell = os.posix_spawnp(
        "bash", ["bash", "-ec", script], os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE]
    )
    statuses: dict[int, int] = {}
    server, is_stopping = 0, False
    while True:
        caught = signal.sigtimedwait(SIGNALS, LOOK_S)
        with suppress(OSError, ValueError):
            server = int(PID_FILE.read_text())
        ended = reap()
        statuses |= {pid: ended[pid] for pid in ended.keys() & {shell, server}}
        is_serving = server > 0 and psutil.pid_exists(server)
        if caught and caught.si_signo != signal.SIGCHLD:
            is_stopping = True
            with suppress(ProcessLookupError):
                os.kill(server if is_serving else shell, caught.si_signo)
        if is_serving:
            if statuses.get(shell) and not is_stopping:
                is_stopping = True
                os.kill(server, signal.SIGTERM)
        # A script that stopped the server itself may have more to do.
        elif shell in statuses or statuses.get(server) or (server and is_stopping):
            return statuses.get(server) or statuses.get(shell, 0)


def reap() -> dict[int, int]:
    """The statuses of the children that have ended, as a shell would give them."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    return statuses


if __name__ == "__main__":
    sys.exit(supervise(" ".join(sys.argv[1:])))
