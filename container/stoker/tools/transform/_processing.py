"""Filters and joins: from a batch to its request, and from the reply to its output. No I/O."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from stoker.tools.transform._errors import FileFailed, counted, record_failed
from stoker.tools.transform._records import Batch
from stoker_aws import CSV, JSON_LINES, Job, JsonPath, NoMatch
from stoker_handler._media_types import JSON, bare_type
from stoker_handler._text import encoding_of

_CSV_FIELD = re.compile(rb'(?:^|,)( *"(?:[^"]|"")*+"[^,]*|[^,]*)')
_QUOTED = re.compile(rb'"[^"]*"')
_NUMBER = re.compile(rb" *+[+-]?\d[\d.]*+(,\d++)?([eE][+-]?\d++)? *+")
_OTHER_DELIMITERS = {"semicolons": re.compile(rb";"), "tabs": re.compile(rb"(?<![,\t])\t++(?!,)")}
_OPENING_LINES, _OPENING_LINE_BYTES = 20, 2**20
_OPEN_QUOTE = re.compile(rb' *"(?:[^"]|"")*+')


class Processing:
    def __init__(self, job: Job, is_single: bool) -> None:
        self._job = job
        self._is_single = is_single
        self._input_filter = JsonPath(job.input_filter)
        self._output_filter = JsonPath(job.output_filter)
        self._input_format = _CSV if bare_type(job.content_type) == CSV else _JSON
        self._reply_format = _CSV if bare_type(job.accept) == CSV else _JSON
        parses_input = job.input_filter != "$" or job.join_source == "Input"
        self._parses_csv = parses_input and self._input_format is _CSV
        self._has_rows = job.split_type == "Line" and (
            bare_type(job.content_type) in (CSV, JSON, JSON_LINES)
        )

    def is_blank(self, batch: Batch) -> bool:
        """In CSV and JSON Lines, a blank line is no record."""
        return self._has_rows and batch.data.isspace()

    def check_opening(self, file: IO[bytes]) -> None:
        """Cutting another kind of CSV at its decimal commas would give wrong scores."""
        if not self._parses_csv:
            return
        opening = [file.readline(_OPENING_LINE_BYTES) for _ in range(_OPENING_LINES)]
        file.seek(0)
        lines = [_QUOTED.sub(b"0", line).strip() for line in opening if line.strip()]
        for name, delimiter in _OTHER_DELIMITERS.items():
            if _is_divided_by(delimiter, lines):
                raise FileFailed(
                    f"Its fields seem to be separated by {name}, but filters and joins know only "
                    f"commas, as on SageMaker. Save it with commas, and quote fields with {name}."
                )

    def body_of(self, batch: Batch) -> bytes:
        if self._job.input_filter == "$" and self._job.join_source == "None":
            return batch.unframed() if self._is_single else batch.data
        lines = []
        for number, record in self._inputs(batch):
            try:
                value = self._input_format.read(record)
                if self._job.input_filter != "$":
                    record = self._input_format.write(self._input_filter.select(value))
            except NoMatch as error:
                raise record_failed(number, f"--input-filter does not fit: {error}.") from None
            except ValueError as error:
                raise record_failed(number, f"It cannot be read: {error}.") from None
            lines.append(record)
        return self._assemble(lines)

    def output_of(self, batch: Batch, reply: bytes) -> bytes:
        if self._job.output_filter == "$" and self._job.join_source == "None":
            needs_newline = self._job.assemble_with == "Line" and not reply.endswith(b"\n")
            return reply + b"\n" if needs_newline else reply
        inputs, results = self._inputs(batch), self._results(batch, reply)
        if len(results) != len(inputs):
            reason = (
                f"The reply has {counted(len(results), 'line')} for "
                f"{counted(len(inputs), 'record')}. "
                "A join or an output filter needs one for each."
            )
            raise FileFailed(reason, batch.numbers)
        return self._assemble(list(self._outputs(inputs, results)))

    def _outputs(self, inputs: list[tuple[int, bytes]], results: list[bytes]) -> Iterator[bytes]:
        read, write, join = self._reply_format
        for (number, record), result in zip(inputs, results, strict=True):
            try:
                value = read(result)
                if self._job.join_source == "Input":
                    value = join(read(record), value)
                yield write(self._output_filter.select(value))
            except NoMatch as error:
                raise record_failed(number, f"--output-filter does not fit: {error}.") from None
            except ValueError as error:
                raise record_failed(number, f"Its result cannot be read: {error}.") from None

    def _inputs(self, batch: Batch) -> list[tuple[int, bytes]]:
        data = batch.data
        if batch.numbers.start == 1:
            if encoding_of(data, "utf-8") in ("utf-16", "utf-32"):
                raise FileFailed("It is UTF-16. Save it as UTF-8.")
            data = data.removeprefix(BOM_UTF8)
        if self._job.split_type != "Line":
            return [(1, data)]
        numbered = zip(batch.numbers, _lines(data), strict=False)
        return [(number, line) for number, line in numbered if line.strip() or not self._has_rows]

    def _results(self, batch: Batch, reply: bytes) -> list[bytes]:
        is_one_document = len(batch.numbers) == 1 and self._reply_format is _JSON
        return [reply] if is_one_document else _lines(reply)

    def _assemble(self, records: list[bytes]) -> bytes:
        return b"\n".join([*records, b""] if self._job.split_type == "Line" else records)


def _is_divided_by(delimiter: re.Pattern[bytes], lines: list[bytes]) -> bool:
    """Text in a comma file may hold it too: but not in every line, or not beside a number."""
    rows = list(map(delimiter.split, lines))
    if not rows or any(len(fields) == 1 for fields in rows):
        return False
    commas = {line.count(b",") for line in lines}
    has_numbers = any(_NUMBER.fullmatch(field) for fields in rows for field in fields)
    return has_numbers or len(commas) > 1 or commas == {0}


def _lines(data: bytes) -> list[bytes]:
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    return [line.removesuffix(b"\r") for line in lines]


class _Format(NamedTuple):
    read: Callable[[bytes], Any]
    write: Callable[[Any], bytes]
    join: Callable[[Any, Any], Any]


def _read_csv(line: bytes) -> list[bytes]:
    """Fields keep their quotes and their encoding, so a join changes no byte of them."""
    if b"\r" in line:
        raise ValueError("it holds a carriage return, and only LF or CRLF ends a line")
    if b'"' not in line:
        return line.split(b",")
    # The pattern would take a leading comma for the start of the first field.
    fields = _CSV_FIELD.findall(b" " + line)
    fields[0] = fields[0][1:]
    if any(map(_OPEN_QUOTE.fullmatch, fields)):
        raise ValueError("a quote is not closed, and a field cannot span lines")
    return fields


def _write_csv(fields: bytes | list[bytes]) -> bytes:
    if fields == []:
        raise NoMatch("it selects no field. Fields are separated by commas")
    return fields if isinstance(fields, bytes) else b",".join(fields)


def _read_json(record: bytes) -> Any:
    try:
        return json.loads(record)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at character {error.pos + 1} ({error.msg})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _write_json(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _join_json(record: Any, result: Any) -> dict[str, Any]:
    members = record if isinstance(record, dict) else {"SageMakerInput": record}
    return members | {"SageMakerOutput": result}


_CSV = _Format(_read_csv, _write_csv, lambda record, result: record + result)
_JSON = _Format(_read_json, _write_json, _join_json)
