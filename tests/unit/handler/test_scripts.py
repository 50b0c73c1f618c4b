"""SageMaker scripts, written for either of AWS's toolkits."""

import io
import itertools
import json
import textwrap

import numpy as np
import pytest
import torch

from stoker_handler._errors import LoadError
from stoker_handler._media_types import BINARY
from tests.harness import PHOTO
from tests.local_handler import CSV, JSON, JSON_LINES, NPY, multipart, npy, request, torchscript


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


DOUBLE = torchscript(Double())
NO_MODEL = "def model_fn(model_dir): return None\n"
DESCRIBE = (
    NO_MODEL
    + """
def predict_fn(data, model):
    return [type(data).__name__, list(getattr(data, "shape", []))]
"""
)
TRANSFORMERS_CONFIG = json.dumps({"architectures": ["BertModel"]})
FUNCTIONS = {
    "model_fn": "def model_fn(model_dir): return lambda x: x * 3",
    "input_fn": "def input_fn(body, content_type): return torch.tensor(json.loads(body)) + 1",
    "predict_fn": "def predict_fn(data, model): return model(data) + 10",
    "output_fn": "def output_fn(prediction, accept): return json.dumps((-prediction).tolist())",
}


def script(text):
    return NO_MODEL + textwrap.dedent(text)


@pytest.mark.parametrize(
    "names",
    [names for n in range(5) for names in itertools.combinations(FUNCTIONS, n)],
    ids="+".join,
)
def test_any_subset_of_the_functions_works(load, names):
    source = "\n".join(["import json, torch", *(FUNCTIONS[name] for name in names)])
    expected = (5 + ("input_fn" in names)) * (3 if "model_fn" in names else 2)
    expected = (expected + 10 * ("predict_fn" in names)) * (-1 if "output_fn" in names else 1)
    assert load({"code/inference.py": source, "model.pt": DOUBLE}).post([5]).json == [expected]


def test_load_functions_run_once_in_order_and_get_the_context_by_count(load):
    model = load("""
        calls = []
        def pre_model_fn(model_dir): calls.append("pre")
        def model_fn(model_dir, device="cpu"): calls.append(type(device).__name__); return "model"
        def model_warmup_fn(model_dir, model, **options): calls.append(f"warm {model}")
        def transform_fn(model, body, content_type, accept, ctx):
            return [*calls, ctx.system_properties["gpu_id"]]
    """)
    assert model.post("1").json == ["pre", "Context", "warm model", None]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (script("def predict_fn(data): pass"), r"predict_fn\(data\) must take \(data, model\)"),
        (script("def transform_fn(a, b, c, d): pass\ndef input_fn(a, b): pass"), "combined"),
        ("def modelfn(model_dir): pass", "is it meant to be model_fn"),
        ("def handle(data, context): pass", "needs a MAR-INF/MANIFEST.json"),
        ("def predict_fn(data, model): pass", "defines no model_fn.*model.pt.*code/inference.py"),
        ("import not_installed", "'not_installed'. Add its package to .*requirements.txt"),
    ],
)
def test_a_faulty_script_fails_to_load_and_says_why(load, source, message):
    with pytest.raises(LoadError, match=message):
        load(source)


def test_a_training_script_leaves_it_all_to_the_defaults_and_the_log_says_so(load, caplog):
    model = load({"code/inference.py": "def train(): pass", "model.pt": DOUBLE})
    assert model.post([1]).json == [2]
    assert "The defaults serve the model" in caplog.text


def test_a_stores_script_never_answers_in_place_of_a_models_own(load, monkeypatch):
    store = load(script("def predict_fn(d, m): return 7")).context.system_properties["model_dir"]
    monkeypatch.setenv("SHARED_BY_STOKER", store)
    assert load({"model.pt": DOUBLE}).post([1]).json == 7
    misplaced = {"model.pt": DOUBLE, "src/inference.py": script("")}
    with pytest.raises(LoadError, match=r"src/inference\.py looks like a handler"):
        load(misplaced)
    assert load(misplaced, dialect="pytorch").post([1]).json == 7


def test_weights_are_served_beside_a_notebooks_export(load):
    files = {"model.pt": DOUBLE, "train.py": "!pip install timm\ndef train(): pass"}
    assert load(files).post([1]).json == [2]


def test_no_default_answers_in_place_of_a_misspelt_function(load):
    with pytest.raises(LoadError, match=r"predict_fun, in .* is it meant to be predict_fn\?"):
        load(script("def predict_fun(data, model): pass"))
    helpers = "def input_fn2(x): return x\ndef _output_fn(): pass\ndef predict(data): pass\n"
    assert load(script(f"{helpers}def predict_fn(d, m): return input_fn2(7)")).post({}).json == 7


@pytest.mark.parametrize("name", ["batch_predict", "model_warmup"])
def test_an_unused_function_that_could_change_no_answer_draws_a_warning(load, caplog, name):
    model = load(script(f"def {name}(rows): pass\ndef predict_fn(data, model): return 7"))
    assert model.post({}).json == 7
    assert f"is it meant to be {name}_fn?" in caplog.text


@pytest.mark.parametrize(
    ("program", "path"),
    [
        ("", "inference.py"),
        ("", "code/inference/__init__.py"),
        ("entry.py", "code/entry.py"),
        ("entry", "entry.py"),
        ("src/entry.py", "code/src/entry.py"),
        ("code/entry.py", "code/entry.py"),
    ],
)
def test_the_script_is_found_with_its_siblings(load, monkeypatch, program, path):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", program)
    files = {path: "from sibling import *", "code/sibling.py": DESCRIBE}
    assert load(files).post({}).json == ["dict", []]


@pytest.mark.parametrize(
    "path", ["code/Inference.py", "code/inference.py.txt", "src/inference.py", "code/serve.py"]
)
def test_a_lost_script_never_gives_way_to_the_defaults(load, path):
    with pytest.raises(LoadError, match=f"Sought code/inference.py and inference.py.*found {path}"):
        load({path: DESCRIBE, "model.pt": DOUBLE})


def test_a_missing_sagemaker_program_is_an_error(load, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", "serve.py")
    with pytest.raises(LoadError, match=r"Sought code/serve\.py.*found model\.pt"):
        load({"model.pt": DOUBLE})


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        ("[1]", JSON, "'[1]'"),
        (b"\xef\xbb\xbf1,2", CSV, "'1,2'"),
        ("[1]".encode("utf-16"), JSON, "'[1]'"),
        ("[1]", f"{JSON}; charset=utf-8", "bytearray(b'[1]')"),
        ("[1]", JSON_LINES, "bytearray(b'[1]')"),
        (b"\xff", "image/jpeg", r"bytearray(b'\xff')"),
        ("x", None, "bytearray(b'x')"),
        ("[1]", "application/x-www-form-urlencoded", "bytearray(b'[1]')"),
        (*multipart(body=b"field"), "bytearray(b'field')"),
    ],
)
def test_input_fn_gets_the_body_type_that_the_toolkit_gave(load, body, content_type, expected):
    model = load(script("def transform_fn(model, body, kind, accept): return [repr(body), kind]"))
    assert model.post(body, content_type).json == [expected, content_type]


@pytest.mark.parametrize(
    ("returned", "accept", "body", "content_type"),
    [
        ("'a', 'text/x', 'ignored'", JSON, b"a", "text/x"),
        ("torch.ones(1), accept", JSON, b"[1.0]", JSON),
        ("accept", None, b"application/json", JSON),
        ("accept", "*/*", b"application/json", JSON),
        ("b'a'", "text/plain; charset=utf-8", b"a", "text/plain; charset=utf-8"),
        ("accept", "text/x;q=0.5, text/csv, */*", b"text/x;q=0.5, text/csv, */*", CSV),
        ("{'a': [1, 2]}", JSON, b'{"a": [1, 2]}', JSON),
    ],
)
def test_what_output_fn_returns_decides_the_reply(load, returned, accept, body, content_type):
    model = load(f"import torch\n{DESCRIBE}def output_fn(prediction, accept): return {returned}")
    answer = model.post("1", accept=accept)
    assert (answer.body, answer.content_type) == (body, content_type)


def test_of_a_form_only_the_body_field_must_be_single(load):
    model = load(script("def transform_fn(model, body, kind, accept): return body"))
    form = "application/x-www-form-urlencoded"
    assert model.post("tag=1&tag=2&body=3", form).body == b"3"
    assert model.post("body=1&body=2", form).status == 400


def test_the_default_accept_variable_is_honoured(load, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", CSV)
    assert load({"model.pt": DOUBLE}).post([[1, 2]]).body == b"2.0,4.0\n"


@pytest.mark.parametrize(
    ("function", "error", "status", "message"),
    [
        ("input_fn", "errors.GenericInferenceToolkitError(422, 'no')", 422, "no"),
        ("predict_fn", "errors.BaseInferenceToolkitError(503, 'later', 'x')", 503, "later"),
        ("predict_fn", "errors.GenericInferenceToolkitError(200)", 500, "Invalid Request"),
        ("input_fn", "errors.UnsupportedFormatError(b)", 415, "Content type application/json"),
        ("output_fn", "errors.UnsupportedFormatError(b)", 406, "Content type application/json"),
        ("predict_fn", "mms.service.PredictionException('long', 413)", 413, "long"),
        ("input_fn", "ValueError('unreadable')", 400, "unreadable"),
    ],
)
def test_the_toolkits_errors_keep_their_status(load, function, error, status, message):
    imports = "import mms.service\nfrom sagemaker_inference import errors\n"
    answer = load(f"{imports}{DESCRIBE}def {function}(a, b): raise {error}").post("1")
    assert answer.status == status
    assert answer.message.startswith(message)


def test_the_toolkits_own_codecs_can_be_imported(load):
    model = load(
        script("""
        from sagemaker_inference import decoder, encoder
        def transform_fn(model, body, content_type, accept):
            return encoder.encode(decoder.decode(body, content_type) + 1, accept)
        """)
    )
    assert model.post("1,2\n3,4", CSV).json == [[2, 3], [4, 5]]


# The defaults.


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        ({"a": 1}, JSON, ["dict", []]),
        ([[1, 2, 3]], "Application/JSON; charset=UTF-8", ["Tensor", [1, 3]]),
        (["text"], JSON, ["list", []]),
        ("5", JSON, ["Tensor", []]),
        ("1,2,3", CSV, ["Tensor", [1, 3]]),
        (npy(np.ones((2, 2))), NPY, ["Tensor", [2, 2]]),
        (b"\x00", "application/octet-stream", ["bytes", []]),
    ],
)
def test_where_nothing_decides_objects_are_dicts_and_arrays_tensors(
    load, body, content_type, expected
):
    assert load(DESCRIBE).post(body, content_type).json == expected


def test_an_image_becomes_a_batch_of_one(load):
    kind, shape = load(DESCRIBE).post(PHOTO.read_bytes(), "image/jpeg").json
    assert (kind, shape[:2], len(shape)) == ("Tensor", [1, 3], 4)


def test_bytes_need_no_accept_and_text_is_sent_as_utf_8(load):
    model = load(script("def predict_fn(data, model): return data"))
    answer = model.post(b"\xff", BINARY)
    assert (answer.body, answer.content_type) == (b"\xff", BINARY)
    assert model.post('"é"', JSON, BINARY).body == "é".encode()


def test_an_unreadable_type_is_answered_with_those_that_are_read(load):
    answer = load(DESCRIBE).post("x", "application/x-npz")
    assert answer.status == 415
    assert "application/x-npy" in answer.message


def test_the_default_prediction_is_in_eval_mode_and_fits_the_sdks_float64(load):
    model = load("""
        import torch
        def model_fn(model_dir):
            layer = torch.nn.Linear(2, 50)
            torch.nn.init.ones_(layer.weight), torch.nn.init.zeros_(layer.bias)
            return torch.nn.Sequential(layer, torch.nn.Dropout())
    """)
    answer = model.post(npy(np.array([[1.0, 2.0]])), NPY, NPY)
    assert np.load(io.BytesIO(answer.body)).tolist() == [[3] * 50]


@pytest.mark.parametrize(
    ("files", "environ", "expected"),
    [
        ({}, {}, "pytorch"),
        ({"config.json": '{"hidden": 3}'}, {}, "pytorch"),
        ({}, {"HF_TASK": "text-classification"}, "huggingface"),
        ({"config.json": TRANSFORMERS_CONFIG}, {}, "huggingface"),
        (
            {
                "config.json": TRANSFORMERS_CONFIG,
                "code/inference.py": DESCRIBE + "def input_fn(body, kind): pass",
            },
            {},
            "pytorch",
        ),
        (
            {
                "config.json": TRANSFORMERS_CONFIG,
                "code/inference.py": DESCRIBE + "def output_fn(result, accept): pass",
            },
            {},
            "huggingface",
        ),
        (
            {"config.json": TRANSFORMERS_CONFIG, "code/inference.py": "", "model.pt": DOUBLE},
            {},
            "pytorch",
        ),
    ],
)
def test_the_toolkit_is_told_from_the_files_and_variables(
    load, monkeypatch, files, environ, expected
):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert load({"code/inference.py": DESCRIBE} | files).handler.dialect == expected


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        ([1, 2], JSON, "[1, 2]"),
        ("héllo", "text/plain", "{'inputs': 'héllo'}"),
        ('\ufeffInputs;id\r\n"a;\nb";1\r\n\r\nc;2', CSV, r"{'inputs': ['a;\nb', 'c']}"),
        ("question,context\nq,c", CSV, "{'inputs': [{'question': 'q', 'context': 'c'}]}"),
        (b"RIFF", "audio/x-audio", "{'inputs': b'RIFF'}"),
        (PHOTO.read_bytes(), "image/x-image", "{'inputs': <PIL.Image.Image image mode=RGB"),
    ],
    ids=["json", "text", "csv", "questions", "audio", "image"],
)
def test_hugging_face_scripts_get_plain_values(load, body, content_type, expected):
    model = load(script("def predict_fn(data, model): return repr(data)"), dialect="huggingface")
    assert model.post(body, content_type).json.startswith(expected)


def test_a_script_that_reads_its_own_bodies_is_given_the_fetched_model_too(load, monkeypatch):
    source = "def model_fn(folder): return folder\ndef transform_fn(m, b, c, a): return [m]"
    monkeypatch.setenv("HF_MODEL_DIR", "/fetched")
    assert load(source).post("1").json != ["/fetched"]
    monkeypatch.setenv("HF_MODEL_ID", "team/model")
    assert load(source).post("1").json == ["/fetched"]


@pytest.mark.parametrize("dialect", ["auto", "huggingface"])
def test_any_callable_is_given_inputs_and_parameters(load, dialect):
    model = load("def model_fn(_): return lambda text, times=1: text * times", dialect=dialect)
    assert model.post({"inputs": "é", "parameters": {"times": 2}}).json == "éé"
    assert model.post({"inputs": "a", "parameters": 2}).status == 400


def test_hugging_face_replies_are_compact_and_tuples_stay_arrays(load):
    model = load(script("def predict_fn(data, model): return data"), dialect="huggingface")
    assert model.post({"a": ["é", 1]}).body == '{"a":["é",1]}'.encode()
    model = load(
        DESCRIBE + "def output_fn(result, accept): return '{}', accept", dialect="huggingface"
    )
    assert model.post({}).json == ["{}", JSON]


# Lines.


@pytest.mark.parametrize(
    "function",
    [
        "def predict_fn(data, model): return one(data)",
        "def batch_predict_fn(items, model): return [one(item) for item in items]",
    ],
)
def test_each_json_line_of_objects_is_predicted_on_its_own(load, function):
    model = load(script("def one(data): return {'n': -data['n']}\n") + function)
    body = "".join(f'{{"n": {n}}}\n' for n in range(100))
    answer = model.post(body, JSON_LINES)
    assert answer.body.decode().splitlines() == [f'{{"n": {-n}}}' for n in range(100)]


def test_a_refused_record_is_named_by_its_line(load):
    model = load(
        script("""
        from stoker_handler import BadInput
        def batch_predict_fn(items, model):
            return [item.get("n") or BadInput("no n") for item in items]
        """)
    )
    bad, good = model.batch(request('{"n": 1}\n\n{}', JSON_LINES), request({"n": 2}))
    assert (bad.status, bad.message, good.json) == (400, "Line 3: no n", 2)
    answer = load({"model.pt": DOUBLE}).post("[1, 2]\n[3]", JSON_LINES)
    assert answer.message == "Line 2 has shape (1,), but line 1 has (2,)."
    answer = load(DESCRIBE).post('["n/a", 2]\n[3, 4]', JSON_LINES)
    assert answer.message.startswith("Line 1: The array holds something")


def test_a_script_that_did_not_ask_for_batches_never_gets_one(load):
    assert load(DESCRIBE, batch_size=8).batch_size == 1
