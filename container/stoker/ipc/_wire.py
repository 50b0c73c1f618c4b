"""Every message between Stoker's processes, and how one is framed.

A frame is two lengths, a MessagePack message, and a body that is never copied into the message.
Nothing is pickled: the front must stay safe from whatever a handler does to its worker.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from io import BufferedReader, RawIOBase
from signal import SIGRTMIN
from typing import Any, Literal, NamedTuple

import msgspec

from stoker.common import MB, Level, to_mb
from stoker_handler._for_server import Operation

# Makes a process dump its stack, and a worker look at its shared state. Libraries that want a
# real-time signal take theirs from either end of the range.
INTERRUPT_SIGNAL = SIGRTMIN + 11
# A worker that must exit is killed after this. With drain_s, it fits into the 30 s that SageMaker
# allows after SIGTERM.
EXIT_LIMIT_S = 4.5
# Large bodies move in pieces of this size, so that no single copy delays a deadline.
PIECE_BYTES = 1 * MB
# Up to this size, one copy costs less than a second system call.
SMALL_BYTES = 64 * 1024

# A fault's reason and a failed load's cause: a deferred load may have left a tensor on the host.
MIXED_DEVICES = "mixed_devices"
# A fault's reason: Cancelled was raised in the handler, so its state cannot be trusted.
INTERRUPTED = "on_cancel"
# A failed load's causes, which might not recur with fewer copies or models beside it.
OUT_OF_MEMORY, CROWDED = "out_of_memory", "crowded"

CheckKind = Literal["health", "clean_up", "sample"]


class Descriptors(NamedTuple):
    """What the front gives each process that it starts."""

    channel: int
    stdout: int
    stderr: int
    stacks: int
    lifeline: int
    shared: int


class PreforkStage(IntEnum):
    """How much the template loads before it forks."""

    TORCH = 0
    IMPORTS = 1
    WEIGHTS = 2
    MODEL = 3

    def __str__(self) -> str:
        return self.name.lower()


class Resource(msgspec.Struct, array_like=True, frozen=True):
    """Something besides memory that a worker can run out of."""

    name: str
    used: int
    free: int


class Memory(msgspec.Struct, array_like=True, frozen=True):
    """A worker's memory after a batch, its children's included. Peaks are those of that batch."""

    host_bytes: int = 0
    host_peak_bytes: int = 0
    cuda_live_bytes: int = 0
    cuda_peak_bytes: int = 0
    cuda_reserved_bytes: int = 0
    # For the whole of the worker's GPUs, whoever uses them. 0 where they were not measured.
    gpu_free_bytes: int = 0
    gpu_total_bytes: int = 0
    is_clean: bool = False
    ran_out: bool = False
    resources: tuple[Resource, ...] = ()
    cuda_reserved_peak_bytes: int = 0
    gpu_others_bytes: int = 0  # In use by anything but its own torch, when that was last measured.
    holds_cache: bool = False  # A large batch's cache was kept for the next one.
    # The batch ran out of memory on a shared GPU, and this much held by others would explain that.
    crowded_out_by_bytes: int = 0
    written_files: frozenset[str] = frozenset()  # Those that it keeps open between requests.
    sessions: int = 0  # In memory.

    @property
    def unused_reserve_bytes(self) -> int:
        return self.cuda_reserved_bytes - self.cuda_live_bytes

    def in_mb(self) -> dict[str, float]:
        """As the log and /status give it."""
        names = ["host", "host_peak"]
        names += ["cuda_live", "cuda_peak", "cuda_reserved"] if self.cuda_reserved_bytes else []
        return {f"{name}_mb": to_mb(getattr(self, f"{name}_bytes")) for name in names}


class Fault(msgspec.Struct, array_like=True, frozen=True):
    """Why a worker must not be used again."""

    reason: str
    message: str
    traceback: str | None = None


class Slow(msgspec.Struct, array_like=True, gc=False):
    """The line at which a batch that was far slower than usual spent the most time."""

    where: str
    stack: str
    time_s: float


class End(msgspec.Struct, array_like=True, gc=False):
    """What a worker says of a batch, with the last part of each of its replies."""

    work_s: float  # Until its first answer.
    stages_ms: dict[str, float]
    batch_size: int
    pauses: bool = False  # The worker begins nothing more until the front has had its Done.
    peak_mb: float | None = None
    gpu_peak_mb: float | None = None
    growth_mb: float | None = None
    longest_wait_s: float = 0.0  # For its first answer, or between two chunks.
    slow: Slow | None = None


class NamedSession(msgspec.Struct, array_like=True, frozen=True):
    """The session that a request's caller has named."""

    id: str
    key: str  # Names its file. Empty if the front has no such session.
    is_sequence: bool = False
    is_empty: bool = False  # No handler has yet asked for its dict.


class Gpu(msgspec.Struct, frozen=True):
    uuid: str
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    utilization_percent: int | None = None
    lost: str | None = None  # Why the GPU cannot be used any more.


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


# Front to template. After this, each byte that it is sent carries the descriptors for one fork.


class Load(Message):
    model_dir: str
    device: str
    stage: PreforkStage
    threads: int
    cleanup_peak_bytes: int
    max_batch_size: int | None
    dialect: str = "auto"
    gpus: tuple[str, ...] = ()  # All that workers will use.
    gpus_per_worker: int = 0
    workers_per_gpu: int = 1  # At most, spares included.
    model_name: str | None = None  # If it shares the server with other models.
    environ: dict[str, str] = {}  # What a fork of the root template has still to be given.
    overrides_threads: bool = False  # `threads` is the user's choice, over OMP_NUM_THREADS.
    journal: str | None = None  # Where to list the temporary files that it makes.


class ForkTemplates(Message):
    """In place of a Load: be the root template, whose forks are the models' templates."""


# Template to front.


class Loaded(Message):
    stage: PreforkStage
    dialect: str | None
    obstacle: str | None = None  # Why no attempt was made to defer uploads.


class Tainted(Message):
    """A stage left something that a fork would break. A template or a new worker then exits."""

    safe_stage: PreforkStage
    reason: str
    cause: str  # For the `preloaded` event.
    is_exclusive: bool  # It holds something that two copies of the model may not both have.


class Exited(Message):
    pid: int
    exit_code: int  # Negative for a signal.


# Front to worker.


class Start(Message):
    gpus: tuple[str, ...]
    journal: str  # Where to list the temporary files that it makes.
    front_pid: int
    on_cancel: str
    shares_gpus: bool  # With other workers or spares.
    is_standby: bool  # Open the device, answer with StandingBy, and wait for a Proceed.
    max_concurrency: int | None
    sessions_folder: str
    session_prefix: str  # Of the ids that it makes.
    session_idle_s: float


class Proceed(Message):
    """A standby is to become a worker."""


class Request(Message):
    """The frame's body is the request's."""

    number: int  # Counts up for each worker. The request is wanted while its slot holds this.
    slot: int
    id: str
    headers: dict[str, str]
    deadline_at: float
    deadline_s: float
    query: str
    operation: Operation
    model_name: str
    session: NamedSession | None = None
    no_room_for_session: str = ""  # Why it may not open one.


class Locate(Message):
    """Say where one of several running requests is, with a Stack."""

    slot: int


class Cancel(Message):
    """Stop one of several running requests, if it is a task."""

    slot: int
    insists: bool  # Even inside a shield, or with a file open.


class SaveSession(Message):
    """Answered with SessionSaved."""

    key: str
    room_bytes: int
    drops: bool  # From memory, once it is saved.


class DropSession(Message):
    key: str


class Check(Message):
    """Probe the device, and then run health_fn, clean up or replay a sample. Answered with Done."""

    kind: CheckKind


# Worker to front.


class Forked(Message):
    pid: int


class Ready(Message):
    memory: Memory
    inherited_bytes: int  # Host memory that came with the fork, which another copy would share.
    is_warm: bool  # It has answered warm-up samples.
    batch_size: int
    steps_s: dict[str, float] = {}  # How long each part of its start took.
    signature: dict[str, Any] = {}  # Its inputs and outputs, if the model's file declares them.
    concurrency: int | None = None  # If requests run side by side, as tasks or on threads.


class StandingBy(Message):
    pass


class LoadFailed(Message):
    """From a worker or the template, which then exits."""

    message: str
    details: dict[str, Any]  # For the log.


class Reply(Message):
    """The head of a reply. The frame's body is all of it, or the first chunk of a stream."""

    slot: int
    status: int
    headers: dict[str, str]
    end: End | None = None


class Chunk(Message):
    slot: int
    end: End | None = None


class Failed(Message):
    slot: int
    status: int
    code: str
    message: str
    details: dict[str, Any]  # For the log. A `message` among them is logged in the other's place.
    end: End | None = None  # None if the request was cancelled before it began.


class Split(Message):
    """A batch failed as a whole, and is being tried again in halves."""

    size: int
    message: str


class Stack(Message):
    slot: int
    dump: str  # As faulthandler writes one.
    stages_ms: dict[str, float]


class SessionsUsed(Message):
    """What a request has done so far. It comes before the first and the last part of its reply."""

    slot: int
    has_read: bool  # The session that it named, whose file is therefore void.
    closed_keys: list[str]
    opened: NamedSession | None


class SessionSaved(Message):
    key: str
    size_bytes: int
    save_s: float
    error: str | None = None
    is_disk_full: bool = False
    is_too_soon: bool = False


class Report(Message):
    """From a worker that still has requests running, whose memory is counted too."""

    memory: Memory
    fault: Fault | None = None


class Lingering(Message):
    """A worker that was told to exit is waiting for the handler's threads."""


class Done(Message):
    """After a pause or a check. The worker can take more, unless it names a fault."""

    memory: Memory
    fault: Fault | None = None


# Monitor to front.


class GpuReport(Message):
    gpus: list[Gpu]
    driver: str | None = None
    error: str | None = None  # Why NVML cannot be used.


class Xid(Message):
    uuid: str
    xid: int


# Between the front and the gRPC process, whose calls go over HTTP on a socket of their own.

# There, each chunk of a stream begins with one of these. A failure's status and body follow it.
PIECE_MARK, FAILURE_MARK = b"+", b"!"


class ServeGrpc(Message):
    folder: str
    socket_name: str
    host: str
    port: int
    management_port: int | None
    max_message_bytes: float
    max_connection_s: float


class GrpcReport(Message):
    """Sent again and again while it listens, as a sign of life."""

    port: int = 0
    error: str | None = None  # Why it cannot listen.


# On a child's stdout, as a line of JSON after the record mark, so that they keep their place
# among what the handler prints.


class LogRecord(Message):
    level: Level
    logger: str
    message: str
    fields: dict[str, Any] | None = None  # The call's `extra`.
    request_id: str | None = None


class Metric(Message):
    name: str
    value: float
    unit: str
    is_counter: bool


_AnyMessage = (
    Load | Loaded | Tainted | Exited | Start | Request | Check | Forked | Ready | LoadFailed | Reply
    | Chunk | Failed | Split | Lingering | Done | GpuReport | Xid | Proceed | StandingBy
    | ForkTemplates | ServeGrpc | GrpcReport
    | Locate | Cancel | SaveSession | DropSession | Stack | SessionsUsed | SessionSaved | Report
)  # fmt: skip
_LENGTHS = struct.Struct("<IQ")
_MESSAGE_LIMIT_BYTES = 4 * MB
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_AnyMessage).decode


class ChannelClosed(Exception):
    """The other process has gone, or what it sent is not a frame."""


def frame(message: Message, body_bytes: int = 0) -> bytes:
    """Everything of a frame but its body."""
    encoded = _encode(message)
    return _LENGTHS.pack(len(encoded), body_bytes) + encoded


def keep_buffers() -> None:
    """Have glibc reuse the memory of large bodies. Fresh pages cost more than the copying does."""
    bytes(16 * MB)  # It keeps up to twice the largest block that has been freed.


class Reader:
    """Reads frames. After `message`, the caller takes a body that is not empty."""

    def __init__(self, source: RawIOBase, buffer_bytes: int = SMALL_BYTES) -> None:
        self._stream = BufferedReader(source, buffer_bytes)
        self.body_bytes = 0

    def message(self) -> Message:
        message_bytes, self.body_bytes = _LENGTHS.unpack(self.read(_LENGTHS.size))
        if message_bytes > _MESSAGE_LIMIT_BYTES:
            raise ChannelClosed(f"a message claims {message_bytes} bytes")
        try:
            message: Message = _decode(self.read(message_bytes))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ChannelClosed(str(error)) from None
        return message

    def body(self) -> bytearray:
        body = bytearray(self.body_bytes)
        if self._stream.readinto(body) < len(body):
            raise ChannelClosed("a body was cut short")
        return body

    def body_pieces(self) -> Iterator[bytes]:
        """Only the last is short of PIECE_BYTES, even if it is empty, which marks a chunk's end."""
        for start in range(0, self.body_bytes + 1, PIECE_BYTES):
            yield self.read(min(PIECE_BYTES, self.body_bytes - start))

    def close(self) -> None:
        self._stream.close()

    def read(self, size_bytes: int) -> bytes:
        try:
            data = self._stream.read(size_bytes)
        except OSError as error:
            raise ChannelClosed(str(error)) from None
        if len(data) < size_bytes:
            raise ChannelClosed("end of stream")
        return data
