"""The first process: it holds the port, keeps one front running, and does PID 1's duties."""

import logging
import os
import resource
import shutil
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.glogging import Logger

import stoker
from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.arbiter._front_worker import FrontWorker
from stoker.arbiter._log_bridge import LogBridge
from stoker.common import LogEvent, Settings, StartError
from stoker.front import STOP_SIGNALS, Service
from stoker.front.http import BACKLOG
from stoker.ipc import EXIT_LIMIT_S
from stoker.model import Model
from stoker.system import Journal, adopt_orphans, kill_descendants
from stoker.torchserve import Plan

# The front never runs user code, so a silence this long means that it is stuck or stopped.
_FRONT_TIMEOUT_S = 10
_LAST_LOG_S = 0.8
_DESCRIPTORS_WANTED = 16_384


def open_port(settings: Settings, source: str, log: Log) -> socket.socket:
    listener = bind(settings.host, settings.port, "See --host and --port.")
    log.emit(
        LogEvent.SERVER_STARTED, url=url_of(listener), model=source, version=stoker.__version__
    )
    return listener


def bind(host: str, port: int | None, advice: str, *, listens: bool = True) -> socket.socket:
    """With no port, `host` is the path of a Unix socket."""
    family = socket.AF_UNIX if port is None else socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    try:
        if port is not None:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        elif Path(host).is_socket():
            Path(host).unlink()
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind(host if port is None else (host, port))
        if listens:
            listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        address = host if port is None else f"{host}:{port}"
        raise StartError(f"Cannot listen on {address}: {error}. {advice}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_arbiter(
    listener: socket.socket | None,
    settings_for: Callable[..., Settings],
    model: Model,
    scratch: Path,
    log: Log,
    torchserve: Plan | None = None,
) -> int:
    """Run until told to stop, and return the exit status."""
    adopt_orphans()
    os.environ["TMPDIR"] = str(scratch.parent)  # Under a read-only root, it may be /dev/shm.
    settings = settings_for(model.settings)
    max_connections = min(_raise_descriptor_limit(), _DESCRIPTORS_WANTED) // 2
    if settings.max_queue > max_connections // 2:  # A full queue must leave room for /ping.
        settings = replace(settings, max_queue=max_connections // 2)
        message = f"max_queue is lowered to {settings.max_queue} to fit the limit on open files."
        log.emit(LogEvent.SETTING_DOUBTFUL, message=message)
    service = Service(
        settings, settings_for, model, max_connections, scratch / "tmp", RestartState(), torchserve
    )
    arbiter = _Arbiter(_Application(service, listener, scratch), log)
    try:
        arbiter.run()
    except SystemExit as halt:
        exit_status = 1 if halt.code else 0
    _clear_out()
    log.emit(LogEvent.SERVER_STOPPED, "error" if exit_status else None, exit_status=exit_status)
    return exit_status


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, service: Service, listener: socket.socket | None, scratch: Path) -> None:
        self.service = service
        self._options = {
            "bind": [f"fd://{listener.detach()}"] if listener else [],
            "workers": 1,
            "worker_class": FrontWorker,
            "worker_tmp_dir": str(scratch),
            "timeout": _FRONT_TIMEOUT_S,
            "graceful_timeout": 0,
            "control_socket_disable": True,
            "logger_class": _GunicornLog,
            "loglevel": "warning",
            "child_exit": self._after_front,
        }
        super().__init__()

    def _after_front(self, arbiter: Any, front: Any) -> None:
        _clear_out()
        for path in self.service.temporary_folder.glob("*.journal"):
            Journal(path).dispose()
        shutil.rmtree(self.service.temporary_folder, ignore_errors=True)
        if self.service.restart_state.get("has_given_up"):
            raise SystemExit(1)

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)


class _GunicornLog(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        self.error_log.setLevel(logging.WARNING)


class _Arbiter(Arbiter):  # type: ignore[misc]
    def __init__(self, application: _Application, log: Log) -> None:
        self._service = application.service
        self._looked_at = time.monotonic()
        super().__init__(application)
        LogBridge(log).install()

    def init_signals(self) -> None:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self.SIGNALS = [s for s in Arbiter.SIGNALS if not (is_under_nohup and s == signal.SIGHUP)]
        super().init_signals()

    def spawn_worker(self) -> int:
        Path(self.cfg.worker_tmp_dir).mkdir(0o700, parents=True, exist_ok=True)  # After a cleaner.
        # Held back until the front has its handlers, so that an early one is not lost.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            pid: int = super().spawn_worker()
        except BaseException as error:
            if os.getpid() == self.pid:
                raise
            # The front is a fork of this process, and must not go on to run our clean-up.
            status = getattr(error, "code", 1)
            os._exit(status if isinstance(status, int) else 1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return pid

    def handle_term(self) -> None:
        self._halt_after(signal.SIGTERM, self._service.settings.drain_s)

    def handle_int(self) -> None:
        self._halt_after(signal.SIGQUIT, 0)

    handle_hup = handle_term
    handle_quit = handle_int

    def _ignore(self) -> None:
        """gunicorn would start a second front, and with it a second copy of every worker."""

    handle_ttin = handle_ttou = handle_usr1 = handle_usr2 = handle_winch = _ignore

    def _halt_after(self, signum: int, drain_s: float) -> None:
        """Unlike gunicorn's, this keeps the port open, so that /ping can say `draining`."""
        self.kill_workers(signum)
        give_up_at = time.monotonic() + drain_s + EXIT_LIMIT_S + _LAST_LOG_S
        while self.WORKERS and (left_s := give_up_at - time.monotonic()) > 0:
            if {signal.SIGINT, signal.SIGQUIT} & set(self.wait_for_signals(left_s)):
                self.kill_workers(signal.SIGQUIT)
                give_up_at = min(give_up_at, time.monotonic() + _LAST_LOG_S)
            self.reap_workers()
        raise StopIteration

    def murder_workers(self) -> None:
        # If we were frozen too, as Serverless Inference does between calls, silence proves nothing.
        now = time.monotonic()
        if now - self._looked_at > _FRONT_TIMEOUT_S / 2:
            for front in self.WORKERS.values():
                front.tmp.notify()
        self._looked_at = now
        super().murder_workers()


def _raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        wanted = max(soft, min(hard, _DESCRIPTORS_WANTED))
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _clear_out() -> None:
    """Leave nothing of a front behind: its successor needs the memory."""
    give_up_at = time.monotonic() + 1.0
    while kill_descendants() and time.monotonic() < give_up_at:
        time.sleep(0.005)
