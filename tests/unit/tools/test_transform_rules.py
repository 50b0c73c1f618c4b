"""The pure parts of batch transform: options, parameters, records and filters."""

import struct
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.common._settings import resolve
from stoker.front.routes._sagemaker import execution_parameters
from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._source import Source
from stoker_aws._job import InvalidJob, Job
from stoker_aws._json_path import JsonPath, NoMatch

LINES = {"split_type": "Line", "assemble_with": "Line"}
CSV = LINES | {"content_type": "text/csv", "accept": "text/csv"}
JOIN = {"join_source": "Input"}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"split_type": "line"}, "--split-type is 'line', but must be None or Line"),
        ({"max_payload_mb": 101}, "0 to 100"),
        ({"max_payload_mb": 30, "max_concurrent": 4}, "times --max-payload-mb"),
        ({"max_retries": 4}, "0 to 3"),
        ({"accept": "a\r\nX: y"}, "printable ASCII"),
        (CSV | {"input_filter": "[1:]"}, "must start with"),
        (CSV | {"input_filter": "$..a"}, "cannot be read from '..a'"),
        (CSV | {"output_filter": "$" + ".a" * 32}, "63 characters"),
        ({"input_filter": "$[1:]"}, "need --content-type"),
        (CSV | JOIN | {"accept": "application/json"}, "--accept to equal"),
        (CSV | JOIN | {"split_type": "None"}, "need --split-type Line"),
        (CSV | JOIN | {"assemble_with": "None"}, "--assemble-with"),
    ],
)
def test_options_that_the_host_would_refuse_are_refused(options, text):
    with pytest.raises(InvalidJob, match=text):
        Job("in", "out", **options)


@pytest.mark.parametrize(
    ("workers", "environ", "expected"),
    [
        (4, {}, (4, "MULTI_RECORD", 6)),
        (4, {"SAGEMAKER_BATCH": "true"}, (4, "MULTI_RECORD", 6)),
        (0, {}, (1, "MULTI_RECORD", 6)),
        (32, {}, (32, "MULTI_RECORD", 3)),
        (200, {}, (100, "MULTI_RECORD", 1)),
        (4, {"STOKER_MAX_PAYLOAD_MB": "2.5"}, (4, "MULTI_RECORD", 2)),
        (1, {"STOKER_MAX_PAYLOAD_MB": "32"}, (1, "MULTI_RECORD", 32)),
        (4, {"TS_MAX_REQUEST_SIZE": "900000000"}, (4, "MULTI_RECORD", 25)),
        (4, {"SAGEMAKER_MAX_PAYLOAD_IN_MB": "50"}, (2, "MULTI_RECORD", 50)),
        (4, {"SAGEMAKER_MAX_PAYLOAD_IN_MB": "0"}, (4, "MULTI_RECORD", 0)),
        (1, {"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "50"}, (50, "MULTI_RECORD", 2)),
        (4, {"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "0"}, (4, "MULTI_RECORD", 6)),
        (1, {"SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD"}, (1, "SINGLE_RECORD", 6)),
    ],
)
def test_execution_parameters_follow_the_job_and_keep_to_the_hosts_limit(
    workers, environ, expected
):
    assert tuple(execution_parameters(workers, resolve({}, environ), environ).values()) == expected


def batches(file, split_type, is_single, limit):
    return Source(file, Job("in", "out", split_type=split_type), None, limit).batches(is_single)


def tfrecord(content):
    return struct.pack("<Q", len(content)) + b"crc1" + content + b"crc2"


def recordio(content, flag=0):
    head = struct.pack("<II", 0xCED7230A, flag << 29 | len(content))
    return head + content + bytes(-len(content) % 4)


FRAMES = {
    "Line": lambda content: content.replace(b"\n", b"").lstrip(b"\x1f") + b"\n",
    "TFRecord": tfrecord,
    "RecordIO": recordio,
}


@given(
    st.sampled_from(sorted(FRAMES)),
    st.lists(st.binary(max_size=20), max_size=30),
    st.integers(36, 120),
    st.booleans(),
)
def test_batches_hold_every_record_once_and_as_many_as_fit(split_type, contents, limit, is_cut):
    records = [FRAMES[split_type](content) for content in contents]
    if is_cut and split_type == "Line":
        records.append(b"no newline")
    found = list(batches(BytesIO(b"".join(records)), split_type, False, limit))
    assert [record for batch in found for record in batch.records] == records
    assert [n for batch in found for n in batch.numbers] == list(range(1, len(records) + 1))
    assert all(len(b"".join(batch.records)) <= limit for batch in found)
    assert all(len(b"".join([*b.records, records[b.numbers[-1]]])) > limit for b in found[:-1])


@pytest.mark.parametrize(
    ("split_type", "data", "expected"),
    [
        ("Line", b"a\r\nb", [b"a\r\n", b"b"]),
        ("TFRecord", tfrecord(b"abc") + tfrecord(b""), [b"abc", b""]),
        ("RecordIO", recordio(b"abcde") + recordio(b"f"), [b"abcde", b"f"]),
        ("RecordIO", recordio(b"abcd", 1) + recordio(b"e", 3), [b"abcd\x0a\x23\xd7\xcee"]),
        ("None", b"a\nb\n", [b"a\nb\n"]),
    ],
)
def test_a_single_record_loses_only_its_binary_framing(split_type, data, expected):
    assert [b.unframed() for b in batches(BytesIO(data), split_type, True, 0)] == expected


@pytest.mark.parametrize("is_single", [False, True])
@pytest.mark.parametrize(
    ("split_type", "data", "text"),
    [
        ("Line", b"a\nb\n" + b"c" * 99, "f, record 3: It is over"),
        ("Line", b"\x1f\x8b" + b"c" * 99, "f: It is compressed. Use --compression-type Gzip"),
        ("None", b"c" * 99, "f: It is over"),
        ("TFRecord", tfrecord(b"a") + tfrecord(b"b")[:-1], "f, record 2: It is not a whole"),
        ("TFRecord", b"\xff" * 99, "f, record 1: It is over"),
        ("RecordIO", recordio(b"a") + b"1,2,3\n4,5,6\n", "f, record 2: It is not a whole"),
    ],
)
def test_a_record_that_cannot_be_sent_is_named(split_type, data, text, is_single):
    with pytest.raises(FileFailed) as raised:
        list(batches(BytesIO(data), split_type, is_single, 50))
    assert raised.value.describe("f").startswith(text)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("$.id", 7),
        ("$['row'][-1]", 5),
        ("$.row[1:3]", [1, 2]),
        ("$.row[0, 4:]", [0, 4, 5]),
        ("$.row[-1,:1]", [5, 0]),
        ("$['id',\"a b\"]", {"id": 7, "a b": None}),
        ("$.boxes[*].x", [1, 2]),
        ("$.boxes[0].*", [1]),
    ],
)
def test_a_filter_selects_what_it_names(path, expected):
    record = {"id": 7, "a b": None, "row": [0, 1, 2, 3, 4, 5], "boxes": [{"x": 1}, {"x": 2}]}
    assert JsonPath(path).select(record) == expected


@pytest.mark.parametrize("path", ["$.other", "$[0]", "$.row[2]", "$.row[-3]", "$.row.x"])
def test_a_filter_that_does_not_fit_is_an_error(path):
    with pytest.raises(NoMatch):
        JsonPath(path).select({"row": [0, 1]})


def test_a_dot_may_come_before_a_bracket():
    assert JsonPath("$.a.['b','c']").select({"a": {"b": 1, "c": 2, "d": 3}}) == {"b": 1, "c": 2}
