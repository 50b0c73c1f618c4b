"""The translation of tensors, for what Triton's own client never sends."""

import struct

import pytest

from stoker.grpc._refusal import Refusal
from stoker.grpc._services import MESSAGES
from stoker.grpc._tensors import read_reply, write_request
from stoker_handler._for_server import BINARY, JSON_SIZE_HEADER
from tests.local_handler import request, torchserve_files
from tests.unit.handler.conftest import load  # noqa: F401

Request = MESSAGES["inference.Request"]
X = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
TWO_FLOATS = {"contents": {"fp32_contents": [0.5, 2]}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"inputs": [X | TWO_FLOATS], "raw_input_contents": [bytes(8)]}, "no `contents`"),
        ({"inputs": [X, X], "raw_input_contents": [bytes(8)]}, "one item for each input"),
        ({"inputs": [X | {"contents": {"fp64_contents": [1, 2]}}]}, "must be in fp32_contents"),
        ({"inputs": [X | TWO_FLOATS | {"datatype": "BF16"}]}, "must be in raw_input_contents"),
        ({"inputs": [X | {"datatype": "UINT8", "contents": {"uint_contents": [256]}}]}, "range"),
        ({"outputs": [{}] * 10_001}, "over 10000"),
    ],
)
def test_a_request_that_cannot_be_translated_is_refused(fields, words):
    with pytest.raises(Refusal, match=words) as caught:
        write_request(Request(**fields))
    assert caught.value.status == 400


def test_the_kservev2_envelope_gets_its_json_and_gives_tensors(load, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", "kservev2")
    source = """
        def handle(inputs, context):
            return inputs and [[2 * n for n in inputs[0]["data"][0]], inputs[1]["data"].upper()]
    """
    text = {"name": "text", "datatype": "BYTES", "shape": [1]}
    inputs = [X | TWO_FLOATS, text | {"contents": {"bytes_contents": ["é".encode()]}}]
    pieces = write_request(Request(inputs=inputs))
    sent = request(b"".join(pieces), BINARY, headers={JSON_SIZE_HEADER: str(len(pieces[0]))})
    sent.operation = "infer"
    (answer,) = load(torchserve_files(source)).batch(sent)
    assert read_reply(answer.body, len(answer.body)) == {
        "outputs": [{"name": "x", "datatype": "FP64", "shape": [2]}, text],
        "raw_output_contents": [struct.pack("<2d", 1, 4), b"\2\0\0\0" + "É".encode()],
    }
