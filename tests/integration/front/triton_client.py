"""Run by the Python that has tritonclient. It fails with an AssertionError, or prints `done`."""

import sys

import numpy as np
from tritonclient import http
from tritonclient.utils import InferenceServerException

client = http.InferenceServerClient(sys.argv[1], concurrency=4)


def inputs(number, is_binary):
    x, text = http.InferInput("x", [1, 3], "FP32"), http.InferInput("text", [2], "BYTES")
    x.set_data_from_numpy(np.full((1, 3), number, np.float32), is_binary)
    text.set_data_from_numpy(np.array([f"n{number}".encode(), "é".encode()], object), is_binary)
    return [x, text]


def check(result, number):
    assert result.as_numpy("double").tolist() == [[2 * number] * 3]
    texts = [each.decode() if isinstance(each, bytes) else each for each in result.as_numpy("text")]
    assert texts == [f"n{number}", "é"]


assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model", "1")
assert not client.is_model_ready("other")
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
assert client.get_model_metadata("model")["name"] == "model"
for is_binary in (True, False):
    outputs = [http.InferRequestedOutput(name, is_binary) for name in ("text", "double")]
    for way in (None, "gzip", "deflate"):
        ways = {"request_compression_algorithm": way, "response_compression_algorithm": way}
        result = client.infer(
            "model", inputs(1, is_binary), outputs=outputs, request_id="7", **ways
        )
        check(result, 1)
        assert result.get_response()["id"] == "7"
calls = [client.async_infer("model", inputs(number, True)) for number in range(40)]
for number, call in enumerate(calls):
    check(call.get_result(), number)
try:
    client.infer("model", inputs(-1, True), timeout=200_000)
except InferenceServerException as error:
    assert (error.status(), "deadline of 0.2 s" in error.message()) == ("504", True)
    print("done")
