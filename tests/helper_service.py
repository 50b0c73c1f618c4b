"""The service that tests/handlers/helped.py talks to over a socket."""

import socketserver
import threading
from contextlib import contextmanager, suppress

from tests.handlers.helped import work


class _Session(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            for line in self.rfile:
                self.wfile.write(f"{work(line)}\n".encode())


@contextmanager
def helper_service():
    """Yields the variables that tell the handler where it is."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Session) as service:
        service.daemon_threads = True
        threading.Thread(target=service.serve_forever, args=(0.02,)).start()
        try:
            yield {"SERVICE_PORT": str(service.server_address[1])}
        finally:
            service.shutdown()
