"""TorchServe's handlers, with the published `ts` package where they import it."""

import io
import sys
from dataclasses import replace

import pytest
import torch

from stoker_handler._errors import LoadError
from stoker_handler._protocol import Runtime
from tests.local_handler import CSV, JSON, multipart, request, torchscript, torchserve_files

ECHO = """
    def handle(data, context):
        return data and [repr(row) for row in data]
"""


def returning(expression):
    return torchserve_files(
        f"import torch\ndef handle(data, context): return data and {expression}"
    )


def test_a_function_is_first_called_with_none(load):
    source = """
        calls = []
        def entry(data, context):
            calls.append(data is None and context.request_ids is None)
            return [calls]
    """
    model = load(torchserve_files(source, handler="src/handler.py:entry"))
    assert (model.handler.dialect, model.post("1").json) == ("torchserve", [True, False])


def test_a_base_handler_loads_its_model_labels_and_config(load):
    source = """
        import torch
        from ts.torch_handler.base_handler import BaseHandler

        class Helper: pass

        class Handler(BaseHandler):
            def preprocess(self, data):
                return torch.tensor([row["body"] for row in data])
            def postprocess(self, output):
                prefix = self.context.model_name + self.model_yaml_config["handler"]["mark"]
                return [prefix + self.mapping[str(int(row.argmax()))] for row in output]
    """
    files = torchserve_files(source, "handler: {mark: '/', profile: true}", serializedFile="m.pt")
    files |= {"m.pt": torchscript(torch.nn.ReLU()), "index_to_name.json": '{"0": "a", "1": "b"}'}
    model = load(files, batch_size=4)
    answers = model.batch(request([1, 0]), request([0, 1]))
    assert (model.batch_size, [answer.body for answer in answers]) == (4, [b"demo/a", b"demo/b"])


@pytest.mark.parametrize(
    ("decodes", "body", "content_type", "expected"),
    [
        ("true", '{"a": 1}', f"{JSON}; charset=utf-8", {"body": {"a": 1}}),
        ("true", "{broken", JSON, {"body": bytearray(b"{broken")}),
        ("true", "1,2", CSV, {"body": "1,2"}),
        ("true", "x", None, {"body": bytearray(b"x")}),
        ("false", "[1]", JSON, {"body": bytearray(b"[1]")}),
        ("true", "data=a+%FF", "application/x-www-form-urlencoded", {"data": bytearray(b"a \xff")}),
        ("true", *multipart(k=b"3", data=(b"[1]", JSON)), {"k": bytearray(b"3"), "data": [1]}),
    ],
)
def test_bodies_and_fields_have_torchserves_types(
    load, monkeypatch, decodes, body, content_type, expected
):
    monkeypatch.setenv("TS_DECODE_INPUT_REQUEST", decodes)
    assert load(torchserve_files(ECHO)).post(body, content_type).body.decode() == repr(expected)


def test_a_field_that_is_given_twice_is_refused_and_not_lost(load):
    model = load(torchserve_files("def handle(rows, context): return rows and ['ok'] * len(rows)"))
    body, content_type = multipart(scans=(b"front", "image/png"), other=(b"back", "image/png"))
    form = "application/x-www-form-urlencoded"
    *answers, same = model.batch(
        request(body.replace(b'"other"', b'"scans"'), content_type),
        request("scans=1&scans=2", form),
        replace(request("scans=1", form), query="scans=2"),
        replace(request("1"), query="scans=1&scans=2"),
        request("scans=1&scans=1", form),
    )
    assert {(each.status, each.message[:32]) for each in answers} == {
        (400, "The field 'scans' is given twice")
    }
    assert same.body == b"ok"


def test_a_broken_form_fails_alone(load):
    body, content_type = multipart(data=b"1")
    requests = request(body[:-12], content_type), replace(request("1"), query="k=3")
    bad, good = load(torchserve_files(ECHO), batch_size=2).batch(*requests)
    assert (bad.status, good.body) == (400, b"{'k': bytearray(b'3'), 'body': 1}")


@pytest.mark.parametrize(
    ("item", "body", "content_type"),
    [
        ("b'raw'", b"raw", "application/octet-stream"),
        ("'é'", "é".encode(), "text/plain; charset=utf-8"),
        ("{'a': [1]}", b'{"a": [1]}', JSON),
    ],
)
def test_items_are_encoded_by_their_type(load, item, body, content_type):
    answer = load(returning(f"[{item}]")).post("1")
    assert (answer.body, answer.content_type) == (body, content_type)


def test_a_tensor_is_sent_as_torch_saves_it(load):
    answer = load(returning("[torch.ones(2)]")).post("1")
    assert torch.load(io.BytesIO(answer.body)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("returned", "message"),
    [("{'a': 1}", "returned dict"), ("[1, 2]", "returned 2 items"), ("[{1}]", "a set cannot be")],
)
def test_a_wrong_result_is_explained(load, returned, message):
    answer = load(returning(returned)).post("1")
    assert answer.status == 500
    assert message in answer.message


def test_a_prediction_exception_keeps_its_status(load):
    source = """
        from ts.utils.util import PredictionException
        def handle(data, context):
            if data: raise PredictionException("too long", 413)
    """
    answer = load(torchserve_files(source)).post("1")
    assert (answer.status, answer.message) == (413, "too long")


def test_the_context_describes_each_request_of_a_batch(load):
    source = """
        def handle(data, context):
            if data is None: return
            context.request_processor[1].report_status(422, "No")
            context.set_response_content_type(0, "text/x")
            return [
                [
                    context.get_all_request_header(index)["x-mine"],
                    context.request_processor[index].get_request_property("X-Mine"),
                    context.get_request_header(index, "body"),
                    context.get_response_status(index),
                    context.manifest["model"]["modelVersion"],
                ]
                for index in context.request_ids
            ]
    """
    requests = request("1", headers={"X-Mine": "a"}), request("1", CSV, headers={"X-Mine": "b"})
    first, second = load(torchserve_files(source), batch_size=2).batch(*requests)
    assert (first.content_type, second.status) == ("text/x", 422)
    assert first.json == ["a", "a", {"content-type": JSON}, [200, ""], "2.0"]
    assert second.json == ["b", "b", {"content-type": CSV}, [422, "No"], "2.0"]


def test_metrics_reach_the_server(load):
    source = """
        from ts.metrics.dimension import Dimension
        from ts.metrics.metric_type_enum import MetricTypes
        def handle(data, context):
            metrics = context.metrics
            metrics.add_counter("Calls", 1, dimensions=[Dimension("a", "b")])
            metrics.add_time("Took", 2, None, "s")
            metrics.add_size("Size", 3)
            metrics.add_percent("Full", 4)
            metrics.add_error("Errors", 5)
            metrics.add_metric("Far", 6, "km", metric_type=MetricTypes.GAUGE)
            metrics.add_metric_to_cache("Own", "kg", ["a"], MetricTypes.COUNTER)
            metrics.get_metric("Own", MetricTypes.COUNTER).add_or_update(7, ["b"])
            return [0]
    """
    recorded = []

    class Recorder(Runtime):
        def record_metric(self, *metric):
            recorded.append(metric)

    model = load(torchserve_files(source))
    model.context._runtime = Recorder()
    model.post("1")
    assert recorded == [
        ("Calls", 1, "count", True),
        ("Took", 2, "s", False),
        ("Size", 3, "MB", False),
        ("Full", 4, "percent", False),
        ("Errors", 5, "", True),
        ("Far", 6, "km", False),
        ("Own", 7, "kg", True),
    ]


def test_the_json_envelope_wraps_the_handler(load, monkeypatch):
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", "json")
    answer = load(returning("[n * 2 for n in data]")).post({"instances": [1, 2]})
    assert answer.json == {"predictions": [2, 4]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (torchserve_files("import not_installed"), "No module named 'not_installed'"),
        (torchserve_files(ECHO, handler="handlr.py"), r"Sought .* handlr\.py.*found handler\.py"),
        (torchserve_files("class A: handle = 1\nclass B: handle = 2"), r"found \['A', 'B'\]"),
        (torchserve_files(ECHO, configFile="gone.yaml"), "gone.yaml, cannot be read"),
        ({"MAR-INF/MANIFEST.json": "{"}, "MANIFEST.json cannot be read"),
    ],
)
def test_a_faulty_archive_says_what_is_wrong(load, files, message):
    with pytest.raises(LoadError, match=message):
        load(files)


@pytest.mark.parametrize(
    ("package", "extra"),
    [("ts", "torchserve"), ("captum", "vision"), ("sagemaker_inference", "sagemaker")],
)
def test_a_missing_extra_is_named(load, monkeypatch, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(LoadError, match=f"its `{extra}` extra"):
        load(torchserve_files(f"import {package}"))


def test_the_dialect_setting_overrides_a_manifest(load):
    files = torchserve_files(ECHO) | {"model.pt": torchscript(torch.nn.ReLU())}
    files["code/inference.py"] = ""
    assert load(files, dialect="pytorch").post([-1, 1]).json == [0, 1]
