"""A page of memory that the front shares with a worker.

Messages need the reader's attention; the shared state does not. Each request that is sent to the
worker has a slot on it, where the front cancels it or takes it back, and the worker marks that it
has begun. The front can read how far a batch has got even when the worker is stuck in native code.
"""

import fcntl
import mmap
import os
import secrets
import tempfile
from array import array
from collections.abc import Iterable
from time import monotonic

from stoker.common import MAX_BATCH_SIZE, to_ms

SLOTS = 2 * MAX_BATCH_SIZE  # A batch, and the next.
_MAX_STEPS = 16
_NAME_BYTES = 32
# Numbers first, as doubles: single cells, the seconds spent in each step, and then the slots.
_LAST_SENT, _IS_PAUSED, _INTERRUPTED_AT, _INSISTS, _KEEPS_STATE, _MUST_EXIT = range(6)
_MAKES_FILES, _HAS_STANDBY, _LAST_READ, _TURN, _STEP, _STEP_SINCE, _STEP_TOTALS = range(6, 13)
# A slot has its request's number, negated once it is cancelled; when it began; and whether its
# stream must wait for its reader.
_NUMBERS = _STEP_TOTALS + _MAX_STEPS
_BEGAN_AT = _NUMBERS + SLOTS
_IS_AHEAD = _BEGAN_AT + SLOTS
_NAMES_AT = 8 * (_IS_AHEAD + SLOTS)
_MARK_AT = _NAMES_AT + _MAX_STEPS * _NAME_BYTES
_MARK_BYTES = 17
_SIZE_BYTES = _MARK_AT + _MARK_BYTES
_NO_TIME = array("d", [0.0] * _MAX_STEPS)
_NO_STEP = -1


def create_shared_state_file() -> int:
    try:
        fd = os.memfd_create("stoker-shared-state")
    except (AttributeError, OSError):
        fd, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.pwrite(fd, b"\x1e" + secrets.token_hex(_MARK_BYTES // 2).encode(), _MARK_AT)
    return fd


def read_record_mark(shared_fd: int) -> bytes:
    """What opens a record on this process's stdout. It is random, so no caller's text has it."""
    return os.pread(shared_fd, _MARK_BYTES, _MARK_AT)


class SharedState:
    """It takes the descriptor over. A lock on it keeps beginning and taking back apart."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._bytes = mmap.mmap(fd, _SIZE_BYTES)
        self._cells = memoryview(self._bytes)[:_NAMES_AT].cast("d")
        self._steps: dict[str | None, int] = {None: _NO_STEP}
        self._step = _NO_STEP
        self._names: list[str] = []

    def close(self) -> None:
        self._cells.release()
        self._bytes.close()
        os.close(self._fd)

    # The front's side.

    def assign(self, slot: int, number: int) -> None:
        """Call before the request is sent."""
        cells = self._cells
        cells[_BEGAN_AT + slot] = cells[_IS_AHEAD + slot] = 0
        cells[_NUMBERS + slot] = cells[_LAST_SENT] = number

    def began_at(self, slot: int) -> float | None:
        return self._cells[_BEGAN_AT + slot] or None

    def has_unread(self) -> bool:
        return self._cells[_LAST_READ] < self._cells[_LAST_SENT]

    def turn(self) -> int:
        """The slot whose task has the worker's event loop just now, or -1."""
        return int(self._cells[_TURN]) - 1

    def take_back(self, slots: Iterable[int]) -> list[int]:
        """Those whose requests the worker will now never begin. It never waits for the lock."""
        cells = self._cells
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return []
        taken = [slot for slot in slots if not cells[_BEGAN_AT + slot]]
        for slot in taken:
            cells[_NUMBERS + slot] = 0
        fcntl.lockf(self._fd, fcntl.LOCK_UN)
        return taken

    def cancel(self, slot: int) -> None:
        self._cells[_NUMBERS + slot] = -abs(self._cells[_NUMBERS + slot])
        self._cells[_IS_AHEAD + slot] = False

    def flag_ahead(self, slot: int, is_ahead: bool) -> None:
        self._cells[_IS_AHEAD + slot] = is_ahead

    def flag_standby(self, has_standby: bool) -> None:
        self._cells[_HAS_STANDBY] = has_standby

    def resume(self) -> None:
        """What the worker skipped while it was paused must have been taken back by now."""
        self._cells[_IS_PAUSED] = False

    def ask_to_interrupt(self, *, insists: bool) -> None:
        self._cells[_INSISTS], self._cells[_INTERRUPTED_AT] = insists, monotonic()

    def ask_to_exit(self) -> None:
        self._cells[_MUST_EXIT] = True

    # Either side.

    def must_finish(self) -> bool:
        """Whether the running batch has something to lose that a new worker would not restore."""
        return self._cells[_KEEPS_STATE] > 0 or self._cells[_MAKES_FILES] > 0

    def stages_ms(self) -> dict[str, float]:
        """Time in each step of the latest batch, in the order that they were first entered."""
        names, cells = self._names, self._cells
        while len(names) < _MAX_STEPS and self._bytes[_NAMES_AT + len(names) * _NAME_BYTES]:
            start = _NAMES_AT + len(names) * _NAME_BYTES
            name = self._bytes[start : start + _NAME_BYTES].rstrip(b"\0")
            names.append(name.decode(errors="replace"))
        totals_s: list[float] = cells[_STEP_TOTALS : _STEP_TOTALS + len(names)].tolist()  # type: ignore[assignment]
        if 0 <= (current := int(cells[_STEP])) < len(names):
            totals_s[current] += monotonic() - cells[_STEP_SINCE]
        return {name: to_ms(s) for name, s in zip(names, totals_s) if s}  # noqa: B905

    # The worker's side.

    def begin(self, slot: int, number: int) -> float | None:
        """When the request began. None if it is not the worker's to run."""
        cells = self._cells
        cells[_LAST_READ] = number
        if cells[_IS_PAUSED]:
            return None
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        began_at = None
        if abs(cells[_NUMBERS + slot]) == number:
            began_at = cells[_BEGAN_AT + slot] = monotonic()
        fcntl.lockf(self._fd, fcntl.LOCK_UN)
        return began_at

    def note_turn(self, slot: int) -> None:
        self._cells[_TURN] = slot + 1

    def pause(self) -> None:
        self._cells[_IS_PAUSED] = True

    def last_sent(self) -> float:
        return self._cells[_LAST_SENT]

    def is_cancelled(self, slot: int) -> bool:
        return self._cells[_NUMBERS + slot] < 0

    def is_ahead(self, slot: int) -> bool:
        return self._cells[_IS_AHEAD + slot] > 0

    def interrupted_at(self) -> float:
        return self._cells[_INTERRUPTED_AT]

    def insists(self) -> bool:
        """Whether to interrupt even work that would otherwise be left to finish."""
        return self._cells[_INSISTS] > 0

    def note_state(self) -> None:
        self._cells[_KEEPS_STATE] = True

    def note_new_file(self) -> None:
        self._cells[_MAKES_FILES] = True

    def must_exit(self) -> bool:
        return self._cells[_MUST_EXIT] > 0

    def has_standby(self) -> bool:
        return self._cells[_HAS_STANDBY] > 0

    def begin_batch(self) -> None:
        self._cells[_STEP] = self._step = _NO_STEP
        self._cells[_MAKES_FILES] = False
        self._cells[_STEP_TOTALS:_NUMBERS] = _NO_TIME

    def enter_step(self, name: str | None) -> None:
        cells, now = self._cells, monotonic()
        if self._step != _NO_STEP:
            cells[_STEP_TOTALS + self._step] += now - cells[_STEP_SINCE]
        cells[_STEP_SINCE] = now
        step = self._steps.get(name)
        cells[_STEP] = self._step = self._index(name or "") if step is None else step

    def step(self) -> str | None:
        return next((name for name, at in self._steps.items() if at == self._step), None)

    def _index(self, name: str) -> int:
        index = self._steps[name] = min(len(self._steps) - 1, _MAX_STEPS - 1)
        start, padded = _NAMES_AT + index * _NAME_BYTES, name.encode().ljust(_NAME_BYTES, b"\0")
        self._bytes[start : start + _NAME_BYTES] = padded[:_NAME_BYTES]
        return index
