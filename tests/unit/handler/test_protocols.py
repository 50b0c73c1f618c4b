"""Named tensors of the Open Inference Protocol, and Vertex AI's instances."""

import io
import json
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from stoker_handler._open_inference import SAGEMAKER_TYPE
from tests.local_handler import request, torchscript, torchserve_files
from tests.unit.handler.test_scripts import DOUBLE, NO_MODEL

ECHO = NO_MODEL + "def predict_fn(data, model): return data"


class Subtract(torch.nn.Module):
    def forward(self, left, right):
        return left - right, torch.full_like(left, left.shape[0] > 0)


def tensor(name="x", data=(1,), datatype="FP32", shape=None, **more):
    shape = [1, len(data)] if shape is None else shape
    return {"name": name, "shape": shape, "datatype": datatype, "data": data, **more}


def infer(*inputs, binary=b"", **more):
    head = json.dumps({"inputs": inputs, **more}).encode()
    sent = request(head + binary, headers={"Inference-Header-Content-Length": str(len(head))})
    sent.operation = "infer"
    return sent


def outputs(answer):
    return {each["name"]: each["data"] for each in answer.json["outputs"]}


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("BOOL", [True, False]),
        ("UINT64", [2**64 - 1, 1]),
        ("INT64", [-(2**63), 2**53 + 1]),
        ("UINT16", [65535]),
        ("BF16", [0.5]),
        ("FP64", [0.1]),
        ("BYTES", ["é", ""]),
    ],
)
def test_each_datatype_passes_unchanged_as_json_and_as_bytes(load, datatype, data):
    model, sent = load(ECHO), tensor(data=data, datatype=datatype)
    assert model.batch(infer(sent))[0].json["outputs"] == [sent]
    asked = infer(sent, parameters={"binary_data_output": True})
    body = model.batch(asked)[0].body
    size_bytes = int(asked.reply_header("Inference-Header-Content-Length"))
    (described,) = json.loads(body[:size_bytes])["outputs"]
    assert model.batch(infer(described, binary=body[size_bytes:]))[0].json["outputs"] == [sent]


def in_binary(size_bytes, **fields):
    return tensor(**fields, parameters={"binary_data_size": size_bytes}) | {"data": None}


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (infer(tensor(shape=[10**6, 10**6])), "its data has 1"),
        (infer(in_binary(4, shape=[10**6, 10**6]), binary=bytes(4)), "4000000000000 bytes, not 4"),
        (infer(in_binary(10**12), binary=bytes(4)), "but 4 follow"),
        (infer(in_binary(5, datatype="BYTES"), binary=b"\xff\xff\xff\xff1"), "runs past"),
        (infer(tensor(shape=[-1])), "not an inference request"),
        (infer(tensor(data=[[1, 2]], shape=[2, 1])), "not its shape"),
        (infer(tensor(data=[300], datatype="UINT8")), "does not fit"),
        (infer(tensor(data=[1.5], datatype="INT32")), "does not fit"),
        (infer(tensor(datatype="FLOAT")), "must be one of"),
        (infer(tensor(), tensor()), "twice"),
        (infer(tensor(data=[], shape=[0, 2**40])), "too long"),
        (infer(tensor(shape=[0])), "its data has 1"),
        (infer(tensor(parameters={"scale": 2})), "unknown field `scale`"),
        (infer(tensor(), parameters={"sequence_id": 7}), "sequence"),
        (infer(tensor(), outputs=[{"name": "y"}]), "no output 'y', only x"),
    ],
)
def test_a_request_that_does_not_add_up_is_refused(load, sent, message):
    (answer,) = load(ECHO).batch(sent)
    assert (answer.status, message in answer.message) == (400, True), answer.message


def test_a_model_file_takes_inputs_by_name_or_by_number_and_in_batches(load, caplog):
    model = load({"model.pt": torchscript(Subtract())}, batch_size=4)
    named = [infer(tensor("right", [1]), tensor("left", [n])) for n in (5, 7)]
    assert [outputs(each)["output_0"] for each in model.batch(*named)] == [[4], [6]]
    assert not caplog.messages
    numbered = infer(tensor("IN__1", [1]), tensor("IN__0", [3]), outputs=[{"name": "OUT__0"}])
    assert outputs(model.batch(numbered)[0]) == {"OUT__0": [2]}
    assert model.batch(infer(tensor("left"), tensor("wrong")))[0].status == 400


def test_an_exported_program_declares_its_inputs_and_outputs(load):
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(torch.nn.Linear(3, 1), (torch.ones(2, 3),), dynamic_shapes=shapes)
    torch.export.save(program, saved := io.BytesIO())
    assert load({"model.pt2": saved.getvalue()}).handler.signature() == {
        "inputs": [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [{"name": "output", "datatype": "FP32", "shape": [-1, 1]}],
    }


def test_a_pipelines_text_and_labels_travel_as_bytes(load):
    source = "def model_fn(_): return lambda texts: [{'label': t, 'score': 0.5} for t in texts]"
    (answer,) = load(source, dialect="huggingface").batch(infer(tensor("t", ["a", "b"], "BYTES")))
    assert outputs(answer) == {"label": ["a", "b"], "score": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("files", "instances", "predictions"),
    [
        ({"model.pt": DOUBLE}, [[1, 2], [3, 4]], [[2, 4], [6, 8]]),
        (ECHO, [{"a": 1}], [{"a": 1}]),
        (ECHO, [{"b64": "/w=="}], [{"b64": "/w=="}]),
        (NO_MODEL + "def transform_fn(m, body, c, a): return f'<{body}>'", [1, 2], ["<1>", "<2>"]),
        (
            torchserve_files("def handle(rows, c): return rows and [-r['body'] for r in rows]"),
            [1, 2],
            [-1, -2],
        ),
        (
            {"handler.py": "class EndpointHandler(str):\n    def __call__(self, d): return d"},
            ["a"],
            [{"inputs": "a"}],
        ),
        (
            {
                "handler.py": "class EndpointHandler(str):\n"
                "    def __call__(self, d): return {'predictions': d['instances'] * 2}"
            },
            ["a"],
            ["a", "a"],
        ),
    ],
)
def test_each_instance_gets_its_prediction(load, monkeypatch, files, instances, predictions):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/predict")
    assert load(files).batch(vertex(instances))[0].json == {"predictions": predictions}


def vertex(instances, **more):
    return replace(request({"instances": instances, **more}), operation="instances")


def test_vertex_ais_parameters_arrive_or_are_refused(load, monkeypatch):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/predict")
    source = NO_MODEL + "def predict_fn(data, model): return data['parameters']['k']"
    sent = vertex([{"a": 1}, "text", {"b64": "/w=="}], parameters={"k": 2})
    assert load(source, dialect="huggingface").batch(sent)[0].json == {"predictions": [2, 2, 2]}
    for instance in ([1], {"b64": "/w=="}):
        (answer,) = load({"model.pt": DOUBLE}).batch(vertex([instance], parameters={"k": 2}))
        assert (answer.status, "`parameters`" in answer.message) == (400, True)


def asking(*names):
    return infer(tensor(), outputs=[{"name": name} for name in names])


@pytest.mark.parametrize(
    ("returned", "wanted", "expected"),
    [
        ("[{'a': 1}, {'a': 2, 'b': 3}]", [], {"a": [1, 2], "b": ["null", "3"]}),
        ("1, 2", ["OUTPUT__1", "OUTPUT__0"], {"OUTPUT__1": [2], "OUTPUT__0": [1]}),
        ("1, 2", ["OUTPUT1", "OUTPUT0"], {"OUTPUT1": [2], "OUTPUT0": [1]}),
        ("1, 2", ["scores", "boxes"], None),
        ("1, 2", ["layer_1"], None),
        ("1, 2", ["output1", "output2"], None),
        ("Found(1, 2)", ["scores", "OUTPUT__0"], {"scores": [2], "OUTPUT__0": [1]}),
        ("Found(1, 2)", [], {"boxes": [1], "scores": [2]}),
        ("1", ["logits"], {"logits": [1]}),
        ("1", ["output_1"], {"output_1": [1]}),
        ("1", ["OUTPUT__1"], None),
    ],
)
def test_outputs_are_named_without_loss_or_guess(load, returned, wanted, expected):
    source = "import collections\nFound = collections.namedtuple('Found', 'boxes scores')\n"
    model = load(f"{source}{NO_MODEL}def predict_fn(data, model): return {returned}")
    (answer,) = model.batch(asking(*wanted))
    assert outputs(answer) == expected if expected else "There is no output" in answer.message


class Found(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor


class Finder(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> Found:
        return Found(x * 100, x / 2)


def test_outputs_keep_their_names_in_a_batch(load):
    model = load({"model.pt": torchscript(Finder())}, batch_size=4)
    answers = model.batch(asking("scores", "boxes"), asking("scores", "boxes"))
    assert list(map(outputs, answers)) == [{"scores": [0.5], "boxes": [100]}] * 2


@pytest.mark.parametrize("datatype", ["INT64", "BF16", "BOOL", "BYTES"])
def test_an_empty_tensor_keeps_its_type_and_shape_both_ways(load, datatype):
    empty = tensor(data=[], datatype=datatype, shape=[0, 2])
    binary = in_binary(0, datatype=datatype, shape=[0, 2])
    for answer in (load(ECHO).batch(infer(each))[0] for each in (empty, binary)):
        assert answer.json["outputs"] == [empty]


def test_no_detections_are_an_empty_tensor(load):
    model = load(NO_MODEL + "def predict_fn(d, m): return [{'x': x[x > 5]} for x in d['x']]")
    (answer,) = model.batch(infer(tensor(datatype="INT32")))
    assert answer.json["outputs"] == [tensor(data=[], datatype="INT32")]


def test_null_stands_for_absent(load):
    sent = infer(
        tensor(parameters=None),
        id=None,
        outputs=[{"name": "x", "parameters": {"binary_data": None}}],
        parameters={"binary_data_output": None, "top_k": None},
    )
    assert outputs(load(ECHO).batch(sent)[0]) == {"x": [1]}


class Scale(torch.nn.Module):
    def forward(self, x, times: int = 1):
        return x * times


@pytest.mark.parametrize(
    ("files", "dialect"),
    [
        ({"model.pt": torchscript(Scale())}, "auto"),
        (f"from {__name__} import Scale\ndef model_fn(_): return Scale()", "auto"),
        ("def model_fn(_): return lambda x, times: x * times", "pytorch"),
        ("def model_fn(_): return lambda x, times: x * times", "huggingface"),
        (NO_MODEL + "def predict_fn(d, m): return d['x'] * d['parameters']['times']", "auto"),
        (
            {
                "handler.py": "class EndpointHandler(str):\n"
                "    def __call__(self, d): return d['inputs'] * d['parameters']['times']"
            },
            "auto",
        ),
    ],
    ids=["file", "module", "function", "pipeline", "script", "endpoint"],
)
def test_parameters_reach_the_model_and_the_protocols_own_do_not(load, files, dialect):
    model = load(files, dialect=dialect, batch_size=2)
    for times in (3, 4):
        (answer,) = model.batch(infer(tensor(), parameters={"times": times, "priority": 1}))
        assert outputs(answer) == {"output": [times]}


def test_a_parameter_that_the_model_does_not_take_is_refused(load):
    (answer,) = load({"model.pt": DOUBLE}).batch(infer(tensor(), parameters={"top_k": 1}))
    assert (answer.status, answer.message) == (
        400,
        "The model has no argument 'top_k'. It takes x.",
    )


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        ("return {'x': torch.tensor(json.loads(body)['x']) / 4}", None),
        ("raise Exception('Unsupported type')", None),
        ("pass", None),
        ("return {'x': body['x'] / 4}", {"x": [0.25]}),
    ],
)
def test_input_fn_is_never_passed_over(load, reading, expected):
    model = load(f"import json, torch\n{ECHO}\ndef input_fn(body, content_type): {reading}")
    (answer,) = model.batch(infer(tensor()))
    assert outputs(answer) == expected if expected else answer.status == 400


@pytest.mark.parametrize("returned", ["{'x': -p['x']}", "json.dumps({'x': [-1.0]}), accept"])
def test_output_fn_is_never_passed_over(load, returned):
    model = load(f"import json\n{ECHO}\ndef output_fn(p, accept): return {returned}")
    assert outputs(model.batch(infer(tensor()))[0]) == {"x": [-1]}


def test_at_invocations_an_input_fn_gets_tritons_body_as_it_was_sent(load):
    model = load(f"{ECHO}\ndef input_fn(body, content_type): return body.decode()")
    assert model.post("raw", f"{SAGEMAKER_TYPE};json-header-size=3").json == "raw"
