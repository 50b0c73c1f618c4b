"""Splitting a file loses no byte and no count, or else fails with a reason."""

import struct
from contextlib import suppress
from io import BytesIO

from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._source import Source
from stoker_aws._job import SPLIT_TYPES, Job


def _recordio(flag, content):
    head = struct.pack("<II", 0xCED7230A, flag << 29 | len(content))
    return head + content + bytes(-len(content) % 4)


# The first byte is the split type and the strategy, and the second the limit in bytes.
SEEDS = [
    b"\x00\x00whole",
    b"\x01\x08a,b\r\n\nc,d\ne",
    b"\x05\x08a\nb\n",
    b"\x02\x40" + _recordio(0, b"one") + _recordio(1, b"tw") + _recordio(3, b"o"),
    b"\x03\x40" + (struct.pack("<Q", 3) + b"crc.abccrc.") * 3,
]


def check(data):
    if len(data) < 2:
        return
    split_type, is_single = SPLIT_TYPES[data[0] % 4], bool(data[0] & 4)
    limit_bytes, content = data[1], data[2:]
    with suppress(FileFailed):
        source = Source(
            BytesIO(content), Job("in", "out", split_type=split_type), None, limit_bytes
        )
        found = list(source.batches(is_single))
        assert b"".join(record for batch in found for record in batch.records) == content
        numbers = [number for batch in found for number in batch.numbers]
        assert numbers == list(range(1, len(numbers) + 1))
        for batch in found:
            size_bytes = sum(map(len, batch.records))
            assert 0 < size_bytes <= (limit_bytes or len(content))
            assert len(batch.records) == len(batch.numbers)
            if len(batch.numbers) == 1:
                assert len(batch.unframed()) <= size_bytes
                continue
            assert not is_single
            first, second = batch.halves()
            assert first.records + second.records == batch.records
            assert len(first.records) == len(first.numbers) > 0
