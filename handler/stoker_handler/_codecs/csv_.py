"""CSV as spreadsheets and scripts save it: its lines and fields, and tables of text."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._codecs.json_ import write_json
from stoker_handler._codecs.text import Body, numbered_lines, read_text
from stoker_handler._errors import BadInput
from stoker_handler._tables import EXCEL_HINT, QUOTED


class Row(NamedTuple):
    line: int
    fields: list[str]


def read_table(
    body: Body, content_type: str | None, batch: BatchRows | None = None
) -> tuple[Row, Iterator[Row]]:
    """The header and the rows of a table of text, whose quoted fields may span lines."""
    text, delimiter = take_excel_hint(read_text(body, content_type))
    header_line = next(numbered_lines(text), (1, ""))[1]
    rows = _rows(text, delimiter or delimiter_of(header_line, ",;\t"), batch)
    if not (header := next(rows, None)):
        raise BadInput("Expected a header and rows, but there are none.")
    return header, rows


def _rows(text: str, delimiter: str, batch: BatchRows | None) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    first, line = None, 1
    try:
        for position, fields in enumerate(reader, 1):
            if any(map(str.strip, fields)):
                row = Row(line, fields)
                if batch and not first:
                    batch.header = position
                first = first or row
                check_width(row, first.line, len(first.fields))
                yield row
            elif batch:
                batch.gaps.append(position)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"Line {line}: not CSV ({error}).") from None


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


def take_excel_hint(text: str) -> tuple[str, str | None]:
    """Excel's `sep=;` line becomes a blank one, so that the others keep their numbers."""
    hint = EXCEL_HINT.match(text)
    return (text[hint.end() :], hint[1]) if hint else (text, None)


def delimiter_of(line: str, candidates: str) -> str:
    unquoted = QUOTED.sub("x", line).strip()
    return next((each for each in candidates if each in unquoted), ",")


def split_line(number: int, line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise BadInput(f"Line {number}: not CSV ({error}).") from None


def check_width(row: Row, first_line: int, width: int) -> None:
    if len(row.fields) != width:
        raise BadInput(
            f"Line {row.line} has {len(row.fields)} fields, but line {first_line} has {width}."
        )
