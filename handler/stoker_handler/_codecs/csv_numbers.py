"""Reading a CSV of numbers, in one pass and without keeping its rows."""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from stoker_handler._codecs.csv_ import Row, check_width, delimiter_of, split_line, take_excel_hint
from stoker_handler._codecs.text import Body, cannot_skip, line_blocks, read_text
from stoker_handler._errors import BadInput, bad_input_quoting
from stoker_handler._media_types import parameter_of

_DELIMITERS = ";\t,"  # Commas come last: beside either of the others they are decimal marks.
_MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?", "-", "true", "false"))
_NUMBER = re.compile(r"[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d++)?|nan|inf(inity)?)", re.I | re.A)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Where each delimiter is at home, this mark separates thousands.
_THOUSANDS_MARKS = {";": ".", "\t": ","}
_NAME = re.compile(r"[^\W\d]")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")
_LEAST_LINES_FOR_NUMPY = 8


def read_numbers(
    body: Body, content_type: str | None, *, every_line_counts: bool
) -> NDArray[np.float64]:
    """Always rows by columns, so that the rank does not depend on how many were sent."""
    text, delimiter = take_excel_hint(read_text(body, content_type), every_line_counts)
    lines = (each for block in line_blocks(text) for each in _filled(*block, every_line_counts))
    if not (opening := list(islice(lines, 2))):
        raise BadInput("Expected rows of numbers, but there are none.")
    delimiter = delimiter or delimiter_of(opening[0][1], _DELIMITERS)
    declared = (parameter_of(content_type, "header") or "").lower()
    table = _Table(delimiter, opening, declared)
    if table.has_header and every_line_counts:
        raise cannot_skip(table.first_line, "is a header")
    start = table.first_line + table.has_header
    for first, block in line_blocks(text):
        first, block = max(first, start), block[max(0, start - first) :]
        if not table.add_plain(block):
            for number, line in _filled(first, block, every_line_counts):
                table.add(Row(number, split_line(number, line, delimiter)))
    return table.finish()


def _filled(first: int, lines: Iterable[str], every_line_counts: bool) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, first):
        is_comment = line.startswith("#") and not _SPREADSHEET_ERROR.match(line)
        is_empty_field = line == '""'  # As pandas writes a gap in a single column.
        if is_empty_field or (not is_comment and line.strip().strip(_DELIMITERS + ' "')):
            yield number, line.removeprefix("\ufeff")
        elif every_line_counts:
            raise cannot_skip(number, "holds no numbers" if line.strip() else "is blank")


class _Table:
    def __init__(self, delimiter: str, opening: list[tuple[int, str]], declared: str) -> None:
        """`opening` is the first two lines, and `declared` is RFC 4180's `header` parameter."""
        (self.first_line, line), *rest = opening
        names = split_line(self.first_line, line, delimiter)
        self._delimiter = delimiter
        self._fields = self._columns = len(names)
        # Without a header, a last column that is all empty could as well be missing values.
        if _is_name(names[0]) and not names[-1].strip():
            self._columns -= 1
            names.pop()
        self.has_header = declared == "present"
        if declared not in ("present", "absent"):
            has_decimals = any("." in line for _, line in rest)
            self.has_header = _is_header(Row(self.first_line, names), has_decimals)
        self._numbers = array("d")
        self._marked: dict[str, tuple[int, str]] = {}  # The first field with each decimal mark.
        self._may_have_thousands = delimiter in _THOUSANDS_MARKS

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
            raise BadInput(f"Line {row.line} has a value in the last column, which has no name.")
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
            first := self._marked.get(_THOUSANDS_MARKS[self._delimiter])
        ):
            raise bad_input_quoting(
                f"Line {first[0]}: ",
                repr(first[1]),
                " may be a decimal or thousands. Send commas between fields, points as decimal "
                "marks, and no thousands separators.",
            )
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
        if self._may_have_thousands and (mark := _THOUSANDS_MARKS[self._delimiter]) in joined:
            marked = (field.strip() for field in row.fields if mark in field)
            self._may_have_thousands = all(map(_GROUPED.fullmatch, marked))


def _is_header(first: Row, is_above_decimals: bool) -> bool:
    names, has_several = first.fields, len(first.fields) > 1
    if has_several and not names[0].strip() and all(map(_is_name, islice(names, 1, None))):
        raise BadInput(
            f"Line {first.line}: the first column has no name, so it may be a row index. "
            "Remove it, or name it."
        )
    is_count = all(name.strip() == str(index) for index, name in enumerate(names))
    if has_several and is_count and is_above_decimals:
        raise BadInput(
            f"Line {first.line} may be data, or the column numbers that pandas writes. Send "
            "`text/csv; header=present` or `text/csv; header=absent`."
        )
    return all(map(_is_name, names))


def _is_name(field: str) -> bool:
    field = field.strip().lower()
    is_word = bool(_NAME.search(field)) and not field[0].isdigit() and field[0] not in "#+-."
    return is_word and field not in _MISSING and not _NUMBER.fullmatch(field)


def _not_a_number(row: Row, has_decimal_commas: bool) -> BadInput:
    column, field = next(
        (column, field.strip())
        for column, field in enumerate(row.fields, 1)
        if not _NUMBER.fullmatch(
            (field.replace(",", ".") if has_decimal_commas else field).strip(" \t")
        )
    )
    where = f"Line {row.line}, column {column}: "
    if not field:
        return BadInput(f"{where}the field is empty.")
    return bad_input_quoting(where, repr(field[:40]), " is not a number.")
