"""The front, dressed as gunicorn's one gevent worker."""

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import gevent.events
from gunicorn import http
from gunicorn.http import wsgi
from gunicorn.http.errors import ParseException
from gunicorn.workers.ggevent import GeventWorker

from stoker._logs import Log
from stoker.arbiter._log_bridge import LogBridge
from stoker.front import Front
from stoker.front.http import Connection, Environ, MalformedRequest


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
        self._front = Front(self.app.service, log, partial(parse_head, self.cfg))

    def run(self) -> NoReturn:
        self._front.serve(self.sockets, self._beat)

    def _beat(self) -> bool:
        self.tmp.notify()
        return bool(self.alive and os.getppid() == self.ppid)


def parse_head(
    cfg: Any, connection: Connection, data: bytes
) -> tuple[Environ, Callable[[], bytes]]:
    """gunicorn's parser, as the front's HeadParser."""
    addresses = connection.address, connection.socket.getsockname()
    parser = http.get_parser(cfg, connection.socket, connection.address)
    parser.unreader.unread(data)
    request = _parsing(next, parser)
    connection.headers = {}
    for name, value in request.headers:
        earlier = connection.headers.get(name)
        connection.headers[name] = value if earlier is None else f"{earlier},{value}"
    connection.read_body, connection.has_whole_body = partial(_parsing, request.body.read), False
    connection.must_close, connection.can_chunk = request.should_close(), request.version > (1, 0)
    # gunicorn would take this one for a proxy's word on where the routes are.
    request.headers = [header for header in request.headers if header[0] != "SCRIPT_NAME"]
    return wsgi.create(request, connection, *addresses, cfg)[1], parser.unreader.take_buffered


def _parsing(read: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return read(argument)
    except ParseException as error:
        # Only the kind of error: its text quotes the caller's bytes, which may be a payload.
        raise MalformedRequest(type(error).__name__) from None
