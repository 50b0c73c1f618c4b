"""The front's end of its conversation with the template."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import gevent

from stoker.ipc import _wire as wire
from stoker.pool.io._link import Link

if TYPE_CHECKING:
    from stoker.pool._pool import Pool

_TEMPLATE_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or torch.cuda.is_available() would call cuInit.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # As NVML numbers them.
}
FORK_WAIT_S = 10.0
_EXIT_WAIT_S = 2.0


class TemplateLink(Link):
    def __init__(self, pool: Pool, stage: wire.PreforkStage, after: TemplateLink | None) -> None:
        super().__init__(pool, None)
        environ = {**_TEMPLATE_DEFAULTS, **os.environ, **pool.model.environ}
        if "PYTORCH_ALLOC_CONF" not in environ:
            # The older name, because some versions of torch ignore the newer one for this option.
            environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        self.process.spawn("stoker.template", environ, pool.model.python)
        self.is_frozen = False  # It has left a fork waiting for too long.
        self.listener = gevent.spawn(self._listen, stage, after)

    def discard(self, overdue: str | None = None) -> None:
        self.dismiss()
        self._pool.pending_logs.spawn(self._end, overdue)

    def _end(self, overdue: str | None) -> None:
        if overdue:
            self._pool.note("error", "start_failed", None, message=overdue, **self._stack_now())
        else:
            self.process.hang_up()
            self.process.await_exit(_EXIT_WAIT_S)
        self.process.kill()

    def _listen(self, stage: wire.PreforkStage, predecessor: TemplateLink | None) -> None:
        # The template imports torch while the GPUs are counted and its predecessor lets go.
        if predecessor:
            predecessor.listener.join()
        self.process.send([wire.frame(self._pool.await_load_order(stage))])
        fleet = self._scheduler.fleet
        for message in self.process.messages():
            self.process.collect_output()
            match message:
                case wire.Exited(pid, exit_code):
                    self._pool.note_worker_exit(pid, exit_code)
                case _ if self._is_dismissed:
                    pass
                case wire.Loaded(stage, dialect):
                    fleet.template_loaded(stage, dialect)
                case wire.Tainted(safe_stage, reason, is_exclusive):
                    fleet.template_tainted(safe_stage, reason, is_exclusive)
                case wire.LoadFailed(text, traceback):
                    fleet.template_lost(text, {"traceback": traceback})
            self._pool.step()
        text, details = self._explain_end("template process")
        if self.is_frozen:
            text = f"The template process made no fork in {FORK_WAIT_S:g} s, so it was killed."
        if not self._is_dismissed:
            fleet.template_lost(text, details)
            self._pool.step()
        self.process.reap()
