"""The front process: gunicorn's one gevent worker, with the pool and the routes in it."""

import gc
import os
import signal
import socket
import time
import traceback
from math import inf
from types import TracebackType
from typing import Any, NoReturn

import gevent
import gevent.events
from gevent.server import StreamServer
from gunicorn.workers.ggevent import GeventWorker

from stoker._logs import Log
from stoker.arbiter._arbiter import STOP_SIGNALS, Service
from stoker.arbiter._log_bridge import LogBridge
from stoker.front.http._connections import Connections
from stoker.system._process_tree import adopt_orphans, kill_descendants

_HEARTBEAT_S = 0.5
_LAST_REPLIES_S = 0.2
# Evicted connections must get a turn to close before many more are let in.
_ACCEPTS_AT_ONCE = 16


class Front(GeventWorker):  # type: ignore[misc]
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
        # Imported only now that gevent has patched the standard library.
        from stoker.pool._pool import Pool

        service: Service = self.app.service
        self._log = Log(service.settings.log_format)  # The arbiter's thread did not come along.
        LogBridge(self._log).install()
        hub = gevent.get_hub()
        hub.handle_error = self._crash
        hub.loop.install_sigchld()
        adopt_orphans()

        self._pool = Pool(
            service.settings,
            service.model,
            self._log,
            service.restart_state,
            service.temporary_folder,
        )
        self._drain_until = inf
        gevent.signal_handler(signal.SIGTERM, self._drain, service.settings.drain_s)
        for signum in (signal.SIGINT, signal.SIGQUIT):
            gevent.signal_handler(signum, self._drain, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._pool.start()

        # Flask loads while the template is busy with torch.
        from stoker.front._invoker import Invoker
        from stoker.front.routes._app import create_app
        from stoker.front.routes._metrics import Metrics

        self._invoker = Invoker(self._pool, self._log)
        self._metrics = Metrics(self._pool, self._log)
        self.wsgi = create_app(self._pool, self._invoker, self._metrics, self._log)
        gc.freeze()  # Or a full collection would hold up every deadline for tens of milliseconds.

    def run(self) -> NoReturn:
        service: Service = self.app.service
        connections = Connections(
            self.cfg,
            self.wsgi,
            self._invoker.answer,
            self._log,
            service.settings,
            service.max_connections,
        )
        for listener in self.sockets:
            listener.setblocking(False)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            server = StreamServer(listener, handle=connections.serve)
            server.max_accept = _ACCEPTS_AT_ONCE
            server.start()
        while not self._pool.exit_status.ready():
            self.tmp.notify()
            if not self.alive or os.getppid() != self.ppid:
                self._drain(0)
            self._pool.exit_status.wait(_HEARTBEAT_S)
        # The pool is done, but uploads and replies may still be on their way.
        self._drain_until = self._drain_until if self._drain_until < inf else 0
        last_call_at = time.monotonic() + _LAST_REPLIES_S
        while connections.replying and time.monotonic() < max(last_call_at, self._drain_until):
            gevent.sleep(0.005)
        self._metrics.close()
        self._exit(gives_up=bool(self._pool.exit_status.get()))

    def _drain(self, limit_s: float) -> None:
        self._drain_until = min(self._drain_until, time.monotonic() + limit_s)
        self._pool.drain(limit_s)

    def _crash(
        self, context: Any, kind: type[BaseException], error: Any, trace: TracebackType | None
    ) -> None:
        """After a bug of ours the pool's state cannot be trusted. The arbiter starts afresh."""
        if isinstance(context, tuple | StreamServer) and issubclass(kind, OSError):
            return  # A connection that could not be accepted.
        if not issubclass(kind, gevent.GreenletExit):
            text = "".join(traceback.format_exception(kind, error, trace))
            self._log.emit("error", "front_crashed", traceback=text)
            self._exit(gives_up=not self.app.service.restart_state.get("was_ready"))

    def _exit(self, *, gives_up: bool) -> NoReturn:
        if gives_up:
            self.app.service.restart_state.set("has_given_up", True)
        self._log.flush()
        kill_descendants()  # The lifelines miss a daemon, and the arbiter may be dead.
        os._exit(0)
