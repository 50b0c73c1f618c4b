"""What a soak saw from outside the server. Times are seconds on one monotonic clock."""

from dataclasses import dataclass, field
from math import inf


@dataclass(slots=True)
class Call:
    tag: int
    kind: str  # "plain", or the fault that it carries.
    deadline_s: float
    expected_crc: int
    connected_at: float = 0.0
    sent_at: float = 0.0
    answered_at: float | None = None  # When the reply's head came.
    ended_at: float = 0.0
    # "ok", an error's code, "left" by its caller, "closed" before the reply's end, or "silent".
    outcome: str = "silent"
    is_stream: bool = False
    was_queued: bool = False  # Its error says that no worker was free.
    request_id: str | None = None
    reply_tag: int | None = None
    reply_crc: int | None = None
    surplus_bytes: int = 0  # What followed the last reply on its connection.


@dataclass(slots=True)
class Ping:
    sent_at: float
    ended_at: float
    status: int | None


@dataclass(slots=True)
class Fault:
    """One that no call carries. It lasts until its process has gone, or goes on again."""

    kind: str
    at: float
    pid: int | None = None
    ended_at: float = inf
    repaired_at: float = inf  # When an unloadable model was made loadable again.


@dataclass(slots=True)
class Job:
    pid: int
    tags: list[int]


@dataclass(slots=True)
class Sample:
    at: float
    pid: int
    role: str
    owner: int | None  # The process that it must not outlive.
    descriptors: int
    memory_mb: float


@dataclass
class Record:
    max_growth_mb: float
    deadline_s: float = 20
    calls: list[Call] = field(default_factory=list)
    pings: list[Ping] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    survivors: list[str] = field(default_factory=list)  # Of the last shutdown.
    exit_status: int | None = None
    bugs: list[str] = field(
        default_factory=list
    )  # That the server's log, or the soak, owned up to.
