"""Whatever a worker writes on its channel, the front gets messages or ChannelClosed."""

from contextlib import suppress
from io import BytesIO

from stoker._logs import as_json, as_text
from stoker.common._errors import Failure
from stoker.ipc import _wire as wire

SEEDS = [
    wire.frame(wire.Forked(7)) + wire.frame(wire.Ready(wire.Memory(), 0, True, 1)),
    wire.frame(wire.Reply(0, 200, {"a": "b"}), 2) + b"hi",
    wire.frame(wire.Chunk(0, wire.End(0.1, {"a": 1}, 1)), 1) + b"x" + wire.frame(wire.Lingering()),
    wire.frame(wire.Failed(0, 500, "handler_error", "text", {"stage": "x", "n": [1, {2: 3}]})),
    wire.frame(wire.Done(wire.Memory(1, 2), wire.Fault("why", "text"))),
    wire.frame(wire.GpuReport([wire.Gpu("uuid", "name")])) + wire.frame(wire.Xid("uuid", 79)),
]


def check(data):
    reader = wire.Reader(BytesIO(data))
    with suppress(wire.ChannelClosed):
        while True:
            message = reader.message()
            assert sum(map(len, reader.body_pieces())) < len(data)
            again = wire.Reader(BytesIO(wire.frame(message))).message()
            assert type(again) is type(message)
            if isinstance(message, wire.Failed):  # The one message whose fields are free in form.
                failure = Failure(message.code, message.message, message.details, 500)
                assert len(failure.body("id")) <= 2048
                event = {**failure.details, "time": "", "level": "error", "event": "fuzz"}
                assert as_json(event).count(b"\n") == 1
                as_text(event)
