"""Cutting a file into records, and packing those into batches that fit one request."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from typing import IO

from stoker.common import MB
from stoker.tools.transform._errors import FileFailed, record_failed

_RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
_RECORDIO_LAST_PARTS = (0, 3)  # A whole record, and the end of one in several parts.
_TFRECORD_HEAD_BYTES, _TFRECORD_TAIL_BYTES = 12, 4
_READ_BYTES = 8 * MB
_NO_LIMIT_BYTES = 2**62


@dataclass(frozen=True)
class Batch:
    """Consecutive records, each with its framing or line end."""

    split_type: str
    records: list[bytes]
    numbers: range
    blank: bytes = b""  # A row of nothing but these is no record. If empty, every row is one.

    @cached_property
    def filled(self) -> dict[int, bytes]:
        """Those that are not blank, by their numbers."""
        numbered, blank = zip(self.numbers, self.records, strict=True), self.blank
        return {number: row for number, row in numbered if row.strip(blank)}

    def halves(self) -> tuple["Batch", "Batch"]:
        middle = len(self.records) // 2
        return (
            replace(self, records=self.records[:middle], numbers=self.numbers[:middle]),
            replace(self, records=self.records[middle:], numbers=self.numbers[middle:]),
        )

    def unframed(self) -> bytes:
        """A lone record as the host sends it, without its binary framing."""
        (record,) = self.records
        if self.split_type == "TFRecord":
            return record[_TFRECORD_HEAD_BYTES:-_TFRECORD_TAIL_BYTES]
        if self.split_type == "RecordIO":
            parts = _recordio_parts(BytesIO(record), _NO_LIMIT_BYTES)
            return _RECORDIO_MAGIC.join(part[8 : 8 + size_bytes] for part, size_bytes in parts)
        return record


def batches(
    records: Iterator[bytes],
    split_type: str,
    is_single: bool,
    limit_bytes: int,
    *,
    blank: bytes = b"",
    first_number: int = 1,
    reserved_bytes: int = 0,
    has_records: bool = True,
) -> Iterator[Batch]:
    """Each has as many records as fit beside `reserved_bytes`. A limit of 0 means none."""
    room_bytes = (limit_bytes or _NO_LIMIT_BYTES) - reserved_bytes
    run: list[bytes] = []
    number, size_bytes = first_number, 0
    try:
        for record in records:
            if run and (is_single or size_bytes + len(record) > room_bytes):
                yield Batch(split_type, run, range(number, number + len(run)), blank)
                run, number, size_bytes = [], number + len(run), 0
            if len(record) > room_bytes:
                raise _TooLarge
            run.append(record)
            size_bytes += len(record)
    except _BadFraming as error:
        reason = f"It is not a whole {split_type} record: {error}."
        raise record_failed(number + len(run), reason) from None
    except _TooLarge:
        reason = f"It is over {limit_bytes / MB:g} MB. Raise --max-payload-mb"
        if split_type == "None":
            advice = ", or split it with --split-type" if has_records else ""
            raise FileFailed(f"{reason}{advice}.") from None
        raise record_failed(number + len(run), f"{reason}.") from None
    if run:
        yield Batch(split_type, run, range(number, number + len(run)), blank)


def read_records(file: IO[bytes], split_type: str, limit_bytes: int) -> Iterator[bytes]:
    return iter(lambda: _READERS[split_type](file, limit_bytes or _NO_LIMIT_BYTES), b"")


class _TooLarge(Exception):
    pass


class _BadFraming(Exception):
    pass


def _read_tfrecord(file: IO[bytes], limit_bytes: int) -> bytes:
    if not (head := file.read(_TFRECORD_HEAD_BYTES)):
        return b""
    size_bytes = int.from_bytes(head[:8], "little") + _TFRECORD_TAIL_BYTES
    return head + _read_exactly(file, size_bytes, limit_bytes)


def _read_recordio(file: IO[bytes], limit_bytes: int) -> bytes:
    return b"".join(part for part, _ in _recordio_parts(file, limit_bytes))


def _recordio_parts(file: IO[bytes], limit_bytes: int) -> Iterator[tuple[bytes, int]]:
    """The framed parts of one record, each with the size of its content."""
    if not (head := file.read(8)):
        return
    while True:
        if len(head) < 8 or not head.startswith(_RECORDIO_MAGIC):
            raise _BadFraming("it lacks the format's magic number")
        flag, size_bytes = divmod(int.from_bytes(head[4:], "little"), 2**29)
        yield head + _read_exactly(file, size_bytes + -size_bytes % 4, limit_bytes), size_bytes
        if flag in _RECORDIO_LAST_PARTS:
            return
        head = file.read(8)


def _read_exactly(file: IO[bytes], size_bytes: int, limit_bytes: int) -> bytes:
    data = _read(file, min(size_bytes, limit_bytes + 1))
    if len(data) > limit_bytes:
        raise _TooLarge
    if len(data) < size_bytes:
        raise _BadFraming("the file ends within it")
    return data


def _read(file: IO[bytes], size_bytes: int) -> bytes:
    """`file.read` would allocate all that it is asked for, even if the file is small."""
    pieces = []
    while size_bytes and (piece := file.read(min(size_bytes, _READ_BYTES))):
        pieces.append(piece)
        size_bytes -= len(piece)
    return b"".join(pieces)


_READERS: dict[str, Callable[[IO[bytes], int], bytes]] = {
    "None": lambda file, limit_bytes: _read(file, limit_bytes + 1),
    "Line": lambda file, limit_bytes: file.readline(limit_bytes + 1),
    "RecordIO": _read_recordio,
    "TFRecord": _read_tfrecord,
}
