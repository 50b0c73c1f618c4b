"""A page of memory that the front shares with a worker.

Messages need the reader's attention; the shared state does not. On it the front marks what is
cancelled and whether requests are waiting, and reads how far a job has got even when the worker
is stuck in native code.
"""

import fcntl
import mmap
import os
import secrets
import tempfile
from array import array
from time import monotonic

from stoker.common import MAX_BATCH_SIZE, MB, to_mb, to_ms

_MAX_STEPS = 16
_NAME_BYTES = 32
# Numbers first, as doubles: single cells, then the seconds spent in each step.
_STARTED_JOB, _INTERRUPTED_JOB, _INSIST_AT, _WAITING, _FREE_SLOTS, _HAS_STANDBY = range(6)
_HOST_PEAK, _GPU_PEAK, _GROWTH, _STEP, _STEP_SINCE, _STEP_TOTALS = range(6, 12)
_NAMES_AT = 8 * (_STEP_TOTALS + _MAX_STEPS)
_FLAGS_AT = _NAMES_AT + _MAX_STEPS * _NAME_BYTES
_MARK_AT = _FLAGS_AT + MAX_BATCH_SIZE
_MARK_BYTES = 17
_SIZE_BYTES = _MARK_AT + _MARK_BYTES
_NO_TIME = array("d", [0.0] * _MAX_STEPS)
_NO_STEP = _UNKNOWN = -1
_CANCELLED, _PAUSED = 1, 2


def create_unnamed_file(label: str) -> int:
    """Several processes may append to it."""
    try:
        fd = os.memfd_create(label)
    except (AttributeError, OSError):
        fd, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


def create_shared_state_file() -> int:
    fd = create_unnamed_file("stoker-shared-state")
    os.write(fd, bytes(_MARK_AT) + b"\x1e" + secrets.token_hex(_MARK_BYTES // 2).encode())
    return fd


def read_record_mark(shared_fd: int) -> bytes:
    """What opens a record on this process's stdout. It is random, so no caller's text has it."""
    return os.pread(shared_fd, _MARK_BYTES, _MARK_AT)


class SharedState:
    def __init__(self, fd: int) -> None:
        self._bytes = mmap.mmap(fd, _SIZE_BYTES)
        self._numbers = memoryview(self._bytes)[:_NAMES_AT].cast("d")
        self._steps: dict[str, int] = {}
        self._names: list[str] = []

    def close(self) -> None:
        self._numbers.release()
        self._bytes.close()

    # The front's side.

    def clear_flags(self, start: int, count: int) -> None:
        self._bytes[_FLAGS_AT + start : _FLAGS_AT + start + count] = bytes(count)

    def note_waiting(self, count: int) -> None:
        self._numbers[_WAITING] = count

    def flag_standby(self, has_standby: bool) -> None:
        self._numbers[_HAS_STANDBY] = has_standby

    def take_free_slots(self) -> int:
        """How many latecomers the worker asks for. It waits for the answer before it asks again."""
        if free_slots := int(self._numbers[_FREE_SLOTS]):
            self._numbers[_FREE_SLOTS] = 0
        return free_slots

    def flag_cancelled(self, index: int) -> None:
        self._bytes[_FLAGS_AT + index] = _CANCELLED

    def flag_paused(self, index: int, is_paused: bool) -> None:
        self._bytes[_FLAGS_AT + index] = _PAUSED if is_paused else 0

    def ask_to_interrupt(self, job_id: int, insist_at: float) -> None:
        self._numbers[_INSIST_AT] = insist_at
        self._numbers[_INTERRUPTED_JOB] = job_id

    def has_started(self, job_id: int) -> bool:
        return self._numbers[_STARTED_JOB] == job_id

    def stages_ms(self) -> dict[str, float]:
        """Time in each step of the latest job, in the order that they were first entered."""
        names, numbers = self._names, self._numbers
        while len(names) < _MAX_STEPS and self._bytes[_NAMES_AT + len(names) * _NAME_BYTES]:
            names.append(self._name(len(names)))
        current, times_ms = numbers[_STEP], {}
        for index, name in enumerate(names):
            running_s = monotonic() - numbers[_STEP_SINCE] if index == current else 0
            if total_s := numbers[_STEP_TOTALS + index] + running_s:
                times_ms[name] = to_ms(total_s)
        return times_ms

    def memory_mb(self) -> dict[str, float | None]:
        """What the latest job took, and what earlier ones had left."""
        host_bytes, gpu_bytes, growth_bytes = self._numbers[_HOST_PEAK : _GROWTH + 1]
        if not (host_bytes or gpu_bytes) and growth_bytes < MB:
            return {"peak_mb": 0.0}  # As for most small requests.
        return {
            "peak_mb": None if host_bytes < 0 else to_mb(host_bytes),
            "gpu_peak_mb": to_mb(gpu_bytes) if gpu_bytes else None,
            "growth_mb": to_mb(growth_bytes) if growth_bytes >= MB else None,
        }

    def step(self) -> str | None:
        current = int(self._numbers[_STEP])
        return None if current == _NO_STEP else self._name(current) or None

    def _name(self, index: int) -> str:
        start = _NAMES_AT + index * _NAME_BYTES
        return self._bytes[start : start + _NAME_BYTES].rstrip(b"\0").decode(errors="replace")

    # The worker's side.

    def start(self, job_id: int, growth_bytes: int = 0) -> None:
        self._numbers[_STEP], self._numbers[_GROWTH] = _NO_STEP, growth_bytes
        self.note_peaks(_UNKNOWN, 0)
        self._numbers[_STEP_TOTALS:] = _NO_TIME
        self._numbers[_STARTED_JOB] = job_id

    def note_peaks(self, host_bytes: int, gpu_bytes: int) -> None:
        self._numbers[_HOST_PEAK], self._numbers[_GPU_PEAK] = host_bytes, gpu_bytes

    def enter_step(self, name: str | None) -> None:
        numbers, now = self._numbers, monotonic()
        current = int(numbers[_STEP])
        if current != _NO_STEP:
            numbers[_STEP_TOTALS + current] += now - numbers[_STEP_SINCE]
        numbers[_STEP_SINCE] = now
        numbers[_STEP] = _NO_STEP if name is None else self._index(name)

    def count_waiting(self) -> int:
        return int(self._numbers[_WAITING])

    def has_standby(self) -> bool:
        return self._numbers[_HAS_STANDBY] > 0

    def offer_slots(self, free_slots: int) -> None:
        self._numbers[_FREE_SLOTS] = free_slots

    def is_cancelled(self, index: int) -> bool:
        return self._bytes[_FLAGS_AT + index] == _CANCELLED

    def is_paused(self, index: int) -> bool:
        return self._bytes[_FLAGS_AT + index] == _PAUSED

    def should_interrupt(self) -> bool:
        return self._numbers[_INTERRUPTED_JOB] == self._numbers[_STARTED_JOB] > 0

    def insist_at(self) -> float:
        """When the job must be interrupted even if that costs the worker."""
        return self._numbers[_INSIST_AT]

    def _index(self, name: str) -> int:
        index = self._steps.get(name)
        if index is None:
            index = min(len(self._steps), _MAX_STEPS - 1)
            start = _NAMES_AT + index * _NAME_BYTES
            self._bytes[start : start + _NAME_BYTES] = name.encode().ljust(_NAME_BYTES, b"\0")[
                :_NAME_BYTES
            ]
            self._steps[name] = index
        return index
