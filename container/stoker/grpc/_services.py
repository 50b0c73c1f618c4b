"""Between grpcio and the services, which take protobuf's messages and give dicts of fields."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from importlib.resources import files
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from stoker.grpc._refusal import Refusal

Fields = dict[str, Any]  # Older releases of protobuf take no dict as a value of a map.
_DESCRIPTORS = files("stoker.grpc") / "protos" / "descriptors.binpb"
MESSAGES = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS.read_bytes()).file
)
_POOL = next(iter(MESSAGES.values())).DESCRIPTOR.file.pool


class Drain:
    """Ends the streams that are only waiting, which would otherwise hold up the server's exit."""

    def __init__(self) -> None:
        self._has_begun = False
        self._waits: set[asyncio.Timeout] = set()

    def begin(self) -> None:
        self._has_begun = True
        for wait in self._waits:
            wait.reschedule(0)

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(0 if self._has_begun else None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise Refusal(503, "The server is shutting down.") from None


class Router(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Each service has a `name`, and for each method of its .proto file one in snake case.

    One that takes a stream is called for each request in turn.
    """

    def __init__(self, services: Iterable[Any], drain: Drain) -> None:
        self._handlers = {
            f"/{service.name}/{method.name}": _handler(service, method, drain)
            for service in services
            for method in _POOL.FindServiceByName(service.name).methods
        }

    def service(self, call: Any) -> Any:
        return self._handlers.get(call.method) or _refuser(call.method)


def _handler(service: Any, method: Any, drain: Drain) -> Any:
    answer = getattr(service, re.sub(r"(?<=.)(?=[A-Z])", "_", method.name).lower())
    request_class = MESSAGES[method.input_type.full_name]
    reply_class = MESSAGES[method.output_type.full_name]

    def read(data: bytes) -> Any:
        try:
            return request_class.FromString(data)
        except DecodeError:
            raise Refusal(400, f"The message is not a request for {method.name}.") from None

    async def one_reply(data: bytes, context: Any) -> Any:
        return reply_class(**await answer(read(data), context)).SerializeToString()

    async def many_replies(data: bytes, context: Any) -> None:
        async with aclosing(answer(read(data), context)) as replies:
            async for fields in replies:
                await context.write(reply_class(**fields).SerializeToString())

    async def many_requests(unused: Any, context: Any) -> None:
        while True:
            async with drain.waiting():
                data = await context.read()
            if data is grpc.aio.EOF:
                return
            await many_replies(data, context)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(_aborting(many_requests))
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(_aborting(many_replies))
    return grpc.unary_unary_rpc_method_handler(_aborting(one_reply))


def _aborting(handle: Callable[[Any, Any], Any]) -> Any:
    async def run(request: Any, context: Any) -> Any:
        try:
            return await handle(request, context)
        except Refusal as refusal:
            code, message = refusal.code, refusal.message
        return await context.abort(code, message)

    return run


def _refuser(method: str) -> Any:
    async def refuse(unused: Any, context: Any) -> None:
        if method.startswith("/org.pytorch.serve.grpc.management."):
            name = method.rpartition("/")[2]
            raise Refusal(501, f"Stoker has no gRPC management. For {name}, use the HTTP API.")
        raise Refusal(501, f"Stoker does not have {method} on this port.")

    return grpc.stream_stream_rpc_method_handler(_aborting(refuse))
