"""Cutting a file into records, and packing those into batches that fit one request."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from typing import IO

from stoker.common import MB
from stoker.tools.transform._errors import FileFailed, record_failed

_GZIP_MAGIC = b"\x1f\x8b"
_RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
_RECORDIO_LAST_PARTS = (0, 3)  # A whole record, and the end of one in several parts.
_TFRECORD_HEAD_BYTES, _TFRECORD_TAIL_BYTES = 12, 4
_READ_BYTES = 8 * MB
_NO_LIMIT_BYTES = 2**62


@dataclass(frozen=True)
class Batch:
    """Consecutive records, byte for byte as in their file."""

    split_type: str
    data: bytes
    numbers: range

    def records(self) -> list[bytes]:
        return list(_records(BytesIO(self.data), self.split_type, _NO_LIMIT_BYTES))

    def halves(self) -> tuple["Batch", "Batch"]:
        middle = len(self.numbers) // 2
        cut = sum(map(len, self.records()[:middle]))
        return (
            Batch(self.split_type, self.data[:cut], self.numbers[:middle]),
            Batch(self.split_type, self.data[cut:], self.numbers[middle:]),
        )

    def unframed(self) -> bytes:
        """A lone record as the host sends it, without its binary framing."""
        if self.split_type == "TFRecord":
            return self.data[_TFRECORD_HEAD_BYTES:-_TFRECORD_TAIL_BYTES]
        if self.split_type == "RecordIO":
            parts = _recordio_parts(BytesIO(self.data), _NO_LIMIT_BYTES)
            return _RECORDIO_MAGIC.join(part[8 : 8 + size_bytes] for part, size_bytes in parts)
        return self.data


def batches(
    file: IO[bytes], split_type: str, is_single: bool, limit_bytes: int, *, has_records: bool = True
) -> Iterator[Batch]:
    """A limit of 0 means none."""
    limit_bytes = limit_bytes or _NO_LIMIT_BYTES
    if split_type == "Line":
        if file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
            raise FileFailed("It is compressed. Use --compression-type Gzip.")
        file.seek(0)
    if split_type == "Line" and not is_single:
        runs = _runs_of_lines(file, limit_bytes)
    else:
        runs = _runs(_records(file, split_type, limit_bytes), 0 if is_single else limit_bytes)
    number = 1
    try:
        for data, length in runs:
            yield Batch(split_type, data, range(number, number + length))
            number += length
    except _TooLarge as error:
        reason = f"It is over {limit_bytes / MB:g} MB. Raise --max-payload-mb"
        if split_type == "None":
            advice = ", or split it with --split-type" if has_records else ""
            raise FileFailed(f"{reason}{advice}.") from None
        raise record_failed(error.number, f"{reason}.") from None


class _TooLarge(Exception):
    def __init__(self, number: int = 0) -> None:
        self.number = number


def _runs_of_lines(file: IO[bytes], limit_bytes: int) -> Iterator[tuple[bytes, int]]:
    """As `_runs` would give them, without an object for each line."""
    rest, lines = b"", 0
    while data := rest + _read(file, limit_bytes + 1 - len(rest)):
        cut = data.rfind(b"\n", 0, limit_bytes) + 1 if len(data) > limit_bytes else len(data)
        if not cut:
            raise _TooLarge(lines + 1)
        data, rest = data[:cut], data[cut:]
        length = data.count(b"\n") + (not data.endswith(b"\n"))
        lines += length
        yield data, length


def _runs(records: Iterator[bytes], limit_bytes: int) -> Iterator[tuple[bytes, int]]:
    """As many records as fit, and at least one, with their count."""
    run: list[bytes] = []
    size_bytes = 0
    for record in records:
        if run and size_bytes + len(record) > limit_bytes:
            yield b"".join(run), len(run)
            run, size_bytes = [], 0
        run.append(record)
        size_bytes += len(record)
    if run:
        yield b"".join(run), len(run)


def _records(file: IO[bytes], split_type: str, limit_bytes: int) -> Iterator[bytes]:
    for number in count(1):
        try:
            record = _READERS[split_type](file, limit_bytes)
        except _TooLarge:
            raise _TooLarge(number) from None
        except _BadFraming as error:
            raise record_failed(
                number, f"It is not a whole {split_type} record: {error}."
            ) from None
        if len(record) > limit_bytes:
            raise _TooLarge(number)
        if not record:
            return
        yield record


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
