"""The server under soak: starting it, knowing its processes, and seeing them all out."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.gpu.simulated import SimulatedGpus, build_driver, build_runtime
from tests.harness import PATIENCE_S, Server, is_running, make_model
from tests.soak.checker import ORPHAN_SLACK_S, WORKERS
from tests.soak.client import DEADLINE_S, MB, STALL_S
from tests.soak.record import Job, Record, Sample

_MAX_GROWTH_MB = 64
_ROUTINE = (b'"event":"request"', b'"event":"handler_output"')
_BUGS = (b'"event":"front_crashed"', b'"event":"connection_failed"', b'"code":"internal_error"')


class _Server(Server):
    """Its log goes to a file, less the routine events, which would fill the memory."""

    def __init__(self, stage):
        self._stage = stage
        super().__init__(
            stage.model,
            environ=stage.environ,
            workers=WORKERS,
            deadline_s=DEADLINE_S,
            stall_s=STALL_S,
            max_growth_mb=_MAX_GROWTH_MB,
            max_batch_size=4,
        )

    def _read_log(self):
        with self.process.stdout as output, (self._stage.folder / "log").open("ab", 0) as file:
            for line in output:
                self._stage.is_reading_log.wait()
                if not any(mark in line for mark in _ROUTINE):
                    file.write(line)
                if any(mark in line for mark in _BUGS):
                    self._stage.record.bugs.append(line.decode())
                if b'"server_started"' in line or b'"worker_ready"' in line:
                    with suppress(ValueError):  # A killed front may have left half a line.
                        self._events.append(json.loads(line))


class Stage:
    def __init__(self, folder, has_gpu):
        self.folder = folder
        self.record = Record(_MAX_GROWTH_MB, DEADLINE_S)
        self.model = make_model(folder / "model", "soaked")
        (self.model / "daemons").mkdir()
        # An NVML that works and finds no GPU keeps the monitor alive, so that it can be hit too.
        libraries = (build_runtime if has_gpu else build_driver)(folder)
        self.environ = SimulatedGpus(libraries, folder / "gpus", count=int(has_gpu)).environ
        self.is_reading_log, self.is_open = threading.Event(), threading.Event()
        self.is_reading_log.set()
        self._owners = {}  # Every process of the server's that may still be there.
        self._loaded_template = None
        self._lock = threading.Lock()

    def start(self):
        self.server = _Server(self)
        self.server.event("worker_ready")
        self.is_open.set()

    def await_port(self):
        """Callers hold back while there is no server, whose port could be anybody's by now."""
        assert self.is_open.wait(3 * PATIENCE_S), "the server did not start again"
        return self.server.port

    def has_template(self):
        with suppress(OSError):
            template = self.server.status()["template"]
            self._loaded_template = template["stage"] and template["pid"]
        return any(each.pid == self._loaded_template for each in self.find("template"))

    def find(self, role):
        """The server's own processes in that role. A Process will not signal a reused pid."""
        return [process for process, its_role, _ in self._walk() if its_role == role]

    def take_samples(self):
        now = time.monotonic()
        for process, role, owner in self._walk():
            with suppress(psutil.Error):
                memory = process.memory_info()
                sizes = process.num_fds(), (memory.rss - memory.shared) / MB
                self.record.samples.append(Sample(now, process.pid, role, owner, *sizes))

    def stop(self):
        self._walk()
        self.is_reading_log.set()
        self.server.process.terminate()
        try:
            self.record.exit_status = self.server.process.wait(PATIENCE_S)
            give_up_at = time.monotonic() + ORPHAN_SLACK_S
            while self._walk() and time.monotonic() < give_up_at:
                time.sleep(0.1)
        finally:
            for process, role, _ in self._walk():
                self.record.survivors.append(f"{role} {process.pid}")
                with suppress(psutil.Error):
                    process.kill()
        with suppress(FileNotFoundError), (self.model / "journal").open() as journal:
            self.record.jobs = [Job(*json.loads(line)) for line in journal]

    def _walk(self):
        with self._lock:
            self._meet_newcomers()
            found = []
            for process, owner in list(self._owners.items()):
                with suppress(psutil.Error, OSError):
                    if process.is_running() and is_running(process.pid):
                        found.append((process, self._role(process, owner), owner))
                        continue
                del self._owners[process]
            return found

    def _meet_newcomers(self):
        for note in (self.model / "daemons").iterdir():
            pid, owner = map(int, note.name.split())
            note.unlink()
            with suppress(psutil.Error):
                if (daemon := psutil.Process(pid)).cmdline() == ["sleep", "1800"]:
                    self._owners[daemon] = owner
        with suppress(psutil.Error):
            if self.server.process.poll() is None:
                arbiter = psutil.Process(self.server.process.pid)
                self._owners.setdefault(arbiter, None)
                for child in arbiter.children():
                    self._owners.setdefault(child, arbiter.pid)
                    for descendant in child.children(recursive=True):
                        self._owners.setdefault(descendant, child.pid)

    def _role(self, process, owner):
        command = process.cmdline()
        if "stoker.monitor" in command:
            return "monitor"
        if "stoker.template" in command:
            if Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "900\n":
                return "worker"
            is_loaded = process.pid == self._loaded_template or process.children()
            return "template" if is_loaded else "loading template"
        if "serve" in command:
            return "front" if owner else "arbiter"
        return "daemon"
