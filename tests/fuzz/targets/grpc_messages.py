"""Whatever a gRPC caller or a handler sends is translated without loss, or is refused."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from stoker.grpc._refusal import Refusal
from stoker.grpc._services import MESSAGES
from stoker.grpc._tensors import read_reply, write_request
from stoker.grpc._torchserve import write_inputs
from stoker_handler._codecs.forms import by_name, form_fields
from stoker_handler._codecs.inference_requests import read_inference_request
from stoker_handler._errors import BadInput

Request, Reply = MESSAGES["inference.Request"], MESSAGES["inference.Reply"]
Prediction = MESSAGES["org.pytorch.serve.grpc.inference.PredictionsRequest"]
X = {"name": "x", "shape": [2]}
_MESSAGES = [
    Request(inputs=[X | {"datatype": "FP16"}], raw_input_contents=[bytes(4)], outputs=[{}]),
    Request(inputs=[X | {"datatype": "INT8", "contents": {"int_contents": [1, -1]}}]),
    Request(
        inputs=[X | {"datatype": "BYTES", "contents": {"bytes_contents": [b"a", b""]}}],
        parameters={"top": {"uint64_param": 3}},
    ),
    Prediction(input={"data": b"\r\n--", 'a "b" é': b"\r"}),
]
SEEDS = [
    *(each.SerializeToString() for each in _MESSAGES),
    b'{"outputs": [{"name": "x", "datatype": "FP16", "shape": [2], "data": [[1.5], [2]]}]}',
    b'{"outputs": [{"name": "x", "datatype": "BYTES", "shape": [2], "data": ["a", {}]}]}',
    b'{"error": {"message": "no"}}',
]


def check(data):
    with suppress(DecodeError, Refusal, BadInput):
        request = Request.FromString(data)
        head, *raws = write_request(request)
        tensors, _ = read_inference_request(bytearray().join([head, *raws]), len(head))
        for each in request.inputs:
            assert list(tensors[each.name].shape) == list(each.shape)
    with suppress(DecodeError):
        inputs = dict(Prediction.FromString(data).input)
        body, headers = write_inputs(inputs)
        if "Content-Type" in headers:
            fields = by_name(form_fields(b"".join(body), headers["Content-Type"]))
            assert {name: field.value for name, field in fields.items()} == inputs
    with suppress(Refusal):
        Reply(**read_reply(data, len(data))).SerializeToString()
    assert len(Refusal.from_reply(500, data, "id").message.encode()) <= 2048
