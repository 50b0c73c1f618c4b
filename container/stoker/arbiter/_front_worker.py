"""The front, dressed as gunicorn's one gevent worker."""

import os
import signal
from typing import NoReturn

import gevent.events
from gunicorn.workers.ggevent import GeventWorker

from stoker._logs import Log
from stoker.arbiter._log_bridge import LogBridge
from stoker.front import Front


class FrontWorker(GeventWorker):  # type: ignore[misc]
    def patch(self) -> None:
        # For each module, gevent would search every installed package for plugins. That is half
        # of the time before the template starts, and would run others' code in the front.
        gevent.events.notify_and_call_entry_points = gevent.events.notify
        super().patch()

    def init_signals(self) -> None:
        super().init_signals()
        signal.set_wakeup_fd(-1)
        for signum in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(signum, signal.SIG_IGN)

    def load_wsgi(self) -> None:
        log = Log(self.app.service.settings.log_format)  # The arbiter's thread did not come along.
        LogBridge(log).install()
        self._front = Front(self.app.service, log)

    def run(self) -> NoReturn:
        self._front.serve(self.sockets, self._beat)

    def _beat(self) -> bool:
        self.tmp.notify()
        return bool(self.alive and os.getppid() == self.ppid)
