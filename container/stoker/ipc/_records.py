"""A handler's log records and metrics, sent whole among whatever else it prints."""

import logging
import os
from contextlib import suppress
from typing import Any

import msgspec

from stoker.common import Level, encodable
from stoker.ipc import _wire as wire
from stoker.ipc._shared_state import read_record_mark

_MESSAGE_LIMIT_CHARS = 12_000
_MOST_FIELDS, _FIELD_LIMIT_CHARS = 32, 400
_USUAL_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_mark = b""


def use_record_mark(shared_fd: int) -> None:
    global _mark
    _mark = read_record_mark(shared_fd)


def capture_logging() -> None:
    # TorchServe shows INFO, and handlers count on that without configuring anything.
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_RecordHandler()])
    logging.captureWarnings(True)


def loggable(text: str) -> str:
    """Cut in the middle if need be, since both ends of a traceback matter."""
    if len(text) > _MESSAGE_LIMIT_CHARS:
        half = _MESSAGE_LIMIT_CHARS // 2
        text = f"{text[:half]} [cut] {text[-half:]}"
    return encodable(text)


def write_record(record: wire.LogRecord | wire.Metric) -> None:
    data = _mark + msgspec.json.encode(record) + b"\n"
    while data:
        data = data[os.write(1, data) :]


class _RecordHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = _extra_fields(record)
            if fields or not _is_printed_elsewhere(record):
                message = loggable(self.format(record))
                write_record(wire.LogRecord(_level(record), record.name, message, fields or None))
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
    return encodable(str(value)[:_FIELD_LIMIT_CHARS])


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
