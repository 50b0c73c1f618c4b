"""Reading one input file: how it was saved, and its batches."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from typing import IO

from stoker.tools.transform import _csv
from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._records import Batch, batches, read_records
from stoker_aws import CSV, Job, JsonPath
from stoker_handler._for_server import (
    EXCEL_HINT,
    GZIP_MAGIC,
    JSON,
    JSON_LINES_TYPES,
    bare_type,
    encoding_of,
    parameter_of,
)

_OPENING_BYTES, _OPENING_ROWS = 2**20, 1000
_TYPES_WITH_RECORDS = re.compile(r"^text/|jsonl|ndjson|record", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """What holds for a whole file, however it is split."""

    content_type: str | None
    blank: bytes = b""  # What a blank row is made of, if it is no record.
    delimiter: str = ","
    decimal_mark: str | None = None
    columns: int | None = None  # Of those that the model gets.
    hint: bytes = b""  # Excel's `sep=` line.
    header: bytes = b""
    header_number: int = 0
    numbers_from: int = 0  # The first row of numbers, if more than a header is above it.


class Source:
    def __init__(
        self, file: IO[bytes], job: Job, content_type: str | None, limit_bytes: int
    ) -> None:
        """`limit_bytes` is for a request, and 0 means none."""
        self._file, self._job, self._limit_bytes = file, job, limit_bytes
        self._rows: Iterator[bytes] | None = None
        self._first_number = 1
        self.layout = Layout(content_type)
        if job.split_type != "Line":
            return
        opening = file.read(_OPENING_BYTES)
        file.seek(0)
        if opening.startswith(GZIP_MAGIC[:2]):
            raise FileFailed("It is compressed. Use --compression-type Gzip.")
        media_type = bare_type(content_type)
        if media_type.startswith("text/") or media_type in (JSON, *JSON_LINES_TYPES):
            self._open_text(opening, media_type)

    def batches(self, is_single: bool) -> Iterator[Batch]:
        layout, split_type, limit_bytes = self.layout, self._job.split_type, self._limit_bytes
        return batches(
            self._rows or read_records(self._file, split_type, limit_bytes),
            split_type,
            is_single,
            limit_bytes,
            blank=layout.blank,
            first_number=self._first_number,
            reserved_bytes=len(layout.hint + layout.header),
            has_records=bool(_TYPES_WITH_RECORDS.search(layout.content_type or "record")),
        )

    def _open_text(self, opening: bytes, media_type: str) -> None:
        """UTF-16 becomes UTF-8. The bytes of any other encoding pass through as they are."""
        encoding, content_type = encoding_of(opening), str(self.layout.content_type)
        if encoding != "utf-8":
            content_type = re.sub(r"(?i);\s*charset=[^;]*", "", content_type)
        text = opening.decode(encoding, "replace")
        if len(opening) == _OPENING_BYTES:  # Its last line is cut short.
            text = text[: max(map(text.rfind, "\r\n")) + 1] or text
        has_rows = media_type in (CSV, JSON, *JSON_LINES_TYPES)
        # Among line feeds, a carriage return is part of somebody's sentence.
        newline = "" if has_rows or "\n" not in text else "\n"
        # Kept, since it closes the file when it goes.
        self._text = TextIOWrapper(self._file, encoding, "surrogateescape", newline)
        self.layout = Layout(content_type, b" \t\r\n" if has_rows else b"")
        most_chars = self._limit_bytes + 2 if self._limit_bytes else -1  # Enough to be refused.
        lines = iter(partial(self._text.readline, most_chars), "")
        # Files that were joined end to end keep their byte-order marks.
        rows: Iterator[str] = (line.removeprefix("\ufeff") or "\n" for line in lines)
        if media_type == CSV:
            rows = self._open_csv(text, rows)
        self._rows = _without_last_blanks(map(_ended, rows), self.layout.blank)

    def _open_csv(self, text: str, lines: Iterator[str]) -> Iterator[str]:
        """The rows below the header."""
        if hint := EXCEL_HINT.match(text):
            delimiter = hint[1]
            self.layout = replace(self.layout, hint=_ended(next(lines)))
            self._first_number += 1
        else:
            first_lines = "".join(text.splitlines(keepends=True)[:_OPENING_ROWS])
            delimiter = _csv.find_delimiter(first_lines, must_be_sure=self._job.reads_input)
        rows = _csv.rows_of(lines, delimiter)
        opening, size_chars = [], 0
        for row in islice(rows, _OPENING_ROWS):
            opening.append(row)
            if (size_chars := size_chars + len(row)) > _OPENING_BYTES and len(opening) > 1:
                break
        filled = [(n, row) for n, row in enumerate(opening) if row.strip(_csv.BLANK + delimiter)]
        tables = [_selected(row, delimiter, JsonPath(self._job.input_filter)) for _, row in filled]
        self.layout = replace(
            self.layout,
            blank=to_bytes(_csv.BLANK + delimiter),
            delimiter=delimiter,
            decimal_mark=None if delimiter == "," else _csv.find_decimal_mark(tables),
            columns=_csv.count_columns(tables) if tables else None,
        )
        if (count := _csv.count_rows_above_numbers(tables)) > 1:
            self.layout = replace(self.layout, numbers_from=self._first_number + filled[count][0])
        declared = (parameter_of(self.layout.content_type, "header") or "").lower()
        if filled and declared != "absent":
            first, *below = tables
            if declared == "present" or _csv.is_header(first, below):
                position, header = filled[0]
                number = self._first_number + position
                self.layout = replace(self.layout, header=_ended(header), header_number=number)
                self._first_number = number + 1
                del opening[: position + 1]
        return chain(opening, rows)


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _ended(row: str) -> bytes:
    """A container may not know a lone carriage return as a line's end."""
    return to_bytes(f"{row[:-1]}\n" if row.endswith("\r") else row)


def _selected(row: str, delimiter: str, input_filter: JsonPath) -> list[str]:
    try:
        fields = input_filter.select(_csv.fields_of(row.rstrip("\r\n"), delimiter))
    except ValueError:  # Its turn will come, and the failure will then name it.
        fields = []
    return fields if fields and isinstance(fields, list) else [fields or ""]


def _without_last_blanks(rows: Iterable[bytes], blank: bytes) -> Iterator[bytes]:
    held = []
    for row in rows:
        held.append(row)
        if row.strip(blank):
            yield from held
            held.clear()
