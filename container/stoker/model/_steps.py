"""Running the slow steps of preparing a model, each in a process of its own and for a limited time.

That also keeps boto3 out of the server, which gevent has yet to patch.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker._logs import Log
from stoker.common import LogEvent, StartError

_LINES_KEPT = 30


@dataclass
class Steps:
    log: Log
    limit_s: float
    environ: Mapping[str, str]

    def run(
        self,
        what: str,
        command: Sequence[str],
        on_line: Callable[[str], str | None],
        *,
        cwd: Path | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        """`on_line` sees each line of output, and returns what to quote if the step fails."""
        quoted: deque[str] = deque(maxlen=_LINES_KEPT)
        with subprocess.Popen(
            command,
            cwd=cwd,
            env={**self.environ, **(environ or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            is_overdue = threading.Event()

            def end() -> None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            def give_up() -> None:
                is_overdue.set()
                end()

            timer = threading.Timer(self.limit_s, give_up)
            timer.start()
            try:
                for line in process.stdout or ():
                    if line.strip() and (quote := on_line(line.rstrip())):
                        quoted.append(quote)
                process.wait()
            finally:
                timer.cancel()
                timer.join()
                end()
        output = "\n".join(quoted)
        if is_overdue.is_set():
            raise StartError(f"{what} took over {self.limit_s:g} s; see load_timeout_s.\n{output}")
        if process.returncode:
            raise StartError(f"{what} failed:\n{output}")

    def fetch(self, kind: str, address: str, *more: str, python: str = sys.executable) -> str:
        """Run one of the functions in _fetch.py, log its progress, and give its result."""
        results = []

        def on_line(line: str) -> str | None:
            if not line.startswith('{"'):
                return line
            report = json.loads(line)
            if "result" in report:
                results.append(report["result"])
            else:
                self.log.emit(LogEvent.MODEL_DOWNLOADING, source=address, **report)
            return None

        command = [python, "-P", "-u", "-m", "stoker.model._fetch", kind, address, *more]
        self.run(f"Fetching {address}", command, on_line)
        return str(results[0])
