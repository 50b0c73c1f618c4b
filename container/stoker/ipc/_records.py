"""A handler's output, log records and metrics, each marked with the request that it is for."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from stoker.common import Level, encodable
from stoker.ipc import _wire as wire
from stoker.ipc._shared_state import read_record_mark
from stoker_handler._for_server import current_request_id, shortened

_MESSAGE_LIMIT_CHARS = 12_000
_MOST_FIELDS, _FIELD_LIMIT_CHARS = 32, 400
_USUAL_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_mark = b""
_fronts_pipes: set[int] = set()
_thread = threading.local()


def use_record_mark(shared_fd: int) -> None:
    global _mark
    _mark = read_record_mark(shared_fd)
    _fronts_pipes.update(os.fstat(fd).st_ino for fd in (1, 2))


def capture_output() -> None:
    for fd, name in ((1, "stdout"), (2, "stderr")):
        raw, earlier = _MarkedOutput(fd, "w", closefd=False), getattr(sys, name)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, earlier.encoding, earlier.errors, write_through=True)
        vars(sys).update({name: stream, f"__{name}__": stream})
    # TorchServe shows INFO, and handlers count on that without configuring anything.
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_RecordHandler()])
    logging.captureWarnings(True)


@contextmanager
def printing_whole_lines() -> Iterator[None]:
    """On this thread. `print` writes in pieces, which another thread's would come between."""
    unfinished: dict[int, bytes] = {}
    _thread.unfinished = unfinished
    try:
        yield
    finally:
        del _thread.unfinished
        for fd, text in unfinished.items():
            _write_all(fd, text + b"\n")


def loggable(text: str) -> str:
    return encodable(shortened(text, _MESSAGE_LIMIT_CHARS))


def write_record(record: wire.LogRecord | wire.Metric) -> None:
    _write_all(1, _mark + msgspec.json.encode(record) + b"\n")


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


class _MarkedOutput(io.FileIO):
    """Marks whose each line is, since others may have begun by the time that the front reads it."""

    def write(self, data: Any) -> int:
        text, owner = bytes(data), b"%b=%b;" % (_mark, (current_request_id() or "").encode())
        if os.fstat(self.fileno()).st_ino not in _fronts_pipes:  # The handler has redirected it.
            owner = b""
        fd, marked = self.fileno(), b"".join([owner + line for line in io.BytesIO(text)])
        if owner and (unfinished := getattr(_thread, "unfinished", None)) is not None:
            marked = unfinished.pop(fd, b"") + marked
            if not marked.endswith(b"\n") and len(marked) < _MESSAGE_LIMIT_CHARS:
                unfinished[fd], marked = marked, b""
        _write_all(fd, marked)
        return len(text)


class _RecordHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = _extra_fields(record)
            if fields or not _is_printed_elsewhere(record):
                message = loggable(self.format(record))
                about = _level(record), record.name, message, fields or None
                write_record(wire.LogRecord(*about, current_request_id()))
        except Exception:
            self.handleError(record)


def _extra_fields(record: logging.LogRecord) -> dict[str, Any]:
    extra = [item for item in vars(record).items() if item[0] not in _USUAL_ATTRIBUTES]
    return {encodable(str(name)[:100]): _plain(value) for name, value in extra[:_MOST_FIELDS]}


def _plain(value: object) -> Any:
    """As JSON if that is possible and short, and otherwise as text."""
    with suppress(TypeError, ValueError, RecursionError):
        encoded = msgspec.json.encode(value, enc_hook=_as_number_or_text)
        if len(encoded) <= _FIELD_LIMIT_CHARS:
            return msgspec.Raw(encoded)
    return encodable(shortened(str(value), _FIELD_LIMIT_CHARS))


def _as_number_or_text(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else str(value)


def _is_printed_elsewhere(record: logging.LogRecord) -> bool:
    """Whether the handler's own StreamHandler has it, so that it would appear twice."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        for handler in logger.handlers:
            stream_name = getattr(getattr(handler, "stream", None), "name", None)
            if stream_name in ("<stdout>", "<stderr>") and record.levelno >= handler.level:
                return True
        logger = logger.parent
    return False


def _level(record: logging.LogRecord) -> Level:
    if record.levelno >= logging.ERROR:
        return "error"
    if record.levelno >= logging.WARNING:
        return "warning"
    return "info" if record.levelno >= logging.INFO else "debug"
