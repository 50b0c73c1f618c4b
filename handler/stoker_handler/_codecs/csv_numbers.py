"""Reading a CSV of numbers, in one pass and without keeping its rows."""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._codecs.csv_ import Row, check_width, delimiter_of, split_line, take_excel_hint
from stoker_handler._codecs.text import Body, line_blocks, read_text
from stoker_handler._errors import BadInput, bad_input_quoting
from stoker_handler._media_types import parameter_of
from stoker_handler._tables import (
    DELIMITERS,
    GROUPED,
    MARK_NAMES,
    NUMBER,
    THOUSANDS_ADVICE,
    THOUSANDS_MARKS,
    are_column_numbers,
    is_name,
)

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|\d)")  # Not a spreadsheet's error, nor an id.
_LEAST_LINES_FOR_NUMPY = 8


def read_numbers(
    body: Body, content_type: str | None, batch: BatchRows | None = None
) -> NDArray[np.float64]:
    """Always rows by columns, so that the rank does not depend on how many were sent."""
    # Numbers read the same in every code page, and names are not used.
    text, delimiter = take_excel_hint(read_text(body, content_type, "backslashreplace"))
    lines = (each for block in line_blocks(text) for each in _filled(*block, None))
    if not (opening := list(islice(lines, 2))):
        if not (batch and text):
            raise BadInput("Expected rows of numbers, but there are none.")
        batch.gaps += range(1, sum(len(block) for _, block in line_blocks(text)) + 1)
        return np.empty((0, 0))
    delimiter = delimiter or delimiter_of(opening[0][1], DELIMITERS)
    declared = (batch and batch.told("header")) or parameter_of(content_type, "header") or ""
    table = _Table(delimiter, opening, declared.lower(), batch)
    start = table.first_line + table.has_header
    if batch:
        batch.gaps += range(1, table.first_line)
        batch.header = table.first_line if table.has_header else None
    for first, block in line_blocks(text):
        first, block = max(first, start), block[max(0, start - first) :]
        if not table.add_plain(block):
            for number, line in _filled(first, block, batch):
                table.add(Row(number, split_line(number, line, delimiter)))
    return table.finish()


def _filled(first: int, lines: Iterable[str], batch: BatchRows | None) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, first):
        is_empty_field = line.rstrip(",") == '""'  # As pandas writes a gap in a single column.
        if is_empty_field or (not _COMMENT.match(line) and line.strip().strip(DELIMITERS + ' "')):
            yield number, line.removeprefix("\ufeff")
        elif batch:
            batch.gaps.append(number)


class _Table:
    def __init__(
        self, delimiter: str, opening: list[tuple[int, str]], declared: str, batch: BatchRows | None
    ) -> None:
        """`opening` is the first two lines, and `declared` is RFC 4180's `header` parameter."""
        (self.first_line, line), *rest = opening
        names = split_line(self.first_line, line, delimiter)
        self._delimiter = delimiter
        self._fields = len(names)
        if not names[-1].strip() and _ends_in_spare_delimiter(names, bool(rest), batch):
            names.pop()
        self._columns = len(names)
        if batch and batch.told("columns") not in (None, str(self._columns)):
            raise BadInput(
                f"Line {self.first_line} has {self._columns} fields, but most of the file's lines "
                f"have {batch.told('columns')}."
            )
        self.has_header = declared == "present"
        if declared not in ("present", "absent"):
            has_decimals = any("." in line for _, line in rest)
            self.has_header = _is_header(Row(self.first_line, names), has_decimals)
        elif self.has_header and batch and not batch.told("header"):
            # SageMaker sends a header in a file's first request alone.
            is_data = all(NUMBER.fullmatch(name.strip().replace(",", ".")) for name in names)
            self.has_header = not is_data or (len(names) > 1 and are_column_numbers(names))
        self._numbers = array("d")
        self._marked: dict[str, tuple[int, str]] = {}  # The first field with each decimal mark.
        mark = THOUSANDS_MARKS.get(delimiter)
        is_settled = mark and batch and batch.told("decimal") == MARK_NAMES[mark]
        self._may_have_thousands = bool(mark) and not is_settled

    def add_plain(self, lines: list[str]) -> bool:
        """Add them all, if they need none of `add`'s care. NumPy is several times as fast."""
        is_usual = self._delimiter == "," and self._fields == self._columns
        if not (is_usual and len(lines) >= _LEAST_LINES_FOR_NUMPY and all(lines)):
            return False
        try:
            numbers = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
        except ValueError:
            return False
        if is_whole := numbers.shape == (len(lines), self._columns):
            self._numbers.frombytes(numbers.tobytes())
        return is_whole

    def add(self, row: Row) -> None:
        check_width(row, self.first_line, self._fields)
        if self._columns < self._fields and row.fields.pop().strip():
            raise BadInput(
                f"Line {self.first_line} has nothing in the last column, but line {row.line} has."
            )
        joined = "".join(row.fields)
        has_commas = self._delimiter != "," and "," in joined
        if self._delimiter != ",":
            self._note_marks(row, joined)
        fields = (each.replace(",", ".") for each in row.fields) if has_commas else row.fields
        try:
            if "_" in joined:  # Python would read 1_0 as ten.
                raise ValueError
            self._numbers.extend(map(float, fields))
        except ValueError:
            raise _not_a_number(row, has_commas) from None

    def finish(self) -> NDArray[np.float64]:
        if not self._numbers:
            raise BadInput(f"Line {self.first_line} is not numbers, and no row follows it.")
        if self._may_have_thousands and (
            first := self._marked.get(THOUSANDS_MARKS[self._delimiter])
        ):
            raise bad_input_quoting(f"Line {first[0]}: ", repr(first[1]), THOUSANDS_ADVICE)
        return np.frombuffer(self._numbers).reshape(-1, self._columns)

    def _note_marks(self, row: Row, joined: str) -> None:
        for mark in ".,":
            if mark in joined and mark not in self._marked:
                self._marked[mark] = row.line, next(f.strip() for f in row.fields if mark in f)
        if len(self._marked) > 1:
            (point_line, _), (comma_line, field) = self._marked["."], self._marked[","]
            raise bad_input_quoting(
                f"Line {point_line} has a point, and line {comma_line} has ",
                repr(field[:40]),
                ", so the decimal mark is unclear. Remove any thousands separators.",
            )
        # One field that cannot be thousands, such as 0.123 or 1.5, settles it for all.
        if self._may_have_thousands and (mark := THOUSANDS_MARKS[self._delimiter]) in joined:
            marked = (field.strip() for field in row.fields if mark in field)
            self._may_have_thousands = all(map(GROUPED.fullmatch, marked))


def _ends_in_spare_delimiter(first: list[str], has_more: bool, batch: BatchRows | None) -> bool:
    """Without a header, an empty last field could as well be a missing value."""
    if batch and (columns := batch.told("columns")):
        return columns == str(len(first) - 1)
    return is_name(first[0]) or bool(batch and has_more and len(first) > 1)


def _is_header(first: Row, is_above_decimals: bool) -> bool:
    names, has_several = first.fields, len(first.fields) > 1
    if has_several and not names[0].strip() and all(map(is_name, islice(names, 1, None))):
        raise BadInput(
            f"Line {first.line}: the first column has no name, so it may be a row index. "
            "Remove it, or name it."
        )
    if has_several and are_column_numbers(names) and is_above_decimals:
        raise BadInput(
            f"Line {first.line} may be data, or the column numbers that pandas writes. Send "
            "`text/csv; header=present` or `text/csv; header=absent`."
        )
    return all(map(is_name, names))


def _not_a_number(row: Row, has_decimal_commas: bool) -> BadInput:
    column, field = next(
        (column, field.strip())
        for column, field in enumerate(row.fields, 1)
        if not NUMBER.fullmatch(
            (field.replace(",", ".") if has_decimal_commas else field).strip(" \t")
        )
    )
    where = f"Line {row.line}, column {column}: "
    if not field:
        return BadInput(f"{where}the field is empty.")
    return bad_input_quoting(where, repr(field[:40]), " is not a number.")
