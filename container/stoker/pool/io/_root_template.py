"""The root template: it has imported torch, so that each model's template is only a fork."""

import os
import time
from collections.abc import Callable, Mapping
from weakref import WeakSet

import gevent

from stoker._logs import Log
from stoker.common import LogEvent
from stoker.ipc import wire
from stoker.ipc.parent import Event, Process, explain_exit
from stoker.pool.io._link import EXIT_STATUS_WAIT_S
from stoker.pool.io._reporter import Reporter
from stoker.pool.policy import FailedStarts

_TEMPLATE_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or torch.cuda.is_available() would call cuInit.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # As NVML numbers them.
}


def template_environ(models_own: Mapping[str, str]) -> dict[str, str]:
    environ = {**_TEMPLATE_DEFAULTS, **os.environ, **models_own}
    if "PYTORCH_ALLOC_CONF" not in environ:
        # The older name, because some versions of torch ignore the newer one for this option.
        environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if "OMP_WAIT_POLICY" not in environ:
        # Enough to bridge two ops. With its usual 300,000, a thread that waits for another keeps
        # that one off a contended core.
        environ.setdefault("GOMP_SPINCOUNT", "10000")
    return environ


class RootTemplate:
    """It is started again whenever it ends. The templates that it has forked do not need it."""

    def __init__(
        self, log: Log, environ: Mapping[str, str], limit_s: float, on_change: Callable[[], None]
    ) -> None:
        self.is_ready = Event()
        self.failed_starts = FailedStarts()
        self.reporter = Reporter(log)
        self._environ, self._limit_s, self._on_change = environ, limit_s, on_change
        self._forks: WeakSet[Process] = WeakSet()
        self._start()
        self._keeper = gevent.spawn(self._keep_running)

    def fork(self, template: Process) -> Process:
        """Returns the process that was asked."""
        self._forks.add(template)
        template.fork_from(self.process)
        return self.process

    def stop(self) -> None:
        self._keeper.kill()
        self.process.kill()

    def _start(self) -> None:
        self.process = Process(self.reporter.output)
        self.process.spawn("stoker.template", template_environ(self._environ))
        self.process.send([wire.frame(wire.ForkTemplates())])

    def _keep_running(self) -> None:
        while True:
            messages = self.process.messages()
            if gevent.with_timeout(self._limit_s, next, messages, None, timeout_value=None):
                self.failed_starts.clear()
                self.is_ready.set()
                self._on_change()
                for message in messages:
                    assert isinstance(message, wire.Exited)
                    for fork in (each for each in self._forks if each.pid == message.pid):
                        fork.note_exit(message.exit_code)
            self._report_end()
            self.process.reap()
            gevent.sleep(max(0.0, self.failed_starts.retry_at - time.monotonic()))
            self._start()

    def _report_end(self) -> None:
        was_ready = self.is_ready.is_set()
        self.is_ready.clear()
        self.process.await_exit(EXIT_STATUS_WAIT_S)
        self.process.drain_output()
        message, details = explain_exit("root template", self.process.exit_code, False)
        event = LogEvent.TEMPLATE_DIED if was_ready else LogEvent.START_FAILED
        self.reporter.note(event, message=message, **details)
        if not was_ready:
            self.failed_starts.add(message, time.monotonic())
        self._on_change()
