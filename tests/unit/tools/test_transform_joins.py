"""Filters and joins, from a file's bytes to its requests, and from replies to its output."""

import csv
import json
from io import BytesIO, StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.tools.transform._csv import find_delimiter
from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._processing import Processing
from stoker.tools.transform._source import Source
from stoker_aws import Job

LINES = {"split_type": "Line", "assemble_with": "Line"}
CSV = LINES | {"content_type": "text/csv", "accept": "text/csv"}
JSON_LINES = LINES | {"content_type": "application/jsonlines", "accept": "application/jsonlines"}
JOIN = {"join_source": "Input"}


def process(data, reply=None, is_single=False, **options):
    """The requests and the output. By default each record's result is 1."""
    job, bodies, output = Job("in", "out", **options), [], b""
    source = Source(BytesIO(data), job, job.content_type, 0)
    processing = Processing(job, source.layout, is_single)
    for batch in source.batches(is_single):
        bodies.append(processing.body_of(batch))
        answer = b"1\n" * len(batch.filled) if reply is None else reply
        header, rows = processing.output_of(batch, answer, job.accept)
        output += rows if output else header + rows
    return b"".join(bodies), output


SPACES = st.text(" \t", max_size=2)
NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE]-?[0-9]{1,4})?", fullmatch=True
)
STRINGS = st.builds(json.dumps, st.text(), ensure_ascii=st.booleans())


def containers(values):
    values = st.builds("{}{}{}".format, SPACES, values, SPACES)
    members = st.lists(st.builds("{}:{}".format, STRINGS, values), max_size=3)
    arrays = st.lists(values, max_size=3).map(",".join).map("[{}]".format)
    return arrays | members.map(",".join).map("{{{}}}".format)


JSON_TEXTS = st.recursive(NUMBERS | STRINGS | st.just("NaN"), containers, max_leaves=6)
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


@given(st.lists(JSON_TEXTS, min_size=1, max_size=4), LINE_ENDS, st.booleans())
def test_a_json_join_holds_its_input_byte_for_byte(texts, end, is_single):
    _, output = process(end.join(texts).encode(), None, is_single, **JSON_LINES | JOIN)
    for text, line in zip(texts, output.decode().split("\n")[:-1], strict=True):
        assert json.loads(line)["SageMakerOutput"] == 1
        assert line.startswith(text[:-1] if text[0] == "{" else f'{{"SageMakerInput":{text},')


@given(JSON_TEXTS, JSON_TEXTS)
def test_a_json_filter_copies_what_it_selects_byte_for_byte(first, second):
    data = f'{{"a": {first}, "b" : [0, {second} ]}}'.encode()
    filters = {"input_filter": "$.b[1]", "output_filter": "$['a','SageMakerOutput']"}
    body, output = process(data, second.encode(), **JSON_LINES | JOIN | filters)
    assert body.decode() == f"{second}\n"
    assert output.decode() == f'{{"a":{first},"SageMakerOutput":{second}}}\n'


@given(
    st.lists(st.lists(st.text('ab1.,;\t" \r\né'), min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "cp1252"]),
    LINE_ENDS,
    st.booleans(),
)
def test_a_csv_join_holds_its_input_byte_for_byte(table, delimiter, quoting, encoding, end, single):
    def written(row):
        csv.writer(text := StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        return text.getvalue().removesuffix("\r\n")

    rows = [written(["007", *row]) for row in table]
    data = end.join([f"sep={delimiter}", *rows]).encode(encoding)
    _, output = process(data, None, single, input_filter="$[0]", **CSV | JOIN)
    assert output == "".join(f"{row}{delimiter}1\n" for row in rows).encode(encoding)


def test_a_csv_filter_keeps_quotes_and_passes_over_blank_rows():
    data = b'\xef\xbb\xbf"Lee, ""Al""",007,\r\n,,\r\n,"caf\xe9",1.50\r\n5" nail,,'
    options = CSV | JOIN | {"input_filter": "$[1:]", "output_filter": "$[0,-1]"}
    body, output = process(data, b'a\r\n"b,\nc"\r\nd', **options)
    assert body == b'007,\n"caf\xe9",1.50\n"",\n'
    assert output == b'"Lee, ""Al""",a\n,"b,\nc"\n5" nail,d\n'


def test_the_model_gets_commas_and_the_join_has_the_files_own_marks():
    data = b"7;Lee, Al;1,5\n8;Bo;1,250\n"
    body, output = process(data, b"0.5,a;b\n2,c\n", input_filter="$[1:]", **CSV | JOIN)
    assert body == b'"Lee, Al",1.5\nBo,1.250\n'
    assert output == b'7;Lee, Al;1,5;0,5;"a;b"\n8;Bo;1,250;2;c\n'


def test_a_header_that_the_model_does_not_answer_still_heads_a_join():
    body, output = process(b"id,x\n7,1\n8,2\n", b"3,4\n", True, input_filter="$[1]", **CSV | JOIN)
    assert (body, output) == (b"x\n1\nx\n2\n", b"id,x,output_0,output_1\n7,1,3,4\n8,2,3,4\n")


def test_a_stray_quote_swallows_no_line():
    data = b'"so, it began\nplain\nhe said "no" twice\n'
    assert process(data, None, True, **CSV) == (data, b"1\n1\n1\n")


def test_an_unsplit_json_file_is_one_record_however_it_is_laid_out():
    options = {"content_type": "application/json", "accept": "application/json"} | JOIN
    data = '{\n"x": [1.0]\n}'.encode("utf-16")
    body, output = process(data, b"[\n2\n]", input_filter="$.x", **options)
    assert (body, output) == (b"[1.0]", b'{\n"x": [1.0]\n,"SageMakerOutput":[\n2\n]}')


@pytest.mark.parametrize(
    ("data", "reply", "options", "text"),
    [
        (b"1\n2\n", b"1\n", CSV | JOIN, "f, records 1 to 2: The reply has 1 line for 2"),
        (b"x\n1\n2\n", b"score\n5\n", CSV | JOIN, "f, records 2 to 3: The reply has 2 lines"),
        (b"1\n", b"", CSV | JOIN, "f, record 1: The reply has 0 lines for 1"),
        (b'1\n2,"a\nb\n', b"", CSV | JOIN, "f, record 2: It cannot be read: a quote"),
        (b"7;8\n1.200;3\n", b"", CSV | JOIN, "f, record 2: It cannot be read: '1.200' may be"),
        (b"7;0.5\n1,200;3\n", b"", CSV | JOIN, "f, record 2: It cannot be read: '1,200' may be"),
        (b"7\t0,5\n1.200\t3\n", b"", CSV | JOIN, "f, record 2: It cannot be read: '1.200' may"),
        (b"1,a;2;b,3\n", b"", CSV | JOIN, "f: Either ',' or ';' may divide"),
        (b"1\n", b"", CSV | {"input_filter": "$[1:]"}, "f, record 1: --input-filter does not"),
        (b"1\n2\n", b"1,2\n3\n", CSV | {"output_filter": "$[1]"}, "f, record 2: --output-filter"),
        (b"1\n\n{\n", b"", JSON_LINES | JOIN, "f, record 3: It cannot be read: not JSON"),
        (b"1\n2\n", b"1\nx\n", JSON_LINES | JOIN, "f, record 2: Its result cannot be read"),
        (b"[" * 9999, b"", JSON_LINES | JOIN, "f, record 1: It is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_cannot_be_filtered_or_joined_is_named(data, reply, options, text):
    with pytest.raises(FileFailed) as raised:
        process(data, reply, **options)
    assert raised.value.describe("f").startswith(text)


@pytest.mark.parametrize(
    ("assemble_with", "reply", "output"),
    [("None", b"a", b"a"), ("Line", b"a", b"a\n"), ("Line", b"a\n", b"a\n"), ("Line", b"", b"\n")],
)
def test_assembling_by_line_ends_a_reply_with_one_newline(assemble_with, reply, output):
    assert process(b"x", reply, assemble_with=assemble_with)[1] == output


@pytest.mark.parametrize(
    ("opening", "delimiter"),
    [
        ("101;1,5;2,25\n", ";"),
        ("id;text\na;b, c\n", ";"),
        ("1;Lee, Al;2\n", ";"),
        ("x\t1,5\ny\t2,5", "\t"),
        ("1,Action;Comedy,3.5\n", ","),
        ("id,tags\n1,a;2;b\n2,c;3;d\n", ","),
        ("1,a,3\n2,12;15;19,4\n", ","),
        ("good; or not\n", ","),
        ('1,"2;3"\n', ","),
        ("1,\t2\n", ","),
    ],
)
def test_the_delimiter_is_told_from_the_same_mark_in_text(opening, delimiter):
    assert find_delimiter(opening, must_be_sure=True) == delimiter
