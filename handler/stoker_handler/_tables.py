"""What the server and `stoker transform` must agree on about a file of rows."""

import re
from collections.abc import Iterable

# `stoker transform` says here what a request cannot show of its file: the split type, and then
# parameters, as in `Line; header=absent; columns=3; decimal=comma`.
LAYOUT_HEADER = "X-Stoker-Layout"
# SageMaker sends no such header, and does not tell a container how the job splits its files.
SPLIT_TYPE_VARIABLE = "TRANSFORM_SPLIT_TYPE"

DELIMITERS = ";\t,"  # Commas come last: beside either of the others they are decimal marks.
EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?(?=[\r\n])')
QUOTED = re.compile(r'"[^"]*"')

NUMBER = re.compile(r"[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d++)?|nan|inf(inity)?)", re.I | re.A)
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Where each delimiter is at home, this mark separates thousands.
THOUSANDS_MARKS = {";": ".", "\t": ","}
MARK_NAMES = {".": "point", ",": "comma"}
THOUSANDS_ADVICE = (
    " may be a decimal or thousands. Use commas between fields, points as decimal marks, and no "
    "thousands separators."
)

_MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?", "-", "true", "false"))
_LETTER = re.compile(r"[^\W\d]")


def is_name(field: str) -> bool:
    field = field.strip().lower()
    is_word = bool(_LETTER.search(field)) and not field[0].isdigit() and field[0] not in "#+-."
    return is_word and field not in _MISSING and not NUMBER.fullmatch(field)


def are_column_numbers(fields: Iterable[str]) -> bool:
    """As pandas heads columns that have no names."""
    return all(field.strip() == str(index) for index, field in enumerate(fields))
