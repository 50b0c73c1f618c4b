"""The front's life: start the models, take connections, drain, and exit."""

import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

import gevent
from gevent.server import StreamServer

from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.common import LogEvent, Settings
from stoker.front._grpc import GrpcGateway
from stoker.front.http import App, Connections
from stoker.front.models import Models, OneModel, Registry, ReloadingModel
from stoker.ipc import wire
from stoker.ipc.parent import Event
from stoker.machine import Machine
from stoker.model import Model
from stoker.system import adopt_orphans, kill_descendants
from stoker.torchserve import Plan

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
_HEARTBEAT_S = 0.5
_LAST_REPLIES_S = 0.2
# Evicted connections must get a turn to close before many more are let in.
_ACCEPTS_AT_ONCE = 16


class Service(NamedTuple):
    """What the arbiter hands down to each front."""

    settings: Settings
    settings_for: Callable[[Mapping[str, tuple[str, str]]], Settings]  # A model with these.
    model: Model  # In multi-model mode, the store.
    max_connections: int
    temporary_folder: Path
    restart_state: RestartState
    torchserve: Plan | None  # With ports of its own.


class Front:
    """Make it once gevent has patched the standard library, and with STOP_SIGNALS blocked."""

    def __init__(self, service: Service, log: Log) -> None:
        settings, self._restart_state, self._log = service.settings, service.restart_state, log
        hub = gevent.get_hub()
        hub.handle_error = self._crash
        hub.loop.install_sigchld()
        adopt_orphans()
        wire.keep_buffers()

        machine = Machine(log, settings, self._restart_state, service.temporary_folder)
        self._models = self._start_models(service, machine)
        self._grpc = GrpcGateway(settings, service.temporary_folder, self._restart_state, log)
        self._drain_until, self._is_draining = inf, Event()
        for signum in STOP_SIGNALS:
            drain_s = settings.drain_s if signum == signal.SIGTERM else 0
            gevent.signal_handler(signum, self._drain, drain_s)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

        # Flask loads while the template is busy with torch.
        from stoker.front.routes import Invoker, Metrics, create_app

        self._metrics = Metrics(self._models, settings, log)
        reword = None
        if plan := service.torchserve:
            from stoker.front.torchserve import reworded, serve_ports

            reword = reworded
            app = serve_ports(
                plan, self._models, self._metrics, machine, settings, log, self._accept
            )
        else:
            invoker = Invoker(self._models, machine, settings)
            app = create_app(self._models, invoker, self._metrics, settings, log)
        self._connections = Connections(app, log, settings, service.max_connections)
        self._grpc.start(app, self._accept, reword, lambda: self._exit(gives_up=True))
        gevent.spawn(self._close_idle_when_draining)
        gc.freeze()  # Or a full collection would hold up every deadline for tens of milliseconds.

    def serve(self, listeners: Iterable[socket.socket], beat: Callable[[], bool]) -> NoReturn:
        """`beat` tells the arbiter that we are alive, and returns whether we are still wanted."""
        for listener in listeners:
            self._accept(listener)
        while not self._models.exit_status.ready():
            if not beat():
                self._drain(0)
            self._models.exit_status.wait(_HEARTBEAT_S)
        # The pools are done, but uploads and replies may still be on their way.
        self._drain_until = self._drain_until if self._drain_until < inf else 0
        last_call_at = time.monotonic() + _LAST_REPLIES_S
        self._grpc.drain()
        while (self._connections.replying or self._grpc.is_running) and time.monotonic() < max(
            last_call_at, self._drain_until
        ):
            gevent.sleep(0.005)
        self._metrics.close()
        self._exit(gives_up=bool(self._models.exit_status.get()))

    def _start_models(self, service: Service, machine: Machine) -> Models:
        if service.settings.reload:
            scratch = service.temporary_folder
            return ReloadingModel(service.settings_for, service.model, machine, self._log, scratch)
        if not service.settings.multi_model:
            return OneModel(
                service.settings, service.model, machine, self._log, self._restart_state
            )
        # Half of the descriptors are for connections.
        room = service.temporary_folder, service.max_connections
        was_ready = bool(self._restart_state.get("was_ready"))
        registry = Registry(
            service.model, service.settings_for, machine, self._log, *room, was_ready
        )
        registry.has_started.rawlink(lambda _: self._restart_state.set("was_ready", True))
        if plan := service.torchserve:
            from stoker.front.torchserve import Catalog

            return Catalog(plan, registry, service.settings_for, machine, self._log)
        return registry

    def _accept(self, listener: socket.socket, app: App | None = None) -> None:
        listener.setblocking(False)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        server = StreamServer(listener, handle=partial(self._connections.serve, app=app))
        server.max_accept = _ACCEPTS_AT_ONCE
        server.start()

    def _drain(self, limit_s: float) -> None:
        self._drain_until = min(self._drain_until, time.monotonic() + limit_s)
        self._grpc.drain(limit_s)
        self._is_draining.set()
        self._models.stop(max(0.0, self._drain_until - time.monotonic()))

    def _close_idle_when_draining(self) -> None:
        self._is_draining.wait()
        self._connections.close_idle()

    def _crash(
        self, context: Any, kind: type[BaseException], error: Any, trace: TracebackType | None
    ) -> None:
        """After a bug of ours the pools' state cannot be trusted. The arbiter starts afresh."""
        if isinstance(context, tuple | StreamServer) and issubclass(kind, OSError):
            return  # A connection that could not be accepted.
        if not issubclass(kind, gevent.GreenletExit):
            text = "".join(traceback.format_exception(kind, error, trace))
            self._log.emit(LogEvent.FRONT_CRASHED, traceback=text)
            self._exit(gives_up=not self._restart_state.get("was_ready"))

    def _exit(self, *, gives_up: bool) -> NoReturn:
        if gives_up:
            self._restart_state.set("has_given_up", True)
        self._log.flush()
        kill_descendants()  # The lifelines miss a daemon, and the arbiter may be dead.
        os._exit(0)
