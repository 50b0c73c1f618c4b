"""A reply is fixed when it is returned or yielded, and is of the type that it is labelled with."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from stoker_handler._media_types import BINARY
from tests.local_handler import CSV, JSON, JSON_LINES, NPY, request, torchscript, torchserve_files

PNG = "image/png"
HEAD = """
import dataclasses, io, json, tempfile, numpy as np, torch
from PIL import Image
MASK, SCRATCH = np.uint8([[1, 2]]), bytearray()
def written(file, data):
    file.write(data)
    return file
def model_fn(folder): pass
"""


def returning(value):
    echo = "def predict_fn(data, model): return data"
    return f"{HEAD}{echo}\ndef output_fn(x, accept): return {value}"


@pytest.mark.parametrize(
    "value",
    [
        "written(io.BytesIO(), b'a\\nb')",
        "written(io.BytesIO(), b'a\\nb').getbuffer()",
        "written(io.StringIO(), 'a\\nb')",
        "written(tempfile.TemporaryFile(), b'a\\nb')",
        "bytearray(b'a\\nb')",
    ],
)
def test_a_buffer_or_a_file_is_sent_whole(load, value):
    handle = f"{HEAD}def handle(rows, context): return rows and [{value}]"
    for files in (returning(value), returning(f"{value}, 'a/b'")):
        body = load(files).post({}).body
        assert (type(body), body) == (bytes, b"a\nb")
    assert load(torchserve_files(handle)).post({}).body == b"a\nb"
    model = load(f"{HEAD}def predict_fn(data, model): return {value}")
    assert model.post({}, accept=BINARY).body == b"a\nb"
    assert list(load(returning(f"iter([{value}])")).post({}).body) == [b"a\nb"]


def test_each_of_a_batch_and_of_a_stream_keeps_its_bytes(load):
    model = load(
        f"""{HEAD}
def batch_predict_fn(items, model): return items
def fill(text):
    SCRATCH[:] = text.encode()
    return SCRATCH
def output_fn(text, accept): return map(fill, text) if isinstance(text, list) else fill(text)
"""
    )
    one, two, stream = model.batch(request('"one"'), request('"two"'), request(["a", "b"]))
    assert (one.body, two.body, list(stream.body)) == (b"one", b"two", [b"a", b"b"])


REUSING = f"""{HEAD}
OUT, RESULT = torch.zeros(1), {{}}
@dataclasses.dataclass
class Boxed:
    value: object
def double(record):
    OUT[0] = RESULT["x"] = 2 * record["x"]
    return [OUT, OUT.numpy(), RESULT, Boxed(OUT)]
def output_fn(lines, accept): return [[a, b, c["x"], d.value] for a, b, c, d in lines]
"""


@pytest.mark.parametrize(
    "function",
    [
        "def predict_fn(record, model): return double(record)",
        "def batch_predict_fn(records, model): return [double(*records)]",
    ],
)
def test_each_line_keeps_its_prediction(load, function):
    answer = load(REUSING + function, batch_size=1).post('{"x": 1}\n{"x": 2}', JSON_LINES)
    assert answer.json == [[[2], [2], 2, [2]], [[4], [4], 4, [4]]]


def test_each_instance_keeps_its_prediction(load, monkeypatch):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/predict")
    source = (
        "OUT = [0]\ndef handle(rows, c):\n    OUT[0] = rows and rows[0]['body']\n    return [OUT]"
    )
    sent = replace(request({"instances": [1, 2]}), operation="instances")
    assert load(torchserve_files(source)).batch(sent)[0].json == {"predictions": [[1], [2]]}


class Reusing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("out", torch.zeros(()))

    def forward(self, x):
        return self.out.copy_(x.sum())


def test_a_saved_model_may_answer_from_a_buffer_of_its_own(load):
    model = load({"model.pt": torchscript(Reusing())}, batch_size=4)
    assert [each.json for each in model.batch(request([1]), request([2]))] == [1, 2]


READERS = {
    NPY: lambda body: np.load(io.BytesIO(body)).tolist(),
    PNG: lambda body: np.asarray(Image.open(io.BytesIO(body), formats=["PNG"])).tolist(),
    CSV: lambda body: [list(map(int, line.split(b","))) for line in body.splitlines()],
}


@pytest.mark.parametrize("accept", READERS)
@pytest.mark.parametrize("value", ["MASK", "torch.tensor(MASK), accept", "MASK.tolist(), accept"])
def test_a_value_is_written_in_the_type_of_its_label(load, value, accept):
    answer = load(returning(value)).post({}, accept=accept)
    assert (answer.content_type, READERS[accept](answer.body)) == (accept, [[1, 2]])


@pytest.mark.parametrize(
    ("value", "accept", "body", "content_type"),
    [
        ("torch.ones(1)", JSON, b"[1.0]", JSON),
        ("{'a': 1}", NPY, b'{"a": 1}', JSON),
        ("json.dumps({'a': 1}), accept", NPY, b'{"a": 1}', JSON),
        ("'cat'", PNG, b"cat", "text/plain; charset=utf-8"),
        ("'é'", "text/plain; charset=latin-1", b"\xe9", "text/plain; charset=latin-1"),
        ("MASK", BINARY, b"\1\2", BINARY),
        ("{'a': 1}, 'application/geo+json'", JSON, b'{"a": 1}', "application/geo+json"),
    ],
)
def test_a_label_says_what_the_body_is(load, value, accept, body, content_type):
    answer = load(returning(value)).post({}, accept=accept)
    assert (answer.body, answer.content_type) == (body, content_type)


@pytest.mark.parametrize("value", ["MASK, 'audio/wav'", "{'a': 1}, 'application/x-npy'"])
def test_a_value_that_cannot_be_its_label_is_refused(load, value):
    assert load(returning(value)).post({}).status == 406


def test_a_torchserve_handlers_label_is_kept_to(load):
    source = f"""{HEAD}
def handle(rows, context):
    if rows:
        context.set_response_content_type(0, "image/png")
        return [Image.fromarray(MASK)]
"""
    assert READERS[PNG](load(torchserve_files(source)).post({}).body) == [[1, 2]]


def test_a_streams_chunks_are_of_its_type_too(load):
    model = load(returning("iter([MASK if x else {'a': 1}] * 2)"))
    assert list(map(READERS[NPY], model.post({"k": 1}, accept=NPY).body)) == [[[1, 2]]] * 2
    sent = request({}, accept=NPY)
    assert list(model.batch(sent)[0].body) == [b'{"a": 1}\n'] * 2
    assert sent.reply_header("Content-Type") == JSON
