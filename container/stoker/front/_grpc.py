"""The front's side of gRPC: the process that speaks it, and the socket on which that calls us."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from math import inf
from pathlib import Path

import gevent

from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.common import MB, Failure, LogEvent, Settings
from stoker.front.http import Answer, App, Connection, error_answer
from stoker.ipc import wire
from stoker.ipc.parent import Process

Reword = Callable[[Answer, Failure], Answer]
_SOCKET_NAME = "grpc.sock"
_SILENCE_LIMIT_S = 60.0
_RETRY_DELAY_S = 1.0
_HANDOVER_S = 0.25


class GrpcGateway:
    def __init__(
        self, settings: Settings, folder: Path, restart_state: RestartState, log: Log
    ) -> None:
        self._settings, self._folder = settings, folder
        self._restart_state, self._log = restart_state, log
        self._process: Process | None = None
        self._keeper: gevent.Greenlet | None = None
        self._is_draining = False

    @property
    def is_running(self) -> bool:
        return bool(self._keeper)

    def start(
        self,
        app: App,
        accept: Callable[[socket.socket, App], None],
        reword: Reword | None,
        give_up: Callable[[], None],
    ) -> None:
        """It does nothing unless grpc_port is set. `reword` is for the errors of all but /v2."""
        if self._settings.grpc_port is None:
            return

        def answer(connection: Connection) -> Answer:
            reply = app(connection)
            put = None if connection.request.path.startswith("/v2") else reword
            if not isinstance(reply.body, list):
                return reply._replace(body=_marked(reply.body, put))
            return put(reply, reply.failure) if put and reply.failure else reply

        accept(_private_listener(self._folder), answer)
        self._keeper = gevent.spawn(self._keep_running, give_up)

    def drain(self, limit_s: float = 0.0) -> None:
        """The process sends new calls away, and exits when it has answered those that it has.

        Some of those have yet to reach us, so this waits a moment, in which they are still served.
        """
        self._is_draining = True
        if self._process and self._keeper:
            self._process.hang_up()
            self._keeper.join(min(limit_s, _HANDOVER_S))

    def _keep_running(self, give_up: Callable[[], None]) -> None:
        # A first start that fails is a mistake in the settings, which waiting will not mend.
        is_first = self._restart_state.get("grpc_port") is None
        give_up_at = 0 if is_first else time.monotonic() + self._settings.exit_after_s
        while not self._is_draining:
            has_listened, problem = self._run()
            if self._is_draining:
                return
            if has_listened:
                give_up_at = time.monotonic() + self._settings.exit_after_s
            elif time.monotonic() > give_up_at:
                self._log.emit(LogEvent.START_FAILED, message=problem)
                give_up()
            self._log.emit(LogEvent.GRPC_DIED, message=problem)
            gevent.sleep(0 if has_listened else _RETRY_DELAY_S)

    def _run(self) -> tuple[bool, str]:
        """One process's life: whether it came to listen, and why it ended."""
        if not find_spec("grpc"):
            return False, "grpc_port needs the extra `grpc`: pip install 'stoker[grpc]'."
        self._process = process = Process(lambda stream, output: self._note(output))
        process.spawn("stoker.grpc", {"GRPC_VERBOSITY": "ERROR", **os.environ})
        process.send([wire.frame(order := self._order())])
        has_listened, problem, messages = False, None, process.messages()
        while report := self._next_report(messages):
            problem = report.error
            if not (problem or has_listened):
                has_listened = True
                self._restart_state.set("grpc_port", report.port)
                host = f"[{order.host}]" if ":" in order.host else order.host
                self._log.emit(
                    LogEvent.GRPC_STARTED, address=f"{host}:{report.port}", pid=process.pid
                )
        if self._is_draining:  # It reports no more, however long its last calls take.
            process.await_exit(self._settings.drain_s)
        self._process = None
        process.drain_output()
        process.reap()
        return has_listened, problem or "The gRPC process died or hung."

    def _next_report(self, messages: Iterator[wire.Message]) -> wire.GrpcReport | None:
        report = gevent.with_timeout(_SILENCE_LIMIT_S, next, messages, None, timeout_value=None)
        return report if isinstance(report, wire.GrpcReport) else None

    def _order(self) -> wire.ServeGrpc:
        settings = self._settings
        return wire.ServeGrpc(
            str(self._folder),
            _SOCKET_NAME,
            settings.grpc_host or settings.host,
            self._restart_state.get("grpc_port") or settings.grpc_port or 0,
            settings.grpc_management_port,
            # With room for the rest of a message, so that it is the front that judges a near miss.
            (settings.max_payload_mb * MB or inf) + wire.SMALL_BYTES,
            settings.max_connection_s or inf,
        )

    def _note(self, output: object) -> None:
        self._log.emit(LogEvent.SERVER_LOG, logger="grpc", message=getattr(output, "message", ""))


def _private_listener(folder: Path) -> socket.socket:
    """Only our own user can enter the folder's parent."""
    folder.mkdir(0o700, exist_ok=True)
    listener, folder_fd = socket.socket(socket.AF_UNIX), os.open(folder, os.O_PATH)
    listener.bind(f"/proc/self/fd/{folder_fd}/{_SOCKET_NAME}")  # Its own path could be too long.
    os.close(folder_fd)
    (folder / _SOCKET_NAME).chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    return listener


def _marked(pieces: Iterable[bytes], reword: Reword | None) -> Iterator[bytes]:
    """HTTP can only cut a stream short, but gRPC can say why it broke."""
    from stoker.front.routes import StreamBroken  # Flask must not load before the template starts.

    try:
        for piece in pieces:
            yield wire.PIECE_MARK + piece
    except StreamBroken as broken:
        error = error_answer(broken.failure, broken.request_id)
        error = reword(error, broken.failure) if reword else error
        yield b"%b%d%b" % (wire.FAILURE_MARK, error.status, b"".join(error.body))
