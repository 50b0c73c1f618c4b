"""Reading what the front tells a worker to do."""

from msgspec.structs import astuple

from stoker.ipc import _wire as wire
from stoker_handler._protocol import HandlerRequest


def read_order(
    reader: wire.Reader, *, is_batching: bool
) -> tuple[list[HandlerRequest], wire.Message]:
    """Any requests that come next, and the order that follows them."""
    requests = []
    while isinstance(head := reader.message(), wire.JobMember):
        request = HandlerRequest(head.id, reader.body(), *astuple(head)[1:])
        if is_batching:
            request.body_as_sent = bytes(request.body)
        requests.append(request)
    return requests, head
