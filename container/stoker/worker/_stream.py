"""One request's generator, which takes turns with the others of its batch on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stoker.worker._interruption import Interrupter
from stoker.worker._modes import Modes
from stoker_handler._for_server import Call, HandlerRequest


class Stream:
    def __init__(
        self, request: HandlerRequest, chunks: Iterator[bytes], interrupter: Interrupter
    ) -> None:
        self.request = request
        self.shields = 0  # Those that it is suspended in.
        self._chunks = chunks
        self._interrupter = interrupter
        self._modes = Modes()

    def next_chunk(self) -> bytes | None:
        with self._turn():
            chunk: bytes | None = self._interrupter.run(next, self._chunks, None)
        return chunk

    def close(self) -> None:
        """Run its `finally` blocks now, while they still count as its request's."""
        with suppress(BaseException), self._turn():
            getattr(self._chunks, "close", lambda: None)()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        shields = self._interrupter.holds
        try:
            with Call([self.request]), self._modes.turn():
                yield
        finally:
            self.shields += self._interrupter.holds - shields
