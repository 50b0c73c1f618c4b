"""Everything that the scheduler can be told."""

from typing import Any

from msgspec import Struct

from stoker.common import Failure
from stoker.ipc import wire
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._state import Request, Worker


class Event(Struct):
    """This one itself says only that time has passed."""


class Submitted(Event):
    request: Request


class Abandoned(Event):
    """The caller has gone. If the request has already ended, nothing happens."""

    request: Request
    failure: Failure


class Paused(Event):
    """The front has no memory for more replies, or has some again."""

    is_paused: bool


class StreamPaused(Event):
    """A stream's reader has fallen behind, or has caught up."""

    request: Request
    is_paused: bool


class Draining(Event):
    limit_s: float


class Placed(Event):
    placements: list[Placement]


class HostMemoryChanged(Event):
    """Another model has come or gone."""

    free_bytes: int


class CannotStart(Event):
    message: str


class GpuLost(Event):
    uuid: str
    reason: str


class TemplateSaid(Event):
    message: wire.Message  # Its death comes as a LoadFailed.


class WorkerSaid(Event):
    worker: Worker
    message: wire.Message
    host_free_bytes: int = 0  # With a Ready.


class Replied(Event):
    worker: Worker
    request: Request
    status: int
    is_last: bool
    part: object = None  # It comes back in a Deliver, if the caller is to have it.


class SlotsOffered(Event):
    """The worker has read its batch, and waits for up to this many latecomers to it."""

    worker: Worker
    free_slots: int


class WorkerDied(Event):
    worker: Worker
    message: str
    details: dict[str, Any]
    had_started_job: bool


class WorkerGone(Event):
    """Its whole process tree has exited, or it was never forked."""

    worker: Worker
    host_free_bytes: int
