"""Calling the front: as much of HTTP as its own replies need, on connections that stay open."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from stoker.common import MB
from stoker.grpc._refusal import Refusal
from stoker.ipc import wire
from stoker_handler._for_server import CUSTOM_ATTRIBUTES

_MOST_IDLE_CONNECTIONS = 256
# A handler's stream may be endless, and a call with one reply has to hold all of it.
_MOST_GATHERED_BYTES = 100 * MB
_PASSED_ON = ("authorization", "traceparent", "x-amzn-trace-id")  # From metadata to headers.
_UNFIT_FOR_A_HEADER = re.compile(r"[\x00-\x1f\x7f]|^ | $")


class Reply:
    def __init__(self, head: bytes, reader: asyncio.StreamReader) -> None:
        self.status = int(head[9:12])
        self.has_ended = False
        self._head, self._lower_head, self._reader = head, head.lower(), reader

    def header(self, name: str) -> str | None:
        """`name` is in lower case."""
        if (start := self._lower_head.find(f"\r\n{name}: ".encode())) < 0:
            return None
        start += len(name) + 4
        return self._head[start : self._head.index(b"\r\n", start)].decode(errors="replace")

    async def body(self) -> bytes:
        if not self.header("transfer-encoding"):
            body = await self._reader.readexactly(int(self.header("content-length") or 0))
            self.has_ended = True
            return body
        gathered = bytearray()
        async for chunk in self.chunks():
            gathered += chunk
            if len(gathered) > _MOST_GATHERED_BYTES:
                limit_mb = _MOST_GATHERED_BYTES // MB
                raise Refusal(413, f"The handler streamed over {limit_mb} MB. Ask for a stream.")
        return bytes(gathered)

    async def chunks(self) -> AsyncIterator[bytes]:
        """As the handler made them. A reply that is no stream is one chunk."""
        if not self.header("transfer-encoding"):
            yield await self.body()
            return
        pieces: list[bytes] = []
        while size_bytes := int(await self._reader.readuntil(b"\r\n"), 16):
            data = await self._reader.readexactly(size_bytes + 2)
            mark, piece = data[:1], data[1:-2]
            if mark == wire.FAILURE_MARK:
                raise Refusal.from_reply(int(piece[:3]), piece[3:], self.header("x-request-id"))
            pieces.append(piece)
            if len(piece) < wire.PIECE_BYTES:
                if chunk := b"".join(pieces):
                    yield chunk
                pieces.clear()
        await self._reader.readexactly(2)
        self.has_ended = True


class Front:
    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    @asynccontextmanager
    async def call(
        self,
        context: Any,
        path: str,
        body: Sequence[bytes] | None = None,
        headers: Mapping[str, str] = {},
    ) -> AsyncIterator[Reply]:
        """A POST if it has a body. To leave before the reply's end hangs up, which cancels it."""
        head = _head(context, path, body, headers)
        writer, can_go_on = None, False
        try:
            reader, writer = await self._connect()
            writer.write(b"".join([head, *(body or ())]))
            reply = Reply(await reader.readuntil(b"\r\n\r\n"), reader)
            try:
                if reply.status >= 400:
                    request_id = reply.header("x-request-id")
                    raise Refusal.from_reply(reply.status, await reply.body(), request_id)
                yield reply
            finally:
                can_go_on = reply.has_ended and not reply.header("connection")
        except (OSError, asyncio.IncompleteReadError):
            raise Refusal(503, "The server dropped the request. Its log says why.") from None
        finally:
            if writer and can_go_on and len(self._idle) < _MOST_IDLE_CONNECTIONS:
                self._idle.append((reader, writer))
            elif writer:
                writer.transport.abort()

    async def get(self, context: Any, path: str) -> bytes:
        async with self.call(context, path) as reply:
            return await reply.body()

    async def is_ok(self, context: Any, path: str) -> bool:
        try:
            async with self.call(context, path) as reply:
                await reply.body()
        except Refusal as refusal:
            if refusal.status < 500 and refusal.status != 404:
                raise
            return False
        return reply.status == 200

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await asyncio.open_unix_connection(self._socket_path, limit=MB)


@lru_cache(maxsize=256)
def model_path(name: str, version: str, before_version: str = "") -> str:
    if not name:
        raise Refusal(400, "The request names no model.")
    if "/" in name + version or len(name + version) > 1024:  # A slash would lead to another route.
        raise Refusal(404, f"There is no model {name[:200]!r} of the version {version[:200]!r}.")
    return f"{quote(name)}/{before_version}{quote(version)}" if version else quote(name)


def _head(
    context: Any, path: str, body: Sequence[bytes] | None, headers: Mapping[str, str]
) -> bytes:
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: grpc\r\n"
    passed_on = [each for each in context.invocation_metadata() if each[0] in _PASSED_ON]
    for name, value in (*passed_on, *headers.items()):
        if _UNFIT_FOR_A_HEADER.search(value):
            raise Refusal(400, f"{name} has a control character, or a space at one end.")
        head += f"{name}: {value}\r\n"
    if (left_s := context.time_remaining()) is not None:
        head += f"{CUSTOM_ATTRIBUTES}: deadline_ms={max(1, round(left_s * 1000))}\r\n"
    return f"{head}Content-Length: {sum(map(len, body or ()))}\r\n\r\n".encode()
