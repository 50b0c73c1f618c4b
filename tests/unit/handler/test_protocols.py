"""Named tensors of the Open Inference Protocol, and Vertex AI's instances."""

import io
import json

import pytest
import torch

from stoker_handler._codecs.inference_replies import name_outputs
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
        (ECHO, [{"a": 1}], [{"a": 1, "parameters": {"k": 2}}]),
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
            [{"inputs": "a", "parameters": {"k": 2}}],
        ),
    ],
)
def test_each_instance_gets_its_prediction(load, monkeypatch, files, instances, predictions):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/predict")
    sent = request({"instances": instances, "parameters": {"k": 2}})
    sent.operation = "instances"
    assert load(files).batch(sent)[0].json == {"predictions": predictions}


@pytest.mark.parametrize(
    ("prediction", "wanted", "named"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], [], {"a": [1, 2], "b": [None, 3]}),
        ((1, 2), ["logits", "hidden"], {"logits": 1, "hidden": 2}),
        ((1, 2), ["OUTPUT__1", "OUTPUT__0"], {"OUTPUT__1": 2, "OUTPUT__0": 1}),
        ((1, 2), ["hidden"], {"output_0": 1, "output_1": 2}),
    ],
)
def test_outputs_are_named_without_loss_or_guess(prediction, wanted, named):
    assert name_outputs(prediction, wanted) == named
