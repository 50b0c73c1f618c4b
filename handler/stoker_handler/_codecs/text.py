"""Bytes to text and lines, in the encodings and line endings that editors save."""

import codecs
import re
from collections.abc import Iterator

from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._errors import BadInput, UnsupportedMediaType
from stoker_handler._media_types import GZIP_MAGIC, parameter_of
from stoker_handler._text import encoding_of

Body = bytes | bytearray

# Python also knows codecs, such as punycode, that are not character sets.
_CHARSETS = re.compile(r"utf-(8|16|32)|ascii|iso8859|cp\d|mac-|koi8|shift_jis|euc_|gb|big5")
_BLOCK_CHARS = 64 * 1024


def read_text(body: Body, content_type: str | None = None, errors: str = "strict") -> str:
    if body.startswith(GZIP_MAGIC):
        raise BadInput("Compressed bytes are not text. Send the body uncompressed.")
    charset = parameter_of(content_type, "charset")
    encoding = encoding_of(body, charset and _look_up(charset))
    try:
        return body.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = _with_line_feeds(body[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise BadInput(
            f"Line {line}: the body is not {encoding.removesuffix('-sig').upper()} at byte "
            f"{error.start}. Save it as UTF-8, or name its charset in the Content-Type."
        ) from None


def line_blocks(text: str) -> Iterator[tuple[int, list[str]]]:
    """A few lines at a time, with the first one's number. U+2028 and its kin end no line."""
    text, start, number = _with_line_feeds(text), 0, 1
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARS) + 1 or len(text)
        lines = text[start:end].removesuffix("\n").split("\n")
        yield number, lines
        start, number = end, number + len(lines)


def numbered_lines(text: str, batch: BatchRows | None = None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    for first, lines in line_blocks(text):
        for number, line in enumerate(lines, first):
            if line.strip():
                yield number, line
            elif batch:
                batch.gaps.append(number)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _look_up(charset: str) -> str:
    try:
        name = codecs.lookup(charset).name
    except (LookupError, ValueError):
        name = ""
    if not _CHARSETS.match(name):
        raise UnsupportedMediaType(f"The charset {charset[:50]!r} is unknown. Send UTF-8.")
    return name
