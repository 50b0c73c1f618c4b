"""Any JSON, CSV or form is read, or refused with a 4xx. So are its Content-Type and Accept."""

import json
from contextlib import suppress

from stoker_handler._codecs import arrays
from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._codecs.csv_ import read_table
from stoker_handler._codecs.csv_numbers import read_numbers
from stoker_handler._codecs.forms import by_name, form_fields
from stoker_handler._codecs.json_ import read_json, read_json_lines, write_json
from stoker_handler._errors import BadInput, NotAcceptable, UnsupportedMediaType
from stoker_handler._media_types import CSV, JSON, choose_type, preferred_type

# A byte that picks the reader, a header's value on one line, and the body.
SEEDS = [
    b'0application/json\n{"a": [[1, 2.5e3], [NaN, "\\ud800"]]}',
    b"0application/json; charset=utf-16\n" + "[[1, 2], [3, 1e39]]".encode("utf-16"),
    b"0application/json\n" + b"[" * 101 + b"]" * 101,
    b"1application/jsonlines; charset=latin-1\n\xef\xbb\xbf[1]\r\n\n{}\n",
    b'2text/csv; header=present\nsep=;\na;"b";\n# note\n1,5;-inf;\n',
    b"2text/csv; charset=cp1252\n0,1\n1.5,\t2.\n",
    b'3text/csv\nquestion\tcontext\n"two\nlines"\tx\n',
    b"4application/x-www-form-urlencoded\na=1&b=%ff+&c",
    b"4multipart/form-data; boundary=b\n--b\r\nContent-Disposition: form-data; "
    b'name="a"; filename="f"\r\nContent-Type: text/csv\r\n\r\n1\r\n--b--\r\n',
    b"5text/*;q=0.5, application/json;q=0, */*\n",
]


def _json(body, header, in_batch):
    value = read_json(body, header)
    assert json.dumps(read_json(write_json(value))) == json.dumps(value)
    if arrays.holds_numbers(value):
        assert arrays.to_float32(value).numel()


def _json_lines(body, header, in_batch):
    lines = read_json_lines(body, header, BatchRows() if in_batch else None)
    assert len(lines.records) == len(set(lines.numbers)) >= (not in_batch)


def _numbers(body, header, in_batch):
    assert read_numbers(body, header, BatchRows() if in_batch else None).ndim == 2


def _table(body, header, in_batch):
    head, rows = read_table(body, header, BatchRows() if in_batch else None)
    assert all(len(row.fields) == len(head.fields) for row in rows)


def _form(body, header, in_batch):
    fields = by_name(form_fields(body, header))
    assert all(isinstance(name, str) for name in fields)
    assert sum(len(field.value) for field in fields.values()) <= len(body)


def _accept(body, header, in_batch):
    preferred_type(header)
    assert choose_type(header, (JSON, CSV)) in (JSON, CSV)


_READERS = (_json, _json_lines, _numbers, _table, _form, _accept)


def check(data):
    if data:
        header, _, body = data[1:].partition(b"\n")
        with suppress(BadInput, UnsupportedMediaType, NotAcceptable):
            reader = _READERS[data[0] % len(_READERS)]
            reader(bytearray(body), header.decode("latin-1"), data[0] > 127)
