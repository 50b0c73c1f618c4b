"""The gRPC process. It is a fresh one, since grpcio is safe with neither gevent nor fork."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any

import grpc
import uvloop

from stoker.grpc._front import Front
from stoker.grpc._health import Health
from stoker.grpc._open_inference import OpenInference
from stoker.grpc._services import Drain, Router
from stoker.grpc._torchserve import TorchServe
from stoker.ipc import Channel, attach, descriptors_from_arguments, leave, wire

_HEARTBEAT_S = 1.0
_GRACE_S = 10**6  # The front ends this process when its own time is up.
_MOST_INT = 2**31 - 1


async def _serve(channel: Channel, order: wire.ServeGrpc) -> None:
    os.chdir(order.folder)  # A socket's whole path could be too long to connect to.
    front, drain = Front(order.socket_name), Drain()
    services = [TorchServe(front), OpenInference(front), Health(front, drain)]
    try:
        server, port = await _listen(order, order.port, Router(services, drain))
    except OSError as error:
        message = f"Cannot listen on {order.host}:{order.port}: {error}. See --grpc-port."
        channel.send(wire.GrpcReport(error=message))
        return
    servers = [server]
    if order.management_port is not None:
        with suppress(OSError):  # All that is lost is the words of a refusal.
            servers.append((await _listen(order, order.management_port, Router([], drain)))[0])

    front_has_hung_up = asyncio.Event()
    (loop := asyncio.get_running_loop()).add_reader(channel.socket, front_has_hung_up.set)
    while not front_has_hung_up.is_set():
        channel.send(wire.GrpcReport(port))
        with suppress(TimeoutError):
            await asyncio.wait_for(front_has_hung_up.wait(), _HEARTBEAT_S)
    loop.remove_reader(channel.socket)
    drain.begin()
    await asyncio.gather(*(each.stop(_GRACE_S) for each in servers))


async def _listen(order: wire.ServeGrpc, port: int, router: Router) -> tuple[Any, int]:
    is_v6 = ":" in order.host
    # grpcio's own error does not say what was wrong.
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    socket.create_server((order.host, port), family=family).close()
    options = {
        "grpc.so_reuseport": 0,  # Or two servers would share the port without a word.
        # Or grpcio would cancel part of a burst, which is for the front to admit or refuse.
        "grpc.server.max_pending_requests": _MOST_INT,
        "grpc.server.max_pending_requests_hard_limit": _MOST_INT,
        "grpc.max_receive_message_length": int(min(order.max_message_bytes, _MOST_INT)),
        "grpc.max_connection_age_ms": int(min(order.max_connection_s * 1000, _MOST_INT)),
    }
    server = grpc.aio.server(handlers=[router], options=list(options.items()))
    port = server.add_insecure_port(f"[{order.host}]:{port}" if is_v6 else f"{order.host}:{port}")
    await server.start()
    return server, port


def main() -> None:
    channel = attach(descriptors_from_arguments())
    with suppress(ConnectionError, wire.ChannelClosed):
        order = channel.reader.message()
        assert isinstance(order, wire.ServeGrpc)
        uvloop.new_event_loop().run_until_complete(_serve(channel, order))
    leave(0)


main()
