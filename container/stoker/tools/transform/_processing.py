"""Filters and joins: from a batch to its request, and from the reply to its output. No I/O."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stoker.tools.transform import _csv, _json
from stoker.tools.transform._errors import FileFailed, counted, record_failed
from stoker.tools.transform._records import Batch
from stoker.tools.transform._source import Layout, to_bytes, to_text
from stoker_aws import CSV, Job, JsonPath, NoMatch
from stoker_handler._for_server import (
    JSON,
    JSON_LINES_TYPES,
    LAYOUT_HEADER,
    MARK_NAMES,
    bare_type,
    encoding_of,
    parameter_of,
)


class Output(NamedTuple):
    header: bytes  # Every reply may answer the header, but the output has that answer once.
    rows: bytes


class Processing:
    """Of one file."""

    def __init__(self, job: Job, layout: Layout, is_single: bool) -> None:
        self._job, self._layout, self._is_single = job, layout, is_single
        self._input_filter = JsonPath(job.input_filter)
        self._output_filter = JsonPath(job.output_filter)
        self._is_csv = bare_type(layout.content_type) == CSV
        self._accepts_csv = bare_type(job.accept) == CSV

    def headers_of(self, batch: Batch) -> dict[str, str]:
        layout, told = self._layout, [self._job.split_type]
        if layout.columns:
            told += [f"columns={layout.columns}"]
            if layout.header and (declared := parameter_of(layout.content_type, "header")):
                told += [f"header={declared}"]
            elif not layout.header and batch.numbers.start > 1:
                told += ["header=absent"]
            told += [f"decimal={MARK_NAMES[mark]}" for mark in layout.decimal_mark or ""]
        named = {"Content-Type": layout.content_type, LAYOUT_HEADER: "; ".join(told)}
        return {name: value for name, value in named.items() if value}

    def numbers_by_line(self, batch: Batch) -> list[int]:
        """For each line of the batch's request, the number of the file's row that it is from."""
        layout = self._layout
        numbers = [1] if layout.hint and not self._job.reads_input else []
        for number, row in self._with_header(batch.filled).items():
            numbers += [number] * len(row.splitlines())
        return numbers

    def body_of(self, batch: Batch) -> bytes:
        if not self._layout.blank and not self._job.reads_input:
            return batch.unframed() if self._is_single else b"".join(batch.records)
        rows = self._with_header(batch.filled)
        if not self._job.reads_input:
            return b"".join([self._layout.hint, *rows.values()])
        return self._assemble([self._filtered(*each) for each in rows.items()])

    def output_of(self, batch: Batch, reply: bytes, reply_type: str | None) -> Output:
        job, records = self._job, batch.filled
        reply_type = bare_type(job.accept if job.processes_output else reply_type)
        is_text = reply_type.startswith("text/") or reply_type in (JSON, *JSON_LINES_TYPES)
        is_changed = self._layout.hint or self._layout.header or len(records) < len(batch.records)
        if job.processes_output or (is_changed and is_text):
            is_csv = reply_type == CSV
            if (results := self._results(reply, len(records), is_csv)) is not None:
                return self._paired(batch, records, results)
            if job.processes_output:
                reason = (
                    f"The reply has {counted(len(_rows(reply, is_csv)), 'line')} for "
                    f"{counted(len(records), 'record')}. "
                    "A join or an output filter needs one for each, besides any header."
                )
                raise FileFailed(reason, batch.numbers)
        needs_newline = job.assemble_with == "Line" and not reply.endswith(b"\n")
        return Output(b"", reply + b"\n" if needs_newline else reply)

    def output_of_blanks(self, batch: Batch) -> Output:
        keeps_positions = self._job.assemble_with == "Line" and self._job.join_source != "Input"
        return Output(b"", b"\n" * len(batch.records) * keeps_positions)

    def explained(self, failure: FileFailed) -> FileFailed:
        """With what the container could not know of the file."""
        reason, start = str(failure), self._layout.numbers_from
        if failure.records and failure.records[-1] < start:
            reason += f" The numbers begin at row {start}. Leave only one row of names above them."
        elif ", column " in reason and self._job.input_filter != "$":
            reason += " Columns are counted after --input-filter."
        return FileFailed(reason, failure.records)

    def _with_header(self, records: dict[int, bytes]) -> dict[int, bytes]:
        layout = self._layout
        return {layout.header_number: layout.header} | records if layout.header else records

    def _filtered(self, number: int, row: bytes) -> str:
        layout = self._layout
        with _blaming(number, "--input-filter", "It"):
            if not self._is_csv:
                record = _json.checked(self._text_of(row))
                return _json.text_of(self._input_filter.select(record, _json.opened))
            whole = self._fields_of(row)
            fields = _select(self._input_filter, whole)
            if not any(map(_csv.bare, fields)) and any(map(_csv.bare, whole)):
                # Or it would pass for an empty row, and get no result.
                fields = ['""', *[""] * (len(fields) - 1)]
            return _csv.with_commas(fields, layout.delimiter, layout.decimal_mark)

    def _results(self, reply: bytes, count: int, is_csv: bool) -> list[str] | None:
        """One for each record, after any for the header. None if the reply has another number."""
        counts = (count, count + bool(self._layout.header))
        if self._job.processes_output and counts == (1, 1) and not is_csv:
            lines = self._job.split_type == "Line"  # One JSON document, however it is laid out.
            return [to_text(reply.translate(None, b"\r\n") if lines else reply).strip()]
        rows = _rows(reply, is_csv)
        if self._layout.hint and not self._job.reads_input and rows[:1] == [""]:
            del rows[0]
        if self._layout.header and is_csv and len(rows) == count > 1:
            first, second = (row.split(",") for row in rows[:2])
            if _csv.is_header(first, [second]):  # So it is a record that has gone unanswered.
                return None
        return rows if len(rows) in counts else None

    def _paired(self, batch: Batch, records: dict[int, bytes], results: list[str]) -> Output:
        layout, is_join = self._layout, self._job.join_source == "Input"
        heading = results.pop(0) if len(results) > len(records) else None
        if is_join and layout.header and results and heading is None:
            with _blaming(next(iter(records)), "--output-filter", "Its result"):
                width = len(_csv.fields_of(results[0], ","))
            heading = ",".join(f"output_{n}" for n in range(width)) if width > 1 else "output"
        lines = {
            number: self._finished(number, row, result)
            for (number, row), result in zip(records.items(), results, strict=True)
        }
        # Without a join, only its position ties a result to its record.
        rows = [lines.get(number, "") for number in (lines if is_join else batch.numbers)]
        if heading is None:
            return Output(b"", self._assemble(rows))
        heading = heading and self._finished(layout.header_number, layout.header, heading)
        above = [""] * (layout.header_number - 1 - bool(layout.hint)) * (not is_join)
        return Output(self._assemble([*above, heading]), self._assemble(rows))

    def _finished(self, number: int, row: bytes, result: str) -> str:
        job, layout = self._job, self._layout
        if not job.processes_output:
            return result
        with _blaming(number, "--output-filter", "Its result"):
            if not self._accepts_csv:
                value = _json.checked(result).strip()
                if job.join_source == "Input":
                    value = _json.joined(self._text_of(row), value)
                return _json.text_of(self._output_filter.select(value, _json.opened))
            fields = _csv.fields_of(result, ",")
            if job.join_source != "Input":
                return ",".join(_select(self._output_filter, fields))
            fields = _csv.as_in_file(fields, layout.delimiter, layout.decimal_mark)
            return layout.delimiter.join(
                _select(self._output_filter, self._fields_of(row) + fields)
            )

    def _fields_of(self, row: bytes) -> list[str]:
        return _csv.fields_of(self._text_of(row), self._layout.delimiter)

    def _text_of(self, record: bytes) -> str:
        if self._job.split_type == "Line":
            return to_text(record).rstrip("\r\n")
        return record.decode(encoding_of(record), "surrogateescape")

    def _assemble(self, rows: list[str]) -> bytes:
        return to_bytes("\n".join([*rows, ""] if self._job.split_type == "Line" else rows))


def _rows(reply: bytes, is_csv: bool) -> list[str]:
    lines = (f"{line}\n" for line in to_text(reply).removesuffix("\n").split("\n") if reply)
    return [row.rstrip("\r\n") for row in (_csv.rows_of(lines, ",") if is_csv else lines)]


def _select(path: JsonPath, fields: list[str]) -> list[str]:
    if (selected := path.select(fields)) == []:
        raise NoMatch("it selects no field")
    return [selected] if isinstance(selected, str) else selected


@contextmanager
def _blaming(number: int, flag: str, what: str) -> Iterator[None]:
    try:
        yield
    except NoMatch as error:
        raise record_failed(number, f"{flag} does not fit: {error}.") from None
    except ValueError as error:
        raise record_failed(number, f"{what} cannot be read: {error}.") from None
    except RecursionError:
        raise record_failed(number, f"{what} is nested too deeply.") from None
