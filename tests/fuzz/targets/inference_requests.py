"""Any request of the Open Inference Protocol gives tensors that can be sent back, or a 4xx."""

import json
from contextlib import suppress

from stoker_handler._codecs.inference_replies import write_inference_reply
from stoker_handler._codecs.inference_requests import read_inference_request
from stoker_handler._errors import BadInput, NotAcceptable


def _seed(datatype, data):
    tensor = {"name": "x", "shape": [2, 1], "datatype": datatype}
    is_binary = isinstance(data, bytes)
    tensor |= {"parameters": {"binary_data_size": len(data)}} if is_binary else {"data": data}
    outputs = [{"name": "x", "parameters": {"binary_data": not is_binary}}]
    head = json.dumps({"id": "1", "inputs": [tensor], "outputs": outputs}).encode()
    return head + b"\n" + (data if is_binary else b"")


# The JSON ends at the first newline.
SEEDS = [
    _seed("FP16", [[1.5], [2]]),
    _seed("UINT64", [2**64 - 1, 1]),
    _seed("BOOL", b"\0\1"),
    _seed("BF16", bytes(4)),
    _seed("BYTES", ["a", "b"]),
    _seed("BYTES", b"\1\0\0\0a\0\0\0\0"),
]


def check(data):
    head, _, binary = data.partition(b"\n")
    with suppress(BadInput, NotAcceptable):
        tensors, request = read_inference_request(bytearray(head + binary), len(head))
        tensors.pop("parameters", None)
        assert sum(len(each.ravel()) for each in tensors.values()) < len(data)
        json.loads(write_inference_reply(tensors, request, "model")[0])
