"""CSV as spreadsheets and scripts save it: tables of numbers, and tables of text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker_handler._codecs.json_ import write_json
from stoker_handler._codecs.text import Body, cannot_skip, numbered_lines, read_text
from stoker_handler._errors import BadInput, bad_input_quoting
from stoker_handler._media_types import parameter_of

_DELIMITERS = ";\t,"  # Commas come last: beside either of the others they are decimal marks.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?(?=[\r\n])')
_QUOTED = re.compile(r'"[^"]*"')
_MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?", "-", "true", "false"))
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.I | re.A)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Where each delimiter is at home, this mark separates thousands.
_THOUSANDS_MARKS = {";": ".", "\t": ","}
_NAME = re.compile(r"[^\W\d]")


class Row(NamedTuple):
    line: int
    fields: list[str]


def read_numbers(
    body: Body, content_type: str | None, *, every_line_counts: bool
) -> NDArray[np.float64]:
    """Always rows by columns, so that the rank does not depend on how many were sent."""
    text, delimiter = _take_excel_hint(read_text(body, content_type), every_line_counts)
    lines = []
    for number, line in numbered_lines(text, every_line_counts=every_line_counts):
        is_comment = line.startswith("#") and not re.match(r"#[A-Z/0]+[!?]|#N/A", line)
        is_empty_field = line == '""'  # As pandas writes a gap in a single column.
        if is_empty_field or (not is_comment and line.strip(_DELIMITERS + ' "')):
            lines.append((number, line.removeprefix("\ufeff")))
        elif every_line_counts:
            raise cannot_skip(number, "holds no numbers")
    if not lines:
        raise BadInput("Expected rows of numbers, but there are none.")
    delimiter = delimiter or _delimiter_of(lines[0][1], _DELIMITERS)
    rows = [Row(number, _split(number, line, delimiter)) for number, line in lines]
    _check_widths(rows)
    # Without a header, a last column that is all empty could as well be missing values.
    if _is_name(rows[0].fields[0].lower()) and not any(row.fields[-1].strip() for row in rows):
        rows = [Row(row.line, row.fields[:-1]) for row in rows]
    if _has_header(rows, (parameter_of(content_type, "header") or "").lower()):
        if every_line_counts:
            raise cannot_skip(rows[0].line, "is a header")
        del rows[0]
    if not rows:
        raise BadInput(f"Line {lines[0][0]} is not numbers, and no row follows it.")
    if delimiter in _THOUSANDS_MARKS:
        _refuse_thousands(rows, _THOUSANDS_MARKS[delimiter])
    if delimiter != ",":
        rows = _with_decimal_points(rows)
    return _to_numbers(rows)


def read_table(
    body: Body, content_type: str | None, *, every_line_counts: bool
) -> tuple[Row, list[Row]]:
    """The header and the rows of a table of text, whose quoted fields may span lines."""
    text, delimiter = _take_excel_hint(read_text(body, content_type), every_line_counts)
    header_line = next(numbered_lines(text, every_line_counts=False), (1, ""))[1]
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter or _delimiter_of(header_line, ",;\t"),
        strict=True,
    )
    rows, line = [], 1
    try:
        for fields in reader:
            if every_line_counts and reader.line_num > line:
                raise BadInput(f"Line {line}: in a batch transform a field cannot span lines.")
            if any(field.strip() for field in fields):
                rows.append(Row(line, fields))
            elif every_line_counts:
                raise cannot_skip(line, "is blank")
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"Line {line}: not CSV ({error}).") from None
    if not rows:
        raise BadInput("Expected a header and rows, but there are none.")
    _check_widths(rows)
    return rows[0], rows[1:]


def write_csv(records: Sequence[Any], *, with_header: bool | None) -> bytes:
    """A line for each record. By default there is a header if the records are mappings."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    if records and all(isinstance(record, Mapping) for record in records):
        names = list(dict.fromkeys(name for record in records for name in record))
        writer.writerows([] if with_header is False else [names])
        writer.writerows([_cell(record.get(name)) for name in names] for record in records)
    else:
        rows = list(map(_cells, records))
        if with_header:
            width = max(map(len, rows), default=1)
            writer.writerow(["output"] if width <= 1 else [f"output_{n}" for n in range(width)])
        writer.writerows(rows)
    return output.getvalue().encode()


def _cells(record: Any) -> list[Any]:
    record = record.tolist() if hasattr(record, "tolist") else record
    if isinstance(record, list | tuple):
        return [cell for item in record for cell in _cells(item)]
    return [_cell(record)]


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, str | int | float | None) else write_json(value).decode()


def _take_excel_hint(text: str, every_line_counts: bool) -> tuple[str, str | None]:
    """Excel's `sep=;` line becomes a blank one, so that the others keep their numbers."""
    hint = _EXCEL_HINT.match(text)
    if not hint or hint[1] in '"\r':
        return text, None
    if every_line_counts:
        raise cannot_skip(1, "only names the delimiter")
    return text[hint.end() :], hint[1]


def _delimiter_of(line: str, candidates: str) -> str:
    unquoted = _QUOTED.sub("x", line).strip()
    return next((each for each in candidates if each in unquoted), ",")


def _split(number: int, line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise BadInput(f"Line {number}: not CSV ({error}).") from None


def _check_widths(rows: list[Row]) -> None:
    first = rows[0]
    for row in rows:
        if len(row.fields) != len(first.fields):
            raise BadInput(
                f"Line {row.line} has {len(row.fields)} fields, but line {first.line} has "
                f"{len(first.fields)}."
            )


def _has_header(rows: list[Row], declared: str) -> bool:
    """`declared` is RFC 4180's `header` parameter."""
    if declared in ("present", "absent"):
        return declared == "present"
    first = rows[0]
    names = [field.strip().lower() for field in first.fields]
    if len(names) > 1 and not names[0] and all(map(_is_name, names[1:])):
        raise BadInput(
            f"Line {first.line}: the first column has no name, so it may be a row index. "
            "Remove it, or name it."
        )
    is_count = len(names) > 1 and names == list(map(str, range(len(names))))
    if is_count and len(rows) > 1 and any("." in field for field in rows[1].fields):
        raise BadInput(
            f"Line {first.line} may be data, or the column numbers that pandas writes. Send "
            "`text/csv; header=present` or `text/csv; header=absent`."
        )
    return all(map(_is_name, names))


def _is_name(field: str) -> bool:
    is_word = bool(_NAME.search(field)) and not field[0].isdigit() and field[0] not in "#+-."
    return is_word and field not in _MISSING and not _NUMBER.fullmatch(field)


def _refuse_thousands(rows: list[Row], mark: str) -> None:
    """One field that cannot be thousands, such as 0.123 or 1.5, settles it for all."""
    marked = ((row.line, field.strip()) for row in rows for field in row.fields if mark in field)
    first = next(marked, None)
    if first and _GROUPED.fullmatch(first[1]) and all(_GROUPED.fullmatch(f) for _, f in marked):
        raise bad_input_quoting(
            f"Line {first[0]}: ",
            repr(first[1]),
            " may be a decimal or thousands. Send commas between fields, points as decimal marks, "
            "and no thousands separators.",
        )


def _with_decimal_points(rows: list[Row]) -> list[Row]:
    commas = [(row.line, field) for row in rows for field in row.fields if "," in field]
    if not commas:
        return rows
    for row in rows:
        if any("." in field for field in row.fields):
            raise bad_input_quoting(
                f"Line {row.line} has a point, and line {commas[0][0]} has ",
                repr(commas[0][1][:40]),
                ", so the decimal mark is unclear. Remove any thousands separators.",
            )
    return [Row(row.line, [field.replace(",", ".") for field in row.fields]) for row in rows]


def _to_numbers(rows: list[Row]) -> NDArray[np.float64]:
    numbers = np.empty((len(rows), len(rows[0].fields)))
    for index, row in enumerate(rows):
        try:
            if "_" in "".join(row.fields):  # Python would read 1_0 as ten.
                raise ValueError
            numbers[index] = list(map(float, row.fields))
        except ValueError:
            column, field = next(
                (column, field.strip())
                for column, field in enumerate(row.fields, 1)
                if not _NUMBER.fullmatch(field.strip(" \t"))
            )
            where = f"Line {row.line}, column {column}: "
            if not field:
                raise BadInput(f"{where}the field is empty.") from None
            raise bad_input_quoting(where, repr(field[:40]), " is not a number.") from None
    return numbers
