"""A CSV file's layout, found from its opening, and its fields as they are written. No I/O."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from functools import cache

from stoker.tools.transform._errors import FileFailed
from stoker_handler._for_server import (
    DELIMITERS,
    GROUPED,
    NUMBER,
    QUOTED,
    THOUSANDS_ADVICE,
    THOUSANDS_MARKS,
    are_column_numbers,
    is_name,
)

BLANK = f"{DELIMITERS} \r\n"  # A spreadsheet saves an empty row as bare delimiters.
_QUOTED_TEXT = r'(?:[^"]++|"")*+'
_UNCLOSED = re.compile(f' *"{_QUOTED_TEXT}')
_CLOSING = re.compile(f'{_QUOTED_TEXT}(" *(?:[{DELIMITERS}\r\n]|$)|$)')
_OTHER_DELIMITERS = {";": re.compile(";"), "\t": re.compile(r"(?<![,\t])\t++(?!,)")}
_MOST_FIELD_CHARS = 2**24
_MOST_HEADING_ROWS = 10


def find_delimiter(opening: str, *, must_be_sure: bool) -> str:
    lines = [line.strip() for line in re.split("[\r\n]", QUOTED.sub("x", opening))]
    lines = [line for line in lines if line.strip(BLANK)]
    commas = {line.count(",") for line in lines}
    fits_commas = len(commas) == 1 and commas != {0}
    for delimiter, pattern in _OTHER_DELIMITERS.items():
        rows = [fields for fields in map(pattern.split, lines) if len(fields) > 1]
        is_in_all = len(rows) == len(lines)
        if 2 * len(rows) <= len(lines) or (fits_commas and not is_in_all):
            continue
        texts = [field for fields in rows for field in fields if not is_number(field)]
        if len(texts) == sum(map(len, rows)):
            is_prose = delimiter == ";" and all("; " in line for line in lines)
            if is_in_all and not fits_commas and not is_prose:
                return delimiter
            continue
        # In prose a space follows a comma.
        if must_be_sure and fits_commas and any(re.search(",(?! )", text) for text in texts):
            raise FileFailed(
                f"Either ',' or {delimiter!r} may divide its fields. Add a header, or a first "
                "line such as sep=, to say which."
            )
        return delimiter
    return ","


def rows_of(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """A quoted field may span lines. A quote that is never properly closed is just text."""
    unread: deque[str] = deque()

    def take() -> str:
        return unread.popleft() if unread else next(lines, "")

    def is_open(text: str) -> bool:
        return bool(_UNCLOSED.fullmatch(_split(text, delimiter)[-1]))

    while line := take():
        if '"' not in line or not is_open(line):
            yield line
            continue
        parts, size_chars = [line], 0
        while size_chars < _MOST_FIELD_CHARS and (line := take()):
            parts.append(line)
            size_chars += len(line)
            if not _CLOSING.match(line):
                break
            if not is_open(f'"{line}'):
                parts = ["".join(parts)]
                break
        yield parts[0]
        unread.extendleft(reversed(parts[1:]))


def fields_of(row: str, delimiter: str) -> list[str]:
    """They keep their quotes and spaces, so that a join changes no byte of them."""
    if '"' not in row:
        return row.split(delimiter)
    fields = _split(row, delimiter)
    if any(map(_UNCLOSED.fullmatch, fields)):
        raise ValueError("a quote is not closed")
    return fields


def _split(row: str, delimiter: str) -> list[str]:
    return _field_pattern(delimiter).findall(delimiter + row)


@cache
def _field_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(f'{mark}( *"{_QUOTED_TEXT}[^{mark}]*|[^{mark}]*)')


def bare(field: str) -> str:
    return field.strip().strip('"')


def is_number(field: str) -> bool:
    return bool(NUMBER.fullmatch(bare(field).replace(",", ".")))


def is_header(first: list[str], below: list[list[str]]) -> bool:
    """Only one that a model could not take for a record: a pipeline's, or names above numbers."""
    names = [bare(field).lower() for field in first if bare(field)]
    if "inputs" in names or {"question", "context"} <= set(names):
        return True
    numeric = [row for row in below if len(row) == len(first) and any(map(is_number, row))]
    if not (names and numeric) or 2 * len(numeric) < len(below):
        return False
    if len(names) > 1 and are_column_numbers(names) and "." in "".join(below[0]):
        return True  # It may be pandas', which the server can tell only beside a row.
    return all(map(is_name, names))


def count_rows_above_numbers(rows: list[list[str]]) -> int:
    """Titles, units and headers. A long run of words is taken for records."""
    opening = enumerate(rows[:_MOST_HEADING_ROWS])
    return next(
        (n for n, row in opening if len(row) == len(rows[-1]) and any(map(is_number, row))), 0
    )


def count_columns(rows: list[list[str]]) -> int:
    """Those of most rows, less an empty one that a delimiter after every row makes."""
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    return width - (width > 1 and not any(bare(row[-1]) for row in rows))


def find_decimal_mark(rows: list[list[str]]) -> str | None:
    """One number that cannot be thousands, such as 0,123 or 1,5, settles it."""
    for field in (bare(field) for row in rows for field in row):
        if (mark := re.search("[.,]", field)) and is_number(field) and not GROUPED.fullmatch(field):
            return mark[0]
    return None


def with_commas(fields: list[str], delimiter: str, decimal_mark: str | None) -> str:
    """A row of a file with any delimiter, as plain CSV."""
    if delimiter == ",":
        return ",".join(fields)
    mark = {".": ",", ",": "."}[decimal_mark] if decimal_mark else THOUSANDS_MARKS.get(delimiter)

    def convert(field: str) -> str:
        if not is_number(field):
            return _quoted(field, ",")
        if mark and mark in field and GROUPED.fullmatch(bare(field)):
            raise ValueError(repr(field) + THOUSANDS_ADVICE.removesuffix("."))
        return field.replace(",", ".")

    return ",".join(map(convert, fields))


def as_in_file(fields: list[str], delimiter: str, decimal_mark: str | None) -> list[str]:
    """Fields of plain CSV, for a file with this delimiter and decimal mark."""
    if delimiter == ",":
        return fields
    mark = decimal_mark or "."
    return [f.replace(".", mark) if is_number(f) else _quoted(f, delimiter) for f in fields]


def _quoted(field: str, delimiter: str) -> str:
    if delimiter not in field or field.lstrip().startswith('"'):
        return field
    return '"' + field.replace('"', '""') + '"'
