"""The lines of a saved log, or of one that is still being written."""

import codecs
import io
import os
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from stoker_handler._for_server import encoding_of

_POLL_S = 0.1
_READ_BYTES = 2**16
_GZIP_MAGIC = b"\x1f\x8b"


class Compressed(Exception):
    """As logs are after rotation, or an export from CloudWatch."""


def read_lines(file: BinaryIO, follow: bool) -> Iterator[str]:
    decoder = None
    partial: list[str] = []  # Joined only once, or a long line would cost its square.
    for data in _pieces(file, follow):
        if not data:  # The file has been emptied, as by rotation.
            decoder, partial = None, []
            continue
        if decoder is None:
            if data.startswith(_GZIP_MAGIC):
                raise Compressed
            text_decoder = codecs.getincrementaldecoder(encoding_of(data, "utf-8"))
            decoder = io.IncrementalNewlineDecoder(text_decoder("replace"), translate=True)
        *ends, rest = decoder.decode(data).split("\n")
        for end in ends:
            yield "".join([*partial, end])
            partial = []
        partial.append(rest)
    yield "".join(partial)


def _pieces(file: BinaryIO, follow: bool) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)  # Whatever a pipe has, without waiting for more.
    while True:
        yield from iter(lambda: read(_READ_BYTES), b"")
        if not follow or not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            return
        if status.st_size < file.tell():
            file.seek(0)
            yield b""
        time.sleep(_POLL_S)
