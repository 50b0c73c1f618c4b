"""Run by the Python that has tritonclient. It fails with an AssertionError, or prints `done`."""

import json
import queue
import sys

import grpc
import numpy as np
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

client = triton.InferenceServerClient(sys.argv[1], channel_args=[("grpc.enable_http_proxy", 0)])


def inputs(**arrays):
    return [
        triton.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)).set_data_from_numpy(
            each
        )
        for name, each in arrays.items()
    ]


def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except InferenceServerException as error:
        return f"{error.status()} {error.message()}"
    raise AssertionError("it did not fail")


assert client.get_model_metadata("echo").platform == "pytorch"
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo", "1")
assert not client.is_model_ready("other")
assert client.get_server_metadata().name == "stoker"
assert (
    "UNIMPLEMENTED" in (text := failure(client.get_model_config, "echo")) and "ModelConfig" in text
)
assert "NOT_FOUND" in failure(client.infer, "other", inputs(x=np.ones(1)))

kinds = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
kinds += ["bool", "float16", "float32", "float64"]
arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
arrays |= {"text": np.array([b"\xff\0", "é".encode()], object), "empty": np.ones((0, 2))}
arrays |= {"large": np.random.default_rng(0).random(2**18)}
result = client.infer("echo", inputs(**arrays), request_id="7", compression_algorithm="gzip")
assert (result.get_response().id, result.get_response().model_name) == ("7", "echo")
for name, array in arrays.items():
    np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)

parameters = {"top": 3, "scale": 0.5, "mode": "é", "flag": False}
wanted = [triton.InferRequestedOutput("parameters")]
result = client.infer("echo", inputs(x=np.ones(1)), outputs=wanted, parameters=parameters)
assert json.loads(result.as_numpy("parameters")[0]) == parameters and result.as_numpy("x") is None

# KServe's clients send typed contents.
request = service_pb2.ModelInferRequest(model_name="echo")
request.inputs.add(name="x", datatype="INT8", shape=[2], contents={"int_contents": [-1, 127]})
stub = service_pb2_grpc.GRPCInferenceServiceStub(client._channel)
assert stub.ModelInfer(request).raw_output_contents == [b"\xff\x7f"]
request.inputs[0].contents.int_contents[1] = 128
assert stub.ModelInfer.future(request).code() == grpc.StatusCode.INVALID_ARGUMENT

results = queue.Queue()
for number in range(40):
    client.async_infer(
        "echo",
        inputs(x=np.array([number])),
        lambda result, error: results.put(result),
        request_id=str(number),
    )
for result in (results.get() for _ in range(40)):
    assert result.as_numpy("x").tolist() == [int(result.get_response().id)]

client.start_stream(lambda result, error: results.put(error or result))
for number, model in enumerate(["echo", "other", "echo"]):
    client.async_stream_infer(model, inputs(x=np.array([number])), enable_empty_final_response=True)
first, error, last = (results.get() for _ in range(3))
assert [first.as_numpy("x")[0], last.as_numpy("x")[0]] == [0, 2] and "other" in error.message()
assert last.as_numpy("parameters") is None
client.stop_stream()

client.start_stream(lambda result, error: results.put(error or result))
steps = [
    (2**62, 1, True, False),
    ("b", 5, True, False),
    (2**62, 2, False, True),
    ("b", 1, False, False),
]
for name, number, starts, ends in [*steps, (2**62, 1, False, False)]:
    marks = {"sequence_id": name, "sequence_start": starts, "sequence_end": ends}
    client.async_stream_infer("echo", inputs(add=np.array([number])), **marks)
assert [results.get().as_numpy("total")[0] for _ in steps] == [1, 5, 3, 6]
assert "session" in results.get().message()
client.stop_stream()

endless = inputs(endless=np.ones(1))
assert "DEADLINE_EXCEEDED" in failure(client.infer, "echo", endless, timeout=200_000)
assert "DEADLINE_EXCEEDED" in failure(client.infer, "echo", endless, client_timeout=0.5)
# The model has one worker, so this is answered only if those have stopped.
assert client.infer("echo", inputs(x=np.ones(1))).as_numpy("x") == [1]
print("done")
