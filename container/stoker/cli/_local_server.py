"""A server of a command's own, on a free loopback port, which never outlives the command."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import click

from stoker._logs import Event, as_text

_PR_SET_PDEATHSIG = 1
_STOP_LIMIT_S = 10
_ERRORS_KEPT = 3
# These follow any failed start, and say nothing of its cause.
_FOLLOW_UPS = ("server_log", "server_stopped")


class LocalServer:
    def __init__(
        self, process: "subprocess.Popen[bytes]", on_event: Callable[[Event], None]
    ) -> None:
        self.process = process
        self.url = ""
        self._on_event = on_event
        self._is_ready = False
        self._has_settled = threading.Event()
        self._errors: deque[Event] = deque(maxlen=_ERRORS_KEPT)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def await_ready(self) -> None:
        """Until a worker can serve. The server's own load_timeout_s is the limit."""
        self._has_settled.wait()
        if not self._is_ready:
            errors = b"".join(map(as_text, self._errors)).decode().rstrip()
            raise click.ClickException(f"The server did not start.\n{errors}")

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_LIMIT_S)
        self.process.kill()
        self.process.wait()
        self._log_reader.join(_STOP_LIMIT_S)

    def _read_log(self) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as log:
                for line in log:
                    self._note(_event_of(line))
        finally:
            self._has_settled.set()

    def _note(self, event: Event) -> None:
        if event["event"] == "server_started":
            self.url = event["url"]
        elif event["event"] == "worker_ready":
            self._is_ready = True
        elif event["level"] == "error" and event["event"] not in _FOLLOW_UPS:
            self._errors.append(event)
        if self._is_ready and self.url:
            self._has_settled.set()
        self._on_event(event)


@contextmanager
def local_server(
    arguments: Sequence[str],
    environ: Mapping[str, str] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> Iterator[LocalServer]:
    """`stoker serve ARGUMENTS`, once it is ready. Enter this before starting any thread.

    `environ` is added to this process's own. `on_event` gets the log, in another thread.
    """
    prctl = ctypes.CDLL(None).prctl
    # -P keeps the current folder's modules from hiding ours.
    command = [sys.executable, "-P", "-m", "stoker", "serve"]
    process = subprocess.Popen(
        [*command, "--host=127.0.0.1", "--port=0", "--log-format=json", *arguments],
        env={**os.environ, **(environ or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is for the command, which then stops its server.
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
    )
    server = LocalServer(process, on_event)
    try:
        server.await_ready()
        yield server
    finally:
        server.stop()


def _event_of(line: bytes) -> Event:
    """Whatever is not an event, such as Python's own error output, counts as an error."""
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict) and "event" in event:
            return event
    message = line.decode(errors="replace").rstrip()
    return {"time": "", "level": "error", "event": "server_output", "message": message}
