"""What the scheduler can be told, besides requests and their replies."""

from msgspec import Struct

from stoker.common import Failure
from stoker.ipc import wire
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._state import Request, Worker


class Event(Struct):
    pass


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


class Skipped(Event):
    """The worker found the request cancelled, and never began it."""

    worker: Worker
    request: Request


class SessionsUsed(Event):
    worker: Worker
    request: Request
    news: wire.SessionsUsed


class SessionEnded(Event):
    id: str
    loss: str | None = None  # Why, if it was not closed on purpose.


class WorkerDied(Event):
    worker: Worker
    failure: Failure  # For the requests that it had begun.


class WorkerGone(Event):
    """Its whole process tree has exited, or it was never forked."""

    worker: Worker
    host_free_bytes: int
