"""What the drill measures and the judge reads. No I/O."""

from dataclasses import dataclass, field
from statistics import median

from stoker._logs import Event


@dataclass(frozen=True)
class Sample:
    body: bytes
    headers: dict[str, str]
    name: str = "the sample"


@dataclass(frozen=True)
class Call:
    duration_s: float
    longest_wait_s: float  # What the deadline applies to: for a stream, the wait for one chunk.
    reply_bytes: int = 0
    is_stream: bool = False
    error: str | None = None  # The code, or the status where the handler set its own.
    message: str = ""
    sample: str = Sample.name
    opened_session: str | None = None


@dataclass(frozen=True)
class Survival:
    """What became of a session when its worker went."""

    failure: str | None = None
    change: str | None = None  # How its next answer differs from that of one which never moved.
    was_used: bool = False  # By a sample of its own.


@dataclass(frozen=True)
class Reading:
    """A worker's memory after a call and a cleanup, as /status gives it."""

    worker: int
    host_mb: float = 0.0
    host_peak_mb: float = 0.0
    host_growth_mb: float = 0.0
    gpu_growth_mb: float = 0.0
    cuda_peak_mb: float = 0.0
    resources: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Kill:
    recovery_s: float | None  # None if no worker came back.
    failure: str | None = None  # Why none did, or why the next call failed.
    change: str | None = None  # How the new worker's answer differs from the old one's.


@dataclass(frozen=True)
class Cancellation:
    worker: int
    after_s: float  # How far into the call its caller left.
    freed_s: float  # From then until a worker could take the next call.
    where: str | None = None
    change: str | None = None  # How the next answer differs from the usual one.


@dataclass(frozen=True)
class Dependence:
    """Whether an answer depends on the calls before it."""

    samples: int
    replays: int = 0  # How often new workers have repeated the change.
    sample: str = ""
    change: str | None = None


@dataclass(frozen=True)
class Contrast:
    """One sample's answer beside that of the other server."""

    sample: str
    change: str | None = None
    failure: Call | None = None  # The other server's.
    is_random: bool = False


@dataclass(frozen=True)
class Holder:
    """A global or attribute that grows with each request."""

    name: str
    bytes_per_request: float
    objects_per_request: float
    is_users: bool = True
    keeps_graph: bool = False
    line: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A model just after its load."""

    tensors: dict[str, dict[str, str]] = field(default_factory=dict)  # The facts of each, by name.
    answer: bytes = b""
    fallback: str | None = None  # Why it could not be loaded that way.


@dataclass(frozen=True)
class Comparison:
    tensors: int = 0
    differences: list[str] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Record:
    """Whatever the drill did not get as far as keeps its default."""

    events: list[Event] = field(default_factory=list)
    start_failure: str | None = None
    load_s: float = 0.0
    layout: str = ""
    gpus: list[str] = field(default_factory=list)
    gpu_total_mb: float = 0.0
    false_starts: list[Call] = field(default_factory=list)  # They killed their workers.
    call_in_a_fork: Call | None = None  # It failed, so this is the record of a drill with no fork.
    calls: list[Call] = field(default_factory=list)  # If one failed, it is the last.
    readings: list[Reading] = field(default_factory=list)
    kill: Kill | None = None
    survival: Survival | None = None
    killed_workers: set[int] = field(default_factory=set)  # By the drill itself.
    cancellations: list[Cancellation] | None = None
    can_compare: bool = False  # Whether any part of the answer repeats.
    order: Dependence | None = None
    against: str | None = None  # The other server's address.
    contrasts: list[Contrast] = field(default_factory=list)
    stray_examples: dict[str, str] = field(default_factory=dict)  # A path, by resource.
    unfinished: list[str] = field(default_factory=list)  # What the budget had no time for.
    samples: int = 1  # As given. The budget may not reach them all.
    holders: list[Holder] = field(default_factory=list)
    trace_failure: str | None = None
    comparison: Comparison | None = None  # Of a deferred load with an ordinary one.
    breakdown: str | None = None  # Why the drill could not go on.

    def logged(self, *names: str, **fields: object) -> list[Event]:
        return [
            event
            for event in self.events[:]
            if event["event"] in names and fields.items() <= event.items()
        ]

    @property
    def opens_sessions(self) -> bool:
        return any(call.opened_session for call in self.calls)

    @property
    def was_deferred(self) -> bool:
        return bool(self.gpus) and any(e["stage"] == "model" for e in self.logged("preloaded")[-1:])

    def usual_s(self, sample: str) -> float:
        calls = [call for call in self.calls if call.sample == sample]
        return median(call.duration_s for call in calls[1:] or calls)

    @property
    def usual_call_s(self) -> float:
        return median(call.duration_s for call in self.calls[1:] or self.calls)
